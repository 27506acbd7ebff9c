"""Python's `and` and `or`, over compile-time values, booleans and numbers."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.ir_builder import arithmetic
from hipsr_dsl.ir_builder.builder import on_host
from hipsr_dsl.ir_builder.casts import common_dtype, convert
from hipsr_dsl.ir_builder.python_floats import type_for_misfits
from hipsr_dsl.ir_builder.values import Number, constant, tensor, to_numeric
from hipsr_dsl.language.elementwise import logical_and, logical_or


def short_circuit(operands: Iterable[Any], is_or: bool) -> Any:
    """Stops at a compile-time operand that decides. Tensors are all evaluated."""
    tensors, is_decided = [], False
    for last in operands:
        if isinstance(last, tensor):
            tensors.append(last)
        elif is_decided := on_host(bool, last) is is_or:
            break
    combine = logical_or if is_or else logical_and
    combined = functools.reduce(combine, tensors) if tensors and not is_decided else last
    if not (tensors and all(map(_is_number, [*tensors, last])) and (is_or or not is_decided)):
        return combined
    chosen = _first_to_decide(tensors if isinstance(last, tensor) else [*tensors, last], is_or)
    result = chosen.with_unrounded(chosen.unrounded)  # A copy, as it may be one of the operands.
    truth = arithmetic.truth(combined)
    if result.constant is None or truth.constant is not None:  # A known value may leave its branch as it is.
        result.truth = truth
    return result


def _is_number(value: Any) -> bool:
    """One number, as against a boolean, a tile or a pointer."""
    if type(value) is tensor:
        return not value.shape and value.dtype is not language.int1
    return isinstance(value, Number) and not isinstance(value, bool)


def _first_to_decide(numbers: list[Any], is_or: bool) -> tensor:
    """Python's result between numbers, as in `n or 1`."""
    *earlier, result = _widened(numbers)
    for each, test in zip(earlier[::-1], numbers[-2::-1], strict=True):
        result = language.where(test, each, result) if is_or else language.where(test, result, each)
    return to_numeric(result)


def _widened(numbers: list[Any]) -> list[Any]:
    """Wide enough that none overflows or vanishes in their common type. Only the last may be a literal."""

    def widen(kinds: tuple[str, ...], to: Any) -> list[Any]:
        def is_narrow(dtype: Any) -> bool:
            return dtype.kind in kinds and dtype.itemsize < to.itemsize

        return [convert(x, to) if isinstance(x, tensor) and is_narrow(x.dtype) else x for x in numbers]

    is_mixed = len({each.dtype for each in numbers if isinstance(each, tensor)}) > 1
    if is_mixed or type_for_misfits(tuple(numbers)):
        numbers = widen(("float",), language.float32)
    last, element = numbers[-1], common_dtype(*numbers)
    if isinstance(last, int) and element.is_int() and constant(last, element).constant != last:
        return widen(("int", "uint"), language.int64)
    return numbers
