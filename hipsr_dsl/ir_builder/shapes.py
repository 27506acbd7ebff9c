"""Ops that move elements without changing them. They apply to pointers too."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir_builder.builder import Shape
from hipsr_dsl.ir_builder.python_floats import keeping_bits
from hipsr_dsl.ir_builder.values import Pointer, constant, describe, emit, static_int, tensor


def to_shape(sizes: Any) -> Shape:
    if not isinstance(sizes, tuple):
        sizes = (sizes,)
    shape = tuple(static_int(size, "a tile's size") for size in sizes)
    if any(size < 1 for size in shape):
        raise CompileError(f"a tile's sizes must be at least 1, but they are {list(shape)}")
    return shape


def to_axis(axis: Any, rank: int) -> int:
    axis = static_int(axis, "an axis")
    if not -rank <= axis < rank:
        if not rank:
            raise CompileError(f"there is no axis {axis} in a scalar")
        raise CompileError(
            f"there is no axis {axis} in a tile of rank {rank}", f"Its axes run from {-rank} to {rank - 1}."
        )
    return axis % rank


def with_size(shape: Shape, axis: int, *sizes: int) -> Shape:
    """`shape` with `sizes` in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def common_shape(first: Shape, second: Shape) -> Shape:
    if first == second or not second:
        return first
    pairs = list(itertools.zip_longest(reversed(first), reversed(second), fillvalue=1))
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise CompileError(
            f"the shapes {list(first)} and {list(second)} do not broadcast together",
            "From the last axis on, sizes must be equal or 1. Add an axis with x[:, None] or x[None, :].",
        )
    return tuple(max(pair) for pair in reversed(pairs))


def broadcast_together(*values: tensor) -> list[tensor]:
    shape: Shape = functools.reduce(common_shape, (value.shape for value in values), ())
    return [broadcast(value, shape) for value in values]


def broadcast(x: tensor, shape: Shape) -> tensor:
    if x.shape == shape:
        return x
    if common_shape(x.shape, shape) != shape:
        raise CompileError(f"{describe(x)} does not broadcast to the shape {list(shape)}")
    return _move("vector.broadcast", x, shape)


def reshape(x: tensor, shape: Shape) -> tensor:
    if x.shape == shape:
        return x
    if x.numel != math.prod(shape):
        raise CompileError(
            f"{describe(x)} has {x.numel} elements, but the shape {list(shape)} holds {math.prod(shape)}"
        )
    if not shape:
        return _move(
            "vector.extract", x, (), static_position=mlir.ir.DenseI64ArrayAttr.get([0] * len(x.shape))
        )
    return _move("vector.shape_cast" if x.shape else "vector.broadcast", x, shape)


def permute(x: tensor, order: Sequence[int]) -> tensor:
    if sorted(order) != list(range(len(x.shape))):
        raise CompileError(f"{list(order)} is not an ordering of the axes of {describe(x)}")
    shape = tuple(x.shape[axis] for axis in order)
    moved = [axis for axis in order if x.shape[axis] > 1]
    if moved == sorted(moved):
        return reshape(x, shape)
    return _move("vector.transpose", x, shape, permutation=mlir.ir.DenseI64ArrayAttr.get(list(order)))


def take_slice(x: tensor, offsets: Sequence[int], shape: Shape) -> tensor:
    if x.shape == shape:
        return x
    lists = {"offsets": offsets, "sizes": shape, "strides": [1] * len(shape)}
    attributes = {key: mlir.ir.Attribute.parse(str(list(items))) for key, items in lists.items()}
    return _move("vector.extract_strided_slice", x, shape, **attributes)


def gather(x: tensor, indices: tensor, axis: int) -> tensor:
    """`indices` must be int32 and within range."""
    return _move("tile.gather", x, indices.shape, indices, axis=axis)


def sort(keys: tensor, axis: int, count: int, descending: bool) -> tensor:
    """The first `count` along an axis, of int32 or int64 keys in order."""
    if keys.shape[axis] == 1:
        return keys
    shape, options = (
        with_size(keys.shape, axis, count),
        {"descending": mlir.ir.UnitAttr.get()} if descending else {},
    )
    return emit("tile.sort", [keys], keys.dtype, shape, axis=axis, **options)


def histogram(keys: tensor, bins: int) -> tensor:
    return emit("tile.histogram", [keys], dtypes.int32, (bins,))


def iota(size: int) -> tensor:
    return emit("vector.step", [], dtypes.int32, (size,)) if size > 1 else constant(0, dtypes.int32, (1,))


def positions(shape: Shape, axis: int, transform: Callable[[tensor], tensor] = lambda index: index) -> tensor:
    """Each element's index along `axis`. `transform` is applied before the index is broadcast."""
    line = transform(iota(shape[axis]))
    return broadcast(reshape(line, with_size((1,) * len(shape), axis, shape[axis])), shape)


def _move(name: str, x: tensor, shape: Shape, *more: tensor, **attributes: Any) -> tensor:
    if isinstance(x, Pointer):
        return x.at(_move(name, x.offsets, shape, *more, **attributes))
    return keeping_bits(lambda x: emit(name, [x, *more], x.dtype, shape, **attributes))(x)
