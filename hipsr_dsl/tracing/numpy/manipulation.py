"""NumPy's indexing and array manipulation routines, on traced arrays.

NumPy has accepted the arguments by now, so only what depends on the full sizes is checked.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hipsr_dsl.tracing.errors import TraceValueError, error, unsupported
from hipsr_dsl.tracing.numpy import prims
from hipsr_dsl.tracing.numpy.array import TracedArray, implements
from hipsr_dsl.tracing.numpy.overlap import require_apart
from hipsr_dsl.tracing.numpy.prims import Value
from hipsr_dsl.tracing.numpy.ufuncs import as_value, operands_of, result_type, write_out
from hipsr_dsl.tracing.numpy.views import Broadcast, Rearrange, Reshape, is_row_major


def axes_of(x: Value, axis: Any) -> list[int]:
    rank = len(x.shape)
    if not rank and axis in (0, -1):  # NumPy lets a scalar be reduced along these.
        return []
    return list(range(rank)) if axis is None else sorted(normalize_axis_tuple(axis, rank))


def _rearranged(a: TracedArray, axes: Sequence[int | None]) -> TracedArray:
    return a.view() if [*axes] == [*range(a.ndim)] else a.view(Rearrange(tuple(axes)))


@implements(np.transpose)
def _transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    return _rearranged(a, range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim))


@implements(np.swapaxes)
def _swapaxes(a: TracedArray, axis1: int, axis2: int) -> TracedArray:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return _rearranged(a, order)


@implements(np.moveaxis)
def _moveaxis(a: TracedArray, source: Any, destination: Any) -> TracedArray:
    moved = dict(zip(*(normalize_axis_tuple(each, a.ndim) for each in (destination, source)), strict=True))
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _rearranged(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@implements(np.expand_dims)
def _expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    rank = a.ndim + np.size(axis)
    added, others = normalize_axis_tuple(axis, rank), iter(range(a.ndim))
    return _rearranged(a, [None if each in added else next(others) for each in range(rank)])


@implements(np.squeeze)
def _squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    dropped = [each for each in axes_of(a.value, axis) if axis is not None or a.shape[each] == 1]
    return _rearranged(a, [each for each in range(a.ndim) if each not in dropped])


@implements(np.broadcast_to)
def _broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    return array.view(Broadcast(_sizes(shape)))


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))


@implements(np.reshape)
def _reshape(a: TracedArray, shape: Any, order: str = "C") -> TracedArray:
    if order != "C":
        raise unsupported(f"order={order!r}", "Transpose before and after.")
    asked = _sizes(shape)
    free_axis = next((axis for axis, size in enumerate(asked) if size < 0), None)
    known = math.prod(size for size in asked if size >= 0)
    return a.view(Reshape(tuple(a.size // known if size < 0 else size for size in asked), free_axis))


@implements(np.ravel)
def _ravel(a: TracedArray, order: str = "C") -> TracedArray:
    return _reshape(a if is_row_major(a.shape, a.strides) else TracedArray(a.value), -1, order)


@implements(np.flip)
def _flip(m: TracedArray, axis: Any = None) -> TracedArray:
    flipped = axes_of(m.value, axis)
    return m[tuple(slice(None, None, -1 if each in flipped else None) for each in range(m.ndim))]


@implements(np.split)
def _split(ary: TracedArray, indices_or_sections: Any, axis: int = 0) -> list[TracedArray]:
    axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
    if not np.ndim(cuts):
        cuts = [ary.shape[axis] // cuts * part for part in range(1, cuts)]
    bounds = zip([None, *cuts], [*cuts, None], strict=True)
    return [ary[(*[slice(None)] * axis, slice(start, stop))] for start, stop in bounds]


@implements(np.concatenate)
def _concatenate(
    arrays: Sequence[Any], axis: int | None = 0, out: Any = None, *, dtype: Any = None
) -> TracedArray:
    if axis is None:
        arrays, axis = [np.ravel(each) for each in arrays], 0
    recorder, operands = operands_of(list(arrays))
    dtype = result_type(operands) if dtype is None else prims.checked_dtype(dtype)
    parts = [prims.convert(as_value(recorder, operand, dtype), dtype) for operand in operands]
    axis = normalize_axis_index(axis, len(parts[0].shape))
    if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise error(f"the shapes {shapes} cannot be joined along axis {axis}", kind=TraceValueError)
    if out is not None:  # NumPy copies one after another.
        starts = itertools.accumulate(part.shape[axis] for part in parts)
        for start, array in zip(starts, arrays[1:], strict=False):
            require_apart(recorder, out[(*[slice(None)] * axis, slice(start))], array, "joining an array")
    return write_out(prims.concatenate(parts, axis), out)


@implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, out: Any = None, *, dtype: Any = None) -> TracedArray:
    return _concatenate([np.expand_dims(each, axis) for each in arrays], axis, out, dtype=dtype)


@implements(np.hstack)
def _hstack(tup: Sequence[Any]) -> TracedArray:
    return _concatenate(tup, 1) if np.ndim(tup[0]) > 1 else _concatenate(tup, None)


@implements(np.vstack)
def _vstack(tup: Sequence[Any]) -> TracedArray:
    return _concatenate([each if np.ndim(each) > 1 else np.reshape(each, (1, -1)) for each in tup])


@implements(np.matrix_transpose)
def _matrix_transpose(x: TracedArray, /) -> TracedArray:
    return _swapaxes(x, -1, -2)
