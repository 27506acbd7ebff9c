"""Fetches the tiles of the next iteration, or the next program, while this one computes.

A GPU hides the wait for memory behind other waves. A core that loads a tile and then works on it for a
while has nothing in flight meanwhile, unless it is told what comes next. A nest that fetches for itself keeps
just a few rows ahead, as the short rows of a whole tile may compete for the same sets of the cache.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.next_tiles import LONGEST_SHORT_ROW, NextTile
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
from hipsr_dsl.tile.analysis.indices.lanes import repetition
from hipsr_dsl.tile.analysis.memory import MemoryModel, is_atomic
from hipsr_dsl.tile.analysis.slices import backward_slice
from hipsr_dsl.tile.ir import Block, Op, Program, Type, Value
from hipsr_dsl.tile.ops import BASE, DATA, OFFSETS

_LARGEST_TILE_BYTES = 1 << 17  # A larger one would push the tiles in use out of the second-level cache.
_CACHED_BYTES = 1 << 19  # A load that reads less in a whole launch probably finds it in that cache.
_MOST_STREAMS = 32  # Loads in one block. A core has no more requests in flight.
_SOURCES = ("constant", "iota", "program_id", "num_programs")
_ITERATIONS = -1  # An axis for the iterations that a micro-kernel takes as a batch.
_STORE_WEIGHT = 4  # How many arithmetic ops take as long as a store to memory.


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
    return len(long_axes(nest.shape)) > 1 and nest.shape[nest.axis] * itemsize <= LONGEST_SHORT_ROW


def _misses(access: Op, nest: Nest) -> bool:
    """Stores wait for their lines too. The hardware fetches those ahead only along a long row."""
    if access[PRIVATE]:  # Its queue fetches for it.
        return False
    if access.name not in STORES:
        return access.name == "load" or contiguous_axis(access[OFFSETS]) == nest.axis
    row_bytes = nest.shape[nest.axis] * access[DATA].type.itemsize
    return len(long_axes(nest.shape)) > 1 and row_bytes <= LONGEST_SHORT_ROW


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
        upcoming = upcoming.or_beside(code, current, takes_turns)
    return upcoming._replace(current=current, repetition=repetition(offsets, across))


def _weight(nest: Nest) -> int:
    return nest.arithmetic + _STORE_WEIGHT * sum(op.name in STORES for op in nest.ops)
