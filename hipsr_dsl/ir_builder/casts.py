"""Conversions between element types, and the type that two operands are converted to."""

from __future__ import annotations

import functools
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.core.dtypes import dtype
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.kernels import FLOAT_PREDICATES, INTEGER_PREDICATES
from hipsr_dsl.ir_builder.builder import current
from hipsr_dsl.ir_builder.values import Number, constant, describe, emit, literal_dtype, tensor, to_numeric


def integer_dtype(bits: int, signed: bool) -> dtype:
    return dtypes.int1 if bits == 1 else dtypes.BY_NAME[f"{'' if signed else 'u'}int{bits}"]


def to_dtype(value: Any) -> dtype:
    if not isinstance(value, dtype):
        name = getattr(value, "__name__", None) or value
        fix = "For what a pointer points to, write pointer.dtype.element_ty."
        raise CompileError(f"expected a dtype such as tl.float32, but this is {name!r}", fix)
    return value


def convert(value: Any, to: dtype, toward_zero: bool = False) -> tensor:
    """A tensor or Python number as `to`. A constant takes the same steps as a run-time value."""
    if to is dtypes.float64:
        current().meet_float64()
    if isinstance(value, int) and to is not dtypes.int1 and (to.is_int() or not -(2**63) <= value < 2**64):
        return constant(value, to)
    x = to_numeric(value)
    if x.unrounded is not None and (to is dtypes.float64 or to.is_int() and current().keeps_bits()):
        x = x.unrounded
    source = x.dtype
    if source is to:
        return x if x.unrounded is None else x.with_unrounded(None)
    if to is dtypes.int1:
        return _is_nonzero(x)
    if _needs_float32_step(source, to):
        return convert(convert(x, dtypes.float32), to, toward_zero)
    if source.kind == "float" and to.is_int() and to.primitive_bitwidth < 32:
        # The attribute lets checked mode tell this from a wrap that the user wrote out.
        whole = convert(x, dtypes.int32)
        return emit("arith.trunci", [whole], to, x.shape, (), **{"tile.float_cast": to.name})
    if source.kind != "float" and to.kind != "float":
        return _resize_integer(x, to)
    if source.kind != "float":
        return emit("arith.sitofp" if source.kind == "int" else "arith.uitofp", [x], to, x.shape)
    if to.kind != "float":
        return emit("arith.fptosi" if to.kind == "int" else "arith.fptoui", [x], to, x.shape)
    if to.primitive_bitwidth > source.primitive_bitwidth:
        return emit("arith.extf", [x], to, x.shape)
    rounding = {"tile.toward_zero": mlir.ir.UnitAttr.get()} if toward_zero else {}
    return emit("arith.truncf", [x], to, x.shape, (), **rounding)


def _needs_float32_step(source: dtype, to: dtype) -> bool:
    """Whether no one op converts these: narrow floats of one width, or an integer and bf16 or fp8."""
    if source.kind == to.kind:
        return source.primitive_bitwidth == to.primitive_bitwidth
    return any(each.is_fp8() or each is dtypes.bfloat16 for each in (source, to))


def _is_nonzero(x: tensor) -> tensor:
    if x.truth is not None:
        return x.truth
    if x.unrounded is not None:  # An argument may be too small for a float32. Test its bits below the sign.
        bits = bitcast(x.unrounded, dtypes.int64)
        x = emit("arith.shli", [bits, constant(1, bits.dtype)], bits.dtype, ())
    operands = [x, constant(0, x.dtype, x.shape)]
    if x.dtype.kind == "float":
        return emit("arith.cmpf", operands, dtypes.int1, x.shape, predicate=FLOAT_PREDICATES.index("une"))
    return emit("arith.cmpi", operands, dtypes.int1, x.shape, predicate=INTEGER_PREDICATES.index("ne"))


def _resize_integer(x: tensor, to: dtype) -> tensor:
    growth = to.primitive_bitwidth - x.dtype.primitive_bitwidth
    if growth <= 0:
        return emit("arith.trunci" if growth else "arith.bitcast", [x], to, x.shape)
    return emit("arith.extsi" if x.dtype.kind == "int" else "arith.extui", [x], to, x.shape)


def bitcast(value: Any, to: dtype) -> tensor:
    x = to_numeric(value)
    if x.dtype.primitive_bitwidth != to.primitive_bitwidth:
        raise CompileError(f"{describe(x)} cannot be bitcast to {to.array_name}, which has another width")
    if to is dtypes.float64:
        current().meet_float64()
    return emit("arith.bitcast", [x if x.unrounded is None else x.with_unrounded(None)], to, x.shape)


def promote(first: dtype, second: dtype) -> dtype:
    """The type in which two tensors are combined."""
    if first is second:
        return first
    both = first, second
    for winner in (dtypes.float64, dtypes.float32, dtypes.float16):
        if winner in both:
            return winner
    if dtypes.bfloat16 in both:
        return dtypes.float32
    if first.is_fp8() and second.is_fp8():
        return dtypes.float16
    if first.is_fp8() or second.is_fp8():
        raise CompileError(
            f"{first.array_name} and {second.array_name} have no common type", "Convert one with .to()."
        )
    return max(both, key=lambda each: (each.primitive_bitwidth, each.kind == "uint"))


def kind_rank(element: dtype) -> int:
    return 2 if element.kind == "float" else 0 if element is dtypes.int1 else 1


def common_dtype(*values: Any) -> dtype:
    """A Python number adopts the tensors' type, unless it is of a higher kind: bool < int < float."""
    of_tensors = [to_numeric(value).dtype for value in values if not isinstance(value, Number)]
    rank = max(map(kind_rank, of_tensors), default=-1)
    of_numbers = [
        literal_dtype(value)
        for value in values
        if isinstance(value, Number) and isinstance(value, float) + (not isinstance(value, bool)) > rank
    ]
    return functools.reduce(promote, of_tensors + of_numbers)


def adopt(value: Any, to: dtype) -> tensor:
    """`convert`, for an operand: a Python integer must fit."""
    if isinstance(value, int) and to.is_int() and value != constant(value, to).constant:
        raise CompileError(
            f"{value} does not fit in {to.array_name}, the type of the other operand",
            "Convert that operand to a type that holds it, with .to().",
        )
    return convert(value, to)


def unify(*values: Any) -> list[tensor]:
    """The values in their common type, with their own shapes."""
    element = common_dtype(*values)
    return [adopt(value, element) for value in values]
