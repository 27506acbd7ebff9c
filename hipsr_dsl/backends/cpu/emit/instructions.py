"""The instruction of each micro-kernel. Narrow factors come in 32-bit words, one word to each sum."""

from __future__ import annotations

import functools
from collections.abc import Callable

from hipsr_dsl.backends.llvm import builder as llvm

Instruction = Callable[[llvm.Function, llvm.Value, llvm.Value, llvm.Value], llvm.Value]  # Left, right, sums.


def _factors(code: llvm.Function, element: str, *words: llvm.Value) -> list[llvm.Value]:
    return [code.bitcast(x, llvm.vector_of(element, x.lanes * 32 // llvm.bits_of(element))) for x in words]


def _add_pairs(code: llvm.Function, left: llvm.Value, right: llvm.Value, sums: llvm.Value) -> llvm.Value:
    """LLVM makes this `vpmaddwd` and a sum, or `vpdpwssd`."""
    products = code.mul(*(code.cast("sext", each, "i32") for each in _factors(code, "i16", left, right)))
    even, odd = (code.shuffle(products, range(first, products.lanes, 2)) for first in (0, 1))
    sums = code.add(code.add(even, odd), sums)
    # Integer sums may be reordered, and LLVM would do so until they no longer fit in registers.
    return code.effect(sums.type, f'call {sums.type} asm sideeffect "", "=v,0"({sums})')


def _vpdpbusd(code: llvm.Function, unsigned: llvm.Value, signed: llvm.Value, sums: llvm.Value) -> llvm.Value:
    name = f"llvm.x86.avx512.vpdpbusd.{sums.lanes * 32}"  # Despite the name, AVX-VNNI's too.
    return code.call_pure(name, sums.type, sums, *_factors(code, "i8", unsigned, signed))


def _vdpbf16ps(code: llvm.Function, left: llvm.Value, right: llvm.Value, sums: llvm.Value) -> llvm.Value:
    name = f"llvm.x86.avx512bf16.dpbf16ps.{sums.lanes * 32}"
    return code.call_pure(name, sums.type, sums, *_factors(code, "bfloat", left, right))


def _neon(
    name: str, code: llvm.Function, left: llvm.Value, right: llvm.Value, sums: llvm.Value
) -> llvm.Value:
    name = f"llvm.aarch64.neon.{name}.v4i32.v16i8"
    return code.call_pure(name, sums.type, sums, *_factors(code, "i8", left, right))


def _add_bfloat_pairs(
    code: llvm.Function, left: llvm.Value, right: llvm.Value, sums: llvm.Value
) -> llvm.Value:
    """What `vdpbf16ps` computes, in the same order, but with subnormals kept."""
    for opcode, operand in [("and", 0xFFFF0000), ("shl", 16)]:
        halves = (code.bitcast(code.binary(opcode, each, operand), sums.type) for each in (left, right))
        sums = code.intrinsic("fma", *halves, sums)
    return sums


INSTRUCTIONS: dict[str, Instruction] = {
    "fma": lambda code, left, right, sums: code.intrinsic("fmuladd", left, right, sums),
    "multiply-add": lambda code, left, right, sums: code.add(code.mul(left, right), sums),
    "pairs": _add_pairs,
    "vpdpbusd": _vpdpbusd,
    "vpdpbusd-swapped": lambda code, left, right, sums: _vpdpbusd(code, right, left, sums),
    "vdpbf16ps": _vdpbf16ps,
    "sdot": functools.partial(_neon, "sdot"),
    "udot": functools.partial(_neon, "udot"),
}
FALLBACKS: dict[str, Instruction] = {"vdpbf16ps": _add_bfloat_pairs}  # For those that flush subnormals.
