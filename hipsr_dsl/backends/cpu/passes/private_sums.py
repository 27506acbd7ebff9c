"""Lets each thread gather atomic updates in memory of its own, and apply them to the tensors later.

A *sum* here is any update whose order does not matter: an addition, a maximum, a minimum or a bitwise op.
Gathering only delays them. No program can tell, if none uses their results, reads those tensors or observes
the others. Nor can anything outside the launch, if no other release could overtake them.
"""

from __future__ import annotations

from hipsr_dsl.backends.cpu.ops import PRIVATE
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.memory import MemoryModel, is_access, releases
from hipsr_dsl.tile.ir import Op, Program, Value
from hipsr_dsl.tile.ops import BASE, UPDATE

PRIVATE_BYTES = 8 << 20  # For each thread. With larger allocations than that, updates are only queued.
QUEUED_UPDATES = 4096  # None of a tile's updates is applied before it has made this many.
QUEUE_ROOM = QUEUED_UPDATES + 64  # The vector that fills it may go beyond.
QUEUE_BYTES = QUEUE_ROOM * 24  # A value takes up to 8 bytes, and a run of its own 16.
_MOST_TENSORS = 8


def privatise_sums(program: Program, target: CpuTarget) -> None:
    memory, ops = MemoryModel(program), program.body.walk()
    kinds: dict[Value, set[tuple[str, str] | None]] = {}
    for op in filter(is_access, ops):
        kinds.setdefault(op[BASE], set()).add(_kind_of_sum(op))
    bases = {
        base
        for base in kinds.keys() & program.tensors.keys()
        if len(near := set().union(*(kinds[x] for x in kinds if memory.may_alias(base, x)))) == 1
        and None not in near
    }
    private = {op for op in ops if is_access(op) and op[BASE] in bases}
    may_be_overtaken = any(releases(op) for op in ops if op not in private)
    if memory.observes or may_be_overtaken or len(bases) > _MOST_TENSORS:
        return
    for op in private:
        op[PRIVATE] = True


def private_sums_of(program: Program) -> dict[Value, Op]:
    """One update for each tensor, in the order of the last to each."""
    sums = [op for op in program.body.walk("atomic_rmw") if op[PRIVATE]]
    return dict(reversed({op[BASE]: op for op in reversed(sums)}.items()))


def _kind_of_sum(op: Op) -> tuple[str, str] | None:
    """Updates commute if they are of one kind."""
    is_sum = op.name == "atomic_rmw" and op[UPDATE] != "xchg" and not op.result.users
    return (op[UPDATE], op.result.type.element) if is_sum else None
