"""Live ranges of buffers, and the placing of buffers by them, for scratch and LDS alike."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from hipsr_dsl.core.first_fit import first_fit
from hipsr_dsl.tile.ir import Block, Op, Value


@dataclass
class LiveRange:
    first: int
    last: int

    def overlaps(self, other: LiveRange) -> bool:
        return self.first <= other.last and other.first <= self.last


def find_live_ranges(body: Block, touched: Callable[[Op], Iterable[Value]]) -> dict[Value, LiveRange]:
    """In the order that they start. What a loop uses from outside lives through every iteration."""
    ops, ranges = body.walk(), dict[Value, LiveRange]()
    for step, op in enumerate(ops):
        for buffer in touched(op):
            ranges.setdefault(buffer, LiveRange(step, step)).last = step
    for start, loop in ((step, op) for step, op in enumerate(ops) if op.is_loop):
        end = start + len(loop.walk()) - 1
        for live in ranges.values():
            if live.first <= start <= live.last:
                live.last = max(live.last, end)
    return ranges


class Arena:
    """Takes buffers in the order that their ranges start, and puts each in the first gap that fits."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int, int]] = []  # Start, end, last step.

    def place(self, live: LiveRange, size: int) -> int:
        self._taken = [each for each in self._taken if each[2] >= live.first]
        offset = first_fit((each[:2] for each in self._taken), size)
        self._taken.append((offset, offset + size, live.last))
        self.size = max(self.size, offset + size)
        return offset
