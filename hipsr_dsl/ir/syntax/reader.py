"""Reads a module from text. MLIR's parser does the work, and every place is traced back to the original."""

from __future__ import annotations

import io
from pathlib import Path

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.diagnostics import Diagnostic, InvalidIR, from_mlir
from hipsr_dsl.ir.locations import as_utf8
from hipsr_dsl.ir.ops import OPS
from hipsr_dsl.ir.syntax import alignment
from hipsr_dsl.ir.syntax.source import Source, Translation
from hipsr_dsl.ir.syntax.translator import CUSTOM_REGION, translate
from hipsr_dsl.ir.traits import SingleBlock, Terminator
from hipsr_dsl.ir.verifier import verify

_TRANSLATION = "-"  # The file name that MLIR gives to a string.


def read_text(source: Path | bytes, name: str) -> str:
    try:
        data = source.read_bytes() if isinstance(source, Path) else source
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except OSError as problem:
        raise HipsrError(f"cannot read {name}: {problem.strerror}") from None
    except UnicodeDecodeError as problem:
        line = problem.object.count(b"\n", 0, problem.start) + 1
        raise HipsrError(f"{name}:{line}: the text is not UTF-8") from None


def parse_module(text: str, name: str = "<string>", first_line: int = 1) -> mlir.ir.Module:
    """Parse and verify in the active context, or raise `InvalidIR`. `name` is the file in locations."""
    translation = translate(Source(alignment.to_keyword(text), name, first_line))
    try:
        module = mlir.ir.Module.parse(translation.text)
    except mlir.ir.MLIRError as failure:
        raise InvalidIR(*(_moved(found, translation) for found in from_mlir(failure).diagnostics)) from None
    for op in (*mlir.walk(module.operation), module.operation):
        op.location = _original(op.location, translation)
        for region in op.regions:
            for block in region.blocks:
                for argument in block.arguments:
                    argument.set_location(_original(argument.location, translation))
        if op.name in OPS and CUSTOM_REGION in op.attributes:
            del op.attributes[CUSTOM_REGION]
            _ensure_terminator(op)
    verify(module)
    return module


def _original(location: mlir.ir.Location, translation: Translation) -> mlir.ir.Location:
    if not (isinstance(location, mlir.ir.FileLineColLoc) and location.filename == _TRANSLATION):
        return location
    place = translation.place(location.start_line, location.start_col)
    return mlir.ir.Location.file(as_utf8(place.file), place.line, place.column + 1)


def _moved(found: Diagnostic, translation: Translation) -> Diagnostic:
    frames = [
        translation.place(frame.line, frame.column + 1) if frame.file == _TRANSLATION else frame
        for frame in found.frames
    ]
    return found._replace(frames=frames, notes=[_moved(note, translation) for note in found.notes])


def _ensure_terminator(op: mlir.ir.Operation) -> None:
    name = next((trait.terminator for trait in OPS[op.name].traits if isinstance(trait, SingleBlock)), None)
    if name is None or len(op.regions) != 1:
        return
    blocks = op.regions[0].blocks
    block = blocks[-1] if len(blocks) else blocks.append()
    if not (len(block.operations) and _is_terminator(block.operations[-1].operation)):
        mlir.ir.Operation.create(name, loc=op.location, ip=mlir.ir.InsertionPoint(block))


def _is_terminator(op: mlir.ir.Operation) -> bool:
    return OPS[op.name].has(Terminator) if op.name in OPS else op.has_trait(mlir.ir.IsTerminatorTrait)
