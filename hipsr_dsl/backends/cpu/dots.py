"""A dot, as a register-blocked micro-kernel over a stored left operand and a panelled right one."""

from __future__ import annotations

import math

from hipsr_dsl.backends.cpu.blocking import choose_blocking, split_evenly
from hipsr_dsl.backends.cpu.evaluating import Evaluator
from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.cpu.points import inputs, whole
from hipsr_dsl.backends.cpu.prefetching import NextTile
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.ir.program import Op

_DEPTH_UNROLL = 4
_MOST_PREFETCHES = 24  # Of one tile, for each block. More would only queue up.


def emit_dot(frame: Frame, op: Op, next_tiles: list[NextTile]) -> None:
    code, shape = frame.code, op.result.shape
    blocking = choose_blocking(op.result.type, frame.target)
    *batch_shape, height, width = shape
    whole_panels = width - width % blocking.columns
    blocks = math.prod(batch_shape) * -(-height // blocking.rows) * -(-width // blocking.columns)
    blocks_done = code.variable(llvm.i64(0))

    def emit_block(corner: list[llvm.Value], rows: int, columns: int) -> None:
        for tile in next_tiles:
            share = -(-tile.lines // blocks)
            for line in range(share if share <= _MOST_PREFETCHES else 0):
                tile.fetch_line(code, code.add(code.mul(blocks_done.get(), share), line))
        blocks_done.set(code.add(blocks_done.get(), 1))
        _emit_block(frame, op, corner, rows, columns, blocking.lanes)

    with frame.loops(shape, range(len(batch_shape))) as batch:
        for start, stop, rows in split_evenly(height, blocking.rows):
            with code.count(start, stop, rows) as row:
                if whole_panels:
                    with code.count(0, whole_panels, blocking.columns) as column:
                        emit_block([*batch.values(), row, column], rows, blocking.columns)
                if whole_panels < width:
                    emit_block([*batch.values(), row, llvm.i64(whole_panels)], rows, width - whole_panels)


def _emit_block(frame: Frame, op: Op, corner: list[llvm.Value], rows: int, columns: int, lanes: int) -> None:
    code, (left, right, _) = frame.code, op.operands
    *batch, top, first_column = corner
    row_indices = [code.add(top, row) for row in range(rows)]
    starts = range(0, columns, lanes)

    cells = {}
    for row in row_indices:
        for start in starts:
            indices = [*batch, row, code.add(first_column, start)]
            in_tile = llvm.constant_vector("i1", [start + lane < columns for lane in range(lanes)])
            evaluate = Evaluator(frame, dict(enumerate(indices)), len(corner) - 1, lanes, in_tile=in_tile)
            cells[row, start] = (code.variable(evaluate.vector(*inputs(op)[2])), indices, in_tile)

    depth = left.shape[-1]
    unroll = math.gcd(depth, _DEPTH_UNROLL)
    panel = frame.address(right, [*batch, llvm.i64(0), first_column])
    element = cells[top, 0][0].get().element
    with code.count(0, depth, unroll) as first:
        for k in (code.add(first, each) for each in range(unroll)):
            line = code.offset(panel, element, code.mul(k, frame.buffers[right].panel))
            vectors = [
                code.load(llvm.vector_of(element, lanes), code.offset(line, element, start))
                for start in starts
            ]
            for row in row_indices:
                factor = Evaluator(frame, dict(enumerate([*batch, row, k])))(left, whole(left.shape))
                factor = code.splat(factor, lanes)
                for start, vector in zip(starts, vectors, strict=True):
                    total = cells[row, start][0]
                    total.set(_multiply_add(code, factor, vector, total.get()))

    for total, indices, in_tile in cells.values():
        frame.write(op.result, indices, total.get(), in_tile)


def _multiply_add(code: llvm.Function, left: llvm.Value, right: llvm.Value, addend: llvm.Value) -> llvm.Value:
    if llvm.is_float(left.type):
        return code.intrinsic("fmuladd", left, right, addend)
    return code.add(code.mul(left, right), addend)
