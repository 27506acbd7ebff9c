"""Writes a kernel's function: the loop over programs, scalar code and control flow."""

from __future__ import annotations

from collections.abc import Sequence

from hipsr_dsl.backends.cpu import memory
from hipsr_dsl.backends.cpu.dots import emit_dot
from hipsr_dsl.backends.cpu.evaluating import Evaluator
from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.cpu.fusing import Nest, Schedule
from hipsr_dsl.backends.cpu.nests import emit_nest
from hipsr_dsl.backends.cpu.points import inputs
from hipsr_dsl.backends.cpu.prefetching import Prefetcher
from hipsr_dsl.backends.cpu.scans import emit_scan
from hipsr_dsl.backends.cpu.scratch import Scratch
from hipsr_dsl.backends.cpu.streaming import finish_streams, streamable_bases
from hipsr_dsl.backends.cpu.turns import emit_turn
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import element_constant, llvm_element
from hipsr_dsl.backends.output import symbol_for
from hipsr_dsl.ir.program import Block, Op, Program, Value
from hipsr_dsl.signature import Options
from hipsr_dsl.targets import CpuTarget

_PARAMETERS = [
    ("ptr", "noalias", "arguments"),  # Eight bytes each.
    ("ptr", "noalias", "grid"),
    ("i64", "", "first"),
    ("i64", "", "last"),
    ("ptr", "noalias align 64", "scratch"),
]
_LOG = "@hipsr_log = global [65536 x i64] zeroinitializer"


def write_kernel(
    program: Program, schedule: Schedule, scratch: Scratch, target: CpuTarget, options: Options
) -> str:
    """LLVM text for a function that runs the programs from `first` up to `last`, x fastest."""
    module, bits = llvm.Module(), target.vector_bytes * 8
    attributes = f'nounwind "no-builtins" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    code = llvm.Function(module, symbol_for(program.name), _PARAMETERS, suffix=attributes)
    arguments, grid, first, last, scratch_start = code.parameters
    sizes = [code.cast("zext", code.load("i32", code.offset(grid, "i32", axis)), "i64") for axis in range(3)]
    programs = code.mul(code.mul(sizes[0], sizes[1]), sizes[2])
    streamable = streamable_bases(program, target)
    frame = Frame(code, target, options, scratch_start, scratch.buffers, streamable, sizes, programs)
    for slot, argument in enumerate(program.arguments):
        type = llvm_element(argument.value.type.element)
        held = code.load("i8" if type == "i1" else type, code.offset(arguments, "i64", slot))
        frame.scalars[argument.value] = code.cast("trunc", held, type)

    ids = []
    remaining = first
    for size in sizes:
        ids.append(code.variable(code.binary("urem", remaining, size)))
        remaining = code.binary("udiv", remaining, size)
    with code.count(first, last):
        frame.program_ids = [each.get() for each in ids]
        next_ids = _next_program(frame)
        _Writer(frame, schedule, Prefetcher(program, schedule), next_ids).block(program.body)
        for variable, next_id in zip(ids, next_ids, strict=True):
            variable.set(next_id)
    if streamable:
        finish_streams(code)
    code.ret()
    return str(module)


def _next_program(frame: Frame) -> list[llvm.Value]:
    code, carry, ids = frame.code, llvm.TRUE, []
    for program_id, size in zip(frame.program_ids, frame.grid, strict=True):
        advanced = code.add(program_id, code.cast("zext", carry, "i64"))
        carry = code.compare("eq", advanced, size)
        ids.append(code.select(carry, llvm.i64(0), advanced))
    return ids


class _Writer:
    def __init__(
        self, frame: Frame, schedule: Schedule, prefetcher: Prefetcher, next_ids: list[llvm.Value]
    ) -> None:
        self.frame, self.code, self.schedule = frame, frame.code, schedule
        self.prefetcher, self.next_ids = prefetcher, next_ids

    def block(self, block: Block) -> None:
        frame = self.frame
        for step in self.schedule.steps[block]:
            next_tiles = self.prefetcher.next_tiles(frame, step, self.next_ids)
            match step:
                case Nest():
                    emit_nest(frame, step, next_tiles)
                case Op(name="dot"):
                    emit_dot(frame, step, next_tiles)
                case Op(name="scan"):
                    emit_scan(frame, step)
                case Op(name="turn"):
                    emit_turn(frame, step)
                case Op(name="for"):
                    self.for_loop(step)
                case Op(name="while"):
                    self.while_loop(step)
                case Op(name="if"):
                    self.branches(step)
                case Op(name="reinterpret" | "barrier"):
                    pass
                case _:
                    if result := self.scalar(step):
                        frame.scalars[step.result] = result

    def scalar(self, op: Op) -> llvm.Value | None:
        frame, code = self.frame, self.code
        operands = [Evaluator(frame, {})(*element) for element in inputs(op)]
        match op.name:
            case "constant":
                return element_constant(op.result.type.element, op.attributes["value"])
            case "program_id" | "num_programs":
                return (frame.program_ids if op.name == "program_id" else frame.grid)[op.attributes["axis"]]
            case "reshape":
                return operands[0]
            case "address":
                return code.cast("ptrtoint", operands[0], "i64")
            case "view":
                return code.cast("inttoptr", operands[0], "ptr")
            case "log":
                code.module.lines[:] = [_LOG]
                return llvm.Value("ptr", "@hipsr_log")
            case "load" | "store":
                base, offset, _, data = operands
                address = code.offset(base, data.type, offset)
                # Volatile, as a loop may be waiting for another program to write it.
                if op.name == "load":
                    return code.emit(data.type, f"load volatile {data.type}, {address}, align 1")
                code.store(data, address)
                return None
            case "atomic_rmw" | "atomic_cas":
                return memory.atomic(frame, op, operands)
        return frame.elementwise(op, operands)

    def for_loop(self, op: Op) -> None:
        body = op.blocks[0]
        carried = _Carried(self.frame, op.results)
        carried.assign(op.operands[3:])
        start, stop, step = (self.frame.scalars[bound] for bound in op.operands[:3])
        outer_repeats = self.frame.repeats
        trips = self.code.add(self.code.binary("udiv", self.code.sub(self.code.sub(stop, start), 1), step), 1)
        self.frame.repeats = self.code.mul(outer_repeats, self.code.resize(trips, "i64"))
        with self.code.count(start, stop, step) as index:
            self.frame.scalars[body.arguments[0]] = index
            carried.bind(body.arguments[1:])
            self.block(body)
            carried.assign(body.yields)
        self.frame.repeats = outer_repeats
        carried.bind(op.results)

    def while_loop(self, op: Op) -> None:
        before, after = op.blocks
        entering, leaving = _Carried(self.frame, before.arguments), _Carried(self.frame, op.results)
        entering.assign(op.operands)
        with self.code.loop() as continue_while:
            entering.bind(before.arguments)
            self.block(before)
            leaving.assign(before.yields[1:])
            continue_while(self.frame.scalars[before.yields[0]])
            leaving.bind(after.arguments)
            self.block(after)
            entering.assign(after.yields)
        leaving.bind(op.results)

    def branches(self, op: Op) -> None:
        results = _Carried(self.frame, op.results)
        with self.code.when(self.frame.scalars[op.operands[0]]) as otherwise:
            for block in op.blocks:
                self.block(block)
                results.assign(block.yields)
                if block is op.blocks[0]:
                    otherwise()
        results.bind(op.results)


class _Carried:
    """The scalars among values that cross the edge of a region. Tiles cross in scratch."""

    def __init__(self, frame: Frame, values: Sequence[Value]) -> None:
        self.scalars = frame.scalars
        self.variables = {
            slot: frame.code.variable(llvm.poison(llvm_element(value.type.element)))
            for slot, value in enumerate(values)
            if not value.shape
        }

    def assign(self, values: Sequence[Value]) -> None:
        for slot, variable in self.variables.items():
            variable.set(self.scalars[values[slot]])

    def bind(self, values: Sequence[Value]) -> None:
        for slot, variable in self.variables.items():
            self.scalars[values[slot]] = variable.get()
