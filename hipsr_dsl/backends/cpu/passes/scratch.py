"""Lays stored tiles out in a thread's scratch memory, reusing the space of those that are dead."""

from __future__ import annotations

import itertools
import sys

from hipsr_dsl.backends.cpu.dot.packing_cache import cached_operands
from hipsr_dsl.backends.cpu.nests import Nest, schedule_of
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES, TURN, Scratch
from hipsr_dsl.backends.cpu.passes.lockstep import GROUP, state_bytes
from hipsr_dsl.backends.cpu.passes.private_sums import PRIVATE_BYTES, QUEUE_BYTES, private_sums_of
from hipsr_dsl.backends.cpu.storage import SLACK, Owners, slots_of, total_bytes
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.errors import OutOfResources
from hipsr_dsl.tile.analysis.elements import inputs, is_stored, reach
from hipsr_dsl.tile.analysis.liveness import Arena, LiveRange, find_live_ranges
from hipsr_dsl.tile.ir import Op, Program, Value

MAX_SCRATCH_BYTES = 1 << 29


def allocate_scratch(program: Program, target: CpuTarget) -> None:
    """Gives each stored tile's type a buffer, unless only its own nest reads it, from registers."""
    owners, arena, offsets = Owners(program), Arena(), {}
    for owner, live in _live_ranges(program, owners).items():
        if live.first < live.last or not owner.made_by(*COMPUTING_COPIES):
            offsets[owner] = arena.place(live, total_bytes(owner))
    for tile in program.values():
        if owners[tile] in offsets:
            tile.type = tile.type._replace(buffer=Scratch(offsets[owners[tile]]))
    if arena.size + SLACK > MAX_SCRATCH_BYTES:
        largest = max((tile.op for tile in offsets if tile.op), key=lambda op: op.results[0].type.size)
        raise largest.error(
            f"the tiles of {program.name} need {arena.size + SLACK:,} bytes of scratch on each thread, "
            f"and the limit is {MAX_SCRATCH_BYTES:,}",
            "Use smaller tiles, or fewer at a time.",
            OutOfResources,
        )


def states_start(program: Program) -> int:
    """After the tiles come the states of suspended programs, and then private sums."""
    ends = (tile.type.buffer.offset + total_bytes(tile) for tile in program.values() if tile.type.buffer)
    return max(ends, default=0) + SLACK


def sums_start(program: Program) -> int:
    return states_start(program) + GROUP * sum(state_bytes(op) for op in program.body.walk("for") if op[TURN])


def scratch_bytes(program: Program) -> int:
    return sums_start(program) + (QUEUE_BYTES + PRIVATE_BYTES) * bool(private_sums_of(program))


def _live_ranges(program: Program, owners: Owners) -> dict[Value, LiveRange]:
    """A nest is one step. A kept operand lives from one program to the next."""
    touched: dict[Op, list[Value]] = {}
    for step in itertools.chain(*schedule_of(program).values()):
        op, reads = (step.ops[0], step.reads) if isinstance(step, Nest) else (step, reach(inputs(step)))
        values = [*(value for value, _ in reads), *step.results, *cached_operands(op)]
        touched[op] = [owners[value] for value in values if is_stored(value)]
    ranges = find_live_ranges(program.body, lambda op: touched.get(op, ()))
    kept = {tile: LiveRange(0, sys.maxsize) for tile in ranges if slots_of(tile).kept}
    return kept | ranges | kept
