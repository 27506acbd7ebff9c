"""`x[mask]`, whose length depends on values.

A selection stands for the whole of `x`, with the mask beside it. Arithmetic on it is done on every element,
a reduction leaves out those that the mask does, and `y[mask] = ...` is a `where`. Anything else needs its
length, and has the mask computed at once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from hipsr_dsl.tracing.numpy import checks, prims, statistics
from hipsr_dsl.tracing.numpy.array import TracedArray
from hipsr_dsl.tracing.numpy.dispatch import OpInfo, dispatch
from hipsr_dsl.tracing.numpy.op_table import GATHER, SET_ITEM
from hipsr_dsl.tracing.numpy.overlap import require_mask_apart
from hipsr_dsl.tracing.numpy.prims import Value
from hipsr_dsl.tracing.numpy.views import dense_strides


def select(whole: TracedArray, mask: Value) -> TracedArray:
    """Until it is settled, its first size is only a bound."""
    selection = TracedArray(whole.value)
    selection.shape = (mask.shape[0], *whole.shape[len(mask.shape) :])
    selection.selected = whole, mask
    return selection


def positions_of(mask: Value) -> tuple[TracedArray, ...]:
    """Where it is set, along each axis."""
    recorder = mask.recorder
    found = recorder.now(prims.convert(mask, bool), "a selection by a mask, used in this way,")
    return tuple(map(recorder.constant, found.nonzero()))


def settle(array: TracedArray) -> TracedArray:
    """Make a selection an array like any other."""
    if array.selected:
        whole, mask = array.selected
        positions = positions_of(mask)
        value = prims.gather(whole.value, {axis: each.value for axis, each in enumerate(positions)}, 0)
        array.selected, array.shape, array.strides = None, value.shape, dense_strides(value.shape)
        array.rebind(value)
    return array


def dispatch_selected(
    op: OpInfo, args: Sequence[Any], kwargs: dict[str, Any], arrays: list[TracedArray]
) -> Any:
    """As `dispatch`, where some of the `arrays` are selections."""
    first = next(each for each in arrays if each.selected)
    assert first.selected
    whole, mask = first.selected
    name, axis = op.name.rpartition(".")[2], kwargs.get("axis", args[1] if len(args) == 2 else None)
    if op.is_elementwise and not kwargs and all(_fits(each, first) for each in args):
        wholes = {each: each.selected[0] for each in arrays if each.selected}
        args = [wholes.get(each, each) if type(each) is TracedArray else each for each in args]
        result = _only_where(
            mask, whole, lambda: dispatch(op, args, {}, [wholes.get(each, each) for each in arrays])
        )
        return (
            {own: each for each, own in wholes.items()}[result]
            if result in wholes.values()
            else select(result, mask)
        )
    is_plain = len(args) + len(kwargs) <= 1 + (axis is not None) and args[0] is first
    if (
        name in _REDUCTIONS
        and is_plain
        and (axis is None or axis == 0 and len(mask.shape) == 1)
        and whole.size
    ):
        reduce = functools.partial(_reduce, name, _spread(mask, whole))
        return dispatch(
            op._replace(in_numpy=reduce, real=functools.partial(op.real)), [whole], {"axis": axis}, [whole]
        )
    return dispatch(op, args, kwargs, [*map(settle, arrays)])


def _fits(operand: Any, selection: TracedArray) -> bool:
    """Whether it meets the same elements of the whole as it would of the selection."""
    assert selection.selected
    if type(operand) is TracedArray and operand.selected:
        return (operand.selected[1], operand.ndim) == (selection.selected[1], selection.ndim)
    return np.ndim(operand) < selection.ndim


def _spread(mask: Value, whole: TracedArray) -> Value:
    return prims.rearrange(mask, [*range(len(mask.shape)), *[None] * (whole.ndim - len(mask.shape))])


def _only_where(mask: Value, whole: TracedArray, record: Callable[[], Any]) -> Any:
    """The elements that are not selected raise no errors."""
    mask.recorder.where = _spread(mask, whole)
    try:
        return record()
    finally:
        mask.recorder.where = None


_REDUCTIONS = {
    "sum": 0,
    "prod": 1,
    "any": False,
    "all": True,
    **dict.fromkeys(("min", "max", "mean", "var", "std")),
}


def _reduce(name: str, mask: Value, x: Any, axis: int | None) -> Any:
    chosen: Any = TracedArray(mask)
    if name == "mean":
        return statistics.mean_where(x, chosen, axis, keepdims=False)
    if name in ("var", "std"):
        variance = statistics.variance_where(x, chosen, axis, keepdims=False)
        return variance if name == "var" else np.sqrt(variance)
    if (fill := _REDUCTIONS[name]) is None:
        checks.require(np.any(chosen).value, ValueError, f"{name} of no elements")
        fill = name == "min" if x.dtype == bool else prims.identity(name, x.dtype)
    return getattr(np, name)(np.where(chosen, x, x.dtype.type(fill)), axis)


def index(array: TracedArray, key: Sequence[Any], new: Sequence[Any], arrays: list[TracedArray]) -> Any:
    """`array[key]`, or with something `new` an assignment to it. The key has a traced mask."""
    if new:
        require_mask_apart(array, key)
    mask, *rest = key
    is_leading = (
        type(mask) is TracedArray
        and mask.dtype == bool
        and mask.ndim > 0
        and mask.shape == array.shape[: mask.ndim]
    )
    takes_all = len(rest) <= array.ndim - np.ndim(mask) and all(
        type(each) is slice and each == slice(None) for each in rest
    )
    if is_leading and takes_all and (array.kind is np.ndarray or new and not np.ndim(new[0])):
        selection = select(TracedArray(array.value), mask.value)
        if not new:
            return selection
        if _fits(value := new[0], selection):
            value = value.selected[0] if getattr(value, "selected", None) else value
            return _only_where(
                mask.value,
                array,
                lambda: dispatch(
                    _ASSIGN,
                    [array, mask, value],
                    {},
                    [*dict.fromkeys([array, mask, *[value] * (type(value) is TracedArray)])],
                ),
            )
    parts: list[Any] = []
    for part in key:
        is_mask = type(part) is TracedArray and part.ndim and part.dtype == bool
        parts += [array.recorder.now(part.value, "indexing with a mask in this way")] if is_mask else [part]
    arrays = [settle(each) for each in arrays if any(each is used for used in (array, *parts, *new))]
    return dispatch(SET_ITEM if new else GATHER, [array, tuple(parts), *new], {}, arrays)


def _assign(array: TracedArray, mask: TracedArray, new: Any) -> None:
    assigned = TracedArray(array.value)
    assigned[...] = new
    array.write(prims.exact("where", _spread(mask.value, array), assigned.value, array.value))


_ASSIGN = OpInfo("assigning", lambda array, mask, new: array.__setitem__(..., new), _assign)
