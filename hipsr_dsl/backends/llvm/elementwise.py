"""Elementwise ops on scalars or short vectors, as LLVM instructions.

bf16 and fp8 values are held as integers of their width: the passes leave no arithmetic on them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from hipsr_dsl.backends.llvm.builder import FALSE, TRUE, Function, Value, constant, mangle, vector_of
from hipsr_dsl.core import dtypes
from hipsr_dsl.tile import ir
from hipsr_dsl.tile.ir import Block, Op
from hipsr_dsl.tile.ops import PREDICATE

_FLOAT_TYPES = {"f16": "half", "f32": "float", "f64": "double"}
_HELD_AS_BITS = {
    dtype.mlir_name: dtype
    for dtype in dtypes.BY_NAME.values()
    if dtype.kind == "float" and dtype.mlir_name not in _FLOAT_TYPES
}
_INTEGER_OPCODES = {
    **{"addi": "add", "subi": "sub", "muli": "mul", "andi": "and", "ori": "or", "xori": "xor"},
    **{"divsi": "sdiv", "divui": "udiv", "remsi": "srem", "remui": "urem"},
    **{"shli": "shl", "shrsi": "ashr", "shrui": "lshr"},
}
_FLOAT_OPCODES = {"addf": "fadd", "subf": "fsub", "mulf": "fmul", "divf": "fdiv", "remf": "frem"}
_CASTS = {
    **{"extsi": "sext", "extui": "zext", "trunci": "trunc", "extf": "fpext", "truncf": "fptrunc"},
    **{"sitofp": "sitofp", "uitofp": "uitofp", "bitcast": "bitcast"},
}
_INTRINSICS = {
    **{"maxsi": "smax", "minsi": "smin", "maxui": "umax", "minui": "umin", "ctpop": "ctpop"},
    **{"maxnumf": "maxnum", "minnumf": "minnum", "maximumf": "maximum", "minimumf": "minimum"},
    **{name: name for name in ("sqrt", "fma", "floor", "ceil", "trunc", "roundeven", "copysign")},
    "absf": "fabs",
}
_INTRINSICS_WITH_POISON_FLAG = {"absi": "abs", "ctlz": "ctlz", "cttz": "cttz"}


def llvm_element(element: str) -> str:
    """The LLVM type that holds an element of a `Program`."""
    if element in _HELD_AS_BITS:
        return f"i{_HELD_AS_BITS[element].primitive_bitwidth}"
    return _FLOAT_TYPES.get(element, element)


def element_constant(element: str, number: int | float, lanes: int = 1) -> Value:
    if element == "bf16":  # The upper half of a float32, rounded to even.
        bits = np.float32(number).view(np.uint32).item()
        number = 0x7FC0 if number != number else (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    elif dtype := _HELD_AS_BITS.get(element):
        number = np.array(number, dtypes.numpy_dtype(dtype.array_name)).view(f"u{dtype.itemsize}").item()
    return constant(vector_of(llvm_element(element), lanes), number)


def is_all_zeros(tile: ir.Value) -> bool:
    """In its bits, which -0.0 is not."""
    if tile.constant is None:
        return False
    value = element_constant(tile.type.element, tile.constant)
    return value == constant(value.type, 0)


def lower_elementwise(code: Function, op: Op, operands: Sequence[Value], fuse: bool) -> Value:
    """Emit `op` on operands of equal length. With `fuse`, a multiply and an add may round once."""
    name = op.name.partition(".")[2]
    first, source, result = operands[0], op.operands[0].type.element, op.result.type.element
    if name == "extf" and source == "bf16":
        return code.cast("fpext", widen_bfloat(code, first), llvm_element(result))
    if name == "truncf" and (source, result) == ("f32", "bf16"):
        return round_to_bfloat(code, first)
    if name in ("select", "bitcast"):
        return code.select(*operands) if name == "select" else code.cast(name, first, llvm_element(result))
    if source in _HELD_AS_BITS or result in _HELD_AS_BITS:
        raise op.error(f"{op.name} from {source} to {result} cannot be compiled for this target")
    if name in _INTEGER_OPCODES:
        return code.binary(_INTEGER_OPCODES[name], first, operands[1])
    if name in _FLOAT_OPCODES:
        return code.binary(_FLOAT_OPCODES[name], first, operands[1], "contract" if fuse else "")
    if name in _CASTS:
        return code.cast(_CASTS[name], first, llvm_element(result))
    if name in ("fptosi", "fptoui"):  # Saturating, because the plain ones give poison when out of range.
        type = vector_of(result, first.lanes)
        return code.call_pure(f"llvm.{name}.sat.{mangle(type)}.{mangle(first.type)}", type, first)
    if name in ("cmpi", "cmpf"):
        return code.compare(op[PREDICATE], first, operands[1])
    if name == "negf":
        return code.negate(first)
    if name in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[name], *operands)
    if name in _INTRINSICS_WITH_POISON_FLAG:
        return code.intrinsic(_INTRINSICS_WITH_POISON_FLAG[name], first, FALSE)
    raise op.error(f"{op.name} on {source} cannot be compiled for this target")


def lower_combiner(
    combiner: Block,
    arguments: Sequence[Value],
    lower: Callable[[Op, list[Value]], Value],
    captured: Callable[[ir.Value], Value],
) -> list[Value]:
    """Emit the block of a reduction or a scan, and return what it yields."""
    values = dict(zip(combiner.arguments, arguments, strict=True))
    for op in combiner.ops:
        values[op.result] = lower(op, [values.get(each) or captured(each) for each in op.operands])
    return [values.get(each) or captured(each) for each in combiner.yields]


def plain_division(code: Function, name: str, dividend: Value, divisor: Value) -> Value:
    return code.binary(_INTEGER_OPCODES[name.removeprefix("arith.")], dividend, divisor)


def guard_division(
    code: Function,
    name: str,
    dividend: Value,
    divisor: Value,
    divide: Callable[[Function, str, Value, Value], Value] = plain_division,
) -> Value:
    """Divides by 1 in place of 0 or -1, on which an instruction may trap, and then mends the quotient."""
    lanes, one = max(dividend.lanes, divisor.lanes), constant(divisor.type, 1)
    if divisor.known is not None:
        traps = TRUE if divisor.known == 0 or divisor.known == -1 and name.endswith("si") else FALSE
    elif name.endswith("si"):
        traps = code.compare("ule", code.add(divisor, 1), 1)
    else:
        traps = code.compare("eq", divisor, 0)
    result = divide(
        code, name, code.splat(dividend, lanes), code.splat(code.select(traps, one, divisor), lanes)
    )
    return code.mul(result, code.splat(code.select(traps, divisor, one), lanes)) if ".div" in name else result


def widen_bfloat(code: Function, bits: Value) -> Value:
    return code.cast("bitcast", code.binary("shl", code.cast("zext", bits, "i32"), 16), "float")


def round_to_bfloat(code: Function, value: Value) -> Value:
    """The bits of the nearest bf16, ties to even."""
    bits = code.cast("bitcast", value, "i32")
    is_odd = code.binary("and", code.binary("lshr", bits, 16), 1)
    rounded = code.add(code.add(bits, 0x7FFF), is_odd)
    rounded = code.select(code.compare("uno", value, value), constant(bits.type, 0x7FFF0000), rounded)
    return code.cast("trunc", code.binary("lshr", rounded, 16), "i16")
