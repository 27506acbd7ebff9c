"""What a variable looks like where paths of control meet.

A form covers every value that the variable may have there. It says which parts are the same on all
paths, and which are slots: tensors that an `scf` op has to carry.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.core.dtypes import dtype
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir_builder.builder import Shape, current, on_host
from hipsr_dsl.ir_builder.casts import adopt, kind_rank
from hipsr_dsl.ir_builder.pointers import base_address
from hipsr_dsl.ir_builder.shapes import broadcast
from hipsr_dsl.ir_builder.values import Buffer, Number, Pointer, Record, constant, tensor, to_tensor

DEAD = object()  # The value of a variable on a path that will never read it.


@dataclass(frozen=True)
class Unusable:
    """A variable with no one type. That is an error only if it is read."""

    error: CompileError


class Mismatch(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Fixed:
    value: Any


@dataclass(frozen=True)
class Slot:
    dtype: dtype
    shape: Shape
    is_weak: bool = False  # A Python float, whose unrounded value takes a second slot.


@dataclass(frozen=True)
class PointerForm:
    element: dtype
    origins: frozenset[Buffer | None]
    base: Fixed | Slot
    offsets: Slot


@dataclass(frozen=True)
class Group:
    kind: type
    parts: tuple[Form, ...]


Form = Fixed | Slot | PointerForm | Group
_ADDRESS = Slot(dtypes.int64, ())


def parts_of(value: Any) -> tuple[Any, ...]:
    if isinstance(value, tuple):
        return value
    return tuple(getattr(value, field.name) for field in dataclasses.fields(value))


def from_parts(kind: type, parts: list[Any]) -> Any:
    if issubclass(kind, tuple):
        return tuple.__new__(kind, parts)
    record: Any = object.__new__(kind)  # Its constructor may take other arguments than its fields.
    vars(record).update(zip((field.name for field in dataclasses.fields(record)), parts, strict=True))
    return record


def map_items(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply `function` to a value, or to all that is in nested tuples."""
    if isinstance(value, tuple):
        return from_parts(type(value), [map_items(function, item) for item in value])
    return function(value)


def form_of(value: Any) -> Form:
    """The form in which each of the value's tensors is a slot."""
    if isinstance(value, Pointer):
        base = Fixed(value.base) if isinstance(value.base, Buffer) else _ADDRESS
        return PointerForm(
            value.dtype.element_ty, value.origins, base, Slot(value.offsets.dtype, value.shape)
        )
    if isinstance(value, tensor):
        is_weak = value.unrounded is not None and current().keeps_bits()
        return Slot(value.dtype, value.shape, is_weak)
    if isinstance(value, tuple | Record):
        return Group(type(value), tuple(map(form_of, parts_of(value))))
    return Fixed(value)


def form_beside_dead(value: Any) -> Form:
    """The same, but a known tensor stays known: the path that never reads it may as well have it too."""
    if isinstance(value, tuple | Record):
        return Group(type(value), tuple(map(form_beside_dead, parts_of(value))))
    is_known = type(value) is tensor and value.constant is not None
    if is_known and (value.unrounded is None or value.unrounded.constant is not None):
        return Fixed(value)
    return form_of(value)


def widen(form: Form, value: Any) -> Form:
    """The form that covers `value` too, which is `form` itself if it already does. Else `Mismatch`."""
    if value is DEAD:
        return form
    match form:
        case Fixed():
            return _widen_fixed(form, value)
        case Slot() if type(value) is tensor and value.shape == form.shape:
            return _widen_slot(form, value)
        case Slot(to) if isinstance(value, Number) and kind_rank(to_tensor(value).dtype) <= kind_rank(to):
            return form
        case PointerForm() if isinstance(value, Pointer):
            return _widen_pointer(form, value)
        case Group() if type(value) is form.kind and len(parts_of(value)) == len(form.parts):
            return Group(form.kind, tuple(map(widen, form.parts, parts_of(value))))
    raise Mismatch


def as_if_merged(value: Any, other: Any) -> Any:
    """`value`, with the types that it would have after meeting `other`, wherever the two have any."""
    if isinstance(value, tuple | Record) and type(other) is type(value):
        others = itertools.chain(parts_of(other), itertools.repeat(DEAD))
        return from_parts(type(value), list(map(as_if_merged, parts_of(value), others)))
    if isinstance(value, Pointer) or isinstance(other, Unusable):
        return value
    try:
        form = widen(Fixed(value), other)
        return put_together(form, take_apart(form, value))
    except (Mismatch, CompileError):
        return value


def _widen_fixed(form: Fixed, value: Any) -> Form:
    known = form.value
    if is_same(known, value):
        return form
    if known is DEAD:
        return form_beside_dead(value)
    if isinstance(known, tuple | Record):
        return widen(Group(type(known), tuple(map(Fixed, parts_of(known)))), value)
    if isinstance(known, tensor):
        return widen(form_of(known), value)
    if isinstance(known, Number) and isinstance(value, tensor):
        return widen(form_of(value), known)
    if isinstance(known, Number) and isinstance(value, Number):
        return widen(form_of(to_tensor(known)), to_tensor(value))
    raise Mismatch


def _widen_slot(form: Slot, value: tensor) -> Slot:
    """A Python float takes the type of a float32 or float64 that it meets."""
    is_weak = value.unrounded is not None
    if value.dtype is form.dtype or is_weak and form.dtype is dtypes.float64:
        return Slot(form.dtype, form.shape, form.is_weak and is_weak)
    if form.is_weak and value.dtype is dtypes.float64:
        return Slot(value.dtype, form.shape)
    raise Mismatch


def _widen_pointer(form: PointerForm, value: Pointer) -> PointerForm:
    if (value.dtype.element_ty, value.shape) != (form.element, form.offsets.shape):
        raise Mismatch
    base = form.base if isinstance(form.base, Fixed) and form.base.value is value.base else _ADDRESS
    offsets = Slot(dtypes.int64, value.shape) if value.offsets.dtype is dtypes.int64 else form.offsets
    return PointerForm(form.element, form.origins | value.origins, base, offsets)


def is_same(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second) or isinstance(first, tuple | Record):
        return first is second
    if isinstance(first, tensor):
        is_known = first.constant is not None and first.type == second.type
        return (
            is_known
            and is_same(first.constant, second.constant)
            and is_same(first.unrounded, second.unrounded)
        )
    return repr(first) == repr(second) if isinstance(first, float) else on_host(lambda: bool(first == second))


def slots_of(form: Form) -> Iterator[Slot]:
    match form:
        case Slot():
            yield from (form, Slot(dtypes.float64, form.shape)) if form.is_weak else (form,)
        case PointerForm():
            yield from slots_of(form.base)
            yield form.offsets
        case Group():
            for part in form.parts:
                yield from slots_of(part)


def take_apart(form: Form, value: Any) -> Iterator[tensor]:
    """The tensor for each slot."""
    if value is DEAD:
        yield from (constant(0, slot.dtype, slot.shape) for slot in slots_of(form))
        return
    match form:
        case Slot():
            yield from (broadcast(adopt(value, slot.dtype), slot.shape) for slot in slots_of(form))
        case PointerForm():
            if isinstance(form.base, Slot):
                yield base_address(value.base)
            yield from take_apart(form.offsets, value.offsets)
        case Group():
            for part, item in zip(form.parts, parts_of(value), strict=True):
                yield from take_apart(part, item)


def put_together(form: Form, tensors: Iterator[tensor]) -> Any:
    match form:
        case Fixed():
            return form.value
        case Slot():
            return next(tensors).with_unrounded(next(tensors)) if form.is_weak else next(tensors)
        case PointerForm():
            return Pointer(put_together(form.base, tensors), next(tensors), form.element, form.origins)
        case Group():
            return from_parts(form.kind, [put_together(part, tensors) for part in form.parts])
