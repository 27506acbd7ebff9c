"""Tests at run time that a dot of bf16s meets no subnormal, which `vdpbf16ps` would take for zero."""

from __future__ import annotations

import math

from hipsr_dsl.backends.cpu.emit.dot_operands import Operand, each_iteration
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import Element, inputs
from hipsr_dsl.tile.ir import Op

_EXPONENT_BIAS, _FRACTION_BITS = 127, 7
# If two bf16s' biased exponents add up to this, their product is a multiple of 2**-126, the least normal.
_LEAST_EXPONENTS = 2 * (_EXPONENT_BIAS + _FRACTION_BITS) - 126


def meets_no_subnormal(frame: Frame, dot: Op, batch: list[llvm.Value], iterations: llvm.Value) -> llvm.Value:
    """No factor is one, and every product, and so every sum, is a multiple of the least normal."""
    code = frame.code
    left, right = (_least_exponent(frame, operand, batch, iterations) for operand in inputs(dot)[:2])
    are_normal = code.compare("sgt", code.minimum(left, right), 0)
    return code.binary("and", are_normal, code.compare("sge", code.add(left, right), _LEAST_EXPONENTS))


def _least_exponent(
    frame: Frame, operand: Element, batch: list[llvm.Value], iterations: llvm.Value
) -> llvm.Value:
    """Of the bf16s that are not zero, with its bias. It is one too low for a power of two."""
    code, (*_, height, width), itemsize = frame.code, operand[0].shape, operand[0].type.itemsize
    lanes = math.gcd(width, frame.target.vector_bytes // itemsize)
    least = code.variable(llvm.constant(llvm.vector_of("i16", lanes * itemsize // 2), -1))
    with each_iteration(frame, iterations) as iteration, code.count(0, width, lanes) as column:
        strip = Operand.at(iteration, operand, [*batch, llvm.i64(0), column])
        with code.count(0, height) as row:
            bits = code.bitcast(strip.load(code, row, 0, lanes), least.type)
            # Doubling drops the sign, and subtracting one makes zero the greatest.
            least.set(code.intrinsic("umin", least.get(), code.sub(code.add(bits, bits), 1)))
    doubled = code.call_pure(f"llvm.vector.reduce.umin.{llvm.mangle(least.type)}", "i16", least.get())
    return code.binary("lshr", doubled, _FRACTION_BITS + 1)
