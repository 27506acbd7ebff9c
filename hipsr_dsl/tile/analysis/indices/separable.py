"""Indices that are a number for the row plus a number for the column.

The offset of a convolution's input, `(c * H + y + r) * W + x`, is affine along no axis if `y` and `x` are
quotients of the column and `c` and `r` of the row. But it is `c * H * W + r * W` plus `y * W + x`, so the
distances between the columns are the same in every row. All this holds in wrapping arithmetic.
"""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.tile.analysis.elements import Element, Variation, beneath_views, is_lazy, operand_elements

_MOST_STEPS = 64


class Term(NamedTuple):
    """A product. Only `element` may vary."""

    element: Element
    factors: tuple[Element, ...] = ()
    is_negated: bool = False


class Separated(NamedTuple):
    of_row: list[Term]
    of_column: list[Term]  # With those that depend on neither.


def separate(index: Element, by_row: Variation, by_column: Variation) -> Separated | None:
    parts, waiting = Separated([], []), [Term(index)]
    for _ in range(_MOST_STEPS):
        if not waiting:
            return parts
        term = waiting.pop()
        value, point = element = beneath_views(term.element)
        if not (by_row(*element) and by_column(*element)):
            (parts.of_row if by_row(*element) else parts.of_column).append(term)
        elif is_lazy(value) and (op := value.made_by("arith.addi", "arith.subi")):
            left, right = operand_elements(op, point)
            is_negated = term.is_negated != (op.name == "arith.subi")
            waiting += [term._replace(element=left), Term(right, term.factors, is_negated)]
        elif is_lazy(value) and (op := value.made_by("arith.muli")):
            factor, scaled = sorted(operand_elements(op, point), key=lambda x: by_row(*x) or by_column(*x))
            if by_row(*factor) or by_column(*factor):
                return None
            waiting.append(Term(scaled, (*term.factors, factor), term.is_negated))
        else:
            return None
    return None
