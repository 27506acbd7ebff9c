"""Skips roundings that change nothing, as when quantised weights pass through a 16-bit float."""

from __future__ import annotations

from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.indices.facts import find_facts
from hipsr_dsl.tile.ir import Program, Value
from hipsr_dsl.tile.ops import SOURCE
from hipsr_dsl.tile.rewriter import Builder, erase, replace

_LARGEST_EXACT = {"f16": 1 << 11, "bf16": 1 << 8}  # No integer up to this is rounded.


def skip_exact_roundings(program: Program, target: CpuTarget) -> None:
    roundings = {
        op: conversion
        for op in program.body.walk("arith.truncf")
        if (conversion := op[SOURCE].made_by("arith.sitofp", "arith.uitofp"))
    }
    facts = find_facts(program) if roundings else {}
    for op, conversion in roundings.items():
        integers = conversion[SOURCE]
        largest = facts[integers].range.magnitude
        if conversion.name == "arith.uitofp" and facts[integers].range.low < 0:
            largest = 1 << integers.type.bits
        if largest <= _LARGEST_EXACT.get(op.result.type.element, 0):
            _forward(op.result, op[SOURCE])


def _forward(narrow: Value, wide: Value) -> None:
    """Whatever widens `narrow` again takes `wide`, which equals it."""
    for user in list(narrow.users):
        if user.name == "arith.extf" and user.result.type == wide.type:
            replace(user, wide)
        elif user.is_view:
            type = user.result.type.with_element(wide.type.element)
            _forward(user.result, Builder.before(user).clone(user, [wide], [type]).result)
    for unused in (each.op for each in (narrow, wide) if each.op and not each.users):
        erase(unused)
