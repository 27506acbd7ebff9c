"""Computes a backward slice out of its place: early, or for the next iteration or the next program."""

from __future__ import annotations

import dataclasses
from collections import ChainMap

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.edges import first_values, next_values
from hipsr_dsl.tile.ir import Block, Op, Value
from hipsr_dsl.tile.ops import STEP, STOP


def replay(frame: Frame, scalars: list[Value], body: Block) -> Frame:
    """A frame that has the slice's values, even those that this iteration of `body` has yet to reach."""
    return _replay(frame, scalars, body, {})


def replay_next(frame: Frame, scalars: list[Value], body: Block) -> Frame:
    if not (loop := body.parent):
        return _replay(dataclasses.replace(frame, program_ids=frame.next_program_ids), scalars, body, {})
    now, index = replay(frame, scalars, body).scalars, body.arguments[0]
    changed = {carried: now[value] for carried, value in next_values(loop).items() if carried in scalars}
    changed[index] = frame.code.add(now[index], now[loop[STEP]])
    return _replay(frame, scalars, body, changed, may_load=has_next(frame, body))


def replay_first(frame: Frame, scalars: list[Value], loop: Op) -> Frame:
    """For the first iteration of a loop that has yet to start."""
    changed = {x: frame.scalars[first] for x, first in first_values(loop).items() if x in scalars}
    return _replay(frame, scalars, loop.blocks[0], changed)


def has_next(frame: Frame, body: Block) -> llvm.Value:
    """After the last program comes the first."""
    if not (loop := body.parent):
        return llvm.TRUE
    index, stop, step = (frame.scalars[each] for each in (body.arguments[0], loop[STOP], loop[STEP]))
    return frame.code.compare("ugt", frame.code.sub(stop, index), step)


def _replay(
    frame: Frame,
    scalars: list[Value],
    body: Block,
    changed: dict[Value, llvm.Value],
    may_load: llvm.Value = llvm.TRUE,
) -> Frame:
    frame = dataclasses.replace(frame, scalars=ChainMap(changed, frame.scalars))
    for value in scalars:
        if value.op and value.block.is_within(body):
            operands = [frame.scalars[each] for each in value.op.operands]
            if value.op.name == "load":
                base, offset, mask, other = operands
                address = frame.code.offset(base, other.type, offset)
                changed[value] = memory.load(frame, address, frame.code.binary("and", mask, may_load), other)
            else:
                changed[value] = frame.compute(value.op, operands)
    return frame
