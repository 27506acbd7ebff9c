"""Replaces each `math` op that is not an instruction, and a GPU's sorts and histograms, with library code."""

from __future__ import annotations

from collections.abc import Collection

from hipsr_dsl.core.targets import CpuTarget, Target
from hipsr_dsl.ir import mlir
from hipsr_dsl.language.counting import count_by_comparing
from hipsr_dsl.language.elementary import error_functions, exponentials, logarithms, powers, trigonometry
from hipsr_dsl.language.sorting import bitonic_network
from hipsr_dsl.passes.rewriting import as_tensor, before, constant_of, element_name, replace
from hipsr_dsl.source.function import DeviceFunction

Native = Collection[tuple[str, str]]

_LIBRARY = {
    f"math.{name}": getattr(module, name)
    for module, names in {
        exponentials: "exp exp2 expm1 sinh cosh tanh",
        logarithms: "log log2 log10 log1p asinh acosh atanh",
        trigonometry: "sin cos tan asin acos atan atan2",
        powers: "powf rsqrt cbrt round",
        error_functions: "erf",
    }.items()
    for name in names.split()
}
_ON_THE_CPU = {
    "math.log": logarithms.usually_short_log,
    "math.log2": logarithms.usually_short_log2,
    "math.sin": trigonometry.usually_short_sin,
    "math.cos": trigonometry.usually_short_cos,
}


def expand_math(module: mlir.ir.Module, target: Target, native: Native = ()) -> None:
    """`native` holds the back end's own ops, such as `("math.exp2", "f32")`. Narrow floats must be gone."""
    for op in mlir.walk(module.operation):
        if op.name in _LIBRARY and (op.name, element_name(op.result)) not in native:
            with before(op, target) as builder:
                result = builder.call(_function_for(op, target, native), *map(as_tensor, op.operands)).handle
            replace(op, result)
        elif op.name == "tile.sort" and not isinstance(target, CpuTarget):
            axis = op.attributes["axis"].value
            options = axis, op.result.type.shape[axis], "descending" in op.attributes
            with before(op, target) as builder:
                result = builder.call(bitonic_network, as_tensor(op.operands[0]), *options).handle
            replace(op, result)
        elif op.name == "tile.histogram" and not isinstance(target, CpuTarget):
            with before(op, target) as builder:
                result = builder.call(
                    count_by_comparing, as_tensor(op.operands[0]), *op.result.type.shape
                ).handle
            replace(op, result)


def _function_for(op: mlir.ir.Operation, target: Target, native: Native) -> DeviceFunction:
    if isinstance(target, CpuTarget) and op.name in _ON_THE_CPU:
        return _ON_THE_CPU[op.name]
    if op.name == "math.log" and ("math.log2", element_name(op.result)) in native:
        return logarithms.log_from_log2
    if op.name == "math.exp" and all(_ignores_subnormals(use.owner.operation) for use in op.result.uses):
        return exponentials.exp_without_subnormals
    return _LIBRARY[op.name]


def _ignores_subnormals(user: mlir.ir.Operation) -> bool:
    """As the sum in `1 / (1 + exp(-x))` does, or a rounding to float16."""
    if user.name == "arith.addf":
        return any(abs(constant_of(operand) or 0) > 2.0**-60 for operand in user.operands)
    return user.name == "arith.truncf" and element_name(user.result) == "f16"
