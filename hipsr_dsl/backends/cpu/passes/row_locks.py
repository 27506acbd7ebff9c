"""Chooses the tensors whose private sums are applied under locks. See `launcher/codegen/exclusion.py`.

A lock costs what a few atomics do, so it pays for rows. Every update of the same memory has to take it.
"""

from __future__ import annotations

from hipsr_dsl.backends.cpu.ops import LOCKED, PRIVATE, VECTOR_AXIS
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import loads_behind, reach, whole
from hipsr_dsl.tile.analysis.indices.affine import AffineAnalysis, divides_into_runs
from hipsr_dsl.tile.analysis.memory import MemoryModel
from hipsr_dsl.tile.ir import Op, Program
from hipsr_dsl.tile.ops import BASE, MASK, OFFSETS, SCOPE

_SHORTEST_ROW_BYTES = 128


def lock_rows(program: Program, target: CpuTarget) -> None:
    memory, updates = MemoryModel(program), program.body.walk("atomic_rmw")
    unlocked = {op[BASE] for op in updates if not op[PRIVATE] or op[SCOPE] == "sys" or not _updates_rows(op)}
    for op in updates:
        if not any(memory.may_alias(op[BASE], base) for base in unlocked):
            op[LOCKED] = True


def _updates_rows(op: Op) -> bool:
    """Also where a flat index is taken apart, as in `table[i // n] * n + i % n`."""
    tile, axis = op.result.type, op[VECTOR_AXIS]
    if not tile.shape or tile.shape[axis] * tile.itemsize < _SHORTEST_ROW_BYTES:
        return False
    offsets, affine = (op[OFFSETS], whole(tile.shape)), AffineAnalysis({axis: tile.shape[axis]})
    for value, point in reach([offsets]):
        quotient = value.made_by("arith.divsi") if value.shape else None
        if quotient and divides_into_runs(quotient, point, axis):
            affine.varies.assume_steady((value, point))
    for load, point in loads_behind([offsets]):
        affine.varies.assume_steady((load[MASK], point))
    return (form := affine.form(*offsets)) is not None and form.is_contiguous(axis)
