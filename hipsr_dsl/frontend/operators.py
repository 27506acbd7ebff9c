"""Python's operators. On compile-time values they are Python's own; on tensors they build ops."""

from __future__ import annotations

import ast
import functools
import operator
from collections.abc import Callable
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.errors import CompileError
from hipsr_dsl.frontend.host_calls import holds_tensor
from hipsr_dsl.frontend.logical import short_circuit
from hipsr_dsl.ir_builder import arithmetic, pointers
from hipsr_dsl.ir_builder.builder import on_host
from hipsr_dsl.ir_builder.limits import MAX_TILE_ELEMENTS
from hipsr_dsl.ir_builder.merging import map_items
from hipsr_dsl.ir_builder.values import Number, Pointer, describe, static, tensor, to_numeric
from hipsr_dsl.language.elementwise import logical_or

Rule = Callable[..., Any]


def _contains(item: Any, container: Any) -> Any:
    if isinstance(container, tuple):
        if not isinstance(item, tensor | Number | tuple) or not holds_tensor((item, container)):
            return on_host(operator.contains, container, item)
        candidates = (each for each in container if isinstance(item, tensor) or _is_comparable(item, each))
        return short_circuit([False, *(apply(ast.Eq(), item, each) for each in candidates)], is_or=True)
    if holds_tensor(known := map_items(static, item)):
        raise CompileError(
            f"`in` looks for a run-time value only in a tuple, but this is {describe(container)}",
            "List the values in a tuple, or compare with the bounds of a range.",
        )
    return on_host(operator.contains, container, known)


def _is_comparable(left: Any, right: Any) -> bool:
    """Not a tensor and another kind of thing, which `==` would refuse and `in` passes over."""
    if isinstance(left, tuple) and isinstance(right, tuple):
        return all(map(_is_comparable, left, right))
    if not isinstance(left, tensor) and not isinstance(right, tensor):
        return True
    is_alike = isinstance(left, Pointer) == isinstance(right, Pointer)
    return is_alike and isinstance(left, tensor | Number) and isinstance(right, tensor | Number)


def _is(left: Any, right: Any) -> Any:
    """Python has one `True` and one `False`, so booleans that are equal are identical."""
    if all(isinstance(each, bool) or _is_flag(each) for each in (left, right)):
        return left is right or apply(ast.Eq(), left, right)
    return left is right


def _is_flag(value: Any) -> bool:
    return isinstance(value, tensor) and value.dtype is language.int1 and not value.shape


def _logical_not(value: Any) -> Any:
    if isinstance(value, tensor):
        return arithmetic.invert(arithmetic.truth(value))
    return on_host(operator.not_, value)


def _power(base: Any, exponent: Any) -> Any:
    _refuse_huge(exponent if isinstance(base, int) and abs(base) > 1 else 0)
    return base**exponent


def _shift_left(value: Any, amount: Any) -> Any:
    _refuse_huge(amount)
    return value << amount


def _refuse_huge(bits: Any) -> None:
    if isinstance(bits, int) and bits > 1 << 16:
        raise CompileError(f"this integer would have more than {bits:,} bits", "Compute it as a float.")


def _multiply(left: Any, right: Any) -> Any:
    for items, count in ((left, right), (right, left)):
        if isinstance(items, tuple | str) and len(items) * count > MAX_TILE_ELEMENTS:
            raise CompileError(
                f"this would have more than {MAX_TILE_ELEMENTS:,} items", "Keep data in tiles."
            )
    return left * right


def _comparison(relation: str) -> tuple[Rule, Rule]:
    return getattr(operator, relation), functools.partial(pointers.compare, relation)


def _always(rule: Rule) -> tuple[Rule, Rule]:
    return rule, rule


# For each operator, its rule at compile time and its rule on tensors.
_RULES: dict[type, tuple[Rule, Rule]] = {
    ast.Add: (operator.add, pointers.add),
    ast.Sub: (operator.sub, pointers.subtract),
    ast.Mult: (_multiply, arithmetic.multiply),
    ast.Div: (operator.truediv, arithmetic.divide),
    ast.FloorDiv: (operator.floordiv, arithmetic.floor_divide),
    ast.Mod: (operator.mod, arithmetic.remainder),
    ast.Pow: (_power, arithmetic.power),
    ast.MatMult: _always(language.dot),
    ast.LShift: (_shift_left, arithmetic.shift_left),
    ast.RShift: (operator.rshift, arithmetic.shift_right),
    ast.BitAnd: (operator.and_, arithmetic.bitwise_and),
    ast.BitOr: (operator.or_, arithmetic.bitwise_or),
    ast.BitXor: (operator.xor, arithmetic.bitwise_xor),
    ast.USub: (operator.neg, arithmetic.negate),
    ast.UAdd: (operator.pos, to_numeric),
    ast.Invert: (operator.invert, arithmetic.invert),
    ast.Not: _always(_logical_not),
    ast.Eq: _comparison("eq"),
    ast.NotEq: _comparison("ne"),
    ast.Lt: _comparison("lt"),
    ast.LtE: _comparison("le"),
    ast.Gt: _comparison("gt"),
    ast.GtE: _comparison("ge"),
    ast.Is: _always(_is),
    ast.IsNot: _always(lambda left, right: _logical_not(_is(left, right))),
    ast.In: _always(_contains),
    ast.NotIn: _always(lambda item, container: _logical_not(_contains(item, container))),
}


def apply(symbol: ast.AST, *operands: Any) -> Any:
    at_compile_time, at_run_time = _RULES[type(symbol)]
    is_equality = isinstance(symbol, ast.Eq | ast.NotEq)
    tuples = [each for each in operands if isinstance(each, tuple)]
    if is_equality and len(tuples) == 2 and holds_tensor(operands):
        if len(tuples[0]) != len(tuples[1]):
            return isinstance(symbol, ast.NotEq)
        differs = functools.reduce(logical_or, [False, *map(functools.partial(apply, ast.NotEq()), *tuples)])
        return _logical_not(differs) if isinstance(symbol, ast.Eq) else differs
    if not any(isinstance(each, tensor) for each in operands) or isinstance(symbol, ast.Mult) and tuples:
        return on_host(at_compile_time, *map(static, operands))
    if is_equality and any(operand is None for operand in operands):
        return isinstance(symbol, ast.NotEq)
    return at_run_time(*operands)
