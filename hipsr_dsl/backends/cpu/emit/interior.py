"""Tests once whether a whole tile lies inside its masks, so that its rows need not each find their zones."""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator, Strided
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import Element, Point, conjuncts, is_index_arithmetic, long_axes
from hipsr_dsl.tile.analysis.indices.affine import Affine, AffineAnalysis
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import MASK, OFFSETS

_LONGEST_ROW = (
    16  # Vectors. In longer rows, finding the zones is a small part of the work, but strips need this.
)


class Interior(NamedTuple):
    """What is so, if `holds`."""

    holds: llvm.Value = llvm.TRUE
    true_masks: tuple[Element, ...] = ()
    offsets: dict[tuple[Op, Point], Strided] = {}  # Of contiguous accesses, over all the axes.


def find_interior(frame: Frame, nest: Nest) -> Interior:
    axes = long_axes(nest.shape)
    is_long = nest.shape[nest.axis] > _LONGEST_ROW * frame.native_lanes()
    if len(axes) < 2 or nest.axis not in axes or is_long and not nest.reductions_across_rows:
        return Interior()
    affine, evaluate = AffineAnalysis({axis: nest.shape[axis] for axis in axes}), Evaluator(frame, {})
    conditions: list[Affine] = []
    true_masks, offsets = {}, {}
    for access, point in nest.accesses:
        for term in conjuncts((access[MASK], point)):
            if (
                term not in true_masks
                and is_index_arithmetic(term)
                and (inequality := affine.inequality(*term))
            ):
                true_masks[term] = inequality
        place = access[OFFSETS], point
        form = affine.form(*place) if is_index_arithmetic(place) else None
        if form and form.is_contiguous(nest.axis):
            offsets[access, point] = evaluate.strided(form)
            conditions += form.conditions
    holds = evaluate.scalar(affine.holds_everywhere(*conditions, *true_masks.values()))
    return Interior(holds, tuple(true_masks), offsets)
