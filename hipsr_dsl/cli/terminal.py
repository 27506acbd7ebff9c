"""Output that suits where it goes: coloured and fitted to a terminal, or plain and whole in a pipe."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.console import Console
from rich.syntax import Syntax
from rich.text import Text

from hipsr_dsl.cli.text import width_of, wrap, write_as_file
from hipsr_dsl.host.console import printable
from hipsr_dsl.jit.highlighting import lexer_for

_LEAST_LAST_COLUMN = 20
_GAP = 2
_UNITS_OF_TIME = {"d": 86400, "h": 3600, "min": 60, "s": 1}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_table(
    rows: Sequence[Sequence[object]], headings: Sequence[str] = (), optional: Iterable[str] = ()
) -> None:
    """Cells wrap between words. While the last column has too little room, `optional` ones go, in order."""
    console = Console(soft_wrap=True)
    room, show = (console.width, console.print) if sys.stdout.isatty() else (sys.maxsize, print)
    names = headings or [""] * len(rows[0])
    columns = [[name, *(printable(str(row[n])) for row in rows)] for n, name in enumerate(names)]
    for name in optional:
        if _excess([_widest_line(column) for column in columns], room) > 0:
            columns = [column for column in columns if column[0] != name]
    widths = _widths(columns, room)
    for number, cells in enumerate(zip(*columns, strict=True)):
        for line in _lines_of_row(cells, widths, room) if number or headings else ():
            line.rstrip()
            line.style = "" if number else "bold"
            show(line)


def _widest_line(cells: Iterable[str]) -> int:
    return max((width_of(line) for cell in cells for line in cell.splitlines()), default=0)


def _widest_word(cells: Iterable[str]) -> int:
    return _widest_line(word for cell in cells for word in cell.split())


def _excess(widths: Sequence[int], room: int) -> int:
    *leading, last = widths
    return sum(leading) + _GAP * len(leading) + min(last, _LEAST_LAST_COLUMN) - room


def _widths(columns: Sequence[Sequence[str]], room: int) -> list[int]:
    """Each column gives up what the last one needs, down to its widest word. The last takes what is left.

    If even the last heading has no room then, the widest column lets its longest words stick out.
    """
    widths = [_widest_line(column) for column in columns]
    for at, column in enumerate(columns[:-1]):
        widths[at] = max(widths[at] - max(_excess(widths, room), 0), _widest_word(column))
    if (excess := _excess([*widths[:-1], _widest_word(columns[-1][:1])], room)) > 0 and widths[:-1]:
        at = widths.index(max(widths[:-1]))
        words = [_widest_word([cell]) for cell in columns[at]]
        widths[at] = max((each for each in words if each <= widths[at] - excess), default=min(words))
    return [*widths[:-1], room - sum(width + _GAP for width in widths[:-1])]


def _lines_of_row(cells: Sequence[str], widths: Sequence[int], room: int) -> Iterator[Text]:
    """A word that sticks out of its column ends the line. In the last column, it goes under the others."""
    *leading, last = cells
    for after, (cell, width) in enumerate(zip(leading, widths, strict=False), 1):
        if _widest_word([cell]) > width and any(cells[after:]):
            yield from _lines_of_row([*cells[:after], *[""] * len(cells[after:])], widths, room)
            yield from _lines_of_row([*[""] * after, *cells[after:]], widths, room)
            return
    beside, below = (last, "") if _widest_word([last]) <= widths[-1] else ("", last)
    for first, *others in zip_longest(*map(wrap, [*leading, beside], widths), fillvalue=""):
        line = Text.assemble((first, "cyan"))
        for before, width, text in zip([first, *others], widths, others, strict=False):
            line.append(" " * (width + _GAP - width_of(before)) + text)
        yield line
    yield from (Text(" " * _GAP + text) for text in wrap(below, room - _GAP))


def print_code(text: str, stage: str, target: str = "") -> None:
    if sys.stdout.isatty():
        coloured = Syntax("", lexer_for(stage, target), theme="ansi_dark").highlight(printable(text))
        Console().print(coloured, soft_wrap=True, end="")
    else:
        write_as_file(text if text.endswith("\n") else f"{text}\n")


def size_text(size: float) -> str:
    power = min(max(int(size).bit_length() - 1, 0) // 10, 4)
    return f"{size / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def age_text(seconds: float) -> str:
    unit = next((unit for unit, length in _UNITS_OF_TIME.items() if seconds >= length), "s")
    return f"{max(0, int(seconds // _UNITS_OF_TIME[unit]))} {unit} ago"


def counted(count: int, singular: str, plural: str = "") -> str:
    return f"{count} {singular if count == 1 else plural or singular + 's'}"
