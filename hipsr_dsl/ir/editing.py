"""Small steps in building and rewriting IR, at the current insertion point and location."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from hipsr_dsl.ir import mlir


def create(
    name: str,
    operands: Iterable[mlir.ir.Value] = (),
    results: Iterable[mlir.ir.Type] = (),
    regions: int = 0,
    **attributes: Any,
) -> mlir.ir.Operation:
    return mlir.ir.Operation.create(
        name, list(results), list(operands), attributes, regions=regions
    ).operation


def value_of(
    name: str, operands: Iterable[mlir.ir.Value], type: mlir.ir.Type, **attributes: Any
) -> mlir.ir.Value:
    return create(name, operands, [type], **attributes).result


def index_attribute(number: int) -> mlir.ir.Attribute:
    return mlir.ir.IntegerAttr.get(mlir.ir.IndexType.get(), number)


def index_constant(number: int) -> mlir.ir.Value:
    return value_of("arith.constant", [], mlir.ir.IndexType.get(), value=index_attribute(number))


def arith(name: str, left: mlir.ir.Value, right: mlir.ir.Value) -> mlir.ir.Value:
    return value_of(f"arith.{name}", [left, right], left.type)


def mixed_lists(
    source: Sequence[mlir.ir.Value], **lists: Sequence[int | mlir.ir.Value]
) -> tuple[list[mlir.ir.Value], dict[str, mlir.ir.Attribute]]:
    """The operands and attributes of an op that takes offsets, sizes and strides, each static or not."""
    ir = mlir.ir
    operands, counts, attributes = list(source), [1] * len(source), {}
    for name, items in lists.items():
        values = [item for item in items if not isinstance(item, int)]
        operands += values
        counts.append(len(values))
        dynamic = ir.ShapedType.get_dynamic_size()
        attributes[f"static_{name}"] = ir.DenseI64ArrayAttr.get(
            [item if isinstance(item, int) else dynamic for item in items]
        )
    return operands, {**attributes, "operandSegmentSizes": ir.DenseI32ArrayAttr.get(counts)}


def read_mixed_lists(op: mlir.ir.Operation) -> list[list[int | mlir.ir.Value]]:
    """The offsets, sizes and strides of such an op."""
    dynamic = mlir.ir.ShapedType.get_dynamic_size()
    values = iter(op.operands[len(op.attributes["operandSegmentSizes"]) - 3 :])
    return [
        [next(values) if item == dynamic else item for item in op.attributes[f"static_{name}"]]
        for name in ("offsets", "sizes", "strides")
    ]


def new_block(
    op: mlir.ir.Operation, argument_types: Iterable[mlir.ir.Type] = (), region: int = 0
) -> mlir.ir.Block:
    types = list(argument_types)
    return mlir.ir.Block.create_at_start(op.regions[region], types, [op.location] * len(types))


@contextlib.contextmanager
def before(op: mlir.ir.Operation, location: mlir.ir.Location | None = None) -> Iterator[None]:
    """Build just before `op`, by default at its location."""
    with mlir.ir.InsertionPoint(op), location or op.location:
        yield


@contextlib.contextmanager
def inside(block: mlir.ir.Block) -> Iterator[mlir.ir.Block]:
    """Build at the end of `block`."""
    with mlir.ir.InsertionPoint(block):
        yield block


def ops_in(block: mlir.ir.Block, name: str = "") -> list[mlir.ir.Operation]:
    return [op for view in block.operations if (op := view.operation).name == name or not name]


def find_all(root: mlir.ir.Module | mlir.ir.Operation, name: str) -> list[mlir.ir.Operation]:
    return [op for op in mlir.walk(root.operation) if op.name == name]


def users_of(value: mlir.ir.Value) -> list[mlir.ir.Operation]:
    return [use.owner.operation for use in value.uses]


def is_unused(op: mlir.ir.Operation) -> bool:
    return not any(users_of(result) for result in op.results)


def ancestor_in(block: mlir.ir.Block, op: mlir.ir.Operation) -> mlir.ir.Operation | None:
    """The op of `block` that is `op` or holds it."""
    while op.parent is not None:
        if op.block == block:
            return op
        op = op.parent
    return None


def is_visible(value: mlir.ir.Value, op: mlir.ir.Operation) -> bool:
    """Whether `value` is defined before `op`, in its block or in one around it."""
    source = mlir.defining_op(value)
    user = ancestor_in(source.block if source else value.owner, op)
    return user is not None and (source is None or source.is_before_in_block(user))


def replace(op: mlir.ir.Operation, values: Iterable[mlir.ir.Value]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def move_body(
    source: mlir.ir.Block, target: mlir.ir.Block, arguments: Iterable[mlir.ir.Value]
) -> list[mlir.ir.Value]:
    """Append to `target` all the ops of `source` but its terminator. Returns what that yields."""
    for argument, value in zip(source.arguments, arguments, strict=True):
        argument.replace_all_uses_with(value)
    *ops, end = ops_in(source)
    for op in ops:
        target.append(op)
    return list(end.operands)
