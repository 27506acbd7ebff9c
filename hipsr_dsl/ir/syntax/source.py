"""Text being read, and the way back to it from a rearranged copy."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hipsr_dsl.errors import SourceLocation
from hipsr_dsl.ir.diagnostics import Diagnostic, InvalidIR


class Piece(NamedTuple):
    """Text for MLIR to read. It was either copied from offset `origin`, or made up on behalf of it."""

    text: str
    origin: int
    is_copy: bool = False


def _starts(parts: Sequence[str], gap: int = 0) -> list[int]:
    return list(itertools.accumulate((len(part) + gap for part in parts[:-1]), initial=0))


class Source:
    def __init__(self, text: str, name: str, first_line: int) -> None:
        self.text = text
        self.name = name
        self._first_line = first_line
        self._line_starts = _starts(text.split("\n"), gap=1)

    def place(self, offset: int) -> SourceLocation:
        index = bisect.bisect_right(self._line_starts, offset) - 1
        column = offset - self._line_starts[index]
        return SourceLocation(self.name, self._first_line + index, "<module>", column, column + 1)

    def error(self, offset: int, *messages: str) -> InvalidIR:
        return InvalidIR(*(Diagnostic("error", message, [self.place(offset)]) for message in messages))


class Translation:
    def __init__(self, source: Source, pieces: Sequence[Piece]) -> None:
        self.text = "".join(piece.text for piece in pieces)
        self._source = source
        self._pieces = pieces
        self._piece_starts = _starts([piece.text for piece in pieces])
        self._lines = self.text.split("\n")
        self._line_starts = _starts(self._lines, gap=1)

    def place(self, line: int, column: int) -> SourceLocation:
        """Where a line and a column of the translation came from. MLIR counts both from 1, in bytes."""
        index = min(max(line, 1), len(self._lines)) - 1
        characters = max(column - 1, 0)
        if not self._lines[index].isascii():
            characters = len(self._lines[index].encode()[:characters].decode(errors="ignore"))
        offset = self._line_starts[index] + characters
        found = bisect.bisect_right(self._piece_starts, offset) - 1
        piece = self._pieces[found]
        return self._source.place(piece.origin + piece.is_copy * (offset - self._piece_starts[found]))
