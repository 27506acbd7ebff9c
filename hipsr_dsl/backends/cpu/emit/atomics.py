"""Atomic operations on the user's tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.memory import all_true
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile
from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element, round_to_bfloat, widen_bfloat
from hipsr_dsl.tile.analysis.elements import inputs, whole
from hipsr_dsl.tile.analysis.indices.affine import AffineAnalysis, contiguous_axis
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import BASE, DATA, MASK, OFFSETS, SEMANTICS, UPDATE

_WIDEST_SWAP = 16  # Bytes.
_INTRINSICS = {
    "max": "smax",
    "min": "smin",
    "umax": "umax",
    "umin": "umin",
    "fmax": "maxnum",
    "fmin": "minnum",
}


def emit_atomic_nest(frame: Frame, nest: Nest, next_tiles: list[NextTile]) -> None:
    """A lane at a time, but neighbours that one compare-and-swap covers go together."""
    code, (op,), length = frame.code, nest.ops, nest.shape[nest.axis]
    lanes, is_sum = swap_lanes(frame, op), op.name == "atomic_rmw" and op[UPDATE] != "xchg"
    may_group = is_sum and length >= lanes > 1 and contiguous_axis(op[OFFSETS]) == nest.axis
    with frame.loops(nest.shape, (axis for axis in range(len(nest.shape)) if axis != nest.axis)) as outer:
        for tile in next_tiles:  # An atomic waits for its line before the next one can ask for another.
            tile.fetch_row(code, outer)
        counter = code.variable(llvm.i64(0))
        with code.loop() as continue_while:
            if may_group:
                _add_groups(frame, nest, outer, counter, lanes)
            count = counter.get()
            continue_while(code.compare("slt", count, length))
            evaluate = Evaluator(frame, {**outer, nest.axis: count})
            old = atomic(frame, op, [evaluate(*element) for element in inputs(op)])
            frame.write(op.result, evaluate.indices(whole(nest.shape)), old)
            counter.set(code.add(count, 1))


def swap_lanes(frame: Frame, op: Op) -> int:
    """How many of an atomic's elements one compare-and-swap covers."""
    has_wide_swap = frame.target.architecture == "aarch64" or "avx2" in frame.target.features
    return _WIDEST_SWAP // op.result.type.itemsize if has_wide_swap else 1


def _add_groups(
    frame: Frame, nest: Nest, outer: dict[int, llvm.Value], counter: llvm.Variable, lanes: int
) -> None:
    """For as long as the next `lanes` are unmasked, adjacent and aligned."""
    code, (op,), point = frame.code, nest.ops, whole(nest.shape)
    analysis, row = AffineAnalysis({nest.axis: nest.shape[nest.axis]}), Evaluator(frame, outer)
    form = analysis.form(op[OFFSETS], point)
    assert form
    is_one_run, start = row.scalar(analysis.holds_everywhere(*form.conditions)), row.scalar(form.base)
    with code.loop() as continue_while:
        count = counter.get()
        continue_while(code.compare("sle", count, nest.shape[nest.axis] - lanes))
        evaluate = Evaluator(frame, {**outer, nest.axis: count}, nest.axis, lanes)
        continue_while(all_true(code, evaluate(op[MASK], point)))
        first = code.variable(code.add(start, code.resize(count, start.type)))
        with code.when(code.binary("xor", is_one_run, llvm.TRUE)):
            offsets = replace(evaluate, known=dict(evaluate.known)).vector(op[OFFSETS], point)
            first.set(code.extract(offsets, 0))
            run = code.add(code.splat(first.get(), lanes), llvm.constant_vector(start.type, range(lanes)))
            continue_while(all_true(code, code.compare("eq", offsets, run)))
        address = code.offset(frame.scalars[op[BASE]], llvm_element(op.result.type.element), first.get())
        skew = code.binary("and", code.cast("ptrtoint", address, "i64"), _WIDEST_SWAP - 1)
        continue_while(code.compare("eq", skew, 0))
        frame.bounds.check_span(op, code.resize(first.get(), "i64"), tuple(range(lanes)), llvm.TRUE)
        old = _apply_by_swapping(code, op, address, evaluate.vector(op[DATA], point))
        frame.write(op.result, evaluate.indices(point), old)
        counter.set(code.add(count, lanes))


def atomic(frame: Frame, op: Op, operands: Sequence[llvm.Value]) -> llvm.Value:
    """One lane of an atomic op. Returns what memory held."""
    code, (base, offset, mask, *values) = frame.code, operands
    element = op.result.type.element
    address = code.offset(base, llvm_element(element), offset)
    old = code.variable(llvm.constant(values[0].type, 0))
    with code.when(mask):
        frame.bounds.check_span(op, code.resize(offset, "i64"), (0,), llvm.TRUE)
        if op.name == "atomic_cas":
            old.set(_compare_and_swap(code, address, values[0], values[1], _ordering(op))[0])
        elif element == "bf16" and op[UPDATE] != "xchg":
            # LLVM's own bf16 atomics call a rounding routine that older C runtimes lack.
            old.set(_apply_by_swapping(code, op, address, values[0]))
        else:
            old.set(code.effect(old.type, f"atomicrmw {op[UPDATE]} {address}, {values[0]} {_ordering(op)}"))
    return old.get()


def combine(code: llvm.Function, kind: str, old: llvm.Value, value: llvm.Value) -> llvm.Value:
    """What an update of this kind leaves in memory."""
    if kind in _INTRINSICS:
        return code.intrinsic(_INTRINSICS[kind], old, value)
    return code.binary(kind, old, value)


def _ordering(op: Op) -> str:
    return "monotonic" if op[SEMANTICS] == "relaxed" else op[SEMANTICS]


def _compare_and_swap(
    code: llvm.Function, address: llvm.Value, expected: llvm.Value, new: llvm.Value, ordering: str
) -> tuple[llvm.Value, llvm.Value]:
    """Returns the old value, and whether it was replaced."""
    bits = f"i{llvm.bits_of(new.type) * new.lanes}"
    on_failure = "acquire" if ordering.startswith("acq") else "monotonic"
    operands = f"{address}, {code.bitcast(expected, bits)}, {code.bitcast(new, bits)}"
    pair = code.effect(f"{{{bits}, i1}}", f"cmpxchg {operands} {ordering} {on_failure}")
    old, is_replaced = code.fields(pair)
    return code.bitcast(old, new.type), is_replaced


def _apply_by_swapping(code: llvm.Function, op: Op, address: llvm.Value, value: llvm.Value) -> llvm.Value:
    kind, is_bfloat = op[UPDATE], op.result.type.element == "bf16"

    def update(old: llvm.Value) -> llvm.Value:
        left, right = (widen_bfloat(code, each) if is_bfloat else each for each in (old, value))
        new = combine(code, kind, left, right)
        return round_to_bfloat(code, new) if is_bfloat else new

    return update_by_swapping(code, address, value.type, update, _ordering(op))


def update_by_swapping(
    code: llvm.Function,
    address: llvm.Value,
    type: str,
    update: Callable[[llvm.Value], llvm.Value],
    ordering: str,
) -> llvm.Value:
    """Returns what memory held."""
    guess = code.effect(type, f"load volatile {type}, {address}, align 1")
    old = code.variable(guess)
    with code.loop() as continue_while:
        expected = old.get()
        found, replaced = _compare_and_swap(code, address, expected, update(expected), ordering)
        old.set(found)
        continue_while(code.binary("xor", replaced, llvm.TRUE))
    return old.get()
