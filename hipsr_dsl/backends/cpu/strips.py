"""Decides whether a nest can run in *strips*: a few vectors wide, and down the rows.

What depends only on the column is then computed once for each strip, and stays in registers: masks, quotients
of the column, the scales of quantised weights, and the totals of a reduction across the rows.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import NamedTuple

from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES
from hipsr_dsl.tile.analysis.elements import (
    Element,
    Point,
    Variation,
    beneath_views,
    is_lazy,
    long_axes,
    reach,
)
from hipsr_dsl.tile.analysis.indices.affine import AffineAnalysis
from hipsr_dsl.tile.analysis.indices.lanes import Alignment, LaneAnalysis, repetition
from hipsr_dsl.tile.analysis.indices.scalars import Scalar
from hipsr_dsl.tile.analysis.indices.separable import Separated, separate
from hipsr_dsl.tile.analysis.memory import is_volatile
from hipsr_dsl.tile.ir import Op, Program
from hipsr_dsl.tile.ops import AXIS, BASE, INDICES, OFFSETS

_FEWEST_ROWS = 4


class Strips(NamedTuple):
    lanes: int  # Of each vector. It divides the length of a row.
    across: int  # The axis of the rows.
    unroll: int  # So many rows share a word of packed weights, and each takes its own bits.
    of_column: list[Element]  # What the rows need, and is the same in each.
    starts: dict[Element, Scalar]  # Of offsets that always rise by one along a row.
    runs: dict[Element, Separated]  # Offsets that mostly do.
    patterns: dict[Element, tuple[int, ...]]  # The distances between the lanes of a gather's index.


def plan_strips(
    program: Program,
    nest: Nest,
    lanes: int,
    true_masks: Collection[Element],
    contiguous: Collection[tuple[Op, Point]],
) -> Strips | None:
    """The caller vouches for some masks, and finds the addresses of the `contiguous` loads itself."""
    others = [axis for axis in long_axes(nest.shape) if axis != nest.axis]
    stay_in_scratch = all(
        op[AXIS] in others if op.name == "reduce" else op.name in COMPUTING_COPIES for op in nest.ops
    )
    if len(others) != 1 or nest.shape[others[0]] < _FEWEST_ROWS or not stay_in_scratch or nest.lacks_identity:
        return None
    if nest.shape[nest.axis] % lanes:
        return None
    by_row, along = Variation(others), AffineAnalysis({nest.axis: nest.shape[nest.axis]})
    for mask in true_masks:
        by_row.assume_steady(mask)
        along.varies.assume_steady(mask)
    unroll = max((repetition((op[OFFSETS], at), others[0]) for op, at in nest.accesses), default=1)
    plan = Strips(lanes, others[0], math.gcd(unroll, nest.shape[others[0]]), [], {}, {}, {})
    for value, point in reach(nest.inputs, lambda value, point: is_lazy(value) and by_row(value, point)):
        if not by_row(value, point):
            plan.of_column.append((value, point))
        elif (gather := value.made_by("gather")) and along.varies(value, point):
            index = beneath_views((gather[INDICES], point))
            pattern = LaneAnalysis(lanes, along.varies, (), ()).pattern(index)
            if not pattern or not all(_holds_in_strips(each, lanes) for each in pattern.alignments):
                return None
            plan.patterns[index] = pattern.distances
    for load, point in nest.accesses:
        index = beneath_views((load[OFFSETS], point))
        if is_volatile(load):
            return None
        if (load, point) in contiguous or not along.varies(*index):
            continue
        form = form if (form := along.form(*index)) and form.is_contiguous(nest.axis) else None
        if form and not form.conditions:
            plan.starts[index] = form.base
        elif not by_row(load.result, point):  # It gathers, once for each strip.
            continue
        elif form and _cannot_wrap(program, load) and (parts := separate(index, by_row, along.varies)):
            plan.runs[index] = parts
        else:
            return None
    return plan


def _holds_in_strips(alignment: Alignment, lanes: int) -> bool:
    """Each vector starts at a multiple of its length."""
    tile, point = alignment.element
    is_counter = tile.made_by("iota") is not None and point[0].offset == 0
    return is_counter and alignment.residue == 0 and lanes % alignment.modulus == 0


def _cannot_wrap(program: Program, load: Op) -> bool:
    """No offset into a small tensor is near 2**31, so one more than it is its neighbour."""
    spec = program.tensors.get(load[BASE])
    return load[OFFSETS].type.bits == 64 or spec is not None and not spec.large
