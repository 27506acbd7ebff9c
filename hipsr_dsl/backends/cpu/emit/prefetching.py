"""Fetches the tiles of the next iteration, or the next program, while this one computes.

A GPU hides the wait for memory behind other waves. A core that loads a tile and then works on it for a
while has nothing in flight meanwhile, unless it is told what comes next. A nest that fetches for itself keeps
just a few rows ahead, as the short rows of a whole tile may compete for the same sets of the cache.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.non_temporal import is_off_lines
from hipsr_dsl.backends.cpu.emit.replay import has_next, replay, replay_next
from hipsr_dsl.backends.cpu.nests import Nest, Schedule, Step
from hipsr_dsl.backends.cpu.ops import BATCH, PRIVATE, STORES
from hipsr_dsl.backends.cpu.storage import CACHE_LINE
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.tile.analysis.elements import (
    is_index_arithmetic,
    is_lazy,
    long_axes,
    reach,
    whole,
)
from hipsr_dsl.tile.analysis.indices.affine import Affine, AffineAnalysis, contiguous_axis
from hipsr_dsl.tile.analysis.indices.facts import padded
from hipsr_dsl.tile.analysis.indices.lanes import repetition
from hipsr_dsl.tile.analysis.memory import MemoryModel, is_atomic
from hipsr_dsl.tile.analysis.slices import backward_slice
from hipsr_dsl.tile.ir import Block, Op, Program, Type, Value
from hipsr_dsl.tile.ops import BASE, DATA, OFFSETS

_LARGEST_TILE_BYTES = 1 << 17  # A larger one would push the tiles in use out of the second-level cache.
_CACHED_BYTES = 1 << 19  # A load that reads less in a whole launch probably finds it in that cache.
_LARGEST_SHARE = 48  # Lines fetched in one go. More would only queue up.
_MOST_STREAMS = 32  # Loads in one block. A core has no more requests in flight.
_SOURCES = ("constant", "iota", "program_id", "num_programs")
_LONGEST_SHORT_ROW = 1024  # Bytes.
_LEAD_BYTES = 2048  # How far a nest fetches ahead of itself.
_ITERATIONS = -1  # An axis for the iterations that a micro-kernel takes as a batch.
_STORE_WEIGHT = 4  # How many arithmetic ops take as long as a store to memory.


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
        size = min(self.extents[self.axis] * self.element.itemsize, _LONGEST_SHORT_ROW)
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


class _Prefetch(NamedTuple):
    access: Op
    reader: Nest  # The first to touch the tile.
    body: Block  # What repeats: a loop's body, or the kernel's.
    scalars: list[Value]  # The backward slice of its offsets.


class Prefetcher:
    """Gives each load whose next address can be worked out to a long step, which fetches as it goes."""

    def __init__(self, program: Program, schedule: Schedule) -> None:
        self._schedule, self._memory = schedule, MemoryModel(program)
        self._prefetches: dict[Step, list[_Prefetch]] = defaultdict(list)
        self._assign(program.body, program.body)

    def next_tiles(self, frame: Frame, step: Step, is_needed: Callable[[Nest], llvm.Value]) -> list[NextTile]:
        """`is_needed` tells whether a nest that loads will run at all."""
        prefetches = self._prefetches.get(step, ())
        return [
            tile for each in prefetches if (tile := _next_tile(frame, each, step, is_needed(each.reader)))
        ]

    def _assign(self, block: Block, body: Block) -> None:
        steps = self._schedule[block]
        prefetches: dict[Op, _Prefetch] = {}
        for step in steps:
            if isinstance(step, Nest):
                for access in (op for op, _ in step.accesses if op not in prefetches and _misses(op, step)):
                    if len(prefetches) < _MOST_STREAMS and (scalars := self._changing_slice(access, body)):
                        prefetches[access] = _Prefetch(access, step, body, scalars)
            elif step.name in ("for", "if"):
                for nested in step.blocks:
                    self._assign(nested, nested if step.name == "for" else body)
        dots, transposes = (
            [step for step in steps if isinstance(step, Op) and step.name == name]
            for name in ("cpu.microkernel", "cpu.transpose")
        )
        busy = {prefetch.reader for prefetch in prefetches.values()}
        idle = [step for step in steps if isinstance(step, Nest) and step not in busy and not step.is_atomic]
        for number, (access, prefetch) in enumerate(prefetches.items()):
            form = (access[DATA].shape, contiguous_axis(access[OFFSETS]))
            nests = [nest for nest in [*idle, prefetch.reader] if (nest.shape, nest.axis) == form]
            host = hosts[number % len(hosts)] if (hosts := dots or transposes) else None
            # A dot cannot work out a whole batch of gathered rows.
            is_beyond_host = host and host[BATCH] > 1 and not _form_of(access)
            if is_atomic(access) or is_beyond_host:
                if prefetch.reader in nests:
                    self._prefetches[prefetch.reader].append(prefetch)
            elif host:
                self._prefetches[host].append(prefetch)
            elif nests:
                self._prefetches[max(nests, key=lambda nest: (nest not in busy, _weight(nest)))].append(
                    prefetch
                )

    def _changing_slice(self, access: Op, body: Block) -> list[Value] | None:
        """What the offsets of a tile that is worth fetching come from, if they will be others next time."""

        def can_run_early(op: Op) -> bool:
            """A load that every iteration makes can be made by the one before."""
            if op.name != "load":
                return op.is_elementwise or op.is_view or op.name in _SOURCES
            is_certain = op.block is body or not op.block.is_within(body)
            return is_certain and not op[BASE].op and not self._memory.may_be_written(op[BASE])

        if access[BASE].op or not CACHE_LINE <= access[DATA].type.nbytes <= _LARGEST_TILE_BYTES:
            return None
        offsets = access[OFFSETS], whole(access[DATA].shape)
        values = [value for value, _ in reach([offsets], lambda x, _: is_lazy(x) or _is_copy_within(x, body))]
        computed = (x for x in values if x.shape and (is_lazy(x) or x.block.is_within(body)))
        if not all(_is_copy_within(x, body) or x.op and can_run_early(x.op) for x in computed):
            return None
        scalars = backward_slice((x for x in values if not x.shape), body, can_run_early)
        if scalars is None or any(each.shape for each in scalars):
            return None
        changing = (each.owner is body if body.parent else each.made_by("program_id") for each in scalars)
        return scalars if any(changing) else None


def has_short_rows(nest: Nest) -> bool:
    itemsize = max((access[DATA].type.itemsize for access, _ in nest.accesses), default=4)
    return len(long_axes(nest.shape)) > 1 and nest.shape[nest.axis] * itemsize <= _LONGEST_SHORT_ROW


def _misses(access: Op, nest: Nest) -> bool:
    """Stores wait for their lines too. The hardware fetches those ahead only along a long row."""
    if access[PRIVATE]:  # Its queue fetches for it.
        return False
    if access.name not in STORES:
        return access.name == "load" or contiguous_axis(access[OFFSETS]) == nest.axis
    row_bytes = nest.shape[nest.axis] * access[DATA].type.itemsize
    return len(long_axes(nest.shape)) > 1 and row_bytes <= _LONGEST_SHORT_ROW


def _is_copy_within(tile: Value, body: Block) -> bool:
    return tile.made_by("cpu.materialise") is not None and tile.block.is_within(body)


def _form_of(access: Op) -> Affine | None:
    shape = access[OFFSETS].shape
    offsets, analysis = (
        (access[OFFSETS], whole(shape)),
        AffineAnalysis({x: shape[x] for x in long_axes(shape)}),
    )
    return analysis.form(*offsets) if is_index_arithmetic(offsets) else None


def _next_tile(frame: Frame, prefetch: _Prefetch, host: Step, is_needed: llvm.Value) -> NextTile | None:
    code, (access, reader, body, scalars), tile = frame.code, prefetch, prefetch.access[DATA].type
    offsets, batch = (access[OFFSETS], whole(tile.shape)), host[BATCH] if isinstance(host, Op) else 1
    extents = {axis: tile.shape[axis] for axis in long_axes(tile.shape)}
    form, may_bypass = _form_of(access), access[BASE] in frame.non_temporal_bases
    if (axis := contiguous_axis(access[OFFSETS])) is None or not form and may_bypass:
        return None
    is_large = code.compare("sge", frame.repeats, _CACHED_BYTES // tile.nbytes)
    is_needed, base = code.binary("and", is_needed, is_large), frame.scalars[access[BASE]]

    def gathered(when: Frame) -> NextTile:
        def evaluate(counters: Mapping[int, llvm.Value]) -> llvm.Value:
            # A share may aim past the end of a row, where no load may be made.
            inside = {**counters, axis: code.minimum(counters[axis], llvm.i64(extents[axis] - 1))}
            early = Evaluator(when, inside, recomputes=lambda copy, _: _is_copy_within(copy, body))
            return early(*offsets)

        exists = llvm.TRUE if when is frame else has_next(frame, body)
        return NextTile(
            base, evaluate, Type(tile.element), extents, axis, code.binary("and", is_needed, exists)
        )

    def strided(when: Frame) -> NextTile:
        assert form
        then = Evaluator(when, {}).strided(form)
        steps = {each: code.resize(size, "i64") for each, size in sorted(then.steps.items())}
        varying = {each: extents[each] for each in steps}
        if batch > 1:
            now = Evaluator(replay(frame, scalars, body), {}).scalar(form.base)
            steps[_ITERATIONS] = code.resize(code.sub(then.base, now), "i64")
            varying = {_ITERATIONS: batch, **varying}

        def step_to(counters: Mapping[int, llvm.Value]) -> llvm.Value:
            return functools.reduce(
                code.add, (code.mul(counters[each], step) for each, step in steps.items())
            )

        start, is_cached = code.offset(base, llvm_element(tile.element), then.base), llvm.TRUE
        if may_bypass:
            strides = [code.mul(step, tile.itemsize) for each, step in steps.items() if each != axis]
            is_cached = is_off_lines(code, code.cast("ptrtoint", start, "i64"), *strides)
        return NextTile(
            start,
            step_to,
            Type(tile.element),
            varying,
            axis,
            code.binary("and", is_needed, is_cached),
            is_linear=True,
        )

    find = strided if form else gathered
    upcoming = find(replay_next(frame, scalars, body))._replace(is_exclusive=is_atomic(access))
    if host is not reader or len(extents) != 2:
        return upcoming
    (across,) = extents.keys() - {axis}
    current = find(frame)._replace(is_exclusive=is_atomic(access))
    if takes_turns := frame.takes_turns.get(body.parent) if body.parent else None:
        upcoming = _or_beside(code, upcoming, current, takes_turns)
    return upcoming._replace(current=current, repetition=repetition(offsets, across))


def _or_beside(
    code: llvm.Function, upcoming: NextTile, current: NextTile, takes_turns: llvm.Value
) -> NextTile:
    """While programs take turns, the next tile is the one that continues the rows of this."""

    def offset_at(counters: Mapping[int, llvm.Value]) -> llvm.Value:
        beside = code.add(current.offset_at(counters), current.extents[current.axis])
        return code.select(takes_turns, beside, upcoming.offset_at(counters))

    base, is_needed = (
        code.select(takes_turns, *pair)
        for pair in ((current.base, upcoming.base), (current.is_needed, upcoming.is_needed))
    )
    return upcoming._replace(base=base, offset_at=offset_at, is_needed=is_needed, is_linear=False)


def _weight(nest: Nest) -> int:
    return nest.arithmetic + _STORE_WEIGHT * sum(op.name in STORES for op in nest.ops)
