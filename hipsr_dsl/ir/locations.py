"""The user's call chain, to and from an MLIR location."""

from __future__ import annotations

from collections.abc import Sequence

from hipsr_dsl.errors import SourceLocation
from hipsr_dsl.ir import mlir


def to_location(frames: Sequence[SourceLocation]) -> mlir.ir.Location:
    Location = mlir.ir.Location
    places = [
        Location.name(function, Location.file(as_utf8(file), line, column + 1, line, end_column + 1))
        for file, line, function, column, end_column in reversed(frames)
    ]
    if not places:
        return Location.unknown()
    return Location.callsite(places[0], places[1:]) if len(places) > 1 else places[0]


def as_utf8(file: str) -> str:
    """MLIR takes nothing else, and a file's name may be any bytes."""
    return file.encode(errors="backslashreplace").decode()


def to_frames(location: mlir.ir.Location, function: str = "<module>") -> list[SourceLocation]:
    ir = mlir.ir
    if isinstance(location, ir.CallSiteLoc):
        return to_frames(location.caller) + to_frames(location.callee)
    if isinstance(location, ir.NameLoc):
        return to_frames(location.child_loc, location.name_str)
    if isinstance(location, ir.FusedLoc) and location.locations:
        return to_frames(location.locations[0], function)
    if isinstance(location, ir.FileLineColLoc):
        columns = location.start_col - 1, location.end_col - 1
        return [SourceLocation(location.filename, location.start_line, function, *columns)]
    return []
