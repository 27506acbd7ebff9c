"""NumPy's indexing, to read and to write: by slices, by integers that vary, and by arrays."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from hipsr_dsl.tracing.errors import TraceValueError, error, unsupported
from hipsr_dsl.tracing.numpy import checks, loops, prims
from hipsr_dsl.tracing.numpy.affine import Affine, Extent, Symbol, first_varying
from hipsr_dsl.tracing.numpy.array import IMPLEMENTATIONS, TracedArray, implements
from hipsr_dsl.tracing.numpy.overlap import is_same_view, require_apart, require_mask_apart
from hipsr_dsl.tracing.numpy.prims import INDEX_DTYPE, Value
from hipsr_dsl.tracing.numpy.ufuncs import as_value, call_ufunc, operands_of, write_out
from hipsr_dsl.tracing.numpy.views import Rearrange, Slice
from hipsr_dsl.tracing.pytorch import is_tensor_class


class _Indices(NamedTuple):
    """As they were given, along an axis of this size."""

    given: Value
    size: Value

    def from_start(self) -> Value:
        index = prims.exact("copy", self.given, dtype=INDEX_DTYPE)
        is_negative = prims.exact("less", index, prims.integer(index.recorder, 0), dtype=bool)
        return prims.exact("where", is_negative, prims.exact("add", index, self.size), index)

    def fits(self) -> Value:
        index, zero = self.from_start(), prims.integer(self.given.recorder, 0)
        is_past_start = prims.exact("greater_equal", index, zero, dtype=bool)
        return prims.exact("logical_and", is_past_start, prims.exact("less", index, self.size, dtype=bool))

    def in_range(self) -> Value:
        return prims.exact("where", self.fits(), self.from_start(), prims.integer(self.given.recorder, 0))


class _Selection(NamedTuple):
    """What a key picks: a view, and then some axes of that by arrays, whose shape goes in at `place`."""

    view: TracedArray
    indices: dict[int, _Indices]
    place: int

    @property
    def value(self) -> Value:
        indices = {axis: each.in_range() for axis, each in self.indices.items()}
        return prims.gather(self.view.value, indices, self.place)


def parts_of(key: Any) -> list[Any]:
    return list(key) if isinstance(key, tuple) else [key]


def is_array(part: Any) -> bool:
    return isinstance(part, TracedArray | np.ndarray | list | tuple) or is_tensor_class(type(part))


def is_mask(part: Any, a: TracedArray) -> bool:
    """Whether it is a traced one."""
    is_bytes = is_tensor_class(a.kind) and getattr(part, "dtype", None) == np.uint8
    return type(part) is TracedArray and (part.dtype == np.bool_ or is_bytes)


def _expanded(a: TracedArray, parts: Sequence[Any]) -> list[Any]:
    """With a traced array of integers for each array, and those of a mask's positions for each real mask."""
    found: list[Any] = []
    for part in parts:
        if isinstance(part, bool | np.bool_) or is_mask(part, a):
            raise unsupported("indexing with a single bool, or a mask of bytes,", "Use np.where.")
        if not is_array(part) or type(part) is TracedArray:
            found.append(part)
        elif TracedArray in map(type, part if isinstance(part, list | tuple) else ()):
            found.append(IMPLEMENTATIONS[np.stack](part))
        elif is_tensor_class(type(part)):
            found += _expanded(a, [a.recorder.capture(part)])
        elif (given := np.asarray(part)).dtype == np.bool_:
            found += [
                _Mask(a.recorder.constant(each), size)
                for each, size in zip(given.nonzero(), given.shape, strict=True)
            ]
        elif given is part:
            found.append(a.recorder.capture(given))
        else:
            found.append(a.recorder.constant(given.astype(INDEX_DTYPE)))
    return found


class _Mask(NamedTuple):
    positions: TracedArray
    size: int


def _is_pick(part: Any) -> bool:
    return part is not None and part is not ... and type(part) is not slice


def _select(a: TracedArray, key: Any) -> _Selection:
    parts = _expanded(a, parts_of(key))
    is_torch = is_tensor_class(a.kind)

    def is_integer(part: Any) -> bool:
        if type(part) is not TracedArray:
            return type(part) is not _Mask
        return issubclass(part.kind, np.generic) or is_torch and not part.ndim

    # Beside an array, NumPy takes an integer for one too. PyTorch first selects by it.
    kept = [part for part in parts if not (is_torch and _is_pick(part) and is_integer(part))]
    picks = [at for at, part in enumerate(kept) if _is_pick(part)]
    are_adjacent = not picks or picks[-1] - picks[0] < len(picks)
    unnamed = a.ndim - sum(part is not None and part is not ... for part in parts)
    at = next((at for at, part in enumerate(parts) if part is ...), len(parts))
    parts[at : at + 1] = [slice(None)] * unnamed
    slices: list[slice] = []
    axes: list[int | None] = []
    indices: dict[int, _Indices] = {}
    place = None
    for part in parts:
        axis = len(slices)
        if part is None:
            axes.append(None)
            continue
        if type(part) is slice:
            axes.append(axis)
            slices.append(slice(*[_bound(each) for each in (part.start, part.stop, part.step)]))
            continue
        if place is None and not (is_torch and is_integer(part)):
            place = len(axes) * are_adjacent
        if type(part) is _Mask:
            checks.require(
                _constant(a, part.size == a.shape[axis]),
                IndexError,
                "a mask has another shape than the array",
            )
            part = part.positions
        if not is_integer(part):
            indices[len(axes)] = _checked(part.value, a.value, axis)
            axes.append(axis)
            slices.append(slice(None))
        else:
            slices.append(_one_of(a, axis, part))
    view = a if all(each == slice(None) for each in slices) else a.view(Slice(tuple(slices)))
    view = view.view() if axes == [*range(a.ndim)] else view.view(Rearrange(tuple(axes)))
    try:
        np.broadcast_shapes(*(each.given.shape for each in indices.values() if len(indices) > 1))
    except ValueError:
        raise IndexError("shape mismatch: indexing arrays could not be broadcast together") from None
    return _Selection(view, indices, place or 0)


def _constant(a: TracedArray, holds: bool) -> Value:
    return prims.number(a.recorder, holds, np.dtype(bool))


def _bound(given: Any) -> Any:
    return given if given is None or type(given) is Affine else operator.index(given)


def _one_of(a: TracedArray, axis: int, part: Any) -> slice:
    size: Extent = a.shape[axis]
    if type(part) is TracedArray:
        part = within(in_range(part.value, a.value, axis), size)
    elif first_varying((part, size)) is None:
        return slice(operator.index(part), operator.index(part) + 1 or None)
    part = part if type(part) is Affine else operator.index(part)
    part = part + size if part < 0 else part
    if not 0 <= part < size:
        raise IndexError("an index is out of bounds")
    return slice(part, part + 1)


def within(index: Value, size: Extent) -> Affine:
    """A scalar that is known to be in range, as an integer to index with."""
    loops = index.recorder.loops
    return Affine.of(Symbol(index, 0, size - 1, loops[-1].site if loops else None))


def in_range(index: Value, x: Value, axis: int) -> Value:
    """Counted from the start. One that is out of range is an `IndexError`, and touches no other memory."""
    return _checked(index, x, axis).in_range()


def _checked(index: Value, x: Value, axis: int) -> _Indices:
    if (varying := first_varying(x.shape)) is not None:
        varying.give_up("an array whose size varies with it is indexed by another")
    indices, size = _Indices(index, prims.size_of(x, axis)), x.shape[axis]
    checks.require(indices.fits(), IndexError, f"an index is out of bounds for axis {axis} with size {size}")
    return indices


@implements("getitem")
def _getitem(a: TracedArray, key: Any) -> TracedArray:
    selection = _select(a, key)
    return TracedArray(selection.value) if selection.indices else selection.view


@implements("setitem")
def _setitem(a: TracedArray, key: Any, new: Any) -> None:
    require_mask_apart(a, parts_of(key))
    if is_tensor_class(type(key)) or type(key) is np.ndarray and key.dtype == np.bool_ and not np.ndim(new):
        key = a.recorder.capture(key)
    first, *rest = parts_of(key) or [...]
    if is_mask(first, a) and all(each is ... or type(each) is slice and each == slice(None) for each in rest):
        _assign_where(a, first, new)
        return
    selection = _select(a, key)
    if selection.indices:
        _scatter(selection, new, a.dtype, assign)
        return
    view = selection.view
    if is_same_view(new, view):
        return  # As at the end of `a[key] += b`.
    assign(view, new)


def _assign_where(a: TracedArray, mask: TracedArray, new: Any) -> None:
    if mask.shape != a.shape[: mask.ndim]:
        raise IndexError("boolean index did not match indexed array")
    new = _fitted(a, new, a.dtype, a.ndim - mask.ndim + 1)
    if len(new.shape) > a.ndim - mask.ndim:
        if new.shape[0] != 1:
            raise unsupported("assigning a sequence through a mask", "Use np.where.")
        new = prims.rearrange(new, range(1, len(new.shape)))
    if prims.expand(new, a.value).shape != a.shape:
        raise error(f"could not broadcast from shape {new.shape} into shape {a.shape}", kind=TraceValueError)
    chosen = prims.rearrange(
        prims.convert(mask.value, bool), [*range(mask.ndim), *[None] * (a.ndim - mask.ndim)]
    )
    a.write(prims.exact("where", chosen, new, a.value))


def _fitted(a: TracedArray, new: Any, dtype: np.dtype, rank: int) -> Value:
    """In that dtype, and without the leading axes of size 1 that it has beyond `rank`."""
    recorder, (_, source) = operands_of([a, new])
    value = prims.convert(as_value(recorder, source, dtype), dtype)
    if type(new) is TracedArray and issubclass(new.kind, np.generic) and dtype.kind == "i":
        _require_to_fit(new.value, value)
    extra = max(len(value.shape) - rank, 0)
    if any(size != 1 for size in value.shape[:extra]):
        raise error(f"could not broadcast from shape {value.shape} into {rank} axes", kind=TraceValueError)
    return prims.rearrange(value, range(extra, len(value.shape)))


def _require_to_fit(given: Value, converted: Value) -> None:
    """NumPy stores a scalar in signed integers as Python would, where it would wrap an array's elements."""
    if not np.can_cast(given.dtype, converted.dtype):
        whole = prims.exact("trunc", given)
        is_number = prims.exact("equal", given, given, dtype=bool)
        checks.require(is_number, ValueError, "cannot convert float NaN to integer")
        is_kept = prims.exact("equal", prims.exact("copy", converted, dtype=given.dtype), whole, dtype=bool)
        checks.require(is_kept, OverflowError, f"a number is out of bounds for {converted.dtype}")


def assign(view: TracedArray, new: Any) -> None:
    write_out(_fitted(view, new, view.dtype, view.ndim), view, "unsafe")


def _scatter(
    selection: _Selection, new: Any, dtype: np.dtype, write: Callable[[TracedArray, Any], Any]
) -> None:
    """One index after another, so the last of equal ones wins."""
    view, like = selection.view, selection.value
    values = prims.expand(_fitted(view, new, dtype, len(like.shape)), like)
    if values.shape != like.shape:
        raise error(
            f"could not broadcast from shape {values.shape} into shape {like.shape}", kind=TraceValueError
        )
    if 0 not in like.shape and 0 not in view.shape:
        _write_each(selection, values, write)


def _write_each(selection: _Selection, values: Value, write: Callable[[TracedArray, Any], Any]) -> None:
    view, indices, place = selection
    common = functools.reduce(prims.expand, [each.given for each in indices.values()])
    spread = {axis: TracedArray(prims.expand(each.given, common)) for axis, each in indices.items()}
    result, source = TracedArray(view.root.value, strides=view.root.strides), TracedArray(values)
    target = result.view(*view.steps)
    with contextlib.ExitStack() as nest:
        is_rows = view.ndim - 1 not in spread and place < view.ndim - len(spread) and values.static[-1]
        if is_rows and first_varying(values.shape) is None:  # The last axes of both are the same columns.
            strip = nest.enter_context(loops.in_strips(values.shape[-1], source.size, result))
            target, source = target[..., strip], source[..., strip]
        at = tuple(nest.enter_context(loops.repeat(size, result)) for size in common.shape)
        key = [
            within(indices[axis]._replace(given=spread[axis][at].value).in_range(), size)
            if axis in spread
            else slice(None)
            for axis, size in enumerate(view.shape)
        ]
        write(target[tuple(key)], source[(*[slice(None)] * place, *at)])
    view.root.write(result.value)


def apply_at(ufunc: np.ufunc, a: Any, key: Any, operand: Any) -> None:
    """`ufunc.at`, of two operands."""
    if type(a) is not TracedArray:
        raise unsupported(f"np.{ufunc.__name__}.at on an array that is not traced", "Pass it as an argument.")
    if any(is_mask(part, a) for part in parts_of(key)):
        raise unsupported(f"np.{ufunc.__name__}.at with a mask", "Assign through it, as in a[mask] += b.")
    if "raise" in np.geterr().values():
        raise unsupported(
            f"np.{ufunc.__name__}.at, where floating-point errors are raised,", "Ignore them there."
        )
    scatter_at(ufunc, a, key, operand)


def scatter_at(ufunc: np.ufunc, a: TracedArray, key: Any, operand: Any) -> None:
    def combine(place: TracedArray, value: Any) -> None:
        call_ufunc(ufunc, "__call__", place, value, out=(place,), casting="unsafe")

    operand = operand if type(operand) is TracedArray else np.asarray(operand)[()]
    if (selection := _select(a, key)).indices:
        _scatter(selection, operand, operand.dtype, combine)
    else:
        combine(selection.view, operand)


@implements(np.take)
def _take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    a = a if type(a) is TracedArray else indices.recorder.capture(a)
    if mode != "raise" and not is_same_view(out, indices):  # NumPy buffers `out` if it may have to raise.
        require_apart(a.recorder, out, indices, "np.take with an array of indices")
    a, axis = (np.ravel(a), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if (indices.dtype if type(indices) is TracedArray else np.asarray(indices).dtype) == np.bool_:
        indices = np.add(indices, np.int64(0))  # They are positions here, and no mask.
    if mode != "raise":
        last = a.shape[axis] - 1
        indices = np.clip(indices, 0, last) if mode == "clip" else np.remainder(indices, np.int64(last + 1))
    return write_out(a[(*[slice(None)] * axis, indices)].value, out)


@implements(np.take_along_axis)
def _take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> TracedArray:
    recorder, (x, index) = operands_of([arr, indices])
    assert isinstance(x, Value) and isinstance(index, Value)
    x, axis = (
        (prims.reshape(x, (arr.size,), 0), 0) if axis is None else (x, normalize_axis_index(axis, arr.ndim))
    )
    return TracedArray(x)[
        tuple(TracedArray(index if at == axis else line_of(x, at)) for at in range(len(x.shape)))
    ]


def line_of(x: Value, axis: int) -> Value:
    """The positions along one axis of `x`, with size 1 in the others."""
    line = prims.positions(prims.full(prims.integer(x.recorder, 0), x.shape[axis : axis + 1]), 0)
    return prims.rearrange(line, [0 if at == axis else None for at in range(len(x.shape))])
