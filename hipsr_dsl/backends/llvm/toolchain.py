"""From LLVM text to a linked binary. The one place that imports llvmlite."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import llvmlite.binding as llvm

from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.host import linker
from hipsr_dsl.host.cpu import ARM_FEATURES
from hipsr_dsl.host.platforms import TRIPLES
from hipsr_dsl.ir import mlir

# LLVM's defaults, except the last.
_SHARED_OPTIONS = {
    "enable-misched": True,
    "misched-fusion": True,
    "disable-cgp": False,
    "disable-lsr": False,
    "grow-region-complexity-budget": 10_000,
    "global-isel": False,  # Unoptimised Arm code would get it, and it stalls on some of the simulator's.
}

_contexts: list[tuple[llvm.ContextRef, list[weakref.ref[llvm.ModuleRef]]]] = []


class Machine(NamedTuple):
    triple: str
    processor: str
    features: str = ""
    level: int = 2  # How hard code generation works.
    options: tuple[tuple[str, int], ...] = ()  # Those of `llc`.


def cpu_machine(target: CpuTarget) -> Machine:
    triple = TRIPLES[target.platform]
    if target.architecture == "aarch64":  # LLVM learns this host's features from /proc, or not at all.
        names = sorted(ARM_FEATURES[feature].llvm for feature in target.instruction_sets)
        processor = "apple-m1" if target.system == "macos" else "generic"
        return Machine(triple, processor, ",".join(f"+{name}" for name in names if name))
    if target.name == "cpu":
        return Machine(triple, llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten())
    return Machine(triple, target.name.removesuffix(f"-{target.system}"))


def optimise(text: str, machine: Machine, level: int = 2) -> llvm.ModuleRef:
    """Parse, verify and optimise. The back ends vectorise and unroll for themselves."""
    module = parse(text, machine)
    tuning = llvm.create_pipeline_tuning_options(speed_level=level)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_interleaving = tuning.loop_unrolling = False
    builder = llvm.create_pass_builder(_target_machine(machine), tuning)
    builder.getModulePassManager().run(module, builder)
    return module


def run_passes(text: str, machine: Machine, names: Sequence[str]) -> llvm.ModuleRef:
    """Parse, verify and run just these passes, as llvmlite names them."""
    module, passes = parse(text, machine), llvm.create_new_module_pass_manager()
    for name in names:
        getattr(passes, f"add_{name}_pass")()
    passes.run(
        module, llvm.create_pass_builder(_target_machine(machine), llvm.create_pipeline_tuning_options())
    )
    return module


def parse(text: str, machine: Machine) -> llvm.ModuleRef:
    layout = _target_machine(machine).target_data
    heading = f'target triple = "{machine.triple}"\ntarget datalayout = "{layout}"\n'
    module = _in_a_context(text if "\ntarget triple" in text else heading + text)[0]
    module.verify()
    return module


def longest_function(text: str) -> int:
    """Its lines, which are nearly all instructions."""
    return max(function.count("\n") for function in text.split("\ndefine "))


def most_blocks(text: str) -> int:
    """Of any function, in text that LLVM has printed."""
    return max(function.count("\n\n") for function in text.split("\ndefine "))


def merge(texts: Sequence[str]) -> str:
    """One module that holds all of several."""
    first, *others = _in_a_context(*texts)
    for module in others:
        first.link_in(module)
    return str(first)


def assembly(text: str, machine: Machine, comments: bool = False) -> str:
    """The assembly of LLVM text that is already optimised. Comments name its blocks and loops."""
    with _generating(machine) as generator:
        generator.set_asm_verbosity(comments)
        return generator.emit_assembly(parse(text, machine))


def shared_object(module: llvm.ModuleRef, machine: Machine) -> bytes:
    """Generate code and link it. Code generation changes `module`, so take its text first."""
    return link(object_code(module, machine))


def linkers_code(text: str, machine: Machine, *flags: str) -> bytes:
    """Has the linker's own LLVM generate the code. Unlike llvmlite, it can assemble for other machines."""
    options = [f"-mcpu={machine.processor}", f"-mattr={machine.features}"]
    options += [f"-{name}={value:d}" for name, value in machine.options]
    flags += ("--lto-O0", f"--lto-CGO{machine.level}", *(f"-mllvm={option}" for option in options))
    return linker.link(mlir.linker_path(), [parse(text, machine).as_bitcode()], flags)


def linkers_assembly(text: str, machine: Machine) -> str:
    with tempfile.TemporaryDirectory() as folder:
        linkers_code(text, machine, "--lto-emit-asm", "-o", f"{folder}/kernel")
        return "".join(path.read_text("utf-8") for path in Path(folder).iterdir())


def object_code(module: llvm.ModuleRef, machine: Machine) -> bytes:
    with _generating(machine) as generator:
        return generator.emit_object(module)


def link(*objects: bytes) -> bytes:
    return linker.link(mlir.linker_path(), objects)


def _in_a_context(*texts: str) -> list[llvm.ModuleRef]:
    """A context must outlive its modules. In a cycle, as a traceback makes, Python might free it first."""
    _contexts[:] = [each for each in _contexts if any(module() is not None for module in each[1])]
    context = llvm.create_context()
    modules = [llvm.parse_assembly(text, context) for text in texts]
    _contexts.append((context, [weakref.ref(module) for module in modules]))
    return modules


@functools.cache
def _target_machine(machine: Machine) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        machine.processor, machine.features, opt=machine.level, reloc="pic", codemodel="small"
    )


@contextlib.contextmanager
def _generating(machine: Machine) -> Iterator[llvm.TargetMachine]:
    """Options belong to the whole process. The lock that llvmlite takes for each call guards them."""
    with llvm.ffi.lib._lock:
        target_machine = _target_machine(machine)
        for name, value in (_SHARED_OPTIONS | dict(machine.options)).items():
            llvm.set_option("hipsr", f"-{name}={value:d}")
        yield target_machine
