"""The set operations of MLIR's `sparse_tensor` dialect, which our build of MLIR does not register."""

from __future__ import annotations

from collections.abc import Sequence

from hipsr_dsl.ir import mlir, types
from hipsr_dsl.ir.definition import Group, OpDefinition
from hipsr_dsl.ir.diagnostics import op_error

YIELD_NAME = "sparse_tensor.yield"
# For each op, its regions in order, with the operands that each one takes.
REGIONS: dict[str, dict[str, tuple[int, ...]]] = {
    "sparse_tensor.binary": {"overlap": (0, 1), "left": (0,), "right": (1,)},
    "sparse_tensor.unary": {"present": (0,), "absent": ()},
    "sparse_tensor.reduce": {"reduce": (0, 1)},
}


def blocks_of(op: mlir.ir.Operation) -> dict[str, mlir.ir.Block]:
    """The regions that are not empty."""
    named = zip(REGIONS[op.name], op.regions, strict=True)
    return {name: region.blocks[0] for name, region in named if len(region.blocks)}


def _check_regions(op: mlir.ir.Operation) -> None:
    for (name, taken), region in zip(REGIONS[op.name].items(), op.regions, strict=True):
        if len(region.blocks) > 1:
            raise op_error(op, f"{name} region must have at most one block")
        if len(region.blocks):
            _check_region(op, name, region.blocks[0], [op.operands[position].type for position in taken])
    for position, (side, ordinal) in enumerate((("left", "first"), ("right", "second"))):
        is_identity = (
            op.name == BINARY.name and f"{side}_identity" in op.attributes and side not in blocks_of(op)
        )
        if is_identity and op.operands[position].type != op.result.type:
            raise op_error(
                op, f"{side}=identity requires {ordinal} argument to have the same type as the output"
            )


def _check_region(
    op: mlir.ir.Operation, name: str, block: mlir.ir.Block, expected: Sequence[mlir.ir.Type]
) -> None:
    if len(block.arguments) != len(expected):
        raise op_error(op, f"{name} region must have exactly {len(expected)} arguments")
    for number, (argument, type) in enumerate(zip(block.arguments, expected, strict=True), start=1):
        if argument.type != type:
            raise op_error(op, f"{name} region argument {number} type mismatch")
    if not len(block.operations) or (end := block.operations[-1].operation).name != YIELD_NAME:
        raise op_error(op, f"{name} region must end with {YIELD_NAME}")
    if [operand.type for operand in end.operands] != [op.result.type]:
        raise op_error(op, f"{name} region yield type mismatch")


def _check_yield(op: mlir.ir.Operation) -> None:
    if op.parent.name not in REGIONS:
        raise op_error(op, "expected parent op to be sparse_tensor binary or unary, or reduce")
    if op.block.operations[-1].operation != op:
        raise op_error(op, "must be the last operation in the parent block")


def _set_operation(name: str, *operands: str) -> OpDefinition:
    groups = tuple(Group(operand, types.ANY) for operand in operands)
    return OpDefinition(
        name, groups, Group("output", types.ANY), regions=len(REGIONS[name]), rule=_check_regions
    )


BINARY = _set_operation("sparse_tensor.binary", "x", "y")
UNARY = _set_operation("sparse_tensor.unary", "x")
REDUCE = _set_operation("sparse_tensor.reduce", "x", "y", "identity")
YIELD = OpDefinition(YIELD_NAME, (Group("values", types.ANY, "many"),), rule=_check_yield)

SPARSE_OPS = {each.name: each for each in (BINARY, UNARY, REDUCE, YIELD)}
