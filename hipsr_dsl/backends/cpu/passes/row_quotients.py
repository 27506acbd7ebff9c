"""Stores the quotients that tell a nest's rows apart, such as the pixel that a row of a convolution is.

Along a nest's vectors, a quotient is left lazy, and cuts the row into segments. Across them it would cost a
scalar division for each row, in each iteration of the loops around.
"""

from __future__ import annotations

from collections import defaultdict

from hipsr_dsl.backends.cpu.ops import NESTED, VECTOR_AXIS
from hipsr_dsl.backends.cpu.storage import materialise_row_major
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import (
    beneath_views,
    inputs,
    is_index_arithmetic,
    long_axes,
    reach,
    whole,
)
from hipsr_dsl.tile.ir import Op, Program, Value
from hipsr_dsl.tile.ops import DIVISIONS, RIGHT
from hipsr_dsl.tile.rewriter import replace_uses


def materialise_row_quotients(program: Program, target: CpuTarget) -> None:
    nests: dict[Value, list[Op]] = defaultdict(list)
    along_vectors: set[Value] = set()
    for op in (op for op in program.body.walk(*NESTED) if VECTOR_AXIS in op):
        for tile, point in reach(inputs(op)):
            if len(long_axes(tile.shape)) == 1 and _is_slow_division(tile):
                nests[tile].append(op)
                along_vectors.update(tile for each in point if each.axis == op[VECTOR_AXIS])
    repeated = [
        tile
        for tile, users in nests.items()
        if tile not in along_vectors and any(_depth(each) > _depth(tile.op) for each in users if tile.op)
    ]
    # A remainder alone only wraps rows that are past the end, and leaves the others' addresses affine.
    if any(tile.made_by("arith.divsi", "arith.divui") for tile in repeated):
        for tile in repeated:
            replace_uses(tile, materialise_row_major(tile))


def _is_slow_division(tile: Value) -> bool:
    if not (op := tile.made_by(*DIVISIONS)) or not is_index_arithmetic((tile, whole(tile.shape))):
        return False
    return beneath_views((op[RIGHT], whole(tile.shape)))[0].constant is None


def _depth(op: Op) -> int:
    return sum(each.is_loop for each in op.block.ancestors())
