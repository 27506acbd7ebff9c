"""Builders for the ops of MLIR's `shape` dialect."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.editing import create, index_attribute, inside, new_block, value_of
from hipsr_dsl.ir.types import shape_type


def _size_type() -> mlir.ir.Type:
    return mlir.ir.Type.parse("!shape.size")


def shape(name: str, *operands: mlir.ir.Value) -> mlir.ir.Value:
    """An op that gives a shape, such as `shape_of`, `from_extents`, `broadcast` or `concat`."""
    return value_of(f"shape.{name}", operands, shape_type())


def witness(name: str, *operands: mlir.ir.Value) -> mlir.ir.Value:
    return value_of(f"shape.{name}", operands, mlir.ir.Type.parse("!shape.witness"))


def size(number: int) -> mlir.ir.Value:
    return value_of("shape.const_size", [], _size_type(), value=index_attribute(number))


def extent(of: mlir.ir.Value, axis: int) -> mlir.ir.Value:
    return value_of("shape.get_extent", [of, size(axis)], _size_type())


def extent_as_index(of: mlir.ir.Value, axis: int) -> mlir.ir.Value:
    return value_of("shape.size_to_index", [extent(of, axis)], mlir.ir.IndexType.get())


def head(of: mlir.ir.Value, count: int) -> mlir.ir.Value:
    return create("shape.split_at", [of, size(count)], [shape_type()] * 2).results[0]


def assuming(proof: mlir.ir.Value, build: Callable[[], mlir.ir.Value]) -> Sequence[mlir.ir.Value]:
    op = create("shape.assuming", [proof], [shape_type()], regions=1)
    with inside(new_block(op)):
        create("shape.assuming_yield", [build()])
    return op.results
