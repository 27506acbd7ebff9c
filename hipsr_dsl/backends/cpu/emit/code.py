"""The LLVM function of a CPU kernel. It does as it is written what LLVM's passes are slow to do."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from hipsr_dsl.backends.llvm.builder import Function, Value, as_value


class Code(Function):
    """Reuses the value of any pure instruction in scope, and tests counted loops at their ends."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._known: dict[str, Value] = {}  # In order, so those of the innermost scope are last.
        self._temporaries: list[Value] = []

    def temporaries(self) -> Iterator[Value]:
        """Places on the stack, each for a square of the widest vectors. Every call gives the same ones."""
        yield from self._temporaries
        while True:
            self._temporaries.append(self.allocate("[16 x <64 x i8>]"))
            yield self._temporaries[-1]

    def emit(self, type: str, text: str) -> Value:
        if (value := self._known.get(text)) is None:
            value = self._known[text] = self.effect(type, text)
        return value

    def _forget_since(self, count: int) -> None:
        while len(self._known) > count:
            self._known.popitem()

    @contextmanager
    def when(self, condition: Value) -> Iterator[Callable[[], None]]:
        count = len(self._known)
        with super().when(condition) as start_else:

            def start_else_afresh() -> None:
                self._forget_since(count)
                start_else()

            yield start_else_afresh
        self._forget_since(count)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        count = len(self._known)
        with super().loop() as continue_while:
            yield continue_while
        self._forget_since(count)

    @contextmanager
    def count(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        type = next((bound.type for bound in (start, stop, step) if isinstance(bound, Value)), "i64")
        counter = self.variable(first := as_value(start, type))
        with self.only_if(self.compare("slt", first, stop)), self.loop() as continue_while:
            yield (index := counter.get())
            counter.set(following := self.binary("add", index, step, "nsw"))
            continue_while(self.compare("slt", following, stop))
