"""Python's `range` as the bounds of an `scf.for`, whose step is positive and never overflows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from hipsr_dsl.core import dtypes
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir_builder.arithmetic import (
    add,
    bitwise_and,
    compare,
    floor_divide,
    maximum,
    multiply,
    select,
    subtract,
)
from hipsr_dsl.ir_builder.casts import convert, promote
from hipsr_dsl.ir_builder.shapes import reshape
from hipsr_dsl.ir_builder.values import constant, describe, tensor, to_numeric


class Counter(NamedTuple):
    bounds: tuple[tensor, tensor, tensor]
    to_index: Callable[[tensor], tensor]  # The user's loop variable, from the counter.


def plan_counter(*range_arguments: Any) -> Counter:
    start, stop, step = map(_to_bound, range_arguments)
    element = promote(promote(start.dtype, stop.dtype), step.dtype)
    for bound in range_arguments[:2]:
        if isinstance(bound, int) and bound < 0 and element.kind != "int":
            raise CompileError(
                f"this range counts in {element.array_name}, which cannot hold {bound}",
                "Convert its other bounds with .to(tl.int64).",
            )
    start, stop = convert(start, element), convert(stop, element)
    if element.kind == "int" and _cannot_overflow(stop, step):
        return Counter((start, stop, convert(step, element)), lambda counter: counter)
    if element.primitive_bitwidth < 64:
        return _count_in_64_bits(start, stop, step)
    return _count_trips(start, stop, step)


def _to_bound(value: Any) -> tensor:
    bound = to_numeric(value)
    if bound.dtype.kind == "float" or bound.numel > 1:
        fix = "Divide with // or tl.cdiv." if bound.numel == 1 else "Reduce it first, as with tl.max."
        raise CompileError(f"a range takes integer scalars, but this is {describe(value)}", fix)
    return reshape(bound, ())


def _cannot_overflow(stop: tensor, step: tensor) -> bool:
    if step.constant is None or step.constant < 1:
        return False
    highest = stop.dtype.get_int_max_value()
    return (highest if stop.constant is None else stop.constant) - 1 + step.constant <= highest


def _direction(step: tensor) -> tensor:
    """1 or -1, as an int64."""
    return select(compare("lt", step, constant(0, step.dtype)), constant(-1, dtypes.int64), 1)


def _count_in_64_bits(start: tensor, stop: tensor, step: tensor) -> Counter:
    """Count the index itself, or its negation when the step is negative."""
    sign = _direction(step)
    first, last, stride = (multiply(convert(each, dtypes.int64), sign) for each in (start, stop, step))
    bounds = first, select(compare("eq", stride, 0), first, last), maximum(stride, 1)
    return Counter(bounds, lambda counter: convert(multiply(counter, sign), start.dtype))


def _count_trips(start: tensor, stop: tensor, step: tensor) -> Counter:
    """Count from zero to the number of iterations, which is found in unsigned arithmetic."""
    sign = _direction(step)
    distance, stride = (
        convert(multiply(convert(each, dtypes.int64), sign), dtypes.uint64)
        for each in (subtract(stop, start), step)
    )
    is_ahead = select(compare("gt", sign, 0), compare("lt", start, stop), compare("gt", start, stop))
    trips = add(floor_divide(subtract(distance, 1), stride), 1)
    trips = select(bitwise_and(is_ahead, compare("ne", stride, 0)), trips, 0)
    bounds = constant(0, dtypes.int64), convert(trips, dtypes.int64), constant(1, dtypes.int64)
    element = start.dtype
    return Counter(
        bounds, lambda counter: add(start, multiply(convert(counter, element), convert(step, element)))
    )
