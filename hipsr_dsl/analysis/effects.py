"""Which memory accesses of a kernel must keep their order."""

from __future__ import annotations

from collections.abc import Iterator

from hipsr_dsl.ir.program import Op, Program, Value
from hipsr_dsl.signature import TensorSpec

WRITES = frozenset({"store", "atomic_rmw", "atomic_cas"})
ACCESSES = WRITES | {"load"}


def accesses_in(op: Op) -> Iterator[Op]:
    """The op itself if it touches memory, and every access nested in it."""
    if op.name in ACCESSES:
        yield op
    for block in op.blocks:
        yield from (nested for nested in block.walk() if nested.name in ACCESSES)


def _is_the_hosts(base: Value) -> bool:
    """The log, or memory whose address is read from it. No argument overlaps those."""
    if base.op and base.op.name == "view" and (load := base.op.operands[0].op) and load.name == "load":
        base = load.operands[0]
    return base.op is not None and base.op.name == "log"


class Aliasing:
    def __init__(self, program: Program) -> None:
        self._overlaps = {
            argument.value: argument.spec.overlaps
            for argument in program.arguments
            if isinstance(argument.spec, TensorSpec)
        }
        self._written = {op.operands[0] for op in program.body.walk() if op.name in WRITES}

    def may_alias(self, first: Value, second: Value) -> bool:
        """Whether two bases can reach the same memory. One that is no argument can reach any."""
        if _is_the_hosts(first) or _is_the_hosts(second):
            return _is_the_hosts(first) and _is_the_hosts(second)
        if first is second or first not in self._overlaps or second not in self._overlaps:
            return True
        return self._overlaps[first] and self._overlaps[second]

    def may_be_written(self, base: Value) -> bool:
        """Whether anything in the kernel can change the memory that `base` reaches."""
        return any(self.may_alias(base, written) for written in self._written)

    def conflict(self, first: Op, second: Op) -> bool:
        """Whether swapping two accesses could change a result."""
        writes = first.name in WRITES or second.name in WRITES
        return writes and self.may_alias(first.operands[0], second.operands[0])
