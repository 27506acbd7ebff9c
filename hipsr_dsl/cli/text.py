"""Plain text, for a console of any width and encoding. Unlike `terminal.py`, it needs no library."""

from __future__ import annotations

import io
import re
import shutil
import sys
import unicodedata
from collections.abc import Iterator
from typing import TextIO

from hipsr_dsl.host.console import printable


def escape_what_cannot_be_encoded(encoding: str | None = None) -> None:
    """From now on no text makes `print` fail."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def write_as_file(text: str) -> None:
    """Code that goes to a file or a pipe will be read as UTF-8, whatever the console's encoding."""
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    sys.stdout.write(text)


def print_message(text: str, file: TextIO | None = None) -> None:
    """By default to standard error. A terminal gets it wrapped, but for indented lines, which quote code."""
    file = file or sys.stderr
    width = shutil.get_terminal_size().columns if file.isatty() else sys.maxsize
    for line in printable(text, file).split("\n"):
        is_kept = line[:1].isspace() or width_of(line) <= width
        print(*([line] if is_kept else wrap(line, width)), sep="\n", file=file)


def wrap(text: str, width: int) -> Iterator[str]:
    """Breaks only at spaces, so that a path or a flag can be copied."""
    for paragraph in text.splitlines():
        line, used = "", 0
        for word in re.findall(r"\s*\S+", paragraph):
            if line and used + width_of(word) > width:
                yield line
                line, used, word = "", 0, word.lstrip()
            line, used = line + word, used + width_of(word)
        yield line


def width_of(text: str) -> int:
    """In a terminal's cells: an ideograph takes two, and an accent none."""
    if text.isascii():
        return len(text)
    return sum(
        1 + (unicodedata.east_asian_width(each) in "WF") for each in text if not unicodedata.combining(each)
    )
