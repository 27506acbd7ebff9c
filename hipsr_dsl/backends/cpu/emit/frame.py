"""The state of one kernel while its code is written: scalars, scratch, and the machine."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field

from hipsr_dsl.backends.cpu.emit import avx512
from hipsr_dsl.backends.cpu.emit.arithmetic import (
    TO_INTEGERS,
    divide,
    has_short_nans,
    round_with_masks,
    saturate,
)
from hipsr_dsl.backends.cpu.emit.bounds import Bounds
from hipsr_dsl.backends.cpu.emit.code import Code
from hipsr_dsl.backends.cpu.storage import panel_of, slot_bytes, stride
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import (
    element_constant,
    guard_division,
    llvm_element,
    lower_combiner,
    lower_elementwise,
)
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.ir import VALUE, Block, Op, Program, Value
from hipsr_dsl.tile.ops import AXIS, DIVISIONS


@dataclass
class Frame:
    code: Code
    target: CpuTarget
    options: Options
    program: Program
    scratch: llvm.Value
    non_temporal_bases: set[Value]
    grid: list[llvm.Value]
    repeats: llvm.Value  # Roughly how often the current block runs in the whole launch.
    dot_count: int
    scalars: MutableMapping[Value, llvm.Value]
    bounds: Bounds
    program_ids: list[llvm.Value] = field(default_factory=list)
    next_program_ids: list[llvm.Value] = field(default_factory=list)
    sinks: dict[Op, Callable[..., None]] = field(default_factory=dict)  # They take private sums' vectors.
    takes_turns: dict[Op, llvm.Value] = field(default_factory=dict)  # Whether a loop that can does.
    slots: dict[Value, llvm.Value] = field(default_factory=dict)  # The current one of each cached operand.
    whereabouts: dict[Value, llvm.Value] = field(default_factory=dict)  # Of operands that may be unpacked.

    @property
    def body(self) -> Block:
        return self.program.body

    def native_lanes(self, itemsize: int = 4) -> int:
        return self.target.vector_bytes // max(itemsize, 4)

    @contextlib.contextmanager
    def loops(
        self, shape: Sequence[int], axes: Iterable[int], stops: Mapping[int, llvm.Value] = {}
    ) -> Iterator[dict[int, llvm.Value]]:
        """Nested loops over some axes of a shape, or less far where `stops` says. Yields their counters."""
        with contextlib.ExitStack() as stack:
            yield {
                axis: stack.enter_context(self.code.count(0, stops.get(axis, shape[axis])))
                if shape[axis] > 1
                else llvm.i64(0)
                for axis in axes
            }

    def compute(self, op: Op, operands: Sequence[llvm.Value]) -> llvm.Value:
        """A constant, a query of the grid, or an elementwise op.

        Scalars stand for vectors with equal lanes, and give a scalar if all are.
        """
        if op.name == "constant":
            return element_constant(op.result.type.element, op[VALUE])
        if not operands:
            return (self.program_ids if op.name == "program_id" else self.grid)[op[AXIS]]
        if op.name in DIVISIONS:
            return guard_division(self.code, op.name, operands[0], operands[1], divide)
        lanes = max(operand.lanes for operand in operands)
        spread = [self.code.splat(operand, lanes) for operand in operands]
        if op.name in TO_INTEGERS and lanes > 1 and llvm.is_float(spread[0].type) and op.result.type.bits > 1:
            return saturate(self.code, op.name, spread[0], op.result.type.element)
        if op.name == "arith.truncf" and (op[0].type.element, op.result.type.element) == ("f32", "bf16"):
            return round_with_masks(self.code, spread[0], tests_nans=not has_short_nans(op[0]))
        if op.name in avx512.FUNCTIONS:  # For other targets, the math library has replaced these.
            return avx512.lower(self.code, op.name, spread[0])
        return lower_elementwise(self.code, op, spread, self.options.enable_fp_fusion)

    def combine(
        self, combiner: Block, left: Sequence[llvm.Value], right: Sequence[llvm.Value]
    ) -> list[llvm.Value]:
        """Apply the region of a reduction or a scan, lane by lane."""
        results = lower_combiner(combiner, [*left, *right], self.compute, self.scalars.__getitem__)
        return [self.code.splat(result, left[0].lanes) for result in results]

    def address(self, tile: Value, indices: Sequence[llvm.Value]) -> llvm.Value:
        code, panel, position = self.code, panel_of(tile), llvm.i64(0)
        start = code.offset(self.scratch, "i8", tile.type.buffer.offset)
        if tile in self.slots:
            start = code.offset(start, "i8", code.mul(self.slots[tile], slot_bytes(tile)))
        for axis, index in enumerate(indices):
            if panel and axis == len(indices) - 1:
                index = code.add(
                    code.mul(code.binary("udiv", index, panel), panel * (tile.shape[-2] - 1)), index
                )
            position = code.add(position, code.mul(index, stride(tile, axis)))
        return code.offset(start, held_as(tile), position)

    def read(self, tile: Value, indices: Sequence[llvm.Value], lanes: int = 1) -> llvm.Value:
        """Consecutive elements of a stored tile, along its inner axis."""
        held = self.code.load(
            llvm.vector_of(held_as(tile), lanes), self.address(tile, indices), tile.type.itemsize
        )
        return self.code.cast("trunc", held, llvm_element(tile.type.element))

    def write(
        self, tile: Value, indices: Sequence[llvm.Value], values: llvm.Value, mask: llvm.Value = llvm.TRUE
    ) -> None:
        code, panel = self.code, panel_of(tile)
        values = code.cast("zext", values, held_as(tile))
        piece = min(values.lanes, self.native_lanes(tile.type.itemsize), panel) if panel else values.lanes
        for first in range(0, values.lanes, piece):
            address = self.address(tile, [*indices[:-1], code.add(indices[-1], first)])
            part = code.shuffle(values, lanes := range(first, first + piece))
            if mask.known is None:  # As bytes even for bools: the lanes past the end may be another tile's.
                held = code.load(part.type, address, tile.type.itemsize)
                part = code.select(code.shuffle(code.splat(mask, values.lanes), lanes), part, held)
            code.store(part, address, tile.type.itemsize)


def held_as(tile: Value) -> str:
    """The type of a tile's elements in scratch."""
    return "i8" if tile.type.element == "i1" else llvm_element(tile.type.element)
