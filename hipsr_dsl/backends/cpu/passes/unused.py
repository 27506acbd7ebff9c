"""Erases what earlier passes have left without users, which would otherwise have its operands stored."""

from __future__ import annotations

from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.memory import may_go_if_unused
from hipsr_dsl.tile.ir import Program
from hipsr_dsl.tile.rewriter import erase


def erase_unused(program: Program, target: CpuTarget) -> None:
    """Users come before what they use, so one sweep takes a whole chain."""
    for op in reversed(program.body.walk()):
        if may_go_if_unused(op) and not any(result.users for result in op.results):
            erase(op)
