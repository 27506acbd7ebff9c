"""A dot, as a register-blocked micro-kernel over a stored left operand and a panelled right one."""

from __future__ import annotations

import dataclasses
import itertools
import math

from hipsr_dsl.backends.cpu.blocking import choose_blocking, split_evenly
from hipsr_dsl.backends.cpu.demand import Demand
from hipsr_dsl.backends.cpu.evaluating import Evaluator
from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.cpu.points import inputs
from hipsr_dsl.backends.cpu.prefetching import NextTile, fetch_shares
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.ir.program import Op

_UNROLLED_PRODUCTS = 96
_DEEPEST_UNROLL = 8


def emit_dot(
    frame: Frame, op: Op, demand: Demand, next_tiles: list[NextTile], iterations: llvm.Value
) -> None:
    """A deferred dot takes the operands of several `iterations`, ending with those in the current slots."""
    code, shape, kernel = frame.code, op.result.shape, _MicroKernel(frame, op, next_tiles, iterations)
    *batch_shape, height, width = shape
    needed_rows, needed_columns = (
        demand.extent(frame, op.result, len(batch_shape) + axis) for axis in (0, 1)
    )
    whole_panels = width - width % kernel.blocking.columns
    with frame.loops(shape, range(len(batch_shape))) as batch:
        for left, right in [(0, whole_panels), (whole_panels, width)]:
            if not (columns := min(right - left, kernel.blocking.columns)):
                continue
            # One panel stays in the first-level cache while all the rows pass by.
            with code.count(left, code.minimum(llvm.i64(right), needed_columns), columns) as column:
                for top, bottom, rows in split_evenly(height, kernel.blocking.rows):
                    with code.count(top, code.minimum(llvm.i64(bottom), needed_rows), rows) as row:
                        kernel.emit_block([*batch.values(), row, column], rows, columns)


class _MicroKernel:
    def __init__(self, frame: Frame, op: Op, next_tiles: list[NextTile], iterations: llvm.Value) -> None:
        self.frame, self.code, self.op = frame, frame.code, op
        self.next_tiles, self.iterations = next_tiles, iterations
        self.blocking = blocking = choose_blocking(op.result.type, frame.target)
        *batch_shape, height, width = op.result.shape
        self.depth = op.operands[0].shape[-1]
        unroll = min(_UNROLLED_PRODUCTS // (blocking.rows * blocking.vectors), _DEEPEST_UNROLL)
        self.unroll = math.gcd(self.depth, 1 << unroll.bit_length() - 1)
        blocks = math.prod(batch_shape) * -(-height // blocking.rows) * -(-width // blocking.columns)
        self.trips = blocks * op.attributes.get("batch", 1) * self.depth // self.unroll
        self.trips_done = self.code.variable(llvm.i64(0))

    def emit_block(self, corner: list[llvm.Value], rows: int, columns: int) -> None:
        frame, code, lanes = self.frame, self.code, self.blocking.lanes
        *batch, top, first_column = corner

        def cell(row: int, start: int) -> Evaluator:
            counters = dict(enumerate([*batch, code.add(top, row), code.add(first_column, start)]))
            in_tile = llvm.constant_vector("i1", [start + lane < columns for lane in range(lanes)])
            return Evaluator(frame, counters, len(corner) - 1, lanes, in_tile=in_tile)

        cells = [[cell(row, start) for start in range(0, columns, lanes)] for row in range(rows)]
        totals = [[code.variable(each.vector(*inputs(self.op)[2])) for each in row] for row in cells]
        with code.count(code.sub(llvm.i64(1), self.iterations), 1) as age:
            slots = {tile: code.add(slot, age) for tile, slot in frame.slots.items()}
            self.accumulate(dataclasses.replace(frame, slots=slots), corner, totals)
        for each, total in zip(itertools.chain(*cells), itertools.chain(*totals), strict=True):
            frame.write(self.op.result, list(each.counters.values()), total.get(), each.in_tile)

    def accumulate(self, frame: Frame, corner: list[llvm.Value], totals: list[list[llvm.Variable]]) -> None:
        code, left, right, vector = self.code, inputs(self.op)[0], self.op.operands[1], totals[0][0].type
        *batch, top, first_column = corner
        panel = frame.address(right, [*batch, llvm.i64(0), first_column])
        with code.count(0, self.depth, self.unroll) as first:
            fetch_shares(code, self.next_tiles, self.trips_done, self.trips)
            for k in (code.add(first, each) for each in range(self.unroll)):
                code.pin()  # Or LLVM would load ahead until the sums no longer fit in registers.
                line = code.offset(panel, llvm.element_of(vector), code.mul(k, frame.buffers[right].panel))
                vectors = [code.load(vector, code.offset(line, vector, n)) for n in range(len(totals[0]))]
                for row, row_totals in enumerate(totals):
                    factor = Evaluator(frame, dict(enumerate([*batch, code.add(top, row), k])))(*left)
                    factor = code.splat(factor, llvm.lanes_of(vector))
                    for values, total in zip(vectors, row_totals, strict=True):
                        total.set(_multiply_add(code, factor, values, total.get()))


def _multiply_add(code: llvm.Function, left: llvm.Value, right: llvm.Value, addend: llvm.Value) -> llvm.Value:
    if llvm.is_float(left.type):
        return code.intrinsic("fmuladd", left, right, addend)
    return code.add(code.mul(left, right), addend)
