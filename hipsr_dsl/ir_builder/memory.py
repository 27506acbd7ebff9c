"""Loads, stores and atomics."""

from __future__ import annotations

from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.core.dtypes import dtype
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir_builder.builder import current
from hipsr_dsl.ir_builder.casts import convert
from hipsr_dsl.ir_builder.control import choose
from hipsr_dsl.ir_builder.pointers import memref_type
from hipsr_dsl.ir_builder.shapes import broadcast_together, reshape
from hipsr_dsl.ir_builder.values import Buffer, Pointer, describe, static, tensor, to_numeric


def load(address: Any, mask: Any, other: Any, volatile: bool = False, **hints: str) -> tensor:
    pointer = _note_access(address, "read")
    element = pointer.dtype.element_ty
    fill = _to_stored(0 if other is None else other, element)
    offsets, mask, fill = broadcast_together(pointer.offsets, _to_mask(mask), fill)
    if mask.constant == 0:
        return convert(fill, element)
    builder, base = current(), _base_handle(pointer)
    attributes = hints | ({"volatile": mlir.ir.UnitAttr.get()} if volatile else {})

    def read(name: str, *operands: mlir.ir.Value) -> tensor:
        op = builder.create(name, [base, *operands], [builder.type(fill.dtype, fill.shape)], (), attributes)
        return tensor(op.result, fill.dtype, fill.shape)

    if offsets.shape:
        return convert(read("vector.gather", _index(0), offsets.handle, mask.handle, fill.handle), element)
    return convert(choose(mask, lambda: read("memref.load", _index(offsets)), lambda: fill), element)


def store(address: Any, value: Any, mask: Any, **hints: str) -> None:
    pointer = _note_access(address, "write")
    offsets, mask, value = _write_operands(pointer, mask, value)
    if mask.constant == 0:
        return
    builder, base = current(), _base_handle(pointer)

    def write_scalar() -> None:
        builder.create("memref.store", [value.handle, base, _index(offsets)], attributes=hints)

    if offsets.shape:
        operands = [base, _index(0), offsets.handle, mask.handle, value.handle]
        builder.create("vector.scatter", operands, attributes=hints)
    else:
        choose(mask, write_scalar, lambda: None)


def atomic(name: str, address: Any, mask: Any, values: list[Any], **attributes: str) -> tensor:
    """`tile.atomic_rmw` or `tile.atomic_cas`."""
    pointer = _note_access(address, "read", "write")
    operands, builder = _write_operands(pointer, mask, *values), current()
    last = operands[-1]
    handles = [_base_handle(pointer), *(operand.handle for operand in operands)]
    op = builder.create(name, handles, [builder.type(last.dtype, last.shape)], (), attributes)
    return convert(tensor(op.result, last.dtype, last.shape), pointer.dtype.element_ty)


def to_pointer(value: Any) -> Pointer:
    if not isinstance(value, Pointer):
        raise CompileError(
            f"expected a pointer, but this is {describe(value)}",
            "The first argument is a tensor parameter plus offsets, as in tl.store(y + i, value).",
        )
    return value


def _note_access(address: Any, *kinds: str) -> Pointer:
    pointer = to_pointer(address)
    for origin in pointer.origins:
        if origin is None:
            current().indirect_accesses.update(kinds)
            continue
        if "write" in kinds and origin.read_only:
            raise CompileError(
                f"`{origin.name}` is declared In, but the kernel writes to it",
                "Annotate it Out, or InOut if it is read too.",
            )
        origin.is_read |= "read" in kinds
        origin.is_written |= "write" in kinds
    return pointer


def _write_operands(pointer: Pointer, mask: Any, *values: Any) -> list[tensor]:
    """Offsets, mask and values, in one shape."""
    operands = [_to_mask(mask), *(_to_stored(value, pointer.dtype.element_ty) for value in values)]
    if pointer.shape:
        return broadcast_together(pointer.offsets, *operands)
    for operand in operands:
        if operand.numel > 1:
            raise CompileError(
                f"a single pointer takes scalars, but it is given {describe(operand)}",
                "Add a tile of offsets to the pointer, such as tl.arange(0, BLOCK).",
            )
    return [pointer.offsets, *(reshape(operand, ()) for operand in operands)]


def _to_mask(value: Any) -> tensor:
    mask = to_numeric(True if value is None else value)
    if mask.dtype is not dtypes.int1 and mask.truth is None and mask.constant not in (0, 1):
        raise CompileError(
            f"a mask must be boolean, but this is {describe(mask)}", "Use a comparison, such as mask=i < n."
        )
    return convert(mask, dtypes.int1)


def _to_stored(value: Any, element: dtype) -> tensor:
    """`value` as memory holds it: a bool takes a byte."""
    return convert(convert(value, element), dtypes.int8 if element is dtypes.int1 else element)


def _base_handle(pointer: Pointer) -> mlir.ir.Value:
    if isinstance(pointer.base, Buffer):
        return pointer.base.handle
    return (
        current().create("tile.view", [pointer.base.handle], [memref_type(pointer.dtype.element_ty)]).result
    )


def _index(offset: Any) -> mlir.ir.Value:
    builder, index = current(), mlir.ir.IndexType.get()
    if isinstance(offset := static(offset), int):
        return builder.constant(index, offset)
    return builder.create("arith.index_cast", [offset.handle], [index]).result
