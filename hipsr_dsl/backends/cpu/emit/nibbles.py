"""Four-bit weights as floats. One permutation of AVX-512 does the work of `float((x & 15) - 8)`."""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.core.integers import wrap
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.ir import Op, Value
from hipsr_dsl.tile.ops import LEFT, RIGHT, SOURCE

_CODES = 16  # And so many lanes in a register.


class Nibbles(NamedTuple):
    words: Value  # Only the low four bits of each count.
    table: list[float]


def find_nibbles(conversion: Op, target: CpuTarget, lanes: int) -> Nibbles | None:
    codes, bias = conversion[SOURCE], 0
    is_full_width = "avx512f" in target.features and lanes % _CODES == 0
    if not is_full_width or (codes.type.element, conversion.result.type.element) != ("i32", "f32"):
        return None
    if (move := codes.made_by("arith.addi", "arith.subi")) and (amount := move[RIGHT].constant) is not None:
        codes, bias = move[LEFT], int(amount if move.name == "arith.addi" else -amount)
    if not (masking := codes.made_by("arith.andi")) or masking[RIGHT].constant != _CODES - 1:
        return None
    return Nibbles(masking[LEFT], [float(wrap(code + bias, 32, signed=True)) for code in range(_CODES)])


def look_up(code: llvm.Function, table: list[float], words: llvm.Value) -> llvm.Value:
    floats = llvm.constant_vector("float", table)
    registers = (code.shuffle(words, range(first, first + _CODES)) for first in range(0, words.lanes, _CODES))
    name = "llvm.x86.avx512.permvar.sf.512"
    return code.concatenate([code.call_pure(name, floats.type, floats, each) for each in registers])
