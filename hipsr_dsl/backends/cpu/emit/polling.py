"""Lets the launcher in while a loop runs, so that Ctrl-C ends it and the programs it waits for start."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from hipsr_dsl.backends.cpu.ops import STORES
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.core.artifact import WATCH_FIELDS, Poll
from hipsr_dsl.tile.edges import BOUNDS
from hipsr_dsl.tile.ir import Op

_WORK_BETWEEN_POLLS = 1 << 24  # Elements computed: some milliseconds.
_SPINS_BETWEEN_POLLS = 32


def watch_field(code: llvm.Function, watch: llvm.Value, name: str) -> llvm.Value:
    return code.offset(watch, "i64", WATCH_FIELDS.index(name))


class Poller:
    """`watch` points to `WATCH_FIELDS`. Its function takes it and a `Poll`, and says whether to go on."""

    def __init__(self, code: llvm.Function, watch: llvm.Value) -> None:
        self._code, self.watch, self._stray = code, watch, code.fresh_name()
        self._work_left = code.variable(llvm.i64(_WORK_BETWEEN_POLLS))

    def field(self, name: str) -> llvm.Value:
        return watch_field(self._code, self.watch, name)

    def stop_stray(self, site: int, parameter: llvm.Value) -> None:
        self._code.store(llvm.i64(site), self.field("stray_site"))
        self._code.store(parameter, self.field("stray_parameter"))
        self._code.jump(self._stray)
        self._code.label(self._code.fresh_name())

    def finish(self) -> None:
        """After the function's return."""
        self._code.jump(self._stray)
        self._code.label(self._stray)
        self._call(Poll.STRAY)
        self._code.ret()

    def count_trip(self, loop: Op) -> None:
        code, (work, trips) = self._code, _work_of(loop)
        if trips is not None:  # The loop around it counts them.
            return
        self._work_left.set(code.sub(self._work_left.get(), work))
        with self.rarely(code.compare("slt", self._work_left.get(), 0)):
            self._work_left.set(llvm.i64(_WORK_BETWEEN_POLLS))
            self._poll(Poll.RUNNING)

    @contextlib.contextmanager
    def waiting(self, loop: Op) -> Iterator[Callable[[], None]]:
        """Around a loop that may wait for another program. Call what it yields on each trip."""
        code, spins = self._code, self._code.variable(llvm.i64(0))
        is_idle = not any(op.name in (*STORES, "cpu.microkernel") for op in loop.walk())

        def count_spin() -> None:
            spins.set(code.add(spins.get(), 1))
            with self.rarely(code.compare("eq", code.binary("urem", spins.get(), _SPINS_BETWEEN_POLLS), 0)):
                self._poll(Poll.IDLE if is_idle else Poll.WAITING)

        yield count_spin
        with self.rarely(code.compare("sge", spins.get(), _SPINS_BETWEEN_POLLS)):
            self._poll(Poll.RESUMED)

    def rarely(self, condition: llvm.Value) -> contextlib.AbstractContextManager[object]:
        return self._code.when(self._code.intrinsic("expect", condition, llvm.FALSE))

    def _poll(self, reason: Poll) -> None:
        with self._code.when(self._code.compare("eq", self._call(reason), 0)):
            self._code.ret()

    def _call(self, reason: Poll) -> llvm.Value:
        function = self._code.load("ptr", self.field("poll"), 8)
        return self._code.effect("i32", f"call i32 {function.ref}({self.watch}, {llvm.i32(reason)}) cold")


def _work_of(op: Op) -> tuple[int, int | None]:
    """About how many elements one trip computes, and how many trips there are if that is few."""
    work = 1 + sum(result.type.size for result in op.results)
    for nested in (nested for block in op.blocks for nested in block.ops):
        each_trip, trips = _work_of(nested)
        work += each_trip * (trips or 1)
    match [bound.constant for bound in op.operands[:BOUNDS]] if op.name == "for" else []:
        case [int(start), int(stop), int(step)] if (stop - start) * work < _WORK_BETWEEN_POLLS * step:
            return work, len(range(start, stop, step))
    return work, None
