"""Shorter forms of elementwise operations, such as those that LLVM would do one lane at a time."""

from __future__ import annotations

from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import plain_division
from hipsr_dsl.tile.analysis.elements import beneath_views, whole
from hipsr_dsl.tile.ir import Trait, Value

TO_INTEGERS = frozenset({"arith.fptosi", "arith.fptoui"})
_PASSING_NANS_ON = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "arith.negf")
_DEEPEST_SEARCH = 4


def divide(code: llvm.Function, name: str, left: llvm.Value, right: llvm.Value) -> llvm.Value:
    """With up to 32 bits, the rounding error of a double is too small to reach the next integer."""
    if left.lanes == 1 or right.known is not None or llvm.bits_of(left.type) > 32:
        return plain_division(code, name, left, right)
    sign = name[-2]
    dividend, divisor = (code.cast(f"{sign}itofp", each, "double") for each in (left, right))
    # LLVM moves the inverse out of loops. Half a step from any multiple, its error cannot matter either.
    half, one = (llvm.constant(dividend.type, number) for number in (0.5, 1))
    centred = code.binary("fadd", dividend, code.intrinsic("copysign", half, dividend))
    ratio = code.binary("fmul", centred, code.binary("fdiv", one, divisor))
    quotient = code.cast(f"fpto{sign}i", ratio, left.element)
    return quotient if name.startswith("arith.div") else code.sub(left, code.mul(quotient, right))


def saturate(code: llvm.Function, name: str, value: llvm.Value, element: str) -> llvm.Value:
    """A float as an integer: the nearest one for what is out of range, and 0 for NaN."""
    is_signed, bits = name == "arith.fptosi", llvm.bits_of(element)
    lowest, beyond = (-(1 << bits - 1), 1 << bits - 1) if is_signed else (0, 1 << bits)
    value = code.cast("fpext", value, "float") if value.element == "half" else value
    result = code.cast("fptosi", value, "i32") if bits < 32 else code.cast(name[6:], value, element)
    for predicate, limit, replacement in (
        ("olt", lowest, lowest),
        ("oge", beyond, beyond - 1),
        ("uno", 0, 0),
    ):
        result = code.select(
            code.compare(predicate, value, limit), llvm.constant(result.type, replacement), result
        )
    return code.cast("trunc", result, element)


def has_short_nans(number: Value, depth: int = _DEEPEST_SEARCH) -> bool:
    """Whether each NaN has a lower half of zeros. Arithmetic gives an operand's NaN, or the default one."""
    source = beneath_views((number, whole(number.shape)))[0]
    if number.type.element != "f32" or not (op := source.op):
        return False
    if op.name in _PASSING_NANS_ON or Trait.COPY in op.traits:
        return depth > 0 and all(has_short_nans(operand, depth - 1) for operand in op.operands)
    if op.name == "arith.extf":
        return op[0].type.element == "bf16"
    return (
        op.name in ("arith.sitofp", "arith.uitofp")
        or op.name == "constant"
        and source.constant == source.constant
    )


def round_with_masks(code: llvm.Function, value: llvm.Value, tests_nans: bool) -> llvm.Value:
    """To bf16, in two instructions where an addition can be masked. A short NaN needs no test.

    Adding a half and truncating is right unless it is a tie above an even number.
    """
    bits = code.cast("bitcast", value, "i32")
    stays = code.compare("eq", code.binary("and", bits, 0x17FFF), 0)
    rounded = code.select(stays, bits, code.add(bits, 0x8000))
    if tests_nans:
        rounded = code.select(
            code.compare("uno", value, value), llvm.constant(bits.type, 0x7FFF0000), rounded
        )
    return code.cast("trunc", code.binary("lshr", rounded, 16), "i16")
