"""Writes a nest in strips. See `backends.cpu.strips`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator, Run
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.interior import Interior
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile
from hipsr_dsl.backends.cpu.emit.prefetching import has_short_rows
from hipsr_dsl.backends.cpu.emit.reductions import StripReduction
from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES
from hipsr_dsl.backends.cpu.strips import Strips
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import Element, beneath_views, whole
from hipsr_dsl.tile.analysis.indices.separable import Term
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import OFFSETS

_STREAMS = 4  # Long rows go this many at a time, which the hardware can still fetch ahead for.
_VECTORS_WITH_RUNS = 4  # They share the work of each row. One wide vector would make LLVM repack its masks.


def emit_strips(
    frame: Frame, nest: Nest, plan: Strips, interior: Interior, next_tiles: list[NextTile]
) -> None:
    code, height, length = frame.code, nest.shape[plan.across], nest.shape[nest.axis]
    rows, lanes, width = max(plan.unroll, _STREAMS), plan.lanes, plan.lanes
    if has_short_rows(nest) or height % rows:
        rows = height
    if plan.runs and lanes <= frame.native_lanes():
        width = math.gcd(length, lanes * _VECTORS_WITH_RUNS)
    with code.count(0, height, rows) as top, code.count(0, length, width) as left:
        corners = [(top, code.add(left, start)) for start in range(0, width, lanes)]
        vectors = [_Vector(frame, nest, plan, interior, corner) for corner in corners]
        with code.loop() as continue_while:
            with contextlib.ExitStack() as stack:
                for vector in vectors:
                    stack.enter_context(vector.next_run())
                with code.count(top, code.add(top, rows), plan.unroll) as first:
                    for step in range(plan.unroll):
                        row = {**vectors[0].strip.counters, plan.across: code.add(first, step)}
                        _fetch(code, nest, [x for x in next_tiles if step % x.repetition == 0], row, width)
                        for vector in vectors:
                            vector.emit(row[plan.across])
            has_more = (vector.has_more_runs() for vector in vectors)
            continue_while(functools.reduce(functools.partial(code.binary, "or"), has_more))


def _fetch(
    code: llvm.Function, nest: Nest, tiles: list[NextTile], counters: dict[int, llvm.Value], lanes: int
) -> None:
    """The first strip fetches short rows whole."""
    for tile in tiles:
        if has_short_rows(nest):
            with code.when(code.compare("eq", counters[nest.axis], 0)):
                tile.fetch_row(code, counters)
        else:
            with code.when(tile.is_needed):
                tile.fetch_vector(code, counters, lanes)


class _Vector:
    """One of a strip. It goes down the rows once for each *run*: lanes in which all offsets rise by one."""

    def __init__(
        self,
        frame: Frame,
        nest: Nest,
        plan: Strips,
        interior: Interior,
        corner: tuple[llvm.Value, llvm.Value],
    ) -> None:
        self.code, self.nest, self.plan, self.interior = frame.code, nest, plan, interior
        counters, lanes = dict.fromkeys(range(len(nest.shape)), llvm.i64(0)), plan.lanes
        counters[plan.across], counters[nest.axis] = corner
        copies = {op.result for op in nest.ops if op.name in COMPUTING_COPIES}
        self.strip = Evaluator(frame, counters, nest.axis, lanes, recomputes=lambda copy, _: copy in copies)
        self.strip.known |= dict.fromkeys(interior.true_masks, llvm.TRUE)
        self.strip.row_starts = self._row_starts(self.strip)
        for element in plan.of_column:
            self.strip(*element)
        self.shifts = []  # What the column adds to each offset, less the lane. It is constant in a run.
        for (index, _), parts in plan.runs.items():
            sums = self.code.splat(_sum(self.strip, parts.of_column, index.type.element), lanes)
            self.shifts.append(self.code.sub(sums, llvm.constant_vector(sums.element, range(lanes))))
        self.remaining = self.code.variable(llvm.constant(llvm.vector_of("i1", lanes), 1))
        self.run_shifts: list[llvm.Value] = []  # These two are the current run's.
        self.reductions: dict[Op, StripReduction] = {}

    @contextlib.contextmanager
    def next_run(self) -> Iterator[None]:
        """It is empty if there are no more."""
        code, lanes = self.code, self.strip.lanes
        if self.shifts:
            remaining = run = self.remaining.get()
            bits = code.binary("or", code.bitcast(remaining, f"i{lanes}"), 1 << lanes - 1)
            lane = code.cast("zext", code.intrinsic("cttz", bits, llvm.TRUE), "i64")
            self.run_shifts = [code.extract(each, lane) for each in self.shifts]
            for each, shift in zip(self.shifts, self.run_shifts, strict=True):
                run = code.binary("and", run, code.compare("eq", each, code.splat(shift, lanes)))
            self.remaining.set(code.binary("xor", remaining, run))
            self.strip.in_tile = run
        self.reductions = {op: StripReduction(op, self.strip) for op in self.nest.reductions_across_rows}
        yield
        for reduction in self.reductions.values():
            reduction.finish()

    def has_more_runs(self) -> llvm.Value:
        return memory.any_true(self.code, self.remaining.get()) if self.shifts else llvm.FALSE

    def emit(self, row: llvm.Value) -> None:
        evaluate = self._at_row(row)
        for op in self.nest.ops:
            if op in self.reductions:
                self.reductions[op].add(evaluate)
            else:
                evaluate.copy(op, whole(self.nest.shape))

    def _at_row(self, row: llvm.Value) -> Evaluator:
        code, plan, strip = self.code, self.plan, self.strip
        evaluate = replace(strip, counters={**strip.counters, plan.across: row}, known=dict(strip.known))
        evaluate.row_starts, evaluate.patterns = self._row_starts(evaluate), {}
        first_lane = replace(evaluate, lanes=1, known={})
        for index, distances in plan.patterns.items():
            evaluate.patterns[index] = Run(code.resize(first_lane(*index), "i64"), distances)
        for (index, parts), shift in zip(plan.runs.items(), self.run_shifts, strict=True):
            first = code.resize(code.add(_sum(evaluate, parts.of_row, shift.type), shift), "i64")
            evaluate.patterns[index] = Run(first, tuple(range(strip.lanes)))
        return evaluate

    def _row_starts(self, row: Evaluator) -> dict[Element, llvm.Value]:
        row, across = replace(row, known=dict(row.known)), self.plan.across  # It learns of this row alone.
        starts = {index: row.scalar(start) for index, start in self.plan.starts.items()}
        for (load, point), offsets in self.interior.offsets.items():
            index = beneath_views((load[OFFSETS], point))
            starts[index] = offsets.at_row(self.code, {across: row.counters[across]})
        return {index: self.code.resize(start, "i64") for index, start in starts.items()}


def _sum(evaluate: Evaluator, terms: list[Term], element: str) -> llvm.Value:
    code, total = evaluate.frame.code, llvm.constant(element, 0)
    for term in terms:
        product = evaluate(*term.element)
        for factor in term.factors:
            product = code.mul(product, code.splat(evaluate(*factor), product.lanes))
        lanes = max(total.lanes, product.lanes)
        total, product = code.splat(total, lanes), code.splat(product, lanes)
        total = code.binary("sub" if term.is_negated else "add", total, product)
    return total
