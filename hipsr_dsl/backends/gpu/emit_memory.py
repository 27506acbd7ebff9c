"""Emits loads, stores and atomics on global memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import cast

from hipsr_dsl.analysis.axis_facts import Sign
from hipsr_dsl.backends.gpu.barriers import semantics
from hipsr_dsl.backends.gpu.coalescing import accessed_value
from hipsr_dsl.backends.gpu.code import bytes_of, raw_type
from hipsr_dsl.backends.gpu.emit_moves import Window
from hipsr_dsl.backends.gpu.emitter import Emitter
from hipsr_dsl.backends.gpu.layout import constant_bits, span
from hipsr_dsl.backends.gpu.placed import Buffer, facts_of, layout_of
from hipsr_dsl.backends.gpu.vendor import GLOBAL_POINTER, Address
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import element_constant, llvm_element
from hipsr_dsl.ir.program import Op, Value

_WORTHWHILE_STEP = 8  # This many elements give a wave enough independent work.
_LONGEST_BURST = 64  # No more accesses can be in flight, and scheduling takes quadratic time.
_LOG = "@hipsr_log = protected addrspace(1) global [65536 x i64] zeroinitializer, align 16"


def emit_base(emitter: Emitter, op: Op) -> None:
    code = emitter.code
    if op.name == "log":
        if _LOG not in code.module.lines:
            code.module.lines.append(_LOG)
        value = llvm.Value(GLOBAL_POINTER, "@hipsr_log")
    elif op.name == "view":
        value = code.cast("inttoptr", emitter.scalar(op.operands[0]), GLOBAL_POINTER)
    else:
        value = code.cast("ptrtoint", emitter.scalar(op.operands[0]), "i64")
    emitter.define(op.result, {0: value})


def emit_load(emitter: Emitter, op: Op) -> None:
    code, layout, element = emitter.code, layout_of(op.result), llvm_element(op.result.type.element)
    other, repeated = op.operands[3], constant_bits(layout.shape, facts_of(op.result))
    fills_zeros = other.constant is not None and _is_all_zeros(
        element_constant(other.type.element, other.constant)
    )
    values: dict[int, llvm.Value] = {}
    for registers, address in _accesses(emitter, op, skipped=repeated):
        loaded = emitter.vendor.load(
            address, raw_type(element, len(registers)), op.attributes.get("volatile", False)
        )
        mask = code.binary("and", address.mask, address.uniform_mask)
        if not fills_zeros and not mask.known:
            loaded = code.select(mask, loaded, code.join([emitter.tiles[other][at] for at in registers]))
        values.update(zip(registers, code.split(loaded, element), strict=True))
    emitter.define(op.result, {register: values[register & ~repeated] for register in layout.registers()})


def _is_all_zeros(value: llvm.Value) -> bool:
    return value == llvm.constant(value.type, 0)


def emit_copy(emitter: Emitter, op: Op) -> None:
    window = Window(emitter, cast(Buffer, op.operands[4]), layout_of(op.operands[1]))
    for registers, address in _accesses(emitter, op):
        emitter.vendor.start_copy(window.pointer(registers[0]), address, len(registers) * address.itemsize)


def emit_store(emitter: Emitter, op: Op) -> None:
    tile = emitter.tiles[op.operands[3]]
    for registers, address in _accesses(emitter, op):
        if registers[0] and tile.depth > 1 and len(registers) >= _WORTHWHILE_STEP and not emitter.has_dot:
            emitter.vendor.close_step()
        emitter.vendor.store(address, emitter.code.join([tile[register] for register in registers]))


def emit_atomic(emitter: Emitter, op: Op) -> None:
    """The elements of a tile have no order among themselves, so one fence on each side serves them all."""
    code, element = emitter.code, llvm_element(op.result.type.element)
    scope = emitter.vendor.atomic_scopes[op.attributes.get("scope", "gpu")]
    if semantics(op) in ("release", "acq_rel"):
        code.statement(f"fence {scope} release")
    values: dict[int, llvm.Value] = {}
    for registers, address in _accesses(emitter, op):
        operands = [code.join([emitter.tiles[tile][at] for at in registers]) for tile in op.operands[3:]]
        pointer = emitter.vendor.pointer(address)
        old = code.variable(llvm.constant(operands[0].type, 0))
        with code.only_if(code.binary("and", address.mask, address.uniform_mask)):
            old.set(_atomic(emitter, op, pointer, operands, f"{scope} monotonic"))
        values.update(zip(registers, code.split(old.get(), element), strict=True))
    if semantics(op) in ("acquire", "acq_rel"):
        code.statement(f"fence {scope} acquire")
    emitter.define(op.result, values)


def _atomic(
    emitter: Emitter, op: Op, pointer: llvm.Value, operands: list[llvm.Value], order: str
) -> llvm.Value:
    code, raw = emitter.code, operands[0].type
    align = f"align {bytes_of(raw)}"
    if op.name == "atomic_cas":
        pair = code.emit(
            f"{{{raw}, i1}}", f"cmpxchg {pointer}, {operands[0]}, {operands[1]} {order} monotonic, {align}"
        )
        return code.emit(raw, f"extractvalue {pair}, 0")
    kind, element = op.attributes["kind"], op.result.type
    if kind.startswith("f") and element.bits == 8:
        raise op.error(f"a GPU has no atomic {kind[1:]} on 8-bit floats", "Accumulate in float32 instead.")
    name = "bfloat" if element.element == "bf16" else llvm_element(element.element)
    type = llvm.vector_of(name, bytes_of(raw) // element.itemsize) if kind.startswith("f") else raw
    hints = emitter.vendor.atomic_hints if op.attributes.get("scope") != "sys" else ""
    text = f"atomicrmw {kind} {pointer}, {code.bitcast(operands[0], type)} {order}, {align}{hints}"
    return code.bitcast(code.emit(type, text), raw)


def _accesses(emitter: Emitter, op: Op, skipped: int = 0) -> Iterator[tuple[list[int], Address]]:
    """The registers and the address of each instruction. Of replicas, only the first writes."""
    code, (base, offsets, mask) = emitter.code, op.operands[:3]
    layout, vector = layout_of(offsets), op.attributes["vector"]
    uniform, varying = _split_mask(mask)
    uniform_mask = llvm.TRUE
    for condition in uniform:
        uniform_mask = code.binary("and", uniform_mask, emitter.scalar(condition))
    may_write = emitter.thread_has(layout.replica_mask if op.name != "load" else 0, 0)
    for count, first in enumerate(layout.registers(without=sum(vector) | skipped)):
        if count and count % _LONGEST_BURST == 0:
            emitter.vendor.close_region()
        active = code.binary("and", may_write, emitter.tiles[varying][first] if varying else llvm.TRUE)
        yield (
            [first | register for register in span(vector)],
            Address(
                emitter.scalar(base),
                emitter.specs.get(base),
                accessed_value(op).type.itemsize,
                emitter.tiles[offsets].sum(first),
                active,
                uniform_mask,
                facts_of(offsets).sign == Sign.COUNT,
            ),
        )


def _split_mask(mask: Value) -> tuple[list[Value], Value | None]:
    """Scalars, and perhaps a tile, that must all be true."""
    if scalar := _scalar_behind(mask):
        return [scalar], None
    if mask.op and mask.op.name == "arith.andi" and (scalar := _scalar_behind(mask.op.operands[1])):
        scalars, tile = _split_mask(mask.op.operands[0])
        return [*scalars, scalar], tile
    return [], mask


def _scalar_behind(value: Value) -> Value | None:
    source = value.op.operands[0] if value.op and value.op.name == "broadcast" else value
    return None if source.shape else source
