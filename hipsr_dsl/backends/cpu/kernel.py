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
from hipsr_dsl.backends.cpu.scans import emit_scan
from hipsr_dsl.backends.cpu.scratch import Scratch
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
_TILE_OPS = {"dot": emit_dot, "scan": emit_scan, "turn": emit_turn}


def write_kernel(
    program: Program, schedule: Schedule, scratch: Scratch, target: CpuTarget, options: Options
) -> str:
    """LLVM text for a function that runs the programs from `first` up to `last`, x fastest."""
    module, bits = llvm.Module(), target.vector_bytes * 8
    attributes = f'nounwind "no-builtins" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    code = llvm.Function(module, symbol_for(program.name), _PARAMETERS, suffix=attributes)
    arguments, grid, first, last, scratch_start = code.parameters
    frame = Frame(code, target, options, scratch_start, scratch.buffers)
    for slot, argument in enumerate(program.arguments):
        type = llvm_element(argument.value.type.element)
        held = code.load("i8" if type == "i1" else type, code.offset(arguments, "i64", slot))
        frame.scalars[argument.value] = code.cast("trunc", held, type)

    sizes = [code.cast("zext", code.load("i32", code.offset(grid, "i32", axis)), "i64") for axis in range(3)]
    row = code.binary("udiv", first, sizes[0])
    start = [
        code.binary("urem", first, sizes[0]),
        code.binary("urem", row, sizes[1]),
        code.binary("udiv", row, sizes[1]),
    ]
    ids = [code.variable(each) for each in start]
    with code.count(first, last):
        _Writer(frame, schedule, {"program_id": [each.get() for each in ids], "num_programs": sizes}).block(
            program.body
        )
        carry = llvm.TRUE
        for program_id, size in zip(ids, sizes, strict=True):
            advanced = code.add(program_id.get(), code.cast("zext", carry, "i64"))
            carry = code.compare("eq", advanced, size)
            program_id.set(code.select(carry, llvm.i64(0), advanced))
    code.ret()
    return str(module)


class _Writer:
    def __init__(self, frame: Frame, schedule: Schedule, grid: dict[str, list[llvm.Value]]) -> None:
        self.frame, self.code, self.schedule, self.grid = frame, frame.code, schedule, grid

    def block(self, block: Block) -> None:
        for step in self.schedule.steps[block]:
            if isinstance(step, Nest):
                emit_nest(self.frame, step)
            elif step.name in _TILE_OPS:
                _TILE_OPS[step.name](self.frame, step)
            elif step.blocks:
                {"for": self.for_loop, "while": self.while_loop, "if": self.branches}[step.name](step)
            elif step.name not in ("reinterpret", "barrier") and (result := self.scalar(step)):
                self.frame.scalars[step.result] = result

    def scalar(self, op: Op) -> llvm.Value | None:
        frame, code = self.frame, self.code
        operands = [Evaluator(frame, {})(*element) for element in inputs(op)]
        match op.name:
            case "constant":
                return element_constant(op.result.type.element, op.attributes["value"])
            case "program_id" | "num_programs":
                return self.grid[op.name][op.attributes["axis"]]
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
        with self.code.count(*(self.frame.scalars[bound] for bound in op.operands[:3])) as index:
            self.frame.scalars[body.arguments[0]] = index
            carried.bind(body.arguments[1:])
            self.block(body)
            carried.assign(body.yields)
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
