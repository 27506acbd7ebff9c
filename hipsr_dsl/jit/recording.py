"""Records the launches that a piece of code makes, for tools that then compile them for other targets."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hipsr_dsl.jit.compiled import CompiledKernel

# The lists being filled. It is a dictionary entry so that native launches can guard on it.
ACTIVE: dict[str, tuple[list[Launch], ...]] = {"lists": ()}


@dataclasses.dataclass(frozen=True)
class Launch:
    """`kernel[grid](*args, **kwargs)` repeats it. Of an autotuned kernel, it has the chosen configuration."""

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def compile(self, target: str | None = None, **overrides: Any) -> CompiledKernel:
        return self.kernel.compile(*self.args, target=target, **self.kwargs | overrides)


@contextlib.contextmanager
def record_launches() -> Iterator[list[Launch]]:
    """Yield a list that gains a `Launch` for each kernel launched, by any thread, inside the block."""
    launches: list[Launch] = []
    ACTIVE["lists"] += (launches,)
    try:
        yield launches
    finally:
        ACTIVE["lists"] = tuple(other for other in ACTIVE["lists"] if other is not launches)
