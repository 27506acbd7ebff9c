"""Indices that differ by constants from one lane of a vector to the next.

Over eight lanes, `2 * i` lies at 0, 2, 4, ... from its first lane, `i ^ 1` at 0, -1, 2, 1, ..., and `i // 4`
at 0, 0, 0, 0, 1, 1, 1, 1. An access with such a *pattern* is a plain one and a shuffle. The last two hold
only if `i` starts at a multiple of 2 or of 4, so a pattern has *alignments*, which code tests for each
vector.

Patterns are found by computing the index with 0 for all that is not known.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hipsr_dsl.tile.analysis.elements import Element, Point, Variation, beneath_views, operand_elements
from hipsr_dsl.tile.ir import Op

_SUMS = {"arith.addi": operator.add, "arith.subi": operator.sub}
_SCALINGS = {"arith.muli": operator.mul, "arith.shli": operator.lshift}
_DIVISIONS = {
    "divsi": operator.floordiv,
    "divui": operator.floordiv,
    "remsi": operator.mod,
    "remui": operator.mod,
}
_BITWISE = {"andi": operator.and_, "ori": operator.or_, "xori": operator.xor}
_FARTHEST = 1 << 20  # Far from where 32 bits wrap.


class Alignment(NamedTuple):
    """In the first lane, `element - residue` is a multiple of `modulus`, at least 0, and safe to add to."""

    element: Element
    residue: int
    modulus: int
    reach: int


class Pattern(NamedTuple):
    """Only the differences between the numbers of `sample` are sure, unless it `is_exact`."""

    sample: tuple[int, ...]
    alignments: tuple[Alignment, ...] = ()
    is_exact: bool = False

    @property
    def distances(self) -> tuple[int, ...]:
        return tuple(number - self.sample[0] for number in self.sample)

    @property
    def is_uniform(self) -> bool:
        return not any(self.distances)


class LaneAnalysis:
    def __init__(
        self, lanes: int, varies: Variation, uniform: Iterable[Element], rising: Iterable[Element]
    ) -> None:
        """The caller vouches for elements that are `uniform`, and for those that are `rising` by one."""
        self._lanes, self._varies = lanes, varies
        self._patterns: dict[Element, Pattern | None] = dict.fromkeys(uniform, Pattern((0,) * lanes))
        self._patterns |= dict.fromkeys(rising, Pattern(tuple(range(lanes))))

    def pattern(self, element: Element) -> Pattern | None:
        value, point = element = beneath_views(element)
        if element not in self._patterns:
            if self._varies(value, point):
                found = self._derive(value.op, point) if value.op else None
                self._patterns[element] = (
                    found if found and max(map(abs, found.distances)) < _FARTHEST else None
                )
            else:
                known = value.constant if isinstance(value.constant, int) else 0
                self._patterns[element] = Pattern((known,) * self._lanes)
        return self._patterns[element]

    def _derive(self, op: Op, point: Point) -> Pattern | None:
        if op.name == "iota" and point[0].axis is not None and point[0].axis >= 0:
            return Pattern(tuple(point[0].offset + lane for lane in range(self._lanes)))
        if not (op.is_elementwise or op.name == "load"):
            return None
        operands, patterns = operand_elements(op, point), []
        for operand in operands:
            if (pattern := self.pattern(operand)) is None:
                return None
            patterns.append(pattern)
        alignments = tuple(dict.fromkeys(each for pattern in patterns for each in pattern.alignments))
        if all(pattern.is_uniform for pattern in patterns):
            return Pattern((0,) * self._lanes, alignments)
        if op.name == "load" or op.result.type.element not in ("i32", "i64") or op[0].type.bits < 32:
            return None
        sample, right = patterns[0].sample, beneath_views(operands[-1])[0].constant
        if op.name in _SUMS:
            return Pattern(tuple(map(_SUMS[op.name], sample, patterns[1].sample)), alignments)
        if op.name in _SCALINGS and right is not None and (op.name == "arith.muli" or 0 <= right < 32):
            return Pattern(tuple(_SCALINGS[op.name](number, right) for number in sample), alignments)
        if op.name == "arith.trunci":
            return Pattern(sample, alignments)
        if not (periodic := _as_periodic(op, right)):
            return None
        # The lanes lie in one aligned window, or cover whole periods. Either way, only their low bits count.
        function, period = periodic
        modulus = min(period, 1 << (min(sample) ^ max(sample)).bit_length()) if min(sample) >= 0 else period
        low = [number - min(sample) // modulus * modulus for number in sample]
        if max(low) >= _FARTHEST:
            return None
        alignment = Alignment(beneath_views(operands[0]), low[0], modulus, max(low))
        is_exact = modulus == period and function(period) == function(0)
        return Pattern(tuple(map(function, low)), (*alignments, alignment), is_exact)


def repetition(index: Element, axis: int) -> int:
    """How many neighbours on an axis are equal if they are aligned, as 8 are in `k // 8`. A guess at most."""
    varies = Variation([axis])
    patterns = ((count, LaneAnalysis(count, varies, (), ()).pattern(index)) for count in (8, 4, 2))
    return next((count for count, each in patterns if varies(*index) and each and each.is_uniform), 1)


def _as_periodic(op: Op, right: int | float | None) -> tuple[Callable[[int], int], int] | None:
    """The op as a function of its left operand, and a power of two by which its shape repeats."""
    name = op.name.removeprefix("arith.")
    if name in ("extsi", "extui"):
        return operator.pos, 1
    if not isinstance(right, int):
        return None
    if name in _DIVISIONS and right > 0 and right.bit_count() == 1:
        return lambda number: _DIVISIONS[name](number, right), right
    if name in ("shrsi", "shrui") and 0 <= right < 31:
        return lambda number: number >> right, 1 << right
    if name in _BITWISE:
        return lambda number: _BITWISE[name](number, right), 1 << max(right, ~right).bit_length()
    return None
