"""The `// expected-error {{...}}` comments of a test, checked against the diagnostics that it gave."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hipsr_dsl.errors import SourceLocation
from hipsr_dsl.ir.diagnostics import Diagnostic

_COMMENT = re.compile(
    r"expected-(error|note|remark|warning)(-re)? *(?:@([+-]\d{1,9}|above|below|unknown))? *\{\{(.*)\}\}\s*$"
)


class _Expectation(NamedTuple):
    severity: str
    text: str
    is_pattern: bool
    line: int | None  # `None` for a diagnostic with no place.
    comment: SourceLocation

    def matches(self, found: Diagnostic) -> bool:
        if (found.severity, found.frames[-1].line if found.frames else None) != (self.severity, self.line):
            return False
        if not self.is_pattern:
            return self.text in found.message
        parts = re.split(r"\{\{(.*?)\}\}", self.text)  # Every other one is a regular expression.
        pattern = "".join(f"(?:{part})" if index % 2 else re.escape(part) for index, part in enumerate(parts))
        try:
            return re.search(pattern, found.message) is not None
        except re.error:
            return False


def mismatches(text: str, name: str, first_line: int, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each diagnostic that no comment expects, and for each comment that none matches."""
    expected = list(_read_comments(text.split("\n"), name, first_line))
    problems, met = [], set()
    for found in (each for top in diagnostics for each in (top, *top.notes)):
        matching = [expectation for expectation in expected if expectation.matches(found)]
        met.update([expectation for expectation in matching if expectation not in met][:1])
        if not matching:
            problems.append(
                Diagnostic("error", f"unexpected {found.severity}: {found.message}", found.frames)
            )
    return problems + [
        Diagnostic("error", f'expected {missed.severity} "{missed.text}" was not produced', [missed.comment])
        for missed in expected
        if missed not in met
    ]


def _read_comments(lines: Sequence[str], name: str, first_line: int) -> Iterator[_Expectation]:
    comments = {index: found for index, line in enumerate(lines) if (found := _COMMENT.search(line))}
    for index, comment in comments.items():
        severity, is_pattern, where, text = comment.groups()
        target = index
        if where in ("above", "below"):
            while target in comments:
                target += 1 if where == "below" else -1
        elif where and where != "unknown":
            target += int(where)
        place = SourceLocation(name, first_line + index, "<module>", comment.start())
        yield _Expectation(
            severity, text, bool(is_pattern), None if where == "unknown" else first_line + target, place
        )
