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

_DEPTH_UNROLL = 8


def emit_dot(
    frame: Frame, op: Op, demand: Demand, next_tiles: list[NextTile], iterations: llvm.Value
) -> None:
    """A deferred dot takes the operands of several `iterations`, ending with those in the current slots."""
    code, shape = frame.code, op.result.shape
    blocking = choose_blocking(op.result.type, frame.target)
    *batch_shape, height, width = shape
    needed_rows, needed_columns = (
        demand.extent(frame, op.result, len(batch_shape) + axis) for axis in (0, 1)
    )
    whole_panels = width - width % blocking.columns
    blocks = math.prod(batch_shape) * -(-height // blocking.rows) * -(-width // blocking.columns)
    blocks_done = code.variable(llvm.i64(0))

    with frame.loops(shape, range(len(batch_shape))) as batch:
        for top, bottom, rows in split_evenly(height, blocking.rows):
            with code.count(top, code.minimum(llvm.i64(bottom), needed_rows), rows) as row:
                for left, right in [(0, whole_panels), (whole_panels, width)]:
                    if not (columns := min(right - left, blocking.columns)):
                        continue
                    with code.count(left, code.minimum(llvm.i64(right), needed_columns), columns) as column:
                        fetch_shares(code, next_tiles, blocks_done, blocks)
                        corner = [*batch.values(), row, column]
                        _emit_block(frame, op, corner, rows, columns, blocking.lanes, iterations)


def _emit_block(
    frame: Frame,
    op: Op,
    corner: list[llvm.Value],
    rows: int,
    columns: int,
    lanes: int,
    iterations: llvm.Value,
) -> None:
    code = frame.code
    *batch, top, first_column = corner
    row_indices = [code.add(top, row) for row in range(rows)]
    starts = range(0, columns, lanes)

    def cell(row: llvm.Value, start: int) -> Evaluator:
        counters = dict(enumerate([*batch, row, code.add(first_column, start)]))
        in_tile = llvm.constant_vector("i1", [start + lane < columns for lane in range(lanes)])
        return Evaluator(frame, counters, len(corner) - 1, lanes, in_tile=in_tile)

    cells = [[cell(row, start) for start in starts] for row in row_indices]
    totals = [[code.variable(each.vector(*inputs(op)[2])) for each in row] for row in cells]
    with code.count(code.sub(llvm.i64(1), iterations), 1) as age:
        earlier = dataclasses.replace(
            frame, slots={tile: code.add(slot, age) for tile, slot in frame.slots.items()}
        )
        _accumulate(earlier, op, corner, totals)
    for each, total in zip(itertools.chain(*cells), itertools.chain(*totals), strict=True):
        frame.write(op.result, list(each.counters.values()), total.get(), each.in_tile)


def _accumulate(frame: Frame, op: Op, corner: list[llvm.Value], totals: list[list[llvm.Variable]]) -> None:
    code, (left, right, _) = frame.code, op.operands
    *batch, top, first_column = corner
    vector, depth = totals[0][0].type, left.shape[-1]
    unroll = math.gcd(depth, _DEPTH_UNROLL)
    panel = frame.address(right, [*batch, llvm.i64(0), first_column])
    with code.count(0, depth, unroll) as first:
        for k in (code.add(first, each) for each in range(unroll)):
            line = code.offset(panel, llvm.element_of(vector), code.mul(k, frame.buffers[right].panel))
            vectors = [code.load(vector, code.offset(line, vector, each)) for each in range(len(totals[0]))]
            for row, row_totals in enumerate(totals):
                factor = Evaluator(frame, dict(enumerate([*batch, code.add(top, row), k])))(*inputs(op)[0])
                factor = code.splat(factor, llvm.lanes_of(vector))
                for values, total in zip(vectors, row_totals, strict=True):
                    total.set(_multiply_add(code, factor, values, total.get()))


def _multiply_add(code: llvm.Function, left: llvm.Value, right: llvm.Value, addend: llvm.Value) -> llvm.Value:
    if llvm.is_float(left.type):
        return code.intrinsic("fmuladd", left, right, addend)
    return code.add(code.mul(left, right), addend)
