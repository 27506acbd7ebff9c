"""Which variables a function may still read, so that branches and loops carry no others."""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable, Iterator

Names = frozenset[str]


def _names(node: ast.AST, context: type[ast.expr_context]) -> Names:
    return frozenset(each.id for each in _name_nodes(node) if isinstance(each.ctx, context))


@functools.lru_cache(maxsize=4096)  # Each statement of a loop is visited several times.
def _name_nodes(node: ast.AST) -> list[ast.Name]:
    return [each for each in ast.walk(node) if isinstance(each, ast.Name)]


def _evaluated_once(node: ast.AST) -> Iterator[ast.AST]:
    """The parts of an expression that Python neither skips nor repeats."""
    yield node
    parts: Iterable[ast.AST]
    match node:
        case ast.BoolOp(_, [first, *_]) | ast.IfExp(first):
            parts = [first]
        case ast.Compare(left, _, [right, *_]):
            parts = [left, right]
        case ast.ListComp() | ast.GeneratorExp():
            parts = []
        case _:
            parts = ast.iter_child_nodes(node)
    for part in parts:
        yield from _evaluated_once(part)


def _replaced(target: ast.expr) -> Names:
    """The variables whose old values an assignment to `target` discards."""
    match target:
        case ast.Tuple(parts) | ast.List(parts):
            return frozenset().union(*map(_replaced, parts))
        case ast.Starred(part):
            return _replaced(part)
    return frozenset([target.id] if isinstance(target, ast.Name) else [])


def _changed(target: ast.expr) -> Names:
    """Those and the owners of items, as `t[i] = x` gives `t` a new tuple."""
    match target:
        case ast.Tuple(parts) | ast.List(parts):
            return frozenset().union(*map(_changed, parts))
        case ast.Starred(part) | ast.Subscript(part):
            return _changed(part)
    return _replaced(target)


@functools.lru_cache(maxsize=4096)  # An unrolled loop asks at each iteration.
def is_borrowed(use: ast.Name, definition: ast.FunctionDef) -> bool:
    """Whether it is a parameter that the function neither replaces before this use nor returns whole."""
    is_parameter, replaced, inert, returned, indexed = False, set(), set(), set(), set()
    place = use.lineno, use.col_offset
    for node in ast.walk(definition):
        match node:
            case ast.arg(use.id):
                is_parameter = True
            case ast.Name(use.id, ast.Store()) if (node.lineno, node.col_offset) < place:
                replaced.add(node)
            case ast.comprehension(target) | ast.AnnAssign(target, _, None):
                inert |= set(_name_nodes(target))
            case ast.Return():
                returned |= {each for each in _name_nodes(node) if each.id == use.id}
            case ast.Subscript(owner):
                indexed.add(owner)
    return is_parameter and replaced <= inert and returned <= indexed


class Liveness:
    """For each statement, the names that it may assign and those that may be read after it."""

    def __init__(self, definition: ast.FunctionDef) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}  # Of a loop: read by a later iteration, or after the last.
        self.in_iteration: dict[ast.stmt, Names] = {}  # Of a loop: what one iteration may assign.
        self.named: set[ast.NamedExpr] = set()  # Each `:=` that runs just once when its statement does.
        self._assigned: dict[ast.stmt, Names] = {}
        self._before_block(definition.body, frozenset(), frozenset())

    def assigned(self, statements: Iterable[ast.stmt]) -> Names:
        return frozenset().union(*(self._assigned.get(statement, ()) for statement in statements))

    def _before_block(self, block: list[ast.stmt], live: Names, at_exit: Names) -> Names:
        """`at_exit` is what is live after a `break` or `continue`."""
        for statement in reversed(block):
            self.after[statement] = live
            live = self._before(statement, live, at_exit)
        return live

    def _before(self, statement: ast.stmt, live: Names, at_exit: Names) -> Names:
        self._assigned[statement] = frozenset()
        match statement:
            case ast.If(test, body, orelse):
                sides = [self._before_block(side, live, at_exit) for side in (body, orelse)]
                self._assigned[statement] = self.assigned(body + orelse)
                return self._before_expression(statement, test, sides[0] | sides[1])
            case ast.For() | ast.While():
                return self._before_loop(statement, live)
            case ast.Break() | ast.Continue():
                return at_exit
            case ast.Return(value):
                return self._before_expression(statement, value, frozenset()) if value else frozenset()
            case ast.Assign(targets, value):
                live = self._before_assignment(statement, targets, value, live)
            case ast.AnnAssign(target, _, value) if value:
                live = self._before_assignment(statement, [target], value, live)
            case ast.AugAssign(target, _, value):
                live = self._before_assignment(statement, [target], value, live) | _replaced(target)
            case ast.Expr(value) | ast.Assert(value):
                live = self._before_expression(statement, value, live)
        return live | _names(statement, ast.Load)

    def _before_assignment(
        self, statement: ast.stmt, targets: list[ast.expr], value: ast.expr, live: Names
    ) -> Names:
        for target in targets:
            self._assigned[statement] |= _changed(target)
            live = self._before_expression(statement, target, live - _replaced(target))
        return self._before_expression(statement, value, live)

    def _before_expression(self, statement: ast.stmt, expression: ast.expr, live: Names) -> Names:
        """For one that `statement` evaluates once."""
        if _names(expression, ast.Store):
            named = {each for each in _evaluated_once(expression) if isinstance(each, ast.NamedExpr)}
            bound = {each.target.id for each in named}
            self.named |= named
            self._assigned[statement] |= bound
            live -= bound
        return live | _names(expression, ast.Load)

    def _before_loop(self, loop: ast.For | ast.While, live: Names) -> Names:
        target = loop.target if isinstance(loop, ast.For) else ast.Tuple([], ast.Store())
        head = live | _names(loop.test if isinstance(loop, ast.While) else target, ast.Load)
        # What an iteration reads before assigning does not depend on what is live after it.
        head |= self.at_head.get(loop) or self._before_block(loop.body, head, head) - _replaced(target)
        self.at_head[loop] = head
        self._before_block(loop.body, head, head)
        self._assigned[loop] = self.in_iteration[loop] = self.assigned(loop.body) | _changed(target)
        return self._before_expression(loop, loop.iter, head) if isinstance(loop, ast.For) else head
