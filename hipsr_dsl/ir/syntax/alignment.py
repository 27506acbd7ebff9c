"""hip-ep's MLIR spells a memref's alignment as an attribute, and our newer one as a keyword.

Neither reads the other's spelling. We read both, and print hip-ep's.
"""

from __future__ import annotations

import re

_ALLOCATION = r"(memref\.alloca?\s*\([^()]*\)(?:\s*\[[^][]*\])?\s*)"
_GLOBAL = r"(memref\.global .*? )"
_ATTRIBUTE = r"\{\s*alignment\s*=\s*(\d+)(?:\s*:\s*i64)?\s*([,}])"
_KEYWORD = r"alignment = (\d+)( \{)?"


def to_keyword(text: str) -> str:
    """Nothing else moves, so lines and columns hold."""

    def respell(found: re.Match[str]) -> str:
        head, alignment, end = found.groups()
        old = found.group()[len(head) :]
        new = f" alignment={alignment}" + "{" * (end == ",")
        return head + new + re.sub(r"\S", " ", old[len(new) :]) + "\n" * old[: len(new)].count("\n")

    for head in (_ALLOCATION, _GLOBAL):
        text = re.sub(head + _ATTRIBUTE, respell, text)
    return text


def to_attribute(text: str) -> str:
    def respell(found: re.Match[str]) -> str:
        head, alignment, has_others = found.groups()
        return f"{head}{{alignment = {alignment} : i64{', ' if has_others else '}'}"

    for head in (_ALLOCATION, _GLOBAL):
        text = re.sub(head + _KEYWORD, respell, text)
    return text
