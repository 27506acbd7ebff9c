"""The rules that several ops share, in MLIR's words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.definition import Trait
from hipsr_dsl.ir.diagnostics import diagnostic, op_error
from hipsr_dsl.ir.types import is_tensor


def body_of(op: mlir.ir.Operation) -> mlir.ir.Block:
    return op.regions[0].blocks[0]


def terminator_of(op: mlir.ir.Operation) -> mlir.ir.Operation:
    return body_of(op).operations[-1].operation


@dataclass(frozen=True)
class SingleBlock(Trait):
    """The region is one block that ends in `terminator`, which custom syntax may leave out."""

    terminator: str
    optional: bool = False  # The region may have no block.

    def check_structure(self, op: mlir.ir.Operation) -> None:
        blocks = op.regions[0].blocks
        if len(blocks) > 1:
            raise op_error(op, "expects region #0 to have 0 or 1 blocks")
        if len(blocks) and not len(blocks[0].operations):
            raise op_error(op, "expects a non-empty block")

    def check(self, op: mlir.ir.Operation) -> None:
        if not self.optional and not len(op.regions[0].blocks):
            raise op_error(op, "region #0 ('body') failed to verify constraint: region with 1 blocks")

    def check_last(self, op: mlir.ir.Operation) -> None:
        if len(op.regions[0].blocks) and (found := terminator_of(op).name) != self.terminator:
            hint = f"in custom textual format, the absence of terminator implies '{self.terminator}'"
            message = f"expects regions to end with '{self.terminator}', found '{found}'"
            raise op_error(op, message, diagnostic("note", op, hint))


@dataclass(frozen=True)
class Terminator(Trait):
    parents: tuple[str, ...]

    def check_structure(self, op: mlir.ir.Operation) -> None:
        if op.parent.name not in self.parents:
            choice = "to be one of " * (len(self.parents) > 1)
            raise op_error(op, f"expects parent op {choice}'{', '.join(self.parents)}'")

    def check(self, op: mlir.ir.Operation) -> None:
        if op.block.operations[-1].operation != op:
            raise op_error(op, "must be the last operation in the parent block")


class RegionEdges(Trait):
    """The operands become the block's arguments, and what the block yields becomes the results."""

    def check_last(self, op: mlir.ir.Operation) -> None:
        end = terminator_of(op)
        _check_edge(op, op, "parent to Region #0", op.operands, body_of(op).arguments)
        _check_edge(op, end, f"Operation {end.name} to parent", end.operands, op.results)


def _check_edge(
    op: mlir.ir.Operation,
    source: mlir.ir.Operation,
    edge: str,
    given: Sequence[mlir.ir.Value],
    needed: Sequence[mlir.ir.Value],
) -> None:
    def fail(problem: str) -> Exception:
        note = diagnostic("note", source, "region branch point")
        return op_error(op, f"along control flow edge from {edge}: {problem}", note)

    if len(given) != len(needed):
        raise fail(
            f"region branch point has {len(given)} operands, but region successor needs {len(needed)} inputs"
        )
    for index, (value, successor) in enumerate(zip(given, needed, strict=True)):
        if value.type != successor.type:
            raise fail(
                f"successor operand type #{index} '{value.type}' should match "
                f"successor input type #{index} '{successor.type}'"
            )


class DestinationPassing(Trait):
    """The last operand is written. If it is a tensor, the result is its new value."""

    def check_last(self, op: mlir.ir.Operation) -> None:
        position = len(op.operands) - 1
        init = op.operands[position].type
        if len(op.results) != is_tensor(init):
            raise op_error(
                op,
                f"expected the number of tensor results ({len(op.results)}) to be equal to "
                f"the number of output tensors ({int(is_tensor(init))})",
            )
        if len(op.results) and op.result.type != init:
            raise op_error(
                op,
                f"expected type of operand #{position} ('{init}') to match "
                f"type of corresponding result ('{op.result.type}')",
            )


# No op in the region uses a value from outside it. The verifier checks this, as it sees every use anyway.
ISOLATED = Trait()
DESTINATION_PASSING = DestinationPassing()
REGION_EDGES = RegionEdges()
