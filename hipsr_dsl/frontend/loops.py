"""Compiles loops, which completes the compiler of a function."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.errors import CompileError
from hipsr_dsl.frontend.liveness import Names
from hipsr_dsl.frontend.statements import (
    BROKE,
    EXITS,
    RESULT,
    RETURNED,
    SKIPPING,
    StatementCompiler,
    conflict_error,
)
from hipsr_dsl.ir_builder import arithmetic, control
from hipsr_dsl.ir_builder.control import Variables
from hipsr_dsl.ir_builder.merging import DEAD, Unusable
from hipsr_dsl.ir_builder.ranges import plan_counter
from hipsr_dsl.ir_builder.values import Number, describe, static, static_int, tensor, to_tensor

_COUNTER = ".counter"


class FunctionCompiler(StatementCompiler):
    def _run_For(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        self.go_to(node.iter)
        outer = self._enter_loop(node)
        if type(iterable) is language.range:
            self._run_counted(node, iterable)
        else:
            self._run_unrolled(node, self.unrolled(iterable))
        self._leave_loop(outer)

    def _run_While(self, node: ast.While) -> None:
        outer = self._enter_loop(node)
        self._run_while(node, lambda: self.evaluate_condition(node.test), lambda: None)
        self._leave_loop(outer)

    def _enter_loop(self, node: ast.For | ast.While) -> Names:
        if node.orelse:
            raise CompileError(
                "a loop in a kernel cannot have an `else`", "Set a flag before `break`, and test it."
            )
        outer = self.live_at_exit
        self.live_at_exit = self.liveness.at_head[node] if _has_exit(node.body) else frozenset()
        return outer

    def _leave_loop(self, outer_live: Names) -> None:
        self.live_at_exit = outer_live
        self.variables[SKIPPING] = self.variables[BROKE] = self.variables[RETURNED]

    def _run_unrolled(self, node: ast.For, items: Iterable[Any]) -> None:
        def iteration(item: Any) -> None:
            self.bind(node.target, item)
            self._run_block(node.body)

        for item in items:
            broke = self.variables[SKIPPING] = self.variables[BROKE]
            if isinstance(broke, tensor):
                self._unless_skipping(functools.partial(iteration, item), [node], self.liveness.at_head[node])
            elif not broke:
                iteration(item)

    def _run_counted(self, node: ast.For, loop: language.range) -> None:
        counter = plan_counter(*loop.bounds)
        if not _has_exit(node.body, ast.Break):

            def body(count: tensor, carried: Variables) -> Variables:
                return iterate(carried, lambda: self.bind(node.target, counter.to_index(count)))

            stages = loop.num_stages
            hints = {} if stages is None else {"num_stages": static_int(stages, "`num_stages`")}
            iterate = self._iteration(node)
            self._carry(node, lambda initial: control.counted_loop(counter.bounds, initial, body, hints))
            return
        start, stop, step = counter.bounds
        name = f"{_COUNTER}{node.lineno}"

        def advance() -> None:
            self.bind(node.target, counter.to_index(self.variables[name]))
            self.variables[name] = arithmetic.add(self.variables[name], step)

        self.variables[name] = start
        self._run_while(node, lambda: arithmetic.compare("lt", self.variables[name], stop), advance, name)

    def _run_while(
        self, node: ast.For | ast.While, test: Callable[[], Any], begin: Callable[[], None], *hidden: str
    ) -> None:
        before, iterate = self.variables, self._iteration(node)

        def goes_on(carried: Variables) -> tensor:
            self.variables = before | carried
            return to_tensor(control.choose(to_tensor(self.variables[BROKE]), lambda: False, test))

        def build(initial: Variables) -> Variables:
            return control.while_loop(initial, goes_on, lambda carried: iterate(carried, begin))

        self._carry(node, build, *hidden)

    def _iteration(self, node: ast.For | ast.While) -> Callable[[Variables, Callable[[], None]], Variables]:
        before, place = self.variables, self.builder.place

        def iterate(carried: Variables, begin: Callable[[], None]) -> Variables:
            self.variables = before | carried | {flag: before[flag] for flag in EXITS}
            begin()
            self._run_block(node.body)
            self.builder.place = place
            return self.variables

        return iterate

    def _carry(
        self, node: ast.For | ast.While, build: Callable[[Variables], Variables], *hidden: str
    ) -> None:
        """Build a run-time loop around the variables that it changes and that are read again."""
        before, assigned = self.variables, self.liveness.in_iteration[node]
        names = [name for name in sorted(assigned & self.liveness.at_head[node]) if name in before]
        initial = {name: before[name] for name in (*hidden, *names) if not isinstance(before[name], Unusable)}
        if _has_exit(node.body, ast.Break):
            initial[BROKE] = to_tensor(False)
        if _has_exit(node.body, ()):
            initial |= {RETURNED: to_tensor(False), RESULT: DEAD}
        entered_at = dict(self.assigned_at)
        try:
            results = build(initial)
        except control.TypeChange as change:
            raise self._type_change(change, entered_at.get(change.name)) from None
        ended = {name: _ends_with_loop(name, node.lineno) for name in assigned & self._live_after(node)}
        self.variables = (
            {name: value for name, value in before.items() if name not in assigned} | ended | results
        )

    def _type_change(self, change: control.TypeChange, origin: ast.expr | None) -> CompileError:
        name, before, after = change.name, change.before, change.after
        if name not in self.assigned_at:
            return conflict_error(0, name, before, after)
        self.go_to(self.assigned_at[name])
        fix = "Give it one type throughout, or use two variables."
        if type(after) is tensor and isinstance(static(before), Number):
            kind, start = f"tl.{after.dtype.array_name}".replace("bool", "int1"), static(before)
            call = (
                f"tl.full({list(after.shape)}, {start}, {kind})"
                if start
                else f"tl.zeros({list(after.shape)}, {kind})"
            )
            fix = f"Start it with that type: {name} = {call}"
        line = f" (line {origin.lineno})" if origin else ""
        return CompileError(
            f"`{name}` changes type inside a loop",
            f"It enters the loop as {describe(before)}{line}, and this makes it {describe(after)}.\n{fix}",
        )


def _has_exit(block: list[ast.stmt], own: Any = (ast.Break, ast.Continue)) -> bool:
    """Whether a loop's body holds a `return`, or outside inner loops a statement of the kinds in `own`."""
    return any(
        isinstance(statement, (ast.Return, own))
        or (isinstance(statement, ast.If) and _has_exit(statement.body + statement.orelse, own))
        or (isinstance(statement, ast.For | ast.While) and _has_exit(statement.body, ()))
        for statement in block
    )


def _ends_with_loop(name: str, line: int) -> Unusable:
    cause = f"`{name}` is assigned only inside the loop on line {line}, which may not run"
    return Unusable(CompileError(cause, "Give it a value before the loop."))
