"""What the reader, the verifier and the passes have to say about a piece of IR."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from hipsr_dsl.errors import CompileError, SourceLocation
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.locations import to_frames

Severity = Literal["error", "warning", "remark", "note"]


class Diagnostic(NamedTuple):
    severity: Severity
    message: str
    frames: Sequence[SourceLocation]  # Outermost first; empty when the place is unknown.
    notes: Sequence[Diagnostic] = ()


Report = Callable[[Diagnostic], None]


def ignore(found: Diagnostic) -> None:
    """The `Report` of a caller that wants no remarks or warnings."""


class InvalidIR(CompileError):
    """IR that cannot be read, verified or transformed. It reads as its first error."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        first = diagnostics[0]
        super().__init__(first.message, "\n".join(note.message for note in first.notes), first.frames)
        self.diagnostics = diagnostics


def diagnostic(
    severity: Severity, subject: mlir.ir.Operation | mlir.ir.Value, message: str, *notes: Diagnostic
) -> Diagnostic:
    return Diagnostic(severity, message, to_frames(subject.location), notes)


def error(op: mlir.ir.Operation, message: str, *notes: Diagnostic) -> InvalidIR:
    return InvalidIR(diagnostic("error", op, message, *notes))


def op_error(op: mlir.ir.Operation, message: str, *notes: Diagnostic) -> InvalidIR:
    """An error that starts with the op's name, as the verifier's all do."""
    return error(op, f"'{op.name}' op {message}", *notes)


def from_mlir(failure: mlir.ir.MLIRError) -> InvalidIR:
    def convert(severity: Severity, info: mlir.ir.DiagnosticInfo) -> Diagnostic:
        notes = [convert("note", note) for note in info.notes if not note.message.startswith("see current")]
        location = mlir.ir.Location.from_attr(info.location.attr, info.location.context)  # Of its own class.
        return Diagnostic(severity, info.message, to_frames(location), notes)

    found = [convert("error", info) for info in failure.error_diagnostics]
    return InvalidIR(*found or [Diagnostic("error", failure.message, ())])
