"""Loads, stores and atomics on the user's tensors. A masked lane is never touched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element, round_to_bfloat, widen_bfloat
from hipsr_dsl.ir.program import Op

_ORDERINGS = {"relaxed": "monotonic", "acquire": "acquire", "release": "release", "acq_rel": "acq_rel"}


def load(frame: Frame, address: llvm.Value, mask: llvm.Value, other: llvm.Value) -> llvm.Value:
    """`address` is that of the first lane, or a vector of every lane's."""
    code, type = frame.code, other.type
    if mask.known and address.lanes == 1:
        return code.load(type, address)
    if other.lanes > 1 and (mask.known or _masks_in_hardware(frame, other, address)):
        kind = "load" if address.lanes == 1 else "gather"
        name = f"llvm.masked.{kind}.{llvm.mangle(type)}.{llvm.mangle(address.type)}"
        return code.call(name, type, address, code.splat(mask, other.lanes), other)
    lanes = code.variable(other)
    with code.when(_all(code, mask)) as otherwise:
        lanes.set(load(frame, address, llvm.TRUE, other))
        if mask.lanes > 1:
            otherwise()
            staging = code.allocate(type)
            code.store(other, staging)
            with _true_lanes(code, mask, address, other.element) as (lane, source):
                code.store(code.load(other.element, source), code.offset(staging, other.element, lane))
            lanes.set(code.load(type, staging))
    return lanes.get()


def store(frame: Frame, address: llvm.Value, mask: llvm.Value, values: llvm.Value) -> None:
    code = frame.code
    if mask.known and address.lanes == 1:
        code.store(values, address)
    elif values.lanes > 1 and (mask.known or _masks_in_hardware(frame, values, address)):
        kind = "store" if address.lanes == 1 else "scatter"
        name = f"llvm.masked.{kind}.{llvm.mangle(values.type)}.{llvm.mangle(address.type)}"
        mask = code.splat(mask, values.lanes)
        if kind == "store" and values.element in ("i8", "i16", "i32") and "avx512f" in frame.target.features:
            mask = _hidden(code, mask)
        code.call(name, "void", values, address, mask)
    else:
        with code.when(_all(code, mask)) as otherwise:
            store(frame, address, llvm.TRUE, values)
            if mask.lanes > 1:
                otherwise()
                with _true_lanes(code, mask, address, values.element) as (lane, destination):
                    code.store(code.extract(values, lane), destination)


def _masks_in_hardware(frame: Frame, values: llvm.Value, address: llvm.Value) -> bool:
    """Elsewhere LLVM would write a branch for each lane, which is slow to run and to compile."""
    is_wide, features = llvm.bits_of(values.type) >= 32, frame.target.features
    if address.lanes > 1:
        return is_wide and "avx512f" in features
    return "avx512bw" in features or is_wide and "avx2" in features


def _hidden(code: llvm.Function, mask: llvm.Value) -> llvm.Value:
    """If LLVM 22 sees that a truncating store has one true lane, it stores that lane untruncated."""
    bits = code.hidden(code.resize(code.bitcast(mask, f"i{mask.lanes}"), "i64"))
    return code.bitcast(code.resize(bits, f"i{mask.lanes}"), mask.type)


def _all(code: llvm.Function, mask: llvm.Value) -> llvm.Value:
    return code.compare("eq", code.bitcast(mask, f"i{mask.lanes}"), -1)


@contextlib.contextmanager
def _true_lanes(
    code: llvm.Function, mask: llvm.Value, address: llvm.Value, element: str
) -> Iterator[tuple[llvm.Value, llvm.Value]]:
    """A loop that yields the number and the address of each lane whose mask is true."""
    remaining = code.variable(code.cast("zext", code.bitcast(mask, f"i{mask.lanes}"), "i64"))
    with code.loop() as continue_while:
        bits = remaining.get()
        continue_while(code.compare("ne", bits, 0))
        lane = code.intrinsic("cttz", bits, llvm.TRUE)
        yield lane, code.offset(address, element, lane) if address.lanes == 1 else code.extract(address, lane)
        remaining.set(code.binary("and", bits, code.sub(bits, 1)))


def atomic(frame: Frame, op: Op, operands: Sequence[llvm.Value]) -> llvm.Value:
    """One lane of an atomic op. Returns what memory held."""
    code, (base, offset, mask, *values) = frame.code, operands
    ordering, element = _ORDERINGS[op.attributes.get("sem", "acq_rel")], op.result.type.element
    address = code.offset(base, llvm_element(element), offset)
    old = code.variable(llvm.constant(values[0].type, 0))
    with code.when(mask):
        if op.name == "atomic_cas":
            old.set(_compare_and_swap(code, address, values[0], values[1], ordering)[0])
        elif element == "bf16" and op.attributes["kind"] != "xchg":
            old.set(_update_bfloat(code, op.attributes["kind"], address, values[0], ordering))
        else:
            old.set(
                code.emit(old.type, f"atomicrmw {op.attributes['kind']} {address}, {values[0]} {ordering}")
            )
    return old.get()


def _compare_and_swap(
    code: llvm.Function, address: llvm.Value, expected: llvm.Value, new: llvm.Value, ordering: str
) -> tuple[llvm.Value, llvm.Value]:
    """Returns the old value, and whether it was replaced."""
    bits = f"i{llvm.bits_of(new.type)}"
    on_failure = "acquire" if ordering.startswith("acq") else "monotonic"
    operands = f"{address}, {code.bitcast(expected, bits)}, {code.bitcast(new, bits)}"
    pair = code.emit(f"{{{bits}, i1}}", f"cmpxchg {operands} {ordering} {on_failure}")
    old = code.emit(bits, f"extractvalue {pair}, 0")
    return code.bitcast(old, new.type), code.emit("i1", f"extractvalue {pair}, 1")


def _update_bfloat(
    code: llvm.Function, kind: str, address: llvm.Value, value: llvm.Value, ordering: str
) -> llvm.Value:
    """LLVM's own bf16 atomics call a rounding routine that older C runtimes lack."""
    old = code.variable(code.emit("i16", f"load atomic i16, {address} monotonic, align 2"))
    with code.loop() as continue_while:
        expected = old.get()
        left, right = widen_bfloat(code, expected), widen_bfloat(code, value)
        result = (
            code.binary(kind, left, right)
            if kind == "fadd"
            else code.intrinsic(f"{kind[1:]}num", left, right)
        )
        found, replaced = _compare_and_swap(code, address, expected, round_to_bfloat(code, result), ordering)
        old.set(found)
        continue_while(code.binary("xor", replaced, llvm.TRUE))
    return old.get()
