"""Compiles a function's statements, other than loops.

`return`, `break` and `continue` set flags, which are variables like any other. What follows a statement
that may have set them runs under an `if`.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.errors import CompileError
from hipsr_dsl.frontend import operators
from hipsr_dsl.frontend.expressions import Evaluator, unsupported
from hipsr_dsl.frontend.host_calls import holds_tensor
from hipsr_dsl.frontend.liveness import Names, is_borrowed
from hipsr_dsl.ir_builder import arithmetic, control
from hipsr_dsl.ir_builder.builder import on_host
from hipsr_dsl.ir_builder.control import Variables
from hipsr_dsl.ir_builder.merging import DEAD, Unusable, is_same, map_items
from hipsr_dsl.ir_builder.values import Number, describe, tensor, to_tensor
from hipsr_dsl.language.debugging import record_step
from hipsr_dsl.source.function import DeviceFunction

# Each flag implies the one before.
SKIPPING = ".skipping"  # The rest of the iteration, or of the function, is not to run.
BROKE = ".broke"  # Nor is any further iteration.
RETURNED = ".returned"
RESULT = ".result"
EXITS = frozenset({SKIPPING, BROKE, RETURNED, RESULT})


class StatementCompiler(Evaluator):
    def __init__(self, function: DeviceFunction, arguments: Variables, is_launched: bool = False) -> None:
        super().__init__(
            function, {**arguments, SKIPPING: False, BROKE: False, RETURNED: False, RESULT: DEAD}
        )
        self.is_launched = is_launched
        self.liveness = self.source.liveness
        self.live_at_exit: Names = frozenset()  # After a `break` or `continue` here.
        self.assigned_at: dict[str, ast.expr] = {}

    def compile(self) -> Any:
        """Build the body, and give its result."""
        self._run_block([*self.function.tree.body, _RETURN_NONE])
        if isinstance(result := self.variables[RESULT], Unusable):
            raise result.error
        return None if result is DEAD else result

    def bind(self, target: ast.expr, value: Any) -> None:
        super().bind(target, value)
        if isinstance(target, ast.Name):
            self.assigned_at[target.id] = target
            if self.builder.records_steps and not self.source.is_library:
                self.go_to(target)
                record_step(target.id, value)

    def locate(self, target: ast.expr) -> tuple[Any, Callable[[Any], None]]:
        located = super().locate(target)
        if isinstance(target, ast.Subscript) and isinstance(owner := target.value, ast.Name):
            name = owner.id
            if name not in self.variables:
                self.go_to(target)
                raise CompileError(
                    f"a kernel cannot change `{name}`, which is defined outside it",
                    f"Change a copy, as after items = list({name}).",
                )
            if not self.is_launched and is_borrowed(owner, self.function.tree):
                self.go_to(target)
                raise CompileError(
                    f"the caller would not see this change to `{name}`, as a list in a kernel is a value",
                    f"Return `{name}`, or start with {name} = list({name}) to keep the change here.",
                )
        return located

    def _run_block(self, block: list[ast.stmt]) -> None:
        pending = block[::-1]
        while pending and self.variables[SKIPPING] is not True:
            if isinstance(self.variables[SKIPPING], tensor):
                rest = pending[::-1]
                self._unless_skipping(
                    functools.partial(self._run_block, rest), rest, self._live_after(rest[-1])
                )
                return
            statement = pending.pop()
            self.builder.count_step()
            if statement is not _RETURN_NONE:
                self.go_to(statement)
            if isinstance(statement, ast.If):
                self._run_if(statement, pending)
            elif rule := getattr(self, f"_run_{type(statement).__name__}", None):
                rule(statement)
            else:
                raise unsupported(statement)

    def _live_after(self, statement: ast.stmt) -> Names:
        return self.liveness.after.get(statement, frozenset())

    # Simple statements.

    def _run_Pass(self, node: ast.Pass) -> None:
        pass

    def _run_Expr(self, node: ast.Expr) -> None:
        self.evaluate(node.value)

    def _run_Assign(self, node: ast.Assign) -> None:
        value = _to_run_time(self.evaluate(node.value))
        for target in node.targets:
            self.bind(target, value)

    def _evaluate_NamedExpr(self, node: ast.NamedExpr) -> Any:
        if node not in self.liveness.named:
            raise unsupported(node)
        self.bind(node.target, value := _to_run_time(self.evaluate(node.value)))
        return value

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            value = self.evaluate(node.value)
            self.bind(node.target, value if self._means_constexpr(node.annotation) else _to_run_time(value))

    def _means_constexpr(self, annotation: ast.expr) -> bool:
        try:
            text = ast.unparse(annotation)
            return "constexpr" in text or self.function.lookup(text) is language.constexpr
        except KeyError:
            return False

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        old, replace = self.locate(node.target)
        replace(_to_run_time(operators.apply(node.op, old, self.evaluate(node.value))))

    def _run_Assert(self, node: ast.Assert) -> None:
        condition, message = self.evaluate(node.test), self.evaluate(node.msg) if node.msg else ""
        if isinstance(condition, tensor):
            self.builder.call(language.device_assert, condition, message)
        elif not on_host(bool, condition):
            raise CompileError(f"assertion failed{f': {message}' if message else ''}")

    def _run_Return(self, node: ast.Return) -> None:
        self.variables[RESULT] = self.evaluate(node.value) if node.value else None
        if self.is_launched and holds_tensor(self.variables[RESULT]):
            raise CompileError(
                "a launched kernel cannot return a value", "Write it to a tensor with tl.store."
            )
        self.variables.update({SKIPPING: True, BROKE: True, RETURNED: True})

    def _run_Break(self, node: ast.Break) -> None:
        self.variables.update({SKIPPING: True, BROKE: True})

    def _run_Continue(self, node: ast.Continue) -> None:
        self.variables[SKIPPING] = True

    # Branches.

    def _run_if(self, node: ast.If, pending: list[ast.stmt]) -> None:
        """`pending` holds the statements that follow, last first."""
        condition = self.evaluate_condition(node.test)
        if isinstance(condition, bool):
            pending.extend(reversed(node.body if condition else node.orelse))
            return
        sides, live = [node.body, node.orelse], self._live_after(node)
        if pending and any(map(_always_exits, sides)):  # What follows belongs to the side that goes on.
            sides = [side if _always_exits(side) else side + pending[::-1] for side in sides]
            live = self._live_after(pending[0])
            pending.clear()
        first, second = (functools.partial(self._run_block, side) for side in sides)
        self._branch(condition, first, second, sides[0] + sides[1], live)

    def _unless_skipping(self, run: Callable[[], None], statements: list[ast.stmt], live: Names) -> None:
        flags = self.variables
        implied = [flag for flag in (SKIPPING, BROKE, RETURNED) if is_same(flags[flag], flags[SKIPPING])]

        def go_on() -> None:
            self.variables.update({SKIPPING: False, BROKE: False, RETURNED: False, RESULT: DEAD})
            run()

        goes_on, known = arithmetic.invert(flags[SKIPPING]), dict.fromkeys(implied, True)
        self._branch(goes_on, go_on, lambda: self.variables.update(known), statements, live)

    def _branch(
        self,
        condition: tensor,
        if_true: Callable[[], None],
        if_false: Callable[[], None],
        statements: list[ast.stmt],
        live: Names,
    ) -> None:
        before, place, live_at_exit = self.variables, self.builder.place, self.live_at_exit
        assigned = self.liveness.assigned(statements)
        merged = sorted(assigned & (live | self.live_at_exit))
        line = place().line if place else 0

        def path(run: Callable[[], None]) -> Variables:
            self.variables = dict(before)
            run()
            self.builder.place, after = place, self.variables
            kept = {flag: after[flag] for flag in sorted(EXITS)}
            if after[RETURNED] is True:
                return kept
            for name in merged:
                if after[SKIPPING] is not True and name in live:
                    kept[name] = after.get(name, _one_sided(name, line))
                elif after[SKIPPING] is not False and name in live_at_exit:
                    kept[name] = after.get(name, DEAD)
            return kept

        conflict = functools.partial(conflict_error, line)
        results = control.branch(condition, lambda: path(if_true), lambda: path(if_false), conflict)
        self.live_at_exit = live_at_exit  # A dry run may have failed inside a loop.
        self.variables = {name: value for name, value in before.items() if name not in assigned} | results
        for name in merged:
            if self.variables.get(name, DEAD) is DEAD:
                self.variables.pop(name, None)


_RETURN_NONE = ast.Return(None)


def _to_run_time(value: Any) -> Any:
    return map_items(lambda item: to_tensor(item) if isinstance(item, Number) else item, value)


def _always_exits(block: list[ast.stmt]) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return _always_exits(last.body) and _always_exits(last.orelse)
    return isinstance(last, ast.Return | ast.Break | ast.Continue)


def _one_sided(name: str, line: int) -> Unusable:
    cause = f"`{name}` is assigned on only one side of the run-time `if` on line {line}"
    return Unusable(CompileError(cause, "Give it a value before the `if`."))


def conflict_error(line: int, name: str, first: Any, second: Any) -> CompileError:
    subject = "the function returns" if name == RESULT else f"after the `if` on line {line}, `{name}` is"
    return CompileError(
        f"{subject} {describe(first)} on one path and {describe(second)} on another",
        "Give both one dtype and shape, or make the condition a tl.constexpr.",
    )
