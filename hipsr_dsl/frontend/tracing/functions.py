"""NumPy's array functions on traced arrays, with NumPy's names for their arguments."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from hipsr_dsl.frontend.tracing import value
from hipsr_dsl.frontend.tracing.array import IMPLEMENTATIONS, TracedArray
from hipsr_dsl.frontend.tracing.recorder import ShapeError, error, unsupported
from hipsr_dsl.frontend.tracing.ufuncs import accumulator_for, as_value, deliver, operands_of, result_type
from hipsr_dsl.frontend.tracing.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])

_BOOL = np.dtype(bool)


def _implements(*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


# Elementwise


@_implements(np.where)
def _where(condition: Any, x: Any, y: Any) -> TracedArray:
    recorder, operands = operands_of([condition, x, y])
    dtype = result_type(operands[1:])
    loop = _BOOL, dtype, dtype
    values = [as_value(recorder, operand, each) for operand, each in zip(operands, loop, strict=True)]
    return TracedArray(value.apply("where", values, dtype, loop))


@_implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if type(a) is TracedArray and a.dtype.kind in "iu":  # A Python integer may lie beyond the dtype.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    a = a if low is None else np.maximum(a, low)
    return deliver((a if high is None else np.minimum(a, high)).value, out)


@_implements(np.round, np.around)
def _round(a: TracedArray, decimals: int = 0, out: Any = None) -> TracedArray:
    if a.dtype.kind in "iu" and decimals >= 0:
        return deliver(a.value, out)
    scale = 10.0 ** abs(decimals)
    rounded = (
        np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale if decimals else np.rint(a)
    )
    return deliver(value.convert(rounded.value, a.dtype) if decimals else rounded.value, out)


@_implements(np.astype, "astype")
def _astype(x: TracedArray, dtype: Any, /, *, copy: bool = True) -> TracedArray:
    return x if not copy and x.dtype == dtype else TracedArray(value.convert(x.value, dtype))


@_implements(np.copy)
def _copy(a: TracedArray, order: str = "K") -> TracedArray:
    return TracedArray(a.value)


@_implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind") -> None:
    recorder, (_, source) = operands_of([dst, src])
    deliver(as_value(recorder, source, dst.dtype), dst, casting)


@_implements(np.full_like)
def _full_like(a: TracedArray, fill_value: Any, dtype: Any = None) -> TracedArray:
    recorder, (like, fill) = operands_of([a, fill_value])
    dtype = value.checked_dtype(a.dtype if dtype is None else dtype)
    return TracedArray(value.apply("copy", [as_value(recorder, fill, dtype), a.value], dtype))


IMPLEMENTATIONS[np.zeros_like] = IMPLEMENTATIONS[np.empty_like] = lambda a, dtype=None: _full_like(
    a, 0, dtype
)
IMPLEMENTATIONS[np.ones_like] = lambda a, dtype=None: _full_like(a, 1, dtype)
IMPLEMENTATIONS[np.shape] = operator.attrgetter("shape")
IMPLEMENTATIONS[np.ndim] = operator.attrgetter("ndim")
IMPLEMENTATIONS[np.size] = lambda a, axis=None: a.size if axis is None else a.shape[axis]
IMPLEMENTATIONS[np.result_type] = lambda *given: np.result_type(
    *(each.dtype if type(each) is TracedArray else each for each in given)
)


# Reductions


def _axes(x: Value, axis: Any) -> list[int]:
    rank = len(x.shape)
    if not rank and axis in (0, -1):  # NumPy lets a scalar be reduced along these.
        return []
    return list(range(rank)) if axis is None else sorted(normalize_axis_tuple(axis, rank))


def _reduce(kind: str, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    """In the accumulator's dtype."""
    if kind not in ("sum", "prod", "any", "all") and any(x.shape[axis] == 0 for axis in axes):
        raise error(f"the {kind} of no elements is not defined, and the shape is {x.shape}", kind=ShapeError)
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    result = value.convert(x, accumulator_for(x.dtype))
    for axis in reversed(axes):
        result = value.reduce(kind, result, axis)
    if keepdims:
        return value.rearrange(
            result, [kept.index(axis) if axis in kept else None for axis in range(len(x.shape))]
        )
    return result


def _total(
    kind: str, a: TracedArray, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    if dtype is None:
        dtype = (
            out.dtype
            if out is not None
            else {"b": np.int64, "i": np.int64, "u": np.uint64}.get(a.dtype.kind, a.dtype)
        )
    x = value.convert(a.value, dtype)
    return deliver(value.convert(_reduce(kind, x, _axes(x, axis), keepdims), dtype), out, "unsafe")


def _extreme(
    kind: str, a: TracedArray, axis: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    x = value.convert(a.value, _BOOL) if kind in ("any", "all") else a.value
    return deliver(value.convert(_reduce(kind, x, _axes(x, axis), keepdims), x.dtype), out, "unsafe")


def _position(
    kind: str, a: TracedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> TracedArray:
    if axis is not None and (a.ndim or axis not in (0, -1)):
        return deliver(_reduce(kind, a.value, [normalize_axis_index(axis, a.ndim)], keepdims), out)
    found = _reduce(kind, _ravel(a).value, [0], keepdims=False)
    return deliver(value.rearrange(found, [None] * a.ndim * keepdims), out)


for _implementation, _kinds in {
    _total: "sum prod",
    _extreme: "min max any all",
    _position: "argmin argmax",
}.items():
    for _kind in _kinds.split():
        IMPLEMENTATIONS[getattr(np, _kind)] = functools.partial(_implementation, _kind)
IMPLEMENTATIONS[np.amin], IMPLEMENTATIONS[np.amax] = IMPLEMENTATIONS[np.min], IMPLEMENTATIONS[np.max]


def _average(x: Value, axes: Sequence[int], keepdims: bool, ddof: float = 0) -> Value:
    total = _reduce("sum", x, axes, keepdims)
    count = max(math.prod(x.shape[axis] for axis in axes) - ddof, 0)
    is_static = all(x.static[axis] is not None for axis in axes)
    dtype = total.dtype if total.dtype.kind == "f" else np.dtype(np.float64)
    return value.apply(
        "divide", [total, value.number(x.recorder, count, dtype, is_static)], dtype, [dtype] * 2
    )


def _for_averaging(a: TracedArray, dtype: Any) -> Value:
    return value.convert(
        a.value, dtype if dtype is not None else np.float64 if a.dtype.kind in "biu" else a.dtype
    )


@_implements(np.mean)
def _mean(
    a: TracedArray, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    x = _for_averaging(a, dtype)
    return deliver(value.convert(_average(x, _axes(x, axis), keepdims), x.dtype), out, "unsafe")


def _spread(
    finish: str,
    a: TracedArray,
    axis: Any = None,
    dtype: Any = None,
    out: Any = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    correction: float = 0,
) -> TracedArray:
    x = _for_averaging(a, dtype)
    axes = _axes(x, axis)
    mean = _average(x, axes, keepdims=True)
    deviation = value.apply("subtract", [x, mean], mean.dtype, [mean.dtype] * 2)
    variance = _average(value.apply("square", [deviation], mean.dtype), axes, keepdims, ddof or correction)
    return deliver(value.apply(finish, [variance], x.dtype), out, "unsafe")


IMPLEMENTATIONS[np.var] = functools.partial(_spread, "copy")
IMPLEMENTATIONS[np.std] = functools.partial(_spread, "sqrt")


@_implements(np.linalg.norm)
def _norm(x: TracedArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord not in (None, 2 if len(_axes(x.value, axis)) == 1 else "fro"):
        raise unsupported(f"np.linalg.norm with ord={ord!r}", "Write it with np.abs and a reduction.")
    return np.sqrt(np.sum(np.square(TracedArray(_for_averaging(x, None))), axis, keepdims=keepdims))


@_implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if np.ndim(a) > 1 and np.ndim(b) > 2:
        raise unsupported("np.dot with a stack of matrices on the right", "Use @ for a batched product.")
    return (np.matmul if np.ndim(a) and np.ndim(b) else np.multiply)(a, b, out=out)


@_implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(np.ravel(a)[:, None], np.ravel(b), out=out)


# Moving elements


def _rearranged(a: TracedArray, axes: Sequence[int | None]) -> TracedArray:
    return TracedArray(value.rearrange(a.value, axes), view_of=a)


@_implements(np.transpose)
def _transpose(a: TracedArray, axes: Any = None) -> TracedArray:
    order = range(a.ndim)[::-1] if axes is None else normalize_axis_tuple(axes, a.ndim)
    if len(order) != a.ndim:
        raise error(f"the axes {axes} do not match the shape {a.shape}", kind=ShapeError)
    return _rearranged(a, order)


@_implements(np.swapaxes)
def _swapaxes(a: TracedArray, axis1: int, axis2: int) -> TracedArray:
    order = list(range(a.ndim))
    first, second = normalize_axis_index(axis1, a.ndim), normalize_axis_index(axis2, a.ndim)
    order[first], order[second] = second, first
    return _rearranged(a, order)


@_implements(np.moveaxis)
def _moveaxis(a: TracedArray, source: Any, destination: Any) -> TracedArray:
    moved = dict(
        zip(normalize_axis_tuple(destination, a.ndim), normalize_axis_tuple(source, a.ndim), strict=True)
    )
    others = (axis for axis in range(a.ndim) if axis not in moved.values())
    return _rearranged(a, [moved[axis] if axis in moved else next(others) for axis in range(a.ndim)])


@_implements(np.expand_dims)
def _expand_dims(a: TracedArray, axis: Any) -> TracedArray:
    rank = a.ndim + np.size(axis)
    added, others = normalize_axis_tuple(axis, rank), iter(range(a.ndim))
    return _rearranged(a, [None if each in added else next(others) for each in range(rank)])


@_implements(np.squeeze)
def _squeeze(a: TracedArray, axis: Any = None) -> TracedArray:
    dropped = [each for each in _axes(a.value, axis) if axis is not None or a.shape[each] == 1]
    if any(a.shape[each] != 1 for each in dropped):
        raise error(f"axis {axis} of the shape {a.shape} does not have size 1", kind=ShapeError)
    return _rearranged(a, [each for each in range(a.ndim) if each not in dropped])


@_implements(np.broadcast_to)
def _broadcast_to(array: TracedArray, shape: Any) -> TracedArray:
    return TracedArray(value.stretch(array.value, _sizes(shape)), view_of=array)


def _sizes(shape: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, shape if np.iterable(shape) else [shape]))


@_implements(np.reshape)
def _reshape(a: TracedArray, shape: Any, order: str = "C") -> TracedArray:
    if order != "C":
        raise unsupported(f"order={order!r}", "Transpose before and after.")
    asked = _sizes(shape)
    known = math.prod(size for size in asked if size != -1)
    sizes = tuple(a.size // known if size == -1 and known else size for size in asked)
    if asked.count(-1) > 1 or min(sizes, default=0) < 0 or math.prod(sizes) != a.size:
        raise error(f"an array of shape {a.shape} cannot be reshaped to {asked}", kind=ShapeError)
    return TracedArray(value.reshape(a.value, sizes, asked.index(-1) if -1 in asked else None), view_of=a)


@_implements(np.ravel)
def _ravel(a: TracedArray, order: str = "C") -> TracedArray:
    return _reshape(a, -1 if a.size else 0, order)


@_implements("getitem")
def _getitem(a: TracedArray, key: Any) -> TracedArray:
    parts = list(key) if isinstance(key, tuple) else [key]
    for part in parts:
        if isinstance(part, bool) or not (
            part is None or part is ... or isinstance(part, slice | int | np.integer)
        ):
            raise unsupported(
                "indexing with an array, a list or a mask", "Use slices, or np.where for a mask."
            )
    unnamed = a.ndim - sum(part is not None and part is not ... for part in parts)
    if unnamed < 0 or parts.count(...) > 1:
        raise IndexError(f"too many indices for an array of shape {a.shape}")
    at = parts.index(...) if ... in parts else len(parts)
    parts[at : at + 1] = [slice(None)] * unnamed
    slices: list[slice] = []
    axes: list[int | None] = []
    for part in parts:
        axis = len(slices)
        if part is None:
            axes.append(None)
        elif isinstance(part, slice):
            axes.append(axis)
            slices.append(part)
        elif -a.shape[axis] <= part < a.shape[axis]:
            slices.append(slice(int(part), int(part) + 1 or None))
        else:
            raise IndexError(f"index {part} is out of bounds for axis {axis} with size {a.shape[axis]}")
    return TracedArray(value.rearrange(value.take(a.value, slices), axes), view_of=a if axes else None)


@_implements(np.flip)
def _flip(m: TracedArray, axis: Any = None) -> TracedArray:
    flipped = _axes(m.value, axis)
    return m[tuple(slice(None, None, -1 if each in flipped else None) for each in range(m.ndim))]


@_implements(np.split)
def _split(ary: TracedArray, indices_or_sections: Any, axis: int = 0) -> list[TracedArray]:
    axis, cuts = normalize_axis_index(axis, ary.ndim), indices_or_sections
    if not np.iterable(cuts):
        if ary.shape[axis] % cuts:
            raise error(
                f"axis {axis} of the shape {ary.shape} does not split into {cuts} equal parts",
                kind=ShapeError,
            )
        cuts = [ary.shape[axis] // cuts * part for part in range(1, cuts)]
    bounds = zip([None, *cuts], [*cuts, None], strict=True)
    return [ary[(*[slice(None)] * axis, slice(start, stop))] for start, stop in bounds]


@_implements(np.concatenate)
def _concatenate(
    arrays: Sequence[Any], axis: int | None = 0, out: Any = None, *, dtype: Any = None
) -> TracedArray:
    if axis is None:
        arrays, axis = [np.ravel(each) for each in arrays], 0
    recorder, operands = operands_of(list(arrays))
    dtype = result_type(operands) if dtype is None else value.checked_dtype(dtype)
    parts = [value.convert(as_value(recorder, operand, dtype), dtype) for operand in operands]
    axis = normalize_axis_index(axis, len(parts[0].shape))
    if len({(len(part.shape), part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        shapes = " and ".join(str(part.shape) for part in parts)
        raise error(f"the shapes {shapes} cannot be joined along axis {axis}", kind=ShapeError)
    return deliver(value.concatenate(parts, axis), out)


@_implements(np.stack)
def _stack(arrays: Sequence[Any], axis: int = 0, out: Any = None, *, dtype: Any = None) -> TracedArray:
    return _concatenate([np.expand_dims(each, axis) for each in arrays], axis, out, dtype=dtype)


@_implements(np.hstack)
def _hstack(tup: Sequence[Any]) -> TracedArray:
    return _concatenate(tup, 1) if np.ndim(tup[0]) > 1 else _concatenate(tup, None)


@_implements(np.vstack)
def _vstack(tup: Sequence[Any]) -> TracedArray:
    return _concatenate([each if np.ndim(each) > 1 else np.reshape(each, (1, -1)) for each in tup])
