"""Transposes a stored tile, a square of vectors at a time."""

from __future__ import annotations

import math

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile, fetch_shares
from hipsr_dsl.backends.cpu.ops import SOURCE_AXIS, VECTOR_AXIS
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import inputs
from hipsr_dsl.tile.ir import Op

_SHUFFLE_BYTES = 16  # Shuffles are cheapest when they stay within this much of a register.


def emit_transpose(frame: Frame, op: Op, next_tiles: list[NextTile]) -> None:
    """The source is contiguous on its axis, and the result on the vector axis."""
    code, tile = frame.code, op.result
    along, across = op[VECTOR_AXIS], op[SOURCE_AXIS]
    side = math.gcd(frame.native_lanes(tile.type.itemsize), tile.shape[along], tile.shape[across])
    squares = [
        extent // side if axis in (along, across) else extent for axis, extent in enumerate(tile.shape)
    ]
    squares_done = code.variable(llvm.i64(0))
    with frame.loops(squares, range(len(squares))) as counters:
        fetch_shares(code, next_tiles, squares_done, math.prod(squares))
        corner = {
            axis: code.mul(count, side if axis in (along, across) else 1) for axis, count in counters.items()
        }

        def moved(axis: int, distance: int) -> dict[int, llvm.Value]:
            return {**corner, axis: code.add(corner[axis], distance)}

        rows = [
            Evaluator(frame, moved(along, row), across, side).vector(*inputs(op)[0]) for row in range(side)
        ]
        for column, values in enumerate(transpose_square(code, rows)):
            frame.write(tile, list(moved(across, column).values()), values)


def transpose_square(code: llvm.Function, rows: list[llvm.Value]) -> list[llvm.Value]:
    """Interleave neighbours within each short group of lanes, then exchange whole groups."""
    side, rows = len(rows), list(rows)
    group = min(side, _SHUFFLE_BYTES * 8 // max(8, llvm.bits_of(rows[0].type)))
    for _ in range(group.bit_length() - 1):
        picks = [
            [lane - lane % group + half + lane % group // 2 + lane % 2 * side for lane in range(side)]
            for half in (0, group // 2)
        ]
        firsts = [start + row for start in range(0, side, group) for row in range(group // 2)]
        rows = [
            code.shuffle(rows[first], pick, rows[first + group // 2]) for first in firsts for pick in picks
        ]
    while group < side:
        for row in (row for row in range(side) if not row & group):
            rows[row], rows[row + group] = exchange(code, rows[row], rows[row + group], group)
        group *= 2
    return rows


def exchange(code: llvm.Function, first: llvm.Value, second: llvm.Value, group: int) -> list[llvm.Value]:
    """Swaps the odd groups of lanes in `first` with the even ones in `second`."""
    low = [lane + first.lanes - group if lane & group else lane for lane in range(first.lanes)]
    return [code.shuffle(first, picks, second) for picks in (low, [lane + group for lane in low])]
