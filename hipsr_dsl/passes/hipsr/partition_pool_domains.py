"""Moves a function's ops into pool domains. A new domain starts where a shape needs computed values."""

from __future__ import annotations

from collections.abc import Iterator

from hipsr_dsl.ir import mlir, ops
from hipsr_dsl.ir.diagnostics import Report, diagnostic, error, ignore
from hipsr_dsl.ir.editing import ancestor_in, before, find_all, inside, new_block, ops_in, users_of
from hipsr_dsl.ir.traits import body_of
from hipsr_dsl.passes.hipsr.add_context_arg import takes_context

_NAME = "hipsr-partition-pool-domains"


def partition_pool_domains(
    module: mlir.ir.Module, *, report: Report = ignore, emit_analysis_report: bool = False
) -> None:
    for function in find_all(module, "func.func"):
        blocks = len(function.regions[0].blocks)
        if not blocks:
            continue
        if blocks > 1:
            raise error(function, f"{_NAME} only supports single-block functions")
        if not takes_context(function):
            raise error(function, f"{_NAME} requires function argument zero to be !hipsr.context")
        partition = _Partition(body_of(function))
        if emit_analysis_report:
            partition.report(function, report)
        partition.build()


def _uses_in(op: mlir.ir.Operation) -> Iterator[tuple[mlir.ir.Operation, int, mlir.ir.Value]]:
    """The operands of `op`, then those of the ops in its regions."""
    for user in (op, *mlir.walk(op)):
        for position, value in enumerate(user.operands):
            yield user, position, value


class _Partition:
    def __init__(self, block: mlir.ir.Block) -> None:
        self.block = block
        *self.ops, self.terminator = ops_in(block)
        self.domain_of: dict[mlir.ir.Operation, int] = {}
        for op in self.ops:
            sources = [mlir.defining_op(value) for _, _, value in _uses_in(op)]
            depths = [self.domain_of[source] for source in sources if source in self.domain_of]
            self.domain_of[op] = max(depths) + ops.is_barrier(op) if depths else 0
        count = max(self.domain_of.values(), default=-1) + 1
        self.members = [[op for op in self.ops if self.domain_of[op] == number] for number in range(count)]
        self.results = [
            [result for op in members for result in op.results if self.escapes(result, number)]
            for number, members in enumerate(self.members)
        ]

    def escapes(self, value: mlir.ir.Value, number: int) -> bool:
        return any(self.domain_of.get(ancestor_in(self.block, user)) != number for user in users_of(value))

    def report(self, function: mlir.ir.Operation, report: Report) -> None:
        position = {op: index for index, op in enumerate(self.ops)}
        assignments = ",".join(f"{position[op]}->{number}" for op, number in self.domain_of.items())
        report(diagnostic("remark", function, f"{_NAME}: operation domains [{assignments}]"))
        for number, (members, results) in enumerate(zip(self.members, self.results, strict=True)):
            names = ",".join(f"{position[op]}={op.name}" for op in members)
            values = ",".join(f"{position[value.owner.operation]}#{value.result_number}" for value in results)
            report(
                diagnostic("remark", members[0], f"{_NAME}: domain {number} ops [{names}] results [{values}]")
            )

    def build(self) -> None:
        """A domain uses only the results of those with lower numbers, so they go in that order."""
        for number, (members, results) in enumerate(zip(self.members, self.results, strict=True)):
            with before(self.terminator, members[0].location):
                self.build_domain(number, members, results)

    def build_domain(
        self, number: int, members: list[mlir.ir.Operation], results: list[mlir.ir.Value]
    ) -> None:
        own = {result for op in members for result in op.results}  # An op's hash changes with its operands.

        def is_outside(value: mlir.ir.Value) -> bool:
            source = mlir.defining_op(value)
            return (source.block if source else value.owner) == self.block and value not in own

        uses = [use for op in members for use in _uses_in(op) if is_outside(use[2])]
        operands = list(dict.fromkeys([self.block.arguments[0], *(value for _, _, value in uses)]))
        domain = ops.POOL_DOMAIN.build(operands, results=[value.type for value in results], domain_id=number)
        body = new_block(domain, [value.type for value in operands])
        arguments = dict(zip(operands, body.arguments, strict=True))
        for user, position, value in uses:
            user.operands[position] = arguments[value]
        for op in members:
            body.append(op)
        for value, result in zip(results, domain.results, strict=True):
            for user, position in [(use.owner.operation, use.operand_number) for use in value.uses]:
                if ancestor_in(body, user) is None:
                    user.operands[position] = result
        with inside(body):
            ops.POOL_DOMAIN_YIELD.build(results)
