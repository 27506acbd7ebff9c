"""Emits loads, stores and atomics on global memory."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import takewhile

from hipsr_dsl.backends.gpu.code import bytes_of, raw_type
from hipsr_dsl.backends.gpu.emit.emitter import Emitter
from hipsr_dsl.backends.gpu.emit.moves import Window
from hipsr_dsl.backends.gpu.layout.linear import span
from hipsr_dsl.backends.gpu.ops import BUFFER, RUNS, UNFINISHED, layout_of, slot_bytes
from hipsr_dsl.backends.gpu.registers import Tile
from hipsr_dsl.backends.gpu.vendor import GLOBAL_POINTER, Address
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import is_all_zeros, llvm_element
from hipsr_dsl.tile.analysis.memory import acquires, releases, writes
from hipsr_dsl.tile.ir import Op, Value
from hipsr_dsl.tile.ops import DATA, OFFSETS, SCOPE, SOURCE, UPDATE

_WORTHWHILE_STEP = 8  # This many elements give a wave enough independent work.
_LONGEST_BURST = 64  # No more accesses can be in flight, and scheduling takes quadratic time.
_LOG = "@hipsr_log = protected addrspace(1) global [65536 x i64] zeroinitializer, align 16"


def emit_base(emitter: Emitter, op: Op) -> None:
    code = emitter.code
    if op.name == "log":
        if _LOG not in code.module.lines:
            code.module.lines.append(_LOG)
        value = llvm.Value(GLOBAL_POINTER, "@hipsr_log")
    else:
        value = code.cast(
            op.name, emitter.scalar(op[SOURCE]), GLOBAL_POINTER if op.name == "inttoptr" else "i64"
        )
    emitter.define(op.result, {0: value})


def emit_load(emitter: Emitter, op: Op) -> None:
    emitter.define(op.result, _load(emitter, op))


def _load(emitter: Emitter, op: Op) -> dict[int, llvm.Value]:
    code, layout, element = emitter.code, layout_of(op[OFFSETS]), llvm_element(op[DATA].type.element)
    vector, repeated, irregular = op[RUNS]
    loaded = {
        registers[0]: _read(emitter, op, registers, address) for registers, address in _accesses(emitter, op)
    }
    heads = _reload_heads(emitter, op, loaded) if irregular else loaded
    values: dict[int, llvm.Value] = {}
    for first in layout.registers(without=sum(vector)):
        source = heads if irregular == vector or not first & sum(irregular) else loaded
        values.update(zip(_run(first, vector), code.split(source[first & ~repeated], element), strict=True))
    return values


def _read(emitter: Emitter, op: Op, registers: list[int], address: Address) -> llvm.Value:
    code, other = emitter.code, op[DATA]
    loaded = emitter.vendor.load(address, raw_type(llvm_element(other.type.element), len(registers)))
    mask = address.is_active(code)
    if mask.known or is_all_zeros(other):
        return loaded
    return code.select(mask, loaded, code.join([emitter.tiles[other][at] for at in registers]))


def _reload_heads(emitter: Emitter, op: Op, loaded: dict[int, llvm.Value]) -> dict[int, llvm.Value]:
    """The vectors that hold the heads of runs, mended in the rare thread where one is out of line."""
    code, vector, element = emitter.code, op[RUNS].vector, llvm_element(op[DATA].type.element)
    mended = {first: code.variable(value) for first, value in loaded.items()}
    with code.when(_has_stray_head(emitter, op, list(loaded))):
        for first, variable in mended.items():
            registers = [first] if op[RUNS].irregular == vector else _run(first, vector)
            head = code.split(_read(emitter, op, registers, _address(emitter, op, first)), element)
            variable.set(code.join([*head, *code.split(loaded[first], element)[len(head) :]]))
    return {first: variable.get() for first, variable in mended.items()}


def _has_stray_head(emitter: Emitter, op: Op, firsts: list[int]) -> llvm.Value:
    """Whether the head of any of these runs has another offset or mask than the rest of its run implies."""
    code, strays = emitter.code, dict[llvm.Value, None]()
    for first in firsts:
        head, run = _address(emitter, op, first), _run_address(emitter, op, first)
        uniform = llvm.constant(head.offset.uniform.type, 0)
        if head.offset.uniform != run.offset.uniform:
            uniform = code.sub(head.offset.uniform, run.offset.uniform)
        moved = code.add(code.add(head.offset.varying, uniform), head.offset.constant - run.offset.constant)
        strays[code.compare("ne", moved, run.offset.varying)] = None
        if head.mask != run.mask:
            strays[code.binary("xor", head.mask, run.mask)] = None
    return functools.reduce(functools.partial(code.binary, "or"), strays)


def emit_async_copy(emitter: Emitter, op: Op) -> None:
    code, layout = emitter.code, layout_of(op[OFFSETS])
    window = Window(emitter, op[BUFFER], layout)
    destination = window.wave_pointer if emitter.vendor.copies_in_lane_order else window.pointer

    def start_copies() -> None:
        for registers, address in _accesses(emitter, op):
            emitter.vendor.start_copy(destination(registers[0]), address, len(registers) * address.itemsize)

    if not op[RUNS].irregular:
        start_copies()
        return
    with code.when(_has_stray_head(emitter, op, _firsts(op))) as otherwise:
        window.write(Tile(code, _load(emitter, op)), llvm.TRUE)
        emitter.vendor.skip_copies()
        otherwise()
        start_copies()


def emit_wait_copies(emitter: Emitter, op: Op) -> None:
    """The next wait is for the copies that follow this one, so nothing should come between."""
    following = takewhile(
        lambda each: each.name != "gpu.commit_copies", op.block.ops[op.block.ops.index(op) :]
    )
    copies = [
        each
        for each in following
        if each.name == "gpu.async_copy" and {*each.operands[:3]} <= emitter.tiles.keys()
    ]
    emitter.vendor.prepare_copies(address for copy in copies for _, address in _accesses(emitter, copy))
    size = sum(map(slot_bytes, op.operands)) // emitter.vendor.workgroup.threads
    emitter.vendor.wait_copies(op[UNFINISHED], size)


def emit_store(emitter: Emitter, op: Op) -> None:
    code, tile = emitter.code, emitter.tiles[op[DATA]]
    is_stray = _has_stray_head(emitter, op, _firsts(op)) if op[RUNS].irregular else llvm.FALSE
    for registers, address in _accesses(emitter, op):
        if registers[0] and tile.depth > 1 and len(registers) >= _WORTHWHILE_STEP and not emitter.has_dot:
            emitter.vendor.close_step()
        address = address._replace(mask=code.binary("and", address.mask, code.binary("xor", is_stray, 1)))
        emitter.vendor.store(address, code.join([tile[register] for register in registers]))
    if op[RUNS].irregular:
        with code.when(is_stray):
            for registers, run in _accesses(emitter, op):
                for distance, register in enumerate(registers):
                    address = _moved(run, distance) if distance else _address(emitter, op, register)
                    emitter.vendor.store(address, code.join([tile[register]]))


def emit_atomic(emitter: Emitter, op: Op) -> None:
    """The elements of a tile have no order among themselves, so one fence on each side serves them all."""
    code, element = emitter.code, llvm_element(op.result.type.element)
    scope = emitter.vendor.atomic_scopes[op[SCOPE]]
    if releases(op):
        emitter.vendor.release(scope)
    values: dict[int, llvm.Value] = {}
    for registers, address in _accesses(emitter, op):
        operands = [code.join([emitter.tiles[tile][at] for at in registers]) for tile in op.operands[3:]]
        pointer = emitter.vendor.pointer(address)
        old = code.variable(llvm.constant(operands[0].type, 0))
        with code.only_if(address.is_active(code)):
            old.set(_atomic(emitter, op, pointer, operands, f"{scope} monotonic"))
        values.update(zip(registers, code.split(old.get(), element), strict=True))
    if acquires(op):
        code.statement(f"fence {scope} acquire")
    emitter.define(op.result, values)


def _atomic(
    emitter: Emitter, op: Op, pointer: llvm.Value, operands: list[llvm.Value], order: str
) -> llvm.Value:
    code, raw = emitter.code, operands[0].type
    align = f"align {bytes_of(raw)}"
    if op.name == "atomic_cas":
        pair = code.effect(
            f"{{{raw}, i1}}", f"cmpxchg {pointer}, {operands[0]}, {operands[1]} {order} monotonic, {align}"
        )
        return code.emit(raw, f"extractvalue {pair}, 0")
    kind, element = op[UPDATE], op.result.type
    if kind.startswith("f") and element.bits == 8:
        raise op.error(f"a GPU has no atomic {kind[1:]} on 8-bit floats", "Accumulate in float32 instead.")
    name = "bfloat" if element.element == "bf16" else llvm_element(element.element)
    type = llvm.vector_of(name, bytes_of(raw) // element.itemsize) if kind.startswith("f") else raw
    hints = emitter.vendor.atomic_hints if op[SCOPE] != "sys" else ""
    text = f"atomicrmw {kind} {pointer}, {code.bitcast(operands[0], type)} {order}, {align}{hints}"
    return code.bitcast(code.effect(type, text), raw)


def _run(first: int, bits: Sequence[int]) -> list[int]:
    return [first | register for register in span(bits)]


def _firsts(op: Op) -> list[int]:
    """The first register of each instruction."""
    return layout_of(op[OFFSETS]).registers(without=sum(op[RUNS].vector) | op[RUNS].repeated)


def _accesses(emitter: Emitter, op: Op) -> Iterator[tuple[list[int], Address]]:
    """The registers and the address of each instruction."""
    for count, first in enumerate(_firsts(op)):
        if count and count % _LONGEST_BURST == 0:
            emitter.vendor.close_region()
        yield _run(first, op[RUNS].vector), _run_address(emitter, op, first)


def _run_address(emitter: Emitter, op: Op, first: int) -> Address:
    """A run whose head may be out of line goes by its second element."""
    if not (irregular := op[RUNS].irregular):
        return _address(emitter, op, first)
    second = _address(emitter, op, first | irregular[0])
    return _moved(second, -1) if irregular == op[RUNS].vector else second


def _moved(address: Address, distance: int) -> Address:
    offset = address.offset._replace(constant=address.offset.constant + distance)
    return address._replace(offset=offset, is_count=False)


def _address(emitter: Emitter, op: Op, register: int) -> Address:
    """Of replicas, only the first writes."""
    code, (base, offsets, mask) = emitter.code, op.operands[:3]
    uniform, varying = _split_mask(mask)
    uniform_mask = llvm.TRUE
    for condition in uniform:
        uniform_mask = code.binary("and", uniform_mask, emitter.scalar(condition))
    may_write = emitter.thread_has(layout_of(offsets).replica_mask if writes(op) else 0, 0)
    active = code.binary("and", may_write, emitter.tiles[varying][register] if varying else llvm.TRUE)
    return Address(
        op,
        emitter.scalar(base),
        emitter.specs.get(base),
        emitter.tiles[offsets].sum(register),
        active,
        uniform_mask,
        emitter.facts[offsets].is_count,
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
