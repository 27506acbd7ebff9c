"""Writes the loops of a fused nest."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.interior import Interior, find_interior
from hipsr_dsl.backends.cpu.emit.live_extents import stored_extent
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile
from hipsr_dsl.backends.cpu.emit.non_temporal import plan_non_temporal_stores
from hipsr_dsl.backends.cpu.emit.prefetching import has_short_rows
from hipsr_dsl.backends.cpu.emit.reductions import RowReduction, reduce_across_rows, start_across_rows
from hipsr_dsl.backends.cpu.emit.rows import Row
from hipsr_dsl.backends.cpu.emit.segments import cutting_divisions
from hipsr_dsl.backends.cpu.emit.stores import emit_store
from hipsr_dsl.backends.cpu.emit.strips import emit_strips
from hipsr_dsl.backends.cpu.emit.unpacked import note_whereabouts
from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES, MAY_STAY_UNPACKED, PRIVATE, STORES
from hipsr_dsl.backends.cpu.strips import plan_strips
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import conjuncts, inputs, whole
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import MASK

_UNROLL = 4  # Independent vectors in flight, and so accumulators for each reduction.
_LONGEST_UNROLLED_BODY = 60
_LONGEST_HELD_ROW = 8  # Vectors.
_MOST_ROW_ACCUMULATORS = 8  # They hide the latency. More would only be more to fold when the row ends.
_MOST_LANES = 64  # A mask's bits must fit in a word.


def emit_nest(frame: Frame, nest: Nest, next_tiles: list[NextTile]) -> None:
    """An atomic here is a private sum."""
    for op in nest.reductions_across_rows:
        start_across_rows(frame, op)
    interior = find_interior(frame, nest)
    first = nest.ops[0]
    if first[MAY_STAY_UNPACKED] and (is_needed := note_whereabouts(frame, first, interior)) != llvm.TRUE:
        with frame.code.when(is_needed):
            _emit_edge(frame, nest, next_tiles)
    elif interior.holds.known:
        _emit_interior(frame, nest, interior, next_tiles)
    elif interior.holds.known == 0:
        _emit_edge(frame, nest, next_tiles, is_rare=False)
    else:
        with frame.code.when(interior.holds) as otherwise:
            _emit_interior(frame, nest, interior, next_tiles)
            otherwise()
            _emit_edge(frame, nest, next_tiles)


def _emit_interior(frame: Frame, nest: Nest, interior: Interior, next_tiles: list[NextTile]) -> None:
    narrow, wide = _choose_lanes(frame, nest)
    is_unmasked = all(
        term in interior.true_masks for op, point in nest.accesses for term in conjuncts((op[MASK], point))
    )
    gains = nest.reductions_across_rows and is_unmasked
    if gains and (plan := plan_strips(frame.program, nest, wide, interior.true_masks, interior.offsets)):
        emit_strips(frame, nest, plan, interior, next_tiles)
    else:
        _emit_rows(frame, nest, interior, narrow, wide, next_tiles)


def _emit_edge(frame: Frame, nest: Nest, next_tiles: list[NextTile], is_rare: bool = True) -> None:
    """A tile that may reach past its masks, or whose offsets may jump."""
    narrow, wide = _choose_lanes(frame, nest)
    if plan := plan_strips(frame.program, nest, narrow, (), ()):
        emit_strips(frame, nest, plan._replace(unroll=1), Interior(), next_tiles)
    else:
        _emit_rows(frame, nest, Interior(), narrow, narrow if is_rare else wide, next_tiles)


def _emit_rows(
    frame: Frame, nest: Nest, interior: Interior, narrow: int, wide: int, next_tiles: list[NextTile]
) -> None:
    code, divisions = frame.code, [] if interior.offsets else cutting_divisions(nest)
    outer, stops = [axis for axis in range(len(nest.shape)) if axis != nest.axis], {}
    if all(op.name in STORES for op in nest.ops) and not interior.true_masks:
        stops = {
            axis: stored_extent(frame, ((op, axis) for op in nest.ops))
            for axis in outer
            if nest.shape[axis] > 1
        }
    with frame.loops(nest.shape, outer, stops) as counters:
        reductions = {op: RowReduction(frame, op, {narrow, wide}) for op in nest.row_reductions}
        segment_start = code.variable(llvm.i64(0))
        with code.loop() as continue_while:
            start = segment_start.get() if divisions else llvm.i64(0)
            row = Row(frame, nest, counters, interior, divisions, start)
            fetches_rows = has_short_rows(nest) and not divisions
            if fetches_rows and next_tiles:
                with code.when(code.compare("sge", row.full_stop, nest.shape[nest.axis] // 2)):
                    for tile in next_tiles:
                        tile.fetch_row(code, counters)
            _RowLoops(row, start, narrow, wide, reductions, [] if fetches_rows else next_tiles).emit()
            segment_start.set(row.stop)
            continue_while(code.compare("slt", row.stop, nest.shape[nest.axis]))
        waiting_places = code.temporaries()
        for reduction in reductions.values():
            reduction.finish(Evaluator(frame, counters), waiting_places)


def _choose_lanes(frame: Frame, nest: Nest) -> tuple[int, int]:
    """The vector length for the edges of a row, and for its full zone."""
    length = nest.shape[nest.axis]
    floats = (value.type for value, _ in nest.elements if value.shape and value.type.is_float)
    native = frame.native_lanes(max((type.itemsize for type in floats), default=4))
    if nest.lacks_identity:
        return (math.gcd(native, length),) * 2  # With no identity to pad with, every lane must count.
    narrow = min(native, 1 << (length - 1).bit_length())
    unroll = _UNROLL if nest.arithmetic <= frame.target.vector_registers * 3 // 4 else _UNROLL // 2
    unroll = unroll if nest.arithmetic <= _LONGEST_UNROLLED_BODY else 1
    if (
        nest.reductions_across_rows
        and length <= native * _LONGEST_HELD_ROW
        and nest.arithmetic <= frame.target.vector_registers // 2
    ):
        unroll = _LONGEST_HELD_ROW  # With no loop along the row, LLVM keeps the totals in registers.
    totals = sum(len(op.results) for op in nest.ops if op.name == "reduce")
    most = frame.target.vector_registers // 2 if nest.reductions_across_rows else _MOST_ROW_ACCUMULATORS
    while unroll > 1 and unroll * totals > most:
        unroll //= 2
    return narrow, max(narrow, min(native * unroll, _MOST_LANES, 1 << length.bit_length() - 1))


class _RowLoops:
    def __init__(
        self,
        row: Row,
        start: llvm.Value,
        narrow: int,
        wide: int,
        reductions: Mapping[Op, RowReduction],
        next_tiles: list[NextTile],
    ) -> None:
        self.row, self.narrow, self.wide = row, narrow, wide
        self.reductions, self.next_tiles = reductions, next_tiles
        self.bypassing = plan_non_temporal_stores(row, wide)
        self.frame, self.code, self.nest = row.frame, row.frame.code, row.nest
        self.point = whole(self.nest.shape)
        self.counter = self.code.variable(start)
        self.has_whole_vectors = (
            start.known == 0 and (row.stop.known or 1) % narrow == 0 and not self.bypassing
        )

    def emit(self) -> None:
        row = self.row
        starts_full = row.full_start.known == 0 and not row.is_guarded(self.wide)
        if starts_full:
            self.emit_full_zone()
        length = self.nest.shape[self.nest.axis]
        if not starts_full or row.full_stop.known != length or length % self.wide:
            with self.code.loop() as continue_while:
                if not starts_full:
                    with self.code.when(self.code.compare("sge", self.counter.get(), row.full_start)):
                        self.emit_full_zone()
                count = self.counter.get()
                continue_while(self.code.compare("slt", count, row.dead_start))
                lanes = self.lanes_at(count)
                self.emit_vector(row.partial(count, self.narrow, self.in_tile(lanes)), self.nest.ops)
                self.counter.set(self.code.add(count, lanes))
            if row.has_dead_zone:
                self.emit_dead_zone()

    def emit_full_zone(self) -> None:
        """Where a partial vector would gather, narrow ones follow the wide."""
        self.emit_full_vectors(self.wide, self.next_tiles, self.bypassing)
        is_even = (self.row.full_stop.known or 1) % self.wide == 0
        if self.narrow < self.wide and self.row.patterns(self.narrow) and not is_even:
            self.emit_full_vectors(self.narrow, [], {})

    def emit_full_vectors(
        self, lanes: int, next_tiles: list[NextTile], bypassing: Mapping[Op, llvm.Value]
    ) -> None:
        last = self.code.sub(self.row.full_stop, lanes)
        with self.loop_while("sle", last) as continue_while:
            count = self.counter.get()
            evaluate = self.row.full(count, lanes, continue_while)
            for tile in next_tiles:
                with self.code.when(tile.is_needed):
                    tile.fetch_vector(self.code, evaluate.counters, lanes)
            self.emit_vector(evaluate, self.nest.ops, bypassing)
            self.counter.set(self.code.binary("add", count, lanes, "nsw nuw"))

    def emit_dead_zone(self) -> None:
        code, row, start = self.code, self.row, self.counter.get()
        settled = [
            op
            for op, reduction in self.reductions.items()
            if reduction.can_repeat and row.settles(*inputs(op)[0])
        ]
        if settled:
            with code.when(code.compare("slt", start, row.stop)):
                evaluate = row.dead(start, 1, llvm.TRUE)
                for op in settled:
                    self.reductions[op].add_repeated(evaluate(*inputs(op)[0]), code.sub(row.stop, start))
        ops = [op for op in self.nest.ops if op not in settled and not row.is_idle_when_dead(op)]
        if not ops:
            return
        with self.loop_while("slt", row.stop):
            count = self.counter.get()
            lanes = self.lanes_at(count)
            evaluate = row.dead(count, self.narrow, self.in_tile(lanes))
            self.emit_vector(evaluate, ops)
            self.counter.set(code.add(count, lanes))

    def loop_while(self, predicate: str, bound: llvm.Value) -> AbstractContextManager[Callable[..., None]]:
        return self.code.loop_while(lambda: self.code.compare(predicate, self.counter.get(), bound))

    def lanes_at(self, count: llvm.Value) -> llvm.Value:
        """How much of a narrow vector counts: up to the row's end, or to where stores bypass the cache."""
        code, row, lanes = self.code, self.row, llvm.i64(self.narrow)
        if self.has_whole_vectors:
            return lanes
        stop = row.stop
        if self.bypassing:
            stop = code.select(
                code.compare("slt", count, row.full_start), code.minimum(row.full_start, stop), stop
            )
        return code.minimum(lanes, code.sub(stop, count))

    def in_tile(self, lanes: llvm.Value) -> llvm.Value:
        if lanes.known:
            return llvm.TRUE
        limit = self.code.splat(self.code.resize(lanes, "i32"), self.narrow)
        return self.code.compare("slt", llvm.constant_vector("i32", range(self.narrow)), limit)

    def emit_vector(
        self, evaluate: Evaluator, ops: list[Op], bypassing: Mapping[Op, llvm.Value] = {}
    ) -> None:
        frame, point = self.frame, self.point
        for op in ops:
            if op in self.reductions:
                self.reductions[op].add(evaluate)
            elif op.name == "reduce":
                reduce_across_rows(op, evaluate)
            elif op.name in COMPUTING_COPIES:
                evaluate.copy(op, point)
            elif op[PRIVATE]:
                frame.sinks[op](evaluate)
            else:
                emit_store(evaluate, op, point, bypassing.get(op, llvm.FALSE))
