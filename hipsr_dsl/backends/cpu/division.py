"""Integer division of vectors, which CPUs have no instruction for."""

from __future__ import annotations

from hipsr_dsl.backends.llvm import builder as llvm

DIVISIONS = frozenset({"arith.divsi", "arith.divui", "arith.remsi", "arith.remui"})


def divide_as_floats(code: llvm.Function, name: str, left: llvm.Value, right: llvm.Value) -> llvm.Value:
    """For up to 32 bits: the rounding error of a double is too small to reach the next integer."""
    sign = name[-2]
    ratio = code.binary("fdiv", *(code.cast(f"{sign}itofp", each, "double") for each in (left, right)))
    quotient = code.cast(f"fpto{sign}i", ratio, left.element)
    return quotient if name.startswith("arith.div") else code.sub(left, code.mul(quotient, right))
