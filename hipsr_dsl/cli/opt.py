"""`hipsr opt`: reads hipsr, verifies it, runs passes and prints it, with the flags of hip-ep's tool."""

from __future__ import annotations

import argparse
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from hipsr_dsl import compiler
from hipsr_dsl.cli.text import print_message, write_as_file
from hipsr_dsl.core.pass_runner import pass_name
from hipsr_dsl.core.signature import Options
from hipsr_dsl.core.targets import find_target
from hipsr_dsl.errors import CompileError, HipsrError, compiler_stage
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.diagnostics import Diagnostic, InvalidIR
from hipsr_dsl.ir.expectations import mismatches
from hipsr_dsl.ir.syntax import parse_module, print_module, read_text
from hipsr_dsl.ir.verifier import verify
from hipsr_dsl.passes.hipsr.registry import OUT_OF_SCOPE, PASSES, configure

_MARKER = "// -----"
_SWITCHES = {
    "split-input-file": f"treat each part between lines of '{_MARKER}' on its own",
    "verify-diagnostics": "check the diagnostics against expected-error comments and the like",
    "mlir-print-op-generic": "print every op in generic form",
    "mlir-print-debuginfo": "print source locations",
    "mlir-print-ir-after-all": "print the module to standard error after each pass",
    "allow-unregistered-dialect": "accepted for MLIR's sake: they always are allowed",
}
_KERNEL_PASSES = {
    "expand-scaled-dots": "decode the operands of scaled dots that the target has no instruction for",
    "widen-offsets": "compute in 64 bits the offsets that may need it",
    "insert-reports": "turn prints and assertions into accesses to the kernel's log",
    "advance-pointers": "carry a scalar in place of a tile of offsets",
    "promote-narrow-floats": "compute in float32 what the target cannot in 16 or 8 bits",
    "expand-math": "replace math ops with the library's functions",
    "simplify": "merge equal ops, hoist invariant ones, and remove dead ones",
}
_SUMMARIES = {
    **{name: summary for name, (_, summary) in PASSES.items()},
    **{name: f"in a kernel, {summary}" for name, summary in _KERNEL_PASSES.items()},
    **dict.fromkeys(OUT_OF_SCOPE, argparse.SUPPRESS),
}


class _AddPass(argparse.Action):
    """Keeps the passes in the order given."""

    def __call__(
        self, parser: object, namespace: argparse.Namespace, options: object, flag: str | None = None
    ) -> None:
        namespace.passes = [*namespace.passes, (str(flag).lstrip("-"), options)]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage, parser.allow_abbrev = "hipsr opt [OPTION ...] [PASS ...] [file]", False
    parser.add_argument("file", nargs="?", default="-", help="a .mlir file, or - for standard input")
    parser.add_argument("-o", dest="output", default="-", metavar="FILE", help="where to print")
    for name, summary in _SWITCHES.items():
        parser.add_argument(f"--{name}", f"-{name}", action="store_true", help=summary)
    parser.add_argument("--constants-dir", type=Path, metavar="DIR", help="write the file of constants here")
    parser.add_argument("--target", default="cpu", help="what the passes for kernels compile for")
    group = parser.add_argument_group(
        "passes", "They run in the order given. Options follow as --PASS='a=1 b'."
    )
    for name, summary in _SUMMARIES.items():
        group.add_argument(
            f"--{name}",
            f"-{name}",
            action=_AddPass,
            dest="passes",
            default=[],
            metavar="OPTS",
            help=summary,
        )


def prepare(argv: list[str]) -> list[str]:
    """A pass takes its options only after `=`, so that the next word may be the file."""
    return [f"{word}=" if word[:1] == "-" and word.lstrip("-") in _SUMMARIES else word for word in argv]


def run(arguments: argparse.Namespace) -> int:
    name = "<stdin>" if arguments.file == "-" else arguments.file
    text = read_text(sys.stdin.buffer.read() if arguments.file == "-" else Path(arguments.file), name)
    lines = text.split("\n")
    outputs, failed = [], False
    for first_line, part in _parts(text) if arguments.split_input_file else [(1, text)]:
        output, diagnostics = _process(part, name, first_line, arguments)
        if arguments.verify_diagnostics:
            diagnostics = mismatches(part, name, first_line, diagnostics)
        for found in diagnostics:
            _report(found, name, lines)
        failed |= any(found.severity == "error" for found in diagnostics)
        outputs.append(output)
    printed = f"{_MARKER}\n".join(outputs)
    if arguments.output == "-":
        write_as_file(printed)
    elif not failed:
        _write(Path(arguments.output), printed.encode())
    return int(failed)


def _parts(text: str) -> Iterator[tuple[int, str]]:
    first_line = 1
    for part in re.split(rf"(?m)^[ \t]*{_MARKER}[ \t]*$", text):
        yield first_line, part
        first_line += part.count("\n")


def _process(
    text: str, name: str, first_line: int, arguments: argparse.Namespace
) -> tuple[str, list[Diagnostic]]:
    def write_file(file: str, data: bytes) -> None:
        _write(arguments.constants_dir / file, data)

    def show() -> str:
        return print_module(
            module, locations=arguments.mlir_print_debuginfo, generic=arguments.mlir_print_op_generic
        )

    diagnostics: list[Diagnostic] = []
    services = {"report": diagnostics.append, "write_file": arguments.constants_dir and write_file}
    passes = [
        (flag, _kernel_pass(flag, options, arguments.target))
        if flag in _KERNEL_PASSES
        else (flag, configure(flag, options, **services))
        for flag, options in arguments.passes
    ]
    with mlir.new_context(*mlir.PROGRAM_DIALECTS), mlir.ir.Location.unknown():
        try:
            module = parse_module(text, name, first_line)
            if _claims_to_be_a_kernel(module):
                _check_kernel(parse_module(text, name, first_line))
            for flag, run_pass in passes:
                run_pass(module)
                verify(module)
                if arguments.mlir_print_ir_after_all:
                    print(f"// -----// IR Dump After {flag} //----- //\n{show()}", file=sys.stderr)
        except InvalidIR as invalid:
            return "", [*diagnostics, *invalid.diagnostics]
        return show(), diagnostics


def _kernel_pass(name: str, options: str, target_name: str) -> Callable[[mlir.ir.Module], None]:
    if options:
        raise HipsrError(f"{name} has no options")
    target = find_target(target_name)
    (run_pass,) = (each for each in compiler.mlir_passes(target, Options(), []) if pass_name(each) == name)

    def run_on_kernel(module: mlir.ir.Module) -> None:
        _check_kernel(module)
        with compiler_stage(name):
            run_pass(module, target)

    return run_on_kernel


def _claims_to_be_a_kernel(module: mlir.ir.Module) -> bool:
    """Whether it has a kernel's ops, or named arguments and, unlike a trace, no results."""
    return any(
        op.name.startswith(("tile.", "gpu.block_id"))
        or ("tile." in str(op.attributes.get("arg_attrs", "")) and not op.opview.type.results)
        for op in mlir.walk(module.operation)
    )


def _check_kernel(module: mlir.ir.Module) -> None:
    try:
        compiler.check_kernel(module)
    except InvalidIR:
        raise
    except CompileError as refusal:
        raise InvalidIR(Diagnostic("error", refusal.cause, refusal.frames)) from None


def _report(found: Diagnostic, name: str, lines: list[str]) -> None:
    place = found.frames[-1] if found.frames else None
    where = f"{place.file}:{place.line}:{place.column + 1}" if place else name
    print_message(f"{where}: {found.severity}: {found.message}")
    if place and place.file == name and 1 <= place.line <= len(lines):
        line = lines[place.line - 1]
        print(f"{line.expandtabs()}\n{' ' * len(line[: place.column].expandtabs())}^", file=sys.stderr)
    for note in found.notes:
        _report(note, name, lines)


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as problem:
        raise HipsrError(f"cannot write {path}: {problem.strerror}") from None
