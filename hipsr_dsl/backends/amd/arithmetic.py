"""Elementwise ops that AMD GPUs have better ways to do than LLVM's own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hipsr_dsl.backends.gpu.code import Code
from hipsr_dsl.backends.llvm.builder import Value, constant
from hipsr_dsl.ir.program import Op, Program

NATIVE_MATH = {(f"math.{name}", "f32") for name in ("exp", "exp2", "log2", "rsqrt")}
_PACKED = frozenset({"arith.addf", "arith.subf", "arith.mulf", "math.fma", "math.exp"})
_SMALLEST_NORMAL = 2.0**-126


class Arithmetic:
    def __init__(self, code: Code, program: Program, family: str) -> None:
        self._code, self._family = code, family
        # Beside a dot of 16-bit floats, the last bits and the subnormal results of exponentials are noise.
        self._is_coarse = any(
            op.name == "dot" and op.operands[0].type.bits <= 16 for op in program.body.walk()
        )

    def works_in_pairs(self, op: Op) -> bool:
        element = op.result.type.element
        if op.name == "arith.truncf":
            return self._family == "cdna4" and op.operands[0].type.element == "f32"
        return op.name in _PACKED and (
            element == "f16" or (element == "f32" and self._family.startswith("cdna"))
        )

    def lower(self, op: Op, operands: Sequence[Value]) -> Value | None:
        code, x = self._code, operands[0]
        match op.name, op.operands[0].type.element, op.result.type.element:
            case "math.exp", _, _:
                return self._exp(x)
            case "math.exp2", _, _:
                return self._instruction("exp2", x) if self._is_coarse else code.intrinsic("exp2", x)
            case "math.log2", _, _:
                return code.intrinsic("log2", x)
            case "math.rsqrt", _, _:
                return self._rsqrt(x)
            case "arith.truncf", "f32", "bf16" if self._family == "cdna4":
                return code.cast("bitcast", code.cast("fptrunc", x, "bfloat"), "i16")
            case "arith.fptosi", "f32", "i8" | "i16":
                return self._to_narrow_integer(x, op.result.type.bits)
        return None

    def _instruction(self, name: str, x: Value) -> Value:
        """The bare instruction: within 1 ulp, with subnormals taken as zero."""
        code = self._code
        return code.pack(
            [code.call(f"llvm.amdgcn.{name}.f32", "float", lane) for lane in code.split(x, "float")]
        )

    def _times(self, x: Value, factor: Value | float) -> Value:
        return self._code.binary("fmul", x, factor if isinstance(factor, Value) else constant(x.type, factor))

    def _clamped(self, x: Value, low: float, high: float) -> Value:
        """NaN gives `low`."""
        code, bounds = self._code, (constant("float", low), constant("float", high))
        return code.pack(
            [code.call("llvm.amdgcn.fmed3.f32", "float", lane, *bounds) for lane in code.split(x, "float")]
        )

    def _exp(self, x: Value) -> Value:
        """exp(x / 2) squared, which is right for subnormal results, times what rounding x log2(e) lost."""
        code = self._code
        power = self._times(x, math.log2(math.e) / 2)
        root = self._instruction("exp2", power)
        if self._is_coarse:
            return self._times(root, root)
        lost = code.intrinsic("fma", power, constant(x.type, -2 * math.log(2)), x)
        factor = self._clamped(code.binary("fadd", lost, constant(x.type, 1.0)), 0.5, 2.0)
        return self._times(self._times(root, factor), root)

    def _rsqrt(self, x: Value) -> Value:
        code = self._code
        is_tiny = code.compare("olt", x, constant("float", _SMALLEST_NORMAL))
        scale = code.select(is_tiny, constant("float", 2.0**12), constant("float", 1.0))
        return self._times(self._instruction("rsq", self._times(x, self._times(scale, scale))), scale)

    def _to_narrow_integer(self, x: Value, bits: int) -> Value:
        """Saturates with no comparison: each sign is clamped apart, and NaN gives 0 on both sides."""
        code, limit = self._code, 2.0 ** (bits - 1)
        above, below = (
            self._clamped(x, 0.0, limit - 1),
            self._clamped(code.emit(x.type, f"fneg {x}"), 0.0, limit),
        )
        return code.cast("trunc", code.cast("fptosi", code.binary("fsub", above, below), "i32"), f"i{bits}")
