"""Loads and stores on the user's tensors. A masked lane is never touched."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.storage import SLACK
from hipsr_dsl.backends.llvm import builder as llvm


def load(
    frame: Frame, address: llvm.Value, mask: llvm.Value, other: llvm.Value, volatile: bool = False
) -> llvm.Value:
    """`address` is that of the first lane, or a vector of every lane's."""
    code, type = frame.code, other.type
    if mask.known and address.lanes == 1:
        return code.effect(type, f"load {'volatile ' * volatile}{type}, {address}, align 1")
    if mask.lanes == address.lanes == 1 < other.lanes <= SLACK * 8 // max(llvm.bits_of(type), 8):
        # A masked load is very slow where no page is mapped, as just before a tensor that is padded by masks.
        return code.select(
            mask, load(frame, code.select(mask, address, frame.scratch), llvm.TRUE, other, volatile), other
        )
    if other.lanes > 1 and (mask.known or _masks_in_hardware(frame, other, address)):
        kind = "load" if address.lanes == 1 else "gather"
        if kind == "load":  # For the same reason, as in the rows of a tile that lie past a tensor's end.
            address = code.select(any_true(code, mask), address, frame.scratch)
        name = f"llvm.masked.{kind}.{llvm.mangle(type)}.{llvm.mangle(address.type)}"
        return code.call(name, type, address, code.splat(mask, other.lanes), other)
    if address.lanes > 1:  # With no branch: masked lanes read scratch.
        harmless = code.select(mask, address, code.splat(frame.scratch, address.lanes))
        return code.select(mask, load(frame, harmless, llvm.TRUE, llvm.poison(type), volatile), other)
    lanes = code.variable(other)
    with code.when(all_true(code, mask)) as otherwise:
        lanes.set(load(frame, address, llvm.TRUE, other, volatile))
        if mask.lanes > 1:
            otherwise()
            spilled = code.allocate(type)
            code.store(other, spilled)
            with _true_lanes(code, mask, address, other.element) as (lane, source):
                code.store(code.load(other.element, source), code.offset(spilled, other.element, lane))
            lanes.set(code.load(type, spilled))
    return lanes.get()


def load_pattern(
    code: llvm.Function, address: llvm.Value, element: str, distances: Sequence[int]
) -> llvm.Value:
    """Lanes that lie close to the first. Two loads, which may overlap, cover them and nothing beyond."""
    low, span = min(distances), max(distances) - min(distances) + 1
    width = 1 << span.bit_length() - 1
    type, picks = llvm.vector_of(element, width), [distance - low for distance in distances]
    first = code.load(type, code.offset(address, element, low))
    if span == width:
        return code.splat(first, len(picks)) if span == 1 else code.shuffle(first, picks)
    second = code.load(type, code.offset(address, element, low + span - width))
    return code.shuffle(first, [pick if pick < width else pick + 2 * width - span for pick in picks], second)


def store(frame: Frame, address: llvm.Value, mask: llvm.Value, values: llvm.Value) -> None:
    code = frame.code
    if mask.known and address.lanes == 1:
        code.store(values, address)
        return
    is_masked_freely = "avx512f" in frame.target.features and _masks_in_hardware(frame, values, address)
    if values.lanes > 1 and (mask.known or is_masked_freely):
        _store_masked(frame, address, mask, values)
        return
    with code.when(all_true(code, mask)) as otherwise:  # AVX2's masked store is very slow on AMD's cores.
        store(frame, address, llvm.TRUE, values)
        if mask.lanes == 1:
            return
        otherwise()
        if _masks_in_hardware(frame, values, address):
            _store_masked(frame, address, mask, values)
        else:
            with _true_lanes(code, mask, address, values.element) as (lane, destination):
                code.store(code.extract(values, lane), destination)


def _store_masked(frame: Frame, address: llvm.Value, mask: llvm.Value, values: llvm.Value) -> None:
    code, kind = frame.code, "store" if address.lanes == 1 else "scatter"
    name = f"llvm.masked.{kind}.{llvm.mangle(values.type)}.{llvm.mangle(address.type)}"
    mask = code.splat(mask, values.lanes)
    if kind == "store" and values.element in ("i8", "i16", "i32") and "avx512f" in frame.target.features:
        mask = _hidden(code, mask)
    code.call(name, "void", values, address, mask)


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


def all_true(code: llvm.Function, mask: llvm.Value) -> llvm.Value:
    return code.compare("eq", code.bitcast(mask, f"i{mask.lanes}"), -1)


def any_true(code: llvm.Function, mask: llvm.Value) -> llvm.Value:
    return code.compare("ne", code.bitcast(mask, f"i{mask.lanes}"), 0)


def prefetch(code: llvm.Function, address: llvm.Value, is_exclusive: bool = False) -> None:
    """Into the second level, as data."""
    code.call("llvm.prefetch.p0", "void", address, llvm.i32(is_exclusive), llvm.i32(2), llvm.i32(1))


@contextlib.contextmanager
def each_true_lane(code: llvm.Function, mask: llvm.Value, *vectors: llvm.Value) -> Iterator[list[llvm.Value]]:
    """A loop that yields each such lane of the vectors, in order."""
    staged = [(each.element, code.allocate(each.type)) for each in vectors]
    for vector, (_, place) in zip(vectors, staged, strict=True):
        code.store(vector, place)
    lanes = vectors[0].lanes
    with contextlib.ExitStack() as stack:
        if mask.lanes > 1 and not mask.known:
            lane, _ = stack.enter_context(_true_lanes(code, mask, staged[0][1], staged[0][0]))
        else:
            stack.enter_context(code.only_if(mask))
            lane = stack.enter_context(code.count(0, lanes))
        yield [code.load(element, code.offset(place, element, lane)) for element, place in staged]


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
