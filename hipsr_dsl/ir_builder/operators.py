"""The operators that take pointers as well as numbers."""

from __future__ import annotations

from typing import Any

from hipsr_dsl.ir_builder import arithmetic, pointers
from hipsr_dsl.ir_builder.values import Pointer, tensor


def add(left: Any, right: Any) -> tensor:
    if isinstance(left, Pointer):
        return pointers.advance(left, right)
    return pointers.advance(right, left) if isinstance(right, Pointer) else arithmetic.add(left, right)


def subtract(left: Any, right: Any) -> tensor:
    if isinstance(left, Pointer):
        return pointers.advance(left, right, backward=True)
    return arithmetic.subtract(left, right)


def compare(relation: str, left: Any, right: Any) -> tensor:
    if isinstance(left, Pointer) and isinstance(right, Pointer):
        left, right = pointers.addresses(left), pointers.addresses(right)
    return arithmetic.compare(relation, left, right)
