"""What every back end returns."""

from __future__ import annotations

import re
from typing import NamedTuple


class Output(NamedTuple):
    binary: bytes
    llvm: str  # Optimised: exactly what went to code generation.
    resources: dict[str, int]


def symbol_for(kernel_name: str) -> str:
    """A kernel's name in its binary. Assemblers take only ASCII, so other characters are spelled out."""
    return re.sub(r"[^A-Za-z0-9_]|^[0-9]", lambda match: f"_u{ord(match[0]):x}_", kernel_name)
