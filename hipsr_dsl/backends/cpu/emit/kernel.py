"""Writes a kernel's function: the loop over programs, scalar code and control flow."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from hipsr_dsl.backends.cpu.dot.packing_cache import cached_operands, kept_operand_of
from hipsr_dsl.backends.cpu.emit.atomics import atomic, emit_atomic_nest
from hipsr_dsl.backends.cpu.emit.bounds import Bounds
from hipsr_dsl.backends.cpu.emit.code import Code
from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.histograms import emit_histogram
from hipsr_dsl.backends.cpu.emit.memory import load
from hipsr_dsl.backends.cpu.emit.microkernel import emit_microkernel
from hipsr_dsl.backends.cpu.emit.nests import emit_nest
from hipsr_dsl.backends.cpu.emit.next_tiles import NextTile
from hipsr_dsl.backends.cpu.emit.non_temporal import fence_non_temporal_stores, non_temporal_bases
from hipsr_dsl.backends.cpu.emit.packing_cache import PackingCache
from hipsr_dsl.backends.cpu.emit.polling import Poller
from hipsr_dsl.backends.cpu.emit.prefetching import Prefetcher
from hipsr_dsl.backends.cpu.emit.private_sums import PrivateSums
from hipsr_dsl.backends.cpu.emit.programs import Programs, ProgramsInLockstep, programs_of
from hipsr_dsl.backends.cpu.emit.scans import emit_scan
from hipsr_dsl.backends.cpu.emit.sorts import emit_sort
from hipsr_dsl.backends.cpu.emit.stores import emit_store
from hipsr_dsl.backends.cpu.emit.transposes import emit_transpose
from hipsr_dsl.backends.cpu.emit.words import emit_pack_words
from hipsr_dsl.backends.cpu.nests import Nest, Step, schedule_of
from hipsr_dsl.backends.cpu.ops import BATCH, PRIVATE, TURN
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.backends.output import symbol_for
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import inputs
from hipsr_dsl.tile.analysis.memory import MemoryModel, acquires, is_atomic, releases
from hipsr_dsl.tile.edges import BOUNDS
from hipsr_dsl.tile.ir import Block, Op, Program, Value

_PARAMETERS = [
    ("ptr", "noalias", "arguments"),  # A word each, and then what `Bounds` reads.
    ("ptr", "noalias", "grid"),
    ("i64", "", "first"),
    ("i64", "", "last"),
    ("ptr", "noalias align 64", "scratch"),
    ("ptr", "", "watch"),
]
_LOG = "@hipsr_log = global [65536 x i64] zeroinitializer"


def write_kernel(program: Program, target: CpuTarget, options: Options) -> str:
    """LLVM text for a function that runs the programs from `first` up to `last`, in `grid_order`.

    A thread that has gathered sums privately ends with an empty range, which adds them to the tensors.
    """
    module, bits = llvm.Module(), target.vector_bytes * 8
    attributes = f'nounwind "no-builtins" "prefer-vector-width"="{bits}" "min-legal-vector-width"="{bits}"'
    code = Code(module, symbol_for(program.name, target), _PARAMETERS, suffix=attributes)
    arguments, grid, first, last, scratch, watch = code.parameters
    sizes = [code.cast("zext", code.load("i32", code.offset(grid, "i32", axis)), "i64") for axis in range(3)]
    programs = code.mul(code.mul(sizes[0], sizes[1]), sizes[2])
    bypassing, dots = non_temporal_bases(program, target), len(program.body.walk("cpu.microkernel"))
    poller, scalars = Poller(code, watch), {}
    for slot, argument in enumerate(program.body.arguments):
        type = llvm_element(argument.type.element)
        held = code.load("i8" if type == "i1" else type, code.offset(arguments, "i64", slot))
        scalars[argument] = code.cast("trunc", held, type)
    bounds = Bounds(code, program, arguments, scalars, poller)
    frame = Frame(code, target, options, program, scratch, bypassing, sizes, programs, dots, scalars, bounds)

    writer = _Writer(frame, programs_of(frame, first, last), poller)
    if writer.sums.ops:
        with code.when(code.compare("eq", first, last)):
            writer.sums.merge()
    with writer.programs.each() as follows:
        for cache in writer.caches.values():
            cache.start_program(follows)
        writer.block(program.body)
    if bypassing:
        fence_non_temporal_stores(code)
    code.ret()
    poller.finish()
    return str(module)


class _Writer:
    def __init__(self, frame: Frame, programs: Programs, poller: Poller) -> None:
        self.frame, self.code, self.poller, self.programs = frame, frame.code, poller, programs
        program = frame.program
        self.memory, self.schedule = MemoryModel(program), schedule_of(program)
        self.prefetcher, self.sums = Prefetcher(program, self.schedule), PrivateSums(frame, program, poller)
        cached = (tile for loop in program.body.walk("for") for tile in cached_operands(loop))
        self.caches = {tile: PackingCache(frame, tile) for tile in cached}
        self.iteration = self.is_last_iteration = llvm.FALSE  # Of the innermost `for` loop.

    def block(self, block: Block) -> None:
        for step in self.schedule[block]:
            with self.code.only_if(self.is_needed(step)):
                self.step(step)

    def is_needed(self, step: Step) -> llvm.Value:
        op = step.ops[0] if isinstance(step, Nest) else step
        if op[BATCH] > 1:
            is_full = self.code.compare("eq", self.iterations_waiting(op), op[BATCH])
            return self.code.binary("or", is_full, self.is_last_iteration)
        return self.caches[tile].needs_packing if (tile := kept_operand_of(op)) else llvm.TRUE

    def iterations_waiting(self, dot: Op) -> llvm.Value:
        if dot[BATCH] == 1:
            return llvm.i64(1)
        return self.code.add(self.code.binary("urem", self.iteration, dot[BATCH]), 1)

    def step(self, step: Step) -> None:
        """An atomic carries its own ordering."""
        ops = [access for access, _ in step.accesses] if isinstance(step, Nest) else [step]
        if any(releases(op) and not is_atomic(op) for op in ops):
            self.code.statement("fence release")
        self.unordered_step(step)
        if any(acquires(op) and not is_atomic(op) for op in ops):
            self.code.statement("fence acquire")

    def unordered_step(self, step: Step) -> None:
        frame = self.frame
        next_tiles = self.prefetcher.next_tiles(frame, step, self.is_needed)
        if is_atomic(step.ops[0] if isinstance(step, Nest) else step):
            self.atomic_step(step, next_tiles)
        elif isinstance(step, Nest):
            emit_nest(frame, step, next_tiles)
        elif step.name == "cpu.microkernel":
            emit_microkernel(frame, step, next_tiles, self.iterations_waiting(step))
        elif step.name == "cpu.transpose":
            emit_transpose(frame, step, next_tiles)
        elif step.name == "cpu.pack_words":
            emit_pack_words(frame, step)
        elif step.name == "cpu.sort_rows":
            emit_sort(frame, step)
        elif step.name == "histogram":
            emit_histogram(frame, step)
        elif step.name == "scan":
            emit_scan(frame, step)
        elif step.is_control_flow:
            {"for": self.for_loop, "while": self.while_loop, "if": self.branches}[step.name](step)
        elif step.name not in ("cpu.reinterpret", "barrier") and (result := self.scalar(step)):
            frame.scalars[step.result] = result

    def atomic_step(self, step: Step, next_tiles: list[NextTile]) -> None:
        frame, op = self.frame, step.ops[0] if isinstance(step, Nest) else step
        if isinstance(step, Nest) and op[PRIVATE]:
            with self.sums.taking_vectors(op):
                emit_nest(frame, step, next_tiles)
        elif isinstance(step, Nest):
            emit_atomic_nest(frame, step, next_tiles)
        elif op[PRIVATE]:
            self.sums.take_scalar(op)
        else:
            frame.scalars[op.result] = atomic(frame, op, [frame.scalars[each] for each in op.operands])

    def scalar(self, op: Op) -> llvm.Value | None:
        frame, code = self.frame, self.code
        operands = [Evaluator(frame, {})(*element) for element in inputs(op)]
        match op.name:
            case "reshape":
                return operands[0]
            case "ptrtoint" | "inttoptr":
                return code.cast(op.name, operands[0], op.result.type.element)
            case "log":
                code.module.lines[:] = [_LOG]
                return llvm.Value("ptr", "@hipsr_log")
            case "load":  # Volatile, as a loop may be waiting for another program to write it.
                base, offset, mask, data = operands
                return load(frame, code.offset(base, data.type, offset), mask, data, volatile=True)
            case "store":
                emit_store(Evaluator(frame, {}), op, ())
                return None
        return frame.compute(op, operands)

    def for_loop(self, op: Op) -> None:
        frame, code, body = self.frame, self.code, op.blocks[0]
        start, stop, step = (frame.scalars[bound] for bound in op.operands[:BOUNDS])
        outer = frame.repeats, self.iteration, self.is_last_iteration
        trips = code.add(code.binary("udiv", code.sub(code.sub(stop, start), 1), step), 1)
        frame.repeats = code.mul(frame.repeats, code.resize(trips, "i64"))
        carried, iterations = _Carried(frame, op.results), code.variable(llvm.i64(0))
        carried.assign(op.operands[BOUNDS:])
        caches = [self.caches[tile] for tile in cached_operands(op)]
        for cache in caches:
            cache.start_loop()
        first = code.variable(start)
        lockstep = self.programs if op[TURN] and isinstance(self.programs, ProgramsInLockstep) else None
        if lockstep:
            lockstep.resume(op, state := [first, *carried.variables.values()])
        with code.count(first.get(), stop, step) as index:
            frame.scalars[body.arguments[0]] = index
            carried.bind(body.arguments[1:])
            self.iteration = iterations.get()
            self.is_last_iteration = code.compare("sge", code.add(index, step), stop)
            for cache in caches:
                cache.start_iteration(self.iteration)
            self.block(body)
            carried.assign(body.yields)
            iterations.set(code.add(self.iteration, 1))
            self.poller.count_trip(op)
            if lockstep:
                first.set(code.add(index, step))
                has_had_turn = code.compare("eq", iterations.get(), op[TURN])
                is_due = code.select(self.is_last_iteration, llvm.FALSE, has_had_turn)
                lockstep.end_iteration(op, state, is_due)
        for cache in caches:
            cache.finish_loop(iterations.get())
        carried.bind(op.results)
        frame.repeats, self.iteration, self.is_last_iteration = outer

    def while_loop(self, op: Op) -> None:
        before, after = op.blocks
        entering, leaving = _Carried(self.frame, before.arguments), _Carried(self.frame, op.results)
        entering.assign(op.operands)
        counting = contextlib.nullcontext(functools.partial(self.poller.count_trip, op))
        with (
            self.poller.waiting(op) if self.memory.may_wait(op) else counting as count,
            self.code.loop() as continue_while,
        ):
            entering.bind(before.arguments)
            self.block(before)
            leaving.assign(before.yields[1:])
            continue_while(self.frame.scalars[before.yields[0]])
            leaving.bind(after.arguments)
            self.block(after)
            entering.assign(after.yields)
            count()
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
