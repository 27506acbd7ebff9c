"""The table of micro-kernels, and how much of a dot's result one holds in registers."""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.backends.cpu.ops import RegisterBlock
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import beneath_views, whole
from hipsr_dsl.tile.ir import Op, Type, Value
from hipsr_dsl.tile.ops import LEFT, RIGHT, SOURCE

_MAX_ROWS = 8  # Enough to hide the latency. Rows read in place may share a set of an 8-way cache.
_FEWEST_WORDS = 4  # In a vector that a dot-product instruction takes.


class MicroKernel(NamedTuple):
    """A way to add products to vectors of sums. `emit.instructions` has the instruction for each name."""

    name: str
    accumulator: str
    left: str  # What the operand is converted to as it is packed. "u8" is a byte with no sign.
    right: str
    feature: str = ""
    vector_bytes: int = 0  # If it is for only one width.
    vendor: str = ""  # If it is a gain on only one maker's processors.

    @property
    def depth(self) -> int:
        """How many products one instruction adds to each sum."""
        return Type(self.accumulator).bits // Type(self.right).bits

    def is_for(self, target: CpuTarget) -> bool:
        is_there = self.feature in {"", *target.features} and self.vector_bytes in (0, target.vector_bytes)
        return is_there and target.model.startswith(self.vendor)

    def suits(self, dot: Op, target: CpuTarget) -> bool:
        depth, width = dot[RIGHT].shape[-2:]
        fills_words = self.depth == 1 or depth % self.depth == 0 and width >= _FEWEST_WORDS
        fits = _holds(self.right, dot[RIGHT]) and (_holds(self.left, dot[LEFT]) or self.needs_bias(dot))
        return self.is_for(target) and dot.result.type.element == self.accumulator and fills_words and fits

    def needs_bias(self, dot: Op) -> bool:
        """Whether the left operand is bytes of the other signedness, which moving them by 128 mends."""
        other = {"i8": "u8", "u8": "i8"}.get(self.left)
        return other is not None and _holds(other, dot[LEFT]) and not _holds(self.left, dot[LEFT])


MICROKERNELS = [  # The first that suits is taken.
    # It does the work of two multiply-adds. Zen 4 and 5 take as long over it as over one, and Intel as four.
    MicroKernel("vdpbf16ps", "f32", "bf16", "bf16", "avx512_bf16", 64, vendor="AuthenticAMD"),
    MicroKernel("fma", "f32", "f32", "f32"),
    MicroKernel("fma", "f64", "f64", "f64"),
    MicroKernel("vpdpbusd", "i32", "u8", "i8", "avx512_vnni", 64),
    MicroKernel("vpdpbusd", "i32", "u8", "i8", "avx_vnni", 32),
    MicroKernel("vpdpbusd-swapped", "i32", "i8", "u8", "avx512_vnni", 64),
    MicroKernel("vpdpbusd-swapped", "i32", "i8", "u8", "avx_vnni", 32),
    MicroKernel("sdot", "i32", "i8", "i8", "asimddp"),
    MicroKernel("udot", "i32", "u8", "u8", "asimddp"),
    MicroKernel("pairs", "i32", "i16", "i16", "avx2"),
    MicroKernel("multiply-add", "i32", "i32", "i32"),
]


def _holds(element: str, tile: Value) -> bool:
    """Whether every value that the tile can have is one of that type."""
    bits = Type(element).bits
    if tile.type.is_float:
        return element == tile.type.element or tile.type.bits < bits
    extension = beneath_views((tile, whole(tile.shape)))[0].made_by("arith.extsi", "arith.extui")
    needed = (extension[SOURCE] if extension else tile).type.bits
    if extension and extension.name == "arith.extui":
        return needed + (element[0] == "i") <= bits
    return element[0] == "i" and needed <= bits


def choose_block(result: Type, target: CpuTarget) -> RegisterBlock:
    """6 × 2 vectors with 16 registers and 6 × 4 with 32, adapted to a result that is narrow or short."""
    height, width = result.shape[-2:]
    lanes = min(target.vector_bytes // result.itemsize, 1 << (width - 1).bit_length())
    vectors = target.vector_registers // 8
    while height * vectors <= target.vector_registers // 4:
        vectors *= 2
    vectors = min(vectors, -(-width // lanes))
    spare = target.vector_registers - vectors - 2  # One row of B, and two elements of A, are also live.
    return RegisterBlock(max(1, min(height, spare // vectors, _MAX_ROWS)), vectors, lanes)
