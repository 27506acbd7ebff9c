"""Where a load will read next, and the instructions that fetch it. `prefetching` decides who runs them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.storage import CACHE_LINE
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.tile.analysis.indices.facts import padded
from hipsr_dsl.tile.ir import Type

_LARGEST_SHARE = 48  # Lines fetched in one go. More would only queue up.
LONGEST_SHORT_ROW = 1024  # Bytes.
_LEAD_BYTES = 2048  # How far a nest fetches ahead of itself.


class NextTile(NamedTuple):
    """Where a load will read next time."""

    base: llvm.Value
    offset_at: Callable[[Mapping[int, llvm.Value]], llvm.Value]
    element: Type
    extents: Mapping[int, int]  # Of the axes that the address depends on.
    axis: int  # The contiguous one.
    is_needed: llvm.Value
    is_linear: bool = False  # `offset_at` is a sum of multiples of the counters.
    is_exclusive: bool = False  # The lines are fetched for writing.
    current: NextTile | None = None  # Where it reads this time, if the nest that reads it also fetches.
    repetition: int = 1  # So many neighbouring rows have one address.

    @property
    def lines_per_row(self) -> int:
        return -(-self.extents[self.axis] * self.element.itemsize // CACHE_LINE)

    @property
    def rows(self) -> int:
        return math.prod(self.extents.values()) // self.extents[self.axis]

    def or_beside(self, code: llvm.Function, current: NextTile, takes_turns: llvm.Value) -> NextTile:
        """While programs take turns, the next tile is the one that continues the current one's rows."""

        def offset_at(counters: Mapping[int, llvm.Value]) -> llvm.Value:
            beside = code.add(current.offset_at(counters), current.extents[current.axis])
            if self.is_linear:
                return code.select(takes_turns, beside, self.offset_at(counters))
            offset = code.variable(beside)
            # Its indices are loaded, and only `self.is_needed` says that there is a next iteration.
            with code.when(code.binary("xor", takes_turns, llvm.TRUE)):
                offset.set(self.offset_at(counters))
            return offset.get()

        base = code.select(takes_turns, current.base, self.base)
        is_needed = code.select(takes_turns, current.is_needed, self.is_needed)
        return self._replace(base=base, offset_at=offset_at, is_needed=is_needed, is_linear=False)

    def fetch_vector(self, code: llvm.Function, counters: Mapping[int, llvm.Value], lanes: int) -> None:
        self._fetch(code, counters, range(0, lanes * self.element.itemsize, CACHE_LINE))

    def fetch_row(self, code: llvm.Function, counters: Mapping[int, llvm.Value]) -> None:
        """For a nest that is about to run its row at `counters`."""
        lead = max(_LEAD_BYTES // (self.lines_per_row * CACHE_LINE), 1) * self.repetition
        if not self.current or len(self.extents) != 2 or lead >= self.rows:
            self._fetch_row(code, counters)
            return
        (across,) = self.extents.keys() - {self.axis}
        row = code.add(counters[across], lead)
        with code.when(code.compare("slt", row, self.rows)) as otherwise:
            self.current._fetch_row(code, {**counters, across: row})
            otherwise()
            self._fetch_row(code, {**counters, across: code.sub(row, self.rows)})

    def _fetch_row(self, code: llvm.Function, counters: Mapping[int, llvm.Value]) -> None:
        size = min(self.extents[self.axis] * self.element.itemsize, LONGEST_SHORT_ROW)
        with code.when(self.is_needed):  # A skewed row ends in one more line.
            self._fetch(code, {**counters, self.axis: llvm.i64(0)}, [*range(0, size, CACHE_LINE), size - 1])

    def _fetch(
        self, code: llvm.Function, counters: Mapping[int, llvm.Value], distances: Iterable[int]
    ) -> None:
        start = code.offset(self.base, llvm_element(self.element.element), self.offset_at(counters))
        self._fetch_lines(code, start, distances)

    def _fetch_lines(self, code: llvm.Function, start: llvm.Value, distances: Iterable[int]) -> None:
        for distance in distances:
            memory.prefetch(code, code.offset(start, "i8", distance), self.is_exclusive)

    def fetch_share(self, code: llvm.Function, number: llvm.Value, shares: int) -> None:
        """Fetch one of so many equal shares of the tile, each some runs of lines."""
        share = -(-self.rows * self.lines_per_row // shares)
        run = min(1 << (share - 1).bit_length(), self.lines_per_row)
        runs_per_row, per_line = -(-self.lines_per_row // run), CACHE_LINE // self.element.itemsize
        extents = {self.axis: runs_per_row} | {
            x: self.extents[x] for x in reversed([*self.extents]) if x != self.axis
        }
        total, lines = math.prod(extents.values()), range(0, run * CACHE_LINE, CACHE_LINE)
        # Then a share's runs lie at the same distances from its first, whichever share it is.
        is_regular = self.is_linear and total.bit_count() == 1
        runs = padded(-(-total // shares)) if is_regular else -(-total // shares)
        if runs * run > _LARGEST_SHARE:
            return

        def offset_of(rest: llvm.Value, skip: int) -> llvm.Value:
            counters = {}
            for axis, extent in extents.items():
                counters[axis], rest = code.binary("urem", rest, extent), code.binary("udiv", rest, extent)
            counters[self.axis] = code.add(code.mul(counters[self.axis], run * per_line), skip)
            return self.offset_at(counters)

        first, element = code.mul(number, runs), llvm_element(self.element.element)
        with code.when(code.binary("and", self.is_needed, code.compare("slt", first, total))):
            # Aim at the end of each line's worth: the start of a skewed row came with the tile before.
            start = code.hidden(code.offset(self.base, element, offset_of(first, per_line - 1)))
            self._fetch_lines(code, start, lines)
            for each in range(1, runs):
                if is_regular:
                    place = code.offset(start, element, offset_of(llvm.i64(each), 0))
                else:
                    place = code.offset(self.base, element, offset_of(code.add(first, each), per_line - 1))
                self._fetch_lines(code, place, lines)


def fetch_shares(code: llvm.Function, tiles: list[NextTile], done: llvm.Variable, shares: int) -> None:
    """Fetch the next share of each tile, in a loop whose body runs `shares` times."""
    for tile in tiles:
        tile.fetch_share(code, done.get(), shares)
    done.set(code.add(done.get(), 1))
