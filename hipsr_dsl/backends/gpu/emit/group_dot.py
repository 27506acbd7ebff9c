"""Emits the dots that groups of four waves do together, straight from LDS."""

from __future__ import annotations

from hipsr_dsl.backends.gpu.emit.emitter import Emitter
from hipsr_dsl.backends.gpu.emit.moves import Window, byte_offset
from hipsr_dsl.backends.gpu.layout.linear import axis_stride, span
from hipsr_dsl.backends.gpu.ops import IN_FLIGHT, PANELS, PLAN, layout_of
from hipsr_dsl.backends.gpu.vendor import LdsMatrix, Products, Values
from hipsr_dsl.backends.llvm.elementwise import is_all_zeros
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import ADDEND, SOURCE


def emit_group_mma(emitter: Emitter, op: Op) -> None:
    """One instruction takes a step along k, for 64 rows and all of the group's columns."""
    plan, (_, width), depth = op[PLAN], op.result.shape, op[0].shape[1]
    columns = [bit for bit in plan.d.layout.register_bits if bit < width and bit not in plan.d.elements]
    elements = span([*plan.d.elements, *columns])
    blocks, steps = plan.d.layout.registers(without=elements[-1]), range(0, depth, plan.instruction.mnk[2])
    left = [[_fragment(emitter, op, 0, block // width, step) for step in steps] for block in blocks]
    right = [_fragment(emitter, op, 1, 0, step) for step in steps]
    totals = [[emitter.tiles[op[ADDEND]][block | at] for at in elements] for block in blocks]
    adds = not is_all_zeros(op[ADDEND])
    sums = emitter.vendor.start_products(Products(plan.instruction, left, right, totals, adds))
    registers = [block | at for block in blocks for at in elements]
    finished = emitter.vendor.wait_products(sums, unfinished=int(op[IN_FLIGHT]))
    emitter.define(op.result, dict(zip(registers, finished, strict=True)))


def emit_wait_mma(emitter: Emitter, op: Op) -> None:
    registers, tile = layout_of(op.result).registers(), emitter.tiles[op[SOURCE]]
    finished = emitter.vendor.wait_products([tile[at] for at in registers], unfinished=0)
    emitter.define(op.result, dict(zip(registers, finished, strict=True)))


def _fragment(emitter: Emitter, op: Op, side: int, row: int, k: int) -> LdsMatrix | Values:
    operand, part = op[side], op[PLAN].parts[side]
    first = row * axis_stride(operand.shape, side) + k * axis_stride(operand.shape, 1 - side)
    if not (panels := op[PANELS][side]):
        return [emitter.tiles[operand][first | at] for at in span(part.elements)]
    of_group = part.layout._replace(waves=(0, 0, *part.layout.waves[2:]))
    return LdsMatrix(Window(emitter, operand, of_group).wave_pointer(0), byte_offset(operand, first), panels)
