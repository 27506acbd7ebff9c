"""NumPy's elementwise functions and reductions on traced arrays, with NumPy's names for their arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hipsr_dsl.tracing.errors import unsupported
from hipsr_dsl.tracing.numpy import indexing, prims
from hipsr_dsl.tracing.numpy.array import Function, TracedArray, implements
from hipsr_dsl.tracing.numpy.manipulation import axes_of
from hipsr_dsl.tracing.numpy.overlap import require_apart
from hipsr_dsl.tracing.numpy.prims import Value
from hipsr_dsl.tracing.numpy.ufuncs import accumulator_for, as_value, operands_of, result_type, write_out
from hipsr_dsl.tracing.numpy.views import Broadcast, Part

_BOOL = np.dtype(bool)


# Elementwise


@implements(np.nonzero)
def _nonzero(a: TracedArray) -> tuple[TracedArray, ...]:
    return tuple(
        map(a.recorder.constant, a.recorder.now(prims.convert(a.value, _BOOL), "np.nonzero").nonzero())
    )


implements(np.flatnonzero)(lambda a: _nonzero(np.ravel(a))[0])


@implements(np.real)
def _real(val: TracedArray) -> TracedArray:
    return val.view(Part(0)) if val.dtype.kind == "c" else val


@implements(np.imag)
def _imag(val: TracedArray) -> TracedArray:
    return val.view(Part(1)) if val.dtype.kind == "c" else _full_like(val, 0).view(Broadcast(val.shape))


implements(np.angle)(lambda z: np.arctan2(_imag(z), _real(z)))


@implements(np.where)
def _where(condition: Any, *choices: Any) -> Any:
    if not choices:
        return _nonzero(condition)
    x, y = choices
    recorder, operands = operands_of([condition, x, y])
    dtype = result_type(operands[1:])
    loop = _BOOL, dtype, dtype
    values = [as_value(recorder, operand, each) for operand, each in zip(operands, loop, strict=True)]
    return TracedArray(prims.apply("where", values, dtype, loop))


@implements(np.clip)
def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    if type(a) is TracedArray and a.dtype.kind in "iu":  # A Python integer may lie beyond the dtype.
        low = None if type(low) is int and low <= np.iinfo(a.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(a.dtype).max else high
    bounds = {np.maximum: low, np.minimum: high}
    recorder, operands = operands_of([each for each in (a, low, high, out) if each is not None])
    dtype = result_type(operands[: len(operands) - (out is not None)])
    a = TracedArray(prims.convert(as_value(recorder, operands[0], dtype), dtype))
    for limit, bound in bounds.items():
        a = a if bound is None else limit(a, bound)
    return write_out(a.value, out)


@implements(np.round, np.around)
def _round(a: Any, decimals: int = 0, out: Any = None) -> TracedArray:
    if a.dtype.kind in "iu" and decimals >= 0:
        return write_out(a.value, out)
    scale = 10.0 ** abs(decimals)
    there, back = (np.multiply, np.divide) if decimals > 0 else (np.divide, np.multiply)
    rounded: Any = back(np.rint(there(a, scale)), scale) if decimals else np.rint(a)
    return write_out(prims.convert(rounded.value, a.dtype) if decimals else rounded.value, out)


@implements(np.astype, "astype")
def _astype(x: TracedArray, dtype: Any, /, *, copy: bool = True) -> TracedArray:
    return TracedArray(prims.convert(x.value, dtype))


@implements(np.copy)
def _copy(a: TracedArray, order: str = "K") -> TracedArray:
    return TracedArray(a.value)


@implements(np.copyto)
def _copyto(dst: Any, src: Any, casting: str = "same_kind") -> None:
    if type(dst) is not TracedArray:
        write_out(src.value, dst, "unsafe")  # NumPy has accepted `casting`.
    else:
        indexing.assign(dst, TracedArray(src.value) if type(src) is TracedArray else src)


@implements(np.full_like)
def _full_like(a: TracedArray, fill_value: Any, dtype: Any = None) -> TracedArray:
    recorder, (like, fill) = operands_of([a, fill_value])
    dtype = prims.checked_dtype(a.dtype if dtype is None else dtype)
    return TracedArray(prims.apply("copy", [as_value(recorder, fill, dtype), a.value], dtype))


implements(np.zeros_like, np.empty_like)(lambda a, dtype=None: _full_like(a, 0, dtype))
implements(np.ones_like)(lambda a, dtype=None: _full_like(a, 1, dtype))


# Reductions


def _implements_each(*functions: Any) -> Callable[[Function], Function]:
    """The implementation first gets the name of the one that was called."""

    def register(implementation: Function) -> Function:
        for function in functions:
            kind = function.__name__.replace("am", "m")  # `amax` is `max`.
            implements(function)(functools.partial(implementation, kind))
        return implementation

    return register


def _reduce(kind: str, x: Value, axes: Sequence[int], keepdims: bool) -> Value:
    """In the accumulator's dtype."""
    kept = [axis for axis in range(len(x.shape)) if axis not in axes]
    result = prims.convert(x, accumulator_for(x.dtype))
    for axis in reversed(axes):
        if kind.endswith(("min", "max")) and not x.shape[axis] > 0:  # It may vary in a loop.
            raise ValueError(f"{kind} of no elements")
        result = prims.reduce(kind, result, axis)
    spread = [kept.index(axis) if axis in kept else None for axis in range(len(x.shape))]
    return prims.rearrange(result, spread) if keepdims else result


@_implements_each(np.sum, np.prod)
def _total(
    kind: str, a: TracedArray, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    if dtype is None:
        dtype = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(a.dtype.kind, a.dtype)
        dtype = dtype if out is None or not np.can_cast(a.dtype, out.dtype) else out.dtype
    x = prims.convert(a.value, dtype)
    return write_out(prims.convert(_reduce(kind, x, axes_of(x, axis), keepdims), dtype), out)


@_implements_each(np.min, np.max, np.amin, np.amax, np.any, np.all)
def _extreme(
    kind: str, a: TracedArray, axis: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    x = prims.convert(a.value, _BOOL) if kind in ("any", "all") else a.value
    return write_out(prims.convert(_reduce(kind, x, axes_of(x, axis), keepdims), x.dtype), out)


@_implements_each(np.argmin, np.argmax)
def _position(
    kind: str, a: TracedArray, axis: Any = None, out: Any = None, *, keepdims: bool = False
) -> TracedArray:
    require_apart(a.recorder, out, a, f"np.{kind} of an array")
    if axis is not None and (a.ndim or axis not in (0, -1)):
        return write_out(_reduce(kind, a.value, [normalize_axis_index(axis, a.ndim)], keepdims), out)
    found = _reduce(kind, prims.reshape(a.value, (a.size,), 0), [0], keepdims=False)
    return write_out(prims.rearrange(found, [None] * a.ndim * keepdims), out)


def _average(x: Value, axes: Sequence[int], keepdims: bool, ddof: float = 0) -> Value:
    total = _reduce("sum", x, axes, keepdims)
    count = math.prod(x.shape[axis] for axis in axes)
    is_static = all(x.static[axis] is not None for axis in axes)
    dtype = total.dtype if total.dtype.kind in "fc" else np.dtype(np.float64)
    if not (is_static or ddof):
        divisor = functools.reduce(
            functools.partial(prims.exact, "multiply"), [prims.size_of(x, axis) for axis in axes]
        )
    else:
        x.recorder.has_used_sizes |= not is_static
        divisor = prims.number(x.recorder, max(count - ddof, 0), dtype, is_static)
    return prims.apply("divide", [total, divisor], dtype, [dtype] * 2)


def _for_averaging(a: TracedArray, dtype: Any) -> Value:
    default = np.float64 if a.dtype.kind in "biu" else a.dtype
    return prims.convert(a.value, default if dtype is None else dtype)


@implements(np.mean)
def _mean(
    a: TracedArray, axis: Any = None, dtype: Any = None, out: Any = None, keepdims: bool = False
) -> TracedArray:
    x = _for_averaging(a, dtype)
    return write_out(prims.convert(_average(x, axes_of(x, axis), keepdims), x.dtype), out)


@_implements_each(np.var, np.std)
def _spread(
    kind: str,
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
    if x.dtype.kind in "biu":
        raise unsupported(f"a variance in {x.dtype}", "Ask for a float.")
    axes = axes_of(x, axis)
    mean = _average(x, axes, keepdims=True)
    deviation = prims.apply("subtract", [x, mean], mean.dtype, [mean.dtype] * 2)
    if x.dtype.kind == "c":
        x = deviation = prims.apply("absolute", [deviation], np.finfo(x.dtype).dtype)
    variance = _average(
        prims.apply("square", [deviation], deviation.dtype), axes, keepdims, ddof or correction
    )
    return write_out(prims.apply("sqrt" if kind == "std" else "copy", [variance], x.dtype), out)


@implements(np.linalg.norm)
def _norm(x: TracedArray, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord in (1, np.inf) and len(axes_of(x.value, axis)) == 1 and x.size:
        return (np.sum if ord == 1 else np.max)(
            np.absolute(TracedArray(_for_averaging(x, None))), axis, keepdims=keepdims
        )
    if ord not in (None, 2 if len(axes_of(x.value, axis)) == 1 else "fro"):
        raise unsupported(f"np.linalg.norm with ord={ord!r}", "Write it with np.abs and a reduction.")
    sizes: Any = TracedArray(_for_averaging(x, None))
    return np.sqrt(
        np.sum(np.square(np.absolute(sizes) if x.dtype.kind == "c" else sizes), axis, keepdims=keepdims)
    )


@implements(np.dot)
def _dot(a: Any, b: Any, out: Any = None) -> Any:
    if np.ndim(a) > 1 and np.ndim(b) > 2:
        return write_out(np.tensordot(a, b, (-1, -2)).value, out)
    return (np.matmul if np.ndim(a) and np.ndim(b) else np.multiply)(a, b, out=out)


@implements(np.outer)
def _outer(a: Any, b: Any, out: Any = None) -> Any:
    return np.multiply(np.ravel(a)[:, None], np.ravel(b), out=out)


@implements(np.diff)
def _diff(a: Any, n: int = 1, axis: int = -1) -> Any:
    leading = [slice(None)] * normalize_axis_index(axis, a.ndim)
    for _ in range(n):
        a = (np.not_equal if a.dtype == _BOOL else np.subtract)(a[*leading, 1:], a[*leading, :-1])
    return a


@implements(np.count_nonzero)
def _count_nonzero(a: TracedArray, axis: Any = None, *, keepdims: bool = False) -> TracedArray:
    return _total("sum", _astype(a, _BOOL), axis, keepdims=keepdims)


@implements(np.nan_to_num)
def _nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind == "c":
        raise unsupported("np.nan_to_num of complex numbers")
    if x.dtype.kind != "f":
        return _copy(x)
    limits, result = np.finfo(x.dtype), _copy(x)
    result[np.isnan(x)] = nan
    result[np.equal(x, np.inf)] = limits.max if posinf is None else posinf
    result[np.equal(x, -np.inf)] = limits.min if neginf is None else neginf
    return result
