"""The CPU back end's stages, in order."""

from __future__ import annotations

import re

from hipsr_dsl.backends.cpu.dot.dead_rows import drop_dead_rows
from hipsr_dsl.backends.cpu.dot.lowering import lower_dots
from hipsr_dsl.backends.cpu.dot.packing_cache import cache_packed_operands
from hipsr_dsl.backends.cpu.dot.unpacked import leave_operands_unpacked
from hipsr_dsl.backends.cpu.dot.vectors import multiply_vectors
from hipsr_dsl.backends.cpu.emit import avx512
from hipsr_dsl.backends.cpu.emit.kernel import write_kernel
from hipsr_dsl.backends.cpu.ops import LOCKED, NEST
from hipsr_dsl.backends.cpu.passes import materialise
from hipsr_dsl.backends.cpu.passes.exact_roundings import skip_exact_roundings
from hipsr_dsl.backends.cpu.passes.fusion import fuse_nests
from hipsr_dsl.backends.cpu.passes.in_place import update_in_place
from hipsr_dsl.backends.cpu.passes.interleaving import gather_repeats, interleave_joins, merge_strided_stores
from hipsr_dsl.backends.cpu.passes.lockstep import take_turns
from hipsr_dsl.backends.cpu.passes.loop_flattening import flatten_loops
from hipsr_dsl.backends.cpu.passes.private_sums import privatise_sums
from hipsr_dsl.backends.cpu.passes.reduce_in_loops import reduce_in_loops
from hipsr_dsl.backends.cpu.passes.row_locks import lock_rows
from hipsr_dsl.backends.cpu.passes.row_quotients import materialise_row_quotients
from hipsr_dsl.backends.cpu.passes.scratch import allocate_scratch, scratch_bytes
from hipsr_dsl.backends.cpu.passes.sorts import lower_sorts
from hipsr_dsl.backends.cpu.passes.unused import erase_unused
from hipsr_dsl.backends.cpu.passes.vector_axes import choose_vector_axes
from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.backends.llvm.halves import half_conversions
from hipsr_dsl.backends.output import Output
from hipsr_dsl.core.pass_runner import TEXT, PassRunner
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.targets import CpuTarget, host_cpu
from hipsr_dsl.errors import SourceLocation
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.locations import to_frames
from hipsr_dsl.passes import math_expansion
from hipsr_dsl.passes.advance_pointers import advance_pointers
from hipsr_dsl.passes.narrow_floats import promote_narrow_floats
from hipsr_dsl.passes.simplify import simplify
from hipsr_dsl.tile import TILE_IR
from hipsr_dsl.tile.analysis.memory import MemoryModel, writes_of
from hipsr_dsl.tile.ir import Program


def expand_math(module: mlir.ir.Module, target: CpuTarget) -> None:
    math_expansion.expand_math(module, target, native=avx512.native_math(target))


MLIR_PASSES = [advance_pointers, promote_narrow_floats, expand_math, simplify]
TILE_PASSES = [
    flatten_loops,
    drop_dead_rows,
    multiply_vectors,
    reduce_in_loops,
    privatise_sums,
    gather_repeats,
    interleave_joins,
    merge_strided_stores,
    lower_sorts,
    erase_unused,
    materialise.materialise_required,
    lower_dots,
    skip_exact_roundings,
    materialise.bound_lazy_depth,
    materialise.materialise_expensive,
    materialise.materialise_overwritten_loads,
    choose_vector_axes,
    materialise_row_quotients,
    lock_rows,
    update_in_place,
    leave_operands_unpacked,
    cache_packed_operands,
    fuse_nests,
    take_turns,
    allocate_scratch,
]
# The emitter has merged equal instructions and rotated its loops. `sccp` removes those that run once.
_LINEAR_PASSES = ("sroa", "sccp", "simplify_cfg", "aggressive_dce")
# LLVM's whole pipeline would double the time to compile such a kernel, and find nothing to improve.
_ONE_LOOP_PASSES = (*_LINEAR_PASSES, "loop_rotate", "simplify_cfg")
# Such a kernel spends its time in micro-kernels, which the rest of the pipeline is slow over and does not
# improve. With one dot, packing counts for more, and would lose a few percent.
_MANY_DOTS = 2
_SHORT_PASSES = ("sroa", "sccp", "simplify_cfg", "instruction_combine", "simplify_cfg", "aggressive_dce")

# LLVM takes quadratic time over each of these, so past so many instructions it is asked for less.
_LONGEST_PREPARED = 8_000
_LONGEST_OPTIMISED = 30_000
_LONGEST_SCHEDULED_BLOCK = 2_000
_LONGEST_ALLOCATED = 60_000
_MOST_STRENGTH_REDUCED_BLOCKS = 400  # From here on, that pass takes half the time of code generation.

_EMPTY_INLINE_ASSEMBLY = re.compile(r"\t(#|//)APP\n\t\1NO_APP\n")


def generate(program: Program, target: CpuTarget, options: Options, runner: PassRunner) -> Output:
    runner.run(TILE_PASSES, TILE_IR, program, target)
    source = runner.translate("emit-llvm", TEXT, lambda: write_kernel(program, target, options))
    source, machine = source + half_conversions(target), toolchain.cpu_machine(target)
    if toolchain.longest_function(source) > _LONGEST_OPTIMISED:
        module = toolchain.run_passes(source, machine, _LINEAR_PASSES)
    elif _is_one_loop(program):
        module = toolchain.run_passes(source, machine, _ONE_LOOP_PASSES)
    elif len(program.body.walk("cpu.microkernel")) >= _MANY_DOTS:
        module = toolchain.run_passes(source, machine, _SHORT_PASSES)
    else:
        module = toolchain.optimise(source, machine)
    text, resources = str(module), {"scratch_bytes": scratch_bytes(program)}
    if any(map(MemoryModel(program).may_wait, program.body.walk("while"))):
        resources["waits"] = 1
    if any(op[LOCKED] for op in program.body.walk("atomic_rmw")):
        resources["locks"] = 1
    if _has_foreign_assembly(text, target):
        return Output(binary(text, target), text, resources)
    return Output(toolchain.shared_object(module, _machine(target, text)), text, resources)


def frames_of_write(program: Program, target: CpuTarget, site: int) -> list[SourceLocation]:
    """Where the write that a launch has reported came from."""
    PassRunner(False, None).run(TILE_PASSES, TILE_IR, program, target)
    return to_frames(writes_of(program)[site].location)


def _is_one_loop(program: Program) -> bool:
    looping = [op for op in program.body.ops if NEST in op or op.blocks or op.name.startswith("cpu.")]
    ranks = {len(operand.shape) for op in looping for operand in op.operands} - {0}
    return len({op[NEST] for op in looping}) == 1 and NEST in looping[0] and ranks == {1}


def binary(llvm_text: str, target: CpuTarget) -> bytes:
    machine = _machine(target, llvm_text)
    if _has_foreign_assembly(llvm_text, target):
        return toolchain.linkers_code(llvm_text, machine)
    return toolchain.shared_object(toolchain.parse(llvm_text, machine), machine)


def assembly(llvm_text: str, target: CpuTarget) -> str:
    write = toolchain.linkers_assembly if _has_foreign_assembly(llvm_text, target) else toolchain.assembly
    return _EMPTY_INLINE_ASSEMBLY.sub("", write(llvm_text, _machine(target, llvm_text)))


def _has_foreign_assembly(llvm_text: str, target: CpuTarget) -> bool:
    """llvmlite can assemble only for this machine's architecture, and aborts on any other's instructions."""
    is_foreign = target.architecture != host_cpu().architecture
    return is_foreign and re.search(r' asm (sideeffect )?"[^"]', llvm_text) is not None


def _machine(target: CpuTarget, llvm_text: str) -> toolchain.Machine:
    length, blocks = toolchain.longest_function(llvm_text), toolchain.most_blocks(llvm_text)
    is_scheduled = max(block.count("\n") for block in llvm_text.split("\n\n")) <= _LONGEST_SCHEDULED_BLOCK
    options = (
        ("enable-misched", is_scheduled),
        ("disable-cgp", length > _LONGEST_PREPARED),
        ("disable-lsr", blocks > _MOST_STRENGTH_REDUCED_BLOCKS),
    )
    level = 0 if length > _LONGEST_ALLOCATED else 2 if is_scheduled else 1
    return toolchain.cpu_machine(target)._replace(level=level, options=options)
