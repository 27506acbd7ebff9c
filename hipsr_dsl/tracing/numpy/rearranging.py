"""NumPy's functions that copy elements to new places: padding, rolling, repeating, and triangles."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hipsr_dsl.tracing.errors import unsupported
from hipsr_dsl.tracing.numpy import prims
from hipsr_dsl.tracing.numpy.array import TracedArray, implements
from hipsr_dsl.tracing.numpy.creation import band
from hipsr_dsl.tracing.numpy.overlap import require_apart
from hipsr_dsl.tracing.numpy.prims import Value
from hipsr_dsl.tracing.numpy.ufuncs import traced
from hipsr_dsl.tracing.numpy.views import Diagonal


def _along(axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * axis, part)


def _picked(a: Any, axis: int, rearrange: Callable[[np.ndarray], np.ndarray]) -> Any:
    """NumPy itself says where the positions along an axis go."""
    return a[_along(axis, a.recorder.constant(rearrange(np.arange(a.shape[axis]))))]


@implements(np.asarray, np.asanyarray, np.ascontiguousarray)
def _asarray(a: Any, dtype: Any = None, order: Any = None, *, copy: bool | None = None) -> Any:
    """Where NumPy gives its argument back, `dispatch` does too."""
    if isinstance(a, list | tuple):
        a = _stacked(a)
    return TracedArray(prims.convert(a.value, a.dtype if dtype is None else dtype))


implements(np.array)(lambda object, dtype=None, *, copy=True, order=None: _asarray(object, dtype))


def _stacked(items: Any) -> Any:
    return np.stack([*map(_stacked, items)]) if isinstance(items, list | tuple) else items


@implements(np.roll)
def _roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return np.reshape(_roll(np.ravel(a), shift, 0), a.shape)
    for distance, each in np.broadcast(shift, axis):
        each = normalize_axis_index(each, a.ndim)
        if a.shape[each] and distance % a.shape[each]:
            cut = -int(math.fmod(distance, a.shape[each]))
            a = np.concatenate([a[_along(each, slice(cut, None))], a[_along(each, slice(cut))]], each)
    return TracedArray(a.value)


@implements(np.pad)
def _pad(array: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Any:
    if mode not in ("constant", "edge", "reflect", "symmetric", "wrap"):
        raise unsupported(f"np.pad with mode={mode!r}")
    widths, fills = (np.broadcast_to(each, (array.ndim, 2)) for each in (pad_width, constant_values))
    for axis, (before, after) in enumerate(widths.tolist()):
        if mode != "constant" and (before or after):
            array = _picked(array, axis, functools.partial(np.pad, pad_width=(before, after), mode=mode))
        elif before or after:
            sides = [
                _slab(array.value, axis, *pair) for pair in zip((before, after), fills[axis], strict=True)
            ]
            array = TracedArray(prims.concatenate([sides[0], array.value, sides[1]], axis))
    return TracedArray(array.value)


def _slab(like: Value, axis: int, thickness: int, fill: Any) -> Value:
    number = prims.number(like.recorder, np.asarray(fill).astype(like.dtype), like.dtype, fill == 0)
    return prims.full_like(number, like, {axis: thickness})


@implements(np.repeat)
def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    if type(repeats) is TracedArray:
        raise unsupported("np.repeat with counts that are an array's values")
    a, axis = (np.ravel(a), 0) if axis is None or not a.ndim else (a, normalize_axis_index(axis, a.ndim))
    return _picked(a, axis, lambda positions: np.repeat(positions, repeats))


@implements(np.tile)
def _tile(A: Any, reps: Any) -> Any:
    counts = [*map(operator.index, reps if np.iterable(reps) else [reps])]
    A = A[(*[None] * (len(counts) - A.ndim), ...)]
    for axis, count in zip(reversed(range(A.ndim)), reversed(counts), strict=False):
        if not 1 <= count <= 4:
            A = _picked(A, axis, functools.partial(np.tile, reps=count))
        elif count > 1:
            A = np.concatenate([A] * count, axis)
    return TracedArray(A.value)


def _triangle(relation: str, m: Any, k: int = 0) -> TracedArray:
    x = m.value if m.ndim > 1 else np.broadcast_to(m, m.shape * 2).value
    return TracedArray(prims.exact("where", band(relation, x, k), x, prims.number(x.recorder, 0, x.dtype)))


implements(np.triu)(functools.partial(_triangle, "greater_equal"))
implements(np.tril)(functools.partial(_triangle, "less_equal"))


@implements(np.diagonal)
def _diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    a = np.moveaxis(a, (axis1, axis2), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return (a if a.shape[-2] == a.shape[-1] else a[..., : min(a.shape[-2:]), : min(a.shape[-2:])]).view(
        Diagonal()
    )


@implements(np.fill_diagonal)
def _fill_diagonal(a: Any, val: Any, wrap: bool = False) -> None:
    if type(a) is not TracedArray:
        raise unsupported("np.fill_diagonal of an array that is not traced", "Pass it as an argument.")
    if math.prod(getattr(val, "shape", ())) > 1:
        require_apart(a.recorder, a, val, "np.fill_diagonal from an array")
    rows = np.arange(a.shape[0] if wrap else min(a.shape))
    columns = rows % (a.shape[1] + 1)  # A tall matrix starts again after a row that is left as it is.
    rows, columns = (each[columns < a.shape[1]] for each in (rows, columns))
    if np.ndim(val):  # It is repeated, or cut short.
        val = np.ravel(val)
        if not val.size:
            return
        val = val[np.arange(len(rows)) % val.size]
    a[a.recorder.constant(rows), *[a.recorder.constant(columns)] * (a.ndim - 1)] = val


@implements(np.diag)
def _diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return _diagonal(v, k)
    row = _pad(v, (max(k, 0), max(-k, 0)))
    square = np.broadcast_to(row, row.shape * 2).value
    return TracedArray(
        prims.exact("where", band("equal", square, k), square, prims.number(v.recorder, 0, v.dtype))
    )


@implements(np.trace)
def _trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    return np.sum(_diagonal(a, offset, axis1, axis2), -1, dtype)


@implements(np.column_stack)
def _column_stack(tup: Sequence[Any]) -> Any:
    return np.concatenate([each if np.ndim(each) > 1 else np.reshape(each, (-1, 1)) for each in tup], 1)


@implements(np.append)
def _append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return np.concatenate(
        [each if type(each) is TracedArray else np.asarray(each) for each in (arr, values)], axis
    )


@implements(np.meshgrid)
def _meshgrid(*xi: Any, indexing: str = "xy") -> Any:
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [np.ravel(each).value for each in traced(*xi)]
    spread = [
        prims.rearrange(line, [0 if at == axis else None for at in range(len(xi))])
        for line, axis in zip(lines, axes, strict=True)
    ]
    return tuple(TracedArray(functools.reduce(prims.expand, spread, each)) for each in spread)
