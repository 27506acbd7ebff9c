"""The function that applies a thread's private sums to a tensor, in runs of neighbouring elements."""

from __future__ import annotations

import dataclasses
import math

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.atomics import combine, swap_lanes, update_by_swapping
from hipsr_dsl.backends.cpu.emit.code import Code
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.polling import watch_field
from hipsr_dsl.backends.cpu.ops import LOCKED
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element, round_to_bfloat, widen_bfloat
from hipsr_dsl.core.artifact import STRIPE_BYTES
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import UPDATE

# The values from the last run's `stop` up to this one's go to the offsets `shift` more than their positions.
RUN = "[2 x i64]"

_PARAMETERS = [
    ("ptr", "", "watch"),
    ("ptr", "", "base"),
    ("ptr", "", "values"),
    ("ptr", "", "runs"),
    ("i64", "", "run_count"),
    ("i1", "", "is_sparse"),  # Identities stand for no update at all.
]


def held_as(op: Op) -> str:
    """The type in which an update's values wait."""
    element = op.result.type.element
    return "float" if element in ("f16", "bf16") else llvm_element(element)


def widened(code: llvm.Function, op: Op, values: llvm.Value) -> llvm.Value:
    if op.result.type.element == "bf16":
        return widen_bfloat(code, values)
    return code.cast("fpext", values, held_as(op))


def identity(op: Op, lanes: int) -> llvm.Value:
    lowest = -1 << op.result.type.bits - 1
    numbers = {"fadd": -0.0, "fmax": math.nan, "fmin": math.nan, "max": lowest, "min": ~lowest}
    number = (numbers | {"umin": -1, "and": -1}).get(op[UPDATE], 0)
    return llvm.constant(llvm.vector_of(held_as(op), lanes), number)


def run_fields(code: llvm.Function, runs: llvm.Value, number: llvm.Value | int) -> list[llvm.Value]:
    """The addresses of its shift and its stop."""
    return [code.offset(code.offset(runs, RUN, number), "i64", field) for field in range(2)]


def define_applying(frame: Frame, op: Op) -> str:
    """Returns the name of a function that takes `_PARAMETERS`."""
    module = frame.code.module
    name = f"apply.{op[UPDATE]}.{op.result.type.element}{'.locked' * op[LOCKED]}"
    if all(each.name != name for each in module.functions):
        suffix = f"noinline {frame.code.suffix}"
        code = Code(module, name, _PARAMETERS, prefix="internal", suffix=suffix)
        _Applier(dataclasses.replace(frame, code=code), op).write()
    return name


class _Applier:
    def __init__(self, frame: Frame, op: Op) -> None:
        self.frame, self.code, self.op = frame, frame.code, op
        self.element, self.itemsize = llvm_element(op.result.type.element), op.result.type.itemsize
        self.watch, self.base, self.values, self.runs, self.run_count, self.is_sparse = frame.code.parameters
        self.position = frame.code.variable(llvm.i64(0))

    def write(self) -> None:
        code = self.code
        hold = code.load("ptr", watch_field(code, self.watch, "hold"))
        locks = code.compare("ne", hold, llvm.Value("ptr", "null")) if self.op[LOCKED] else llvm.FALSE
        with code.count(0, self.run_count) as number, code.loop() as continue_while:
            shift, stop = (code.load("i64", field) for field in run_fields(code, self.runs, number))
            continue_while(code.compare("slt", self.position.get(), stop))
            start, end = code.offset(self.base, self.element, shift), code.variable(stop)
            if self.op[LOCKED]:
                with code.when(locks):
                    address = code.cast("ptrtoint", self.address(start), "i64")
                    room = code.sub(llvm.i64(STRIPE_BYTES), code.binary("and", address, STRIPE_BYTES - 1))
                    room = code.binary("udiv", code.add(room, self.itemsize - 1), self.itemsize)
                    end.set(code.minimum(stop, code.add(self.position.get(), room)))
                    with code.when(self.hold(hold, address)):
                        self.update_plainly(start, end.get())
            self.update_atomically(start, end.get())
        if self.op[LOCKED]:
            with code.when(locks):
                self.hold(hold, llvm.i64(0))
        code.ret()

    def hold(self, function: llvm.Value, address: llvm.Value) -> llvm.Value:
        is_alone = self.code.effect("i64", f"call i64 {function.ref}({self.watch}, {address})")
        return self.code.compare("ne", is_alone, 0)

    def address(self, start: llvm.Value) -> llvm.Value:
        return self.code.offset(start, self.element, self.position.get())

    def update_plainly(self, start: llvm.Value, stop: llvm.Value) -> None:
        """As far as whole vectors go."""
        code, lanes = self.code, self.frame.native_lanes(self.itemsize)
        with code.loop() as continue_while:
            continue_while(code.compare("sle", code.add(self.position.get(), lanes), stop))
            address, (values, is_touched) = self.address(start), self.take(lanes)
            with code.when(memory.any_true(code, is_touched)):
                new = self.updated(code.load(llvm.vector_of(self.element, lanes), address), values)
                memory.store(self.frame, address, is_touched, new)

    def update_atomically(self, start: llvm.Value, stop: llvm.Value) -> None:
        code, lanes = self.code, swap_lanes(self.frame, self.op)
        with code.loop() as continue_while:
            position, address = self.position.get(), self.address(start)
            continue_while(code.compare("slt", position, stop))
            skew = code.binary("and", code.cast("ptrtoint", address, "i64"), lanes * self.itemsize - 1)
            fits = code.compare("sle", code.add(position, lanes), stop)
            with code.when(code.select(fits, code.compare("eq", skew, 0), llvm.FALSE)) as otherwise:
                self.swap(address, lanes)
                otherwise()
                self.swap(address, 1)

    def swap(self, address: llvm.Value, lanes: int) -> None:
        code, (values, is_touched) = self.code, self.take(lanes)

        def update(old: llvm.Value) -> llvm.Value:
            return code.select(is_touched, self.updated(old, values), old)

        with code.when(memory.any_true(code, is_touched)):
            update_by_swapping(code, address, llvm.vector_of(self.element, lanes), update, "acq_rel")

    def take(self, lanes: int) -> tuple[llvm.Value, llvm.Value]:
        """The next values, and which count. The others' places may be another tensor's, of another type."""
        code, position, nothing = self.code, self.position.get(), identity(self.op, lanes)
        values = code.load(nothing.type, code.offset(self.values, nothing.element, position))
        self.position.set(code.add(position, lanes))
        bits = (code.cast("bitcast", each, f"i{llvm.bits_of(each.type)}") for each in (values, nothing))
        differs = code.compare("ne", *bits)
        return values, code.select(self.is_sparse, differs, llvm.constant(differs.type, 1))

    def updated(self, old: llvm.Value, values: llvm.Value) -> llvm.Value:
        new = combine(self.code, self.op[UPDATE], widened(self.code, self.op, old), values)
        if self.op.result.type.element == "bf16":
            return round_to_bfloat(self.code, new)
        return self.code.cast("fptrunc", new, self.element)
