"""Subscripts of tiles: new axes, and slices and indices that are known at compile time."""

from __future__ import annotations

from typing import Any

from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir_builder import shapes
from hipsr_dsl.ir_builder.arithmetic import add, multiply
from hipsr_dsl.ir_builder.values import Pointer, describe, static, static_int, tensor


def subscript(x: tensor, key: Any) -> tensor:
    items = _one_item_an_axis(x, key if isinstance(key, tuple) else (key,))
    indexed = [item for item in items if item is not None]
    picks = [_picked(item, size) for item, size in zip(indexed, x.shape, strict=True)]
    sizes = iter(len(pick) for pick in picks)
    every_size = [1 if item is None else next(sizes) for item in items]
    for axis, pick in enumerate(picks):
        if pick.step != 1:
            x, picks[axis] = take(x, axis, pick), range(len(pick))
    x = shapes.take_slice(x, [pick.start for pick in picks], tuple(map(len, picks)))
    kept = (size for size, item in zip(every_size, items, strict=True) if isinstance(item, slice | None))
    return shapes.reshape(x, tuple(kept))


def take(x: tensor, axis: int, pick: range) -> tensor:
    shape = shapes.with_size(x.shape, axis, len(pick))
    return shapes.gather(
        x, shapes.positions(shape, axis, lambda i: add(multiply(i, pick.step), pick.start)), axis
    )


def _one_item_an_axis(x: tensor, items: tuple[Any, ...]) -> list[Any]:
    missing = len(x.shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 and not x.shape and all(item is None or item == slice(None) for item in items):
        return [item for item in items if item is None]  # Triton lets `scalar[:, None]` pass.
    if missing < 0:
        fix = "Read memory with tl.load(pointer + offsets)." if isinstance(x, Pointer) else ""
        raise CompileError(f"too many indices for {describe(x)}", fix)
    gap = next((index for index, item in enumerate(items) if item is Ellipsis), len(items))
    return [*items[:gap], *[slice(None)] * missing, *items[gap + 1 :]]


def _picked(item: Any, size: int) -> range:
    if isinstance(item, slice):
        bounds = (item.start, item.stop, item.step)
        pick = range(size)[slice(*(b if b is None else static_int(b, "a slice's bound") for b in bounds))]
        if not pick:
            raise CompileError(f"this slice takes nothing from an axis of size {size}")
        return pick
    if isinstance(static(item), tensor):
        raise CompileError(
            f"a tile's index must be known at compile time, but this is {describe(item)}",
            "Use tl.gather for run-time indices, or tl.where for a mask.",
        )
    index = static_int(item, "an index")
    if not -size <= index < size:
        raise CompileError(f"index {index} is outside an axis of size {size}")
    return range(index % size, index % size + 1)
