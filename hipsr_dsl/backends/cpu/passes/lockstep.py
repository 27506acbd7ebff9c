"""Lets neighbouring programs take turns in a loop that goes down the columns of a matrix.

A GPU runs such programs side by side, so together they read whole rows. One that runs alone reads a few lines
from each page. Here it is *suspended* after each turn of a few iterations: what the loop carries is saved,
and the next program has its turn. To resume, a program runs again from its start, and then restores that.
"""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.backends.cpu.nests import Nest, schedule_of
from hipsr_dsl.backends.cpu.ops import NEST, TURN
from hipsr_dsl.backends.cpu.storage import CACHE_LINE, slot_bytes
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import (
    Variation,
    inputs,
    is_index_arithmetic,
    loads_behind,
    long_axes,
    scalars_behind,
    whole,
)
from hipsr_dsl.tile.analysis.indices.affine import contiguous_axis
from hipsr_dsl.tile.analysis.indices.lanes import repetition
from hipsr_dsl.tile.analysis.memory import MemoryModel, effects_in
from hipsr_dsl.tile.analysis.slices import arithmetic_slice
from hipsr_dsl.tile.edges import first_values
from hipsr_dsl.tile.ir import Op, Program, Value
from hipsr_dsl.tile.ops import BASE, OFFSETS

GROUP = 32  # Programs that take turns.
_ROWS_A_TURN = 32  # About as many pages as the hardware follows.
_LONGEST_ROW_BYTES = 1024
_LARGEST_STATE_BYTES = 8192
_SMALLEST_TURN = 1024  # Elements. For less, resuming costs more than it saves.


class Columns(NamedTuple):
    """The load that reads the most in a loop, and how to find where it starts."""

    load: Op
    axis: int  # The contiguous one.
    in_loop: list[Value]  # The slice of its offsets within the loop,
    in_program: list[Value]  # and that of what enters the first iteration.


def take_turns(program: Program, target: CpuTarget) -> None:
    """Sets `turn`, on one loop at most."""
    memory = MemoryModel(program)
    for loop in program.body.walk("for") if not memory.observes else ():
        is_plain = not loop.blocks[0].walk("for", "while", "cpu.microkernel")
        if not (is_plain and _can_run_again(loop, memory) and (columns := columns_of(loop, program))):
            continue
        turn = _iterations_a_turn(columns)
        work = turn * max((each.type.size for op in loop.blocks[0].ops for each in op.results), default=0)
        is_cheap = work >= max(_SMALLEST_TURN, 2 * _stored_before(loop, program))
        if is_cheap and state_bytes(loop) <= _LARGEST_STATE_BYTES:
            loop[TURN] = turn
            return


def _iterations_a_turn(columns: Columns) -> int:
    offsets = columns.load[OFFSETS]
    (across,) = set(long_axes(offsets.shape)) - {columns.axis}
    rows_in_memory = -(-offsets.shape[across] // repetition((offsets, whole(offsets.shape)), across))
    return max(_ROWS_A_TURN // rows_in_memory, 1)


def columns_of(loop: Op, program: Program) -> Columns | None:
    body = loop.blocks[0]
    reads = loads_behind(each for op in body.ops if NEST in op for each in inputs(op))
    loads = (load for load, point in reads if point == whole(load.result.shape))
    if not (load := max(loads, key=lambda op: op.result.type.nbytes, default=None)):
        return None
    tile, offsets = load.result.type, (load[OFFSETS], whole(load.result.shape))
    if len(long_axes(tile.shape)) != 2 or (axis := contiguous_axis(load[OFFSETS])) is None:
        return None
    by_row = Variation(set(long_axes(tile.shape)) - {axis})
    is_narrow = tile.shape[axis] * tile.itemsize <= _LONGEST_ROW_BYTES
    if not (is_narrow and is_index_arithmetic(offsets) and by_row(*offsets)):
        return None
    if (in_loop := arithmetic_slice(scalars_behind([offsets]), body)) is None:
        return None
    entering = (first_values(loop).get(x, x) for x in in_loop if not (x.op and x.block is body))
    in_program = arithmetic_slice(entering, program.body)
    return Columns(load, axis, in_loop, in_program) if in_program else None


def state_bytes(loop: Op) -> int:
    """Of one suspended program: a word for the index and for each scalar, and then the tiles."""
    words = -(-8 * (1 + len(loop.results)) // CACHE_LINE) * CACHE_LINE
    return words + sum(slot_bytes(each) for each in loop.results if each.shape)


def _before(loop: Op) -> list[Op]:
    """The ops that may run before it starts."""
    ops = []
    for op in (loop, *loop.block.ancestors()):
        ops += op.block.ops[: op.block.ops.index(op)]
    return ops


def _stored_before(loop: Op, program: Program) -> int:
    earlier, steps = set(_before(loop)), (step for each in schedule_of(program).values() for step in each)
    nests = (step for step in steps if isinstance(step, Nest) and step.ops[0] in earlier)
    return sum(nest.ops[0][0].type.size for nest in nests)


def _can_run_again(loop: Op, memory: MemoryModel) -> bool:
    """Up to the loop's end, a program must only read, and only what no program writes."""
    earlier = _before(loop)
    if any(op.is_loop for op in loop.block.ancestors()):
        return False
    if any(each.is_loop or each.name == "cpu.microkernel" for op in earlier for each in op.walk()):
        return False
    effects = (each for op in (*earlier, loop) for each in effects_in(op))
    return all(each.name == "load" and not memory.may_be_written(each[BASE]) for each in effects)
