"""The AMD back end: a program in, a linked code object out."""

from __future__ import annotations

import dataclasses
import re

from hipsr_dsl.backends.amd import errata
from hipsr_dsl.backends.amd.arithmetic import NATIVE_MATH
from hipsr_dsl.backends.amd.long_blocks import cut_long_blocks
from hipsr_dsl.backends.amd.matrix_instructions import FP8_FORMATS
from hipsr_dsl.backends.amd.resources import occupancy_within_reach, read_resources
from hipsr_dsl.backends.amd.vendor import Amd
from hipsr_dsl.backends.amd.waits import WAITS_AFTER_COMPARISONS
from hipsr_dsl.backends.gpu.emit.kernel import write_kernel
from hipsr_dsl.backends.gpu.lowering import lower, mlir_passes
from hipsr_dsl.backends.gpu.passes.lds import lds_bytes
from hipsr_dsl.backends.gpu.passes.register_pressure import mark_loops_that_may_spill
from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.backends.output import Output
from hipsr_dsl.core.pass_runner import PassRunner
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.source_lines import has_inline_assembly
from hipsr_dsl.core.targets import GpuTarget
from hipsr_dsl.errors import CompileError
from hipsr_dsl.host import linker
from hipsr_dsl.tile.ir import Program
from hipsr_dsl.tile.ops import ASSEMBLY

MLIR_PASSES = mlir_passes(NATIVE_MATH, FP8_FORMATS)
# The emitters share and simplify as they go, and code generation does the rest.
_LLVM_PASSES = ("sroa", "aggressive_dce", "simplify_cfg")
# Past this many instructions LLVM's scheduler is slow, and has been seen to corrupt live intervals and abort.
_LONGEST_SCHEDULED = 25_000


def generate(program: Program, target: GpuTarget, options: Options, runner: PassRunner) -> Output:
    """Code that misses an occupancy by a few registers is written again, and kept if it spills no more."""
    vendor = Amd(target, options)
    first = _compile(lower(program, vendor, runner), program, vendor)
    if options.waves_per_eu or not (waves := occupancy_within_reach(target, first.resources)):
        return first
    vendor = Amd(target, dataclasses.replace(options, waves_per_eu=waves))
    mark_loops_that_may_spill(program, vendor)
    second = _compile(write_kernel(program, vendor, lds_bytes(program)), program, vendor)
    is_free = all(second.resources[name] <= first.resources[name] for name in ("spills", "sgpr_spills"))
    return second if is_free else first


def _compile(source: str, program: Program, vendor: Amd) -> Output:
    target = vendor.target
    if vendor.will_spill or toolchain.longest_function(source) > _LONGEST_SCHEDULED:
        source = cut_long_blocks(source)
    module = toolchain.run_passes(source, _machine(target), _LLVM_PASSES)
    text = str(module)
    code = _assembled(text, program, target) if has_inline_assembly(text) else None
    code = code or toolchain.shared_object(module, _machine(target, text))
    return Output(code, text, read_resources(code, target))


def _assembled(text: str, program: Program, target: GpuTarget) -> bytes:
    ops = program.body.walk("inline_asm")
    if not linker.HAS_AMD_ASSEMBLER:
        raise ops[0].error("macOS has no assembler for AMD's inline assembly. Compile it on Linux or Windows")
    try:
        return binary(text, target)
    except CompileError as error:
        reasons = re.findall(r"error: (?:<inline asm>[:\d]* )?(.*(?:\n[ \t]*[sv]_.*)?)", error.cause)
        blamed = next(
            (op for op in ops if all(word in error.cause for word in op[ASSEMBLY].split()[:1])), ops[0]
        )
        cause = " ".join(reasons[0].split()) if reasons else error.cause
        raise blamed.error(f"this inline assembly is not valid for {target.name}: {cause}") from None


def binary(llvm_text: str, target: GpuTarget) -> bytes:
    if has_inline_assembly(llvm_text):
        return toolchain.linkers_code(llvm_text, _machine(target, llvm_text))
    return toolchain.shared_object(toolchain.parse(llvm_text, _machine(target)), _machine(target, llvm_text))


def assembly(llvm_text: str, target: GpuTarget, comments: bool = False) -> str:
    if has_inline_assembly(llvm_text):
        return toolchain.linkers_assembly(llvm_text, _machine(target, llvm_text))
    return toolchain.assembly(llvm_text, _machine(target, llvm_text), comments)


def _machine(target: GpuTarget, llvm_text: str = "") -> toolchain.Machine:
    length = toolchain.longest_function(llvm_text)
    options = {
        # These passes take quadratic time to find the shared terms that our addresses come with.
        "amdgpu-scalar-ir-passes": False,
        "enable-misched": length <= _LONGEST_SCHEDULED,
        # This puts each comparison right before its select.
        "misched-fusion": target.family not in WAITS_AFTER_COMPARISONS,
        **errata.options(target.family, length),
    }
    features = errata.features(target.family)
    return toolchain.Machine("amdgcn-amd-amdhsa", target.name, features, options=tuple(options.items()))
