"""Run-time branches and loops over named variables."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir_builder import arithmetic, merging
from hipsr_dsl.ir_builder.builder import Draft, current
from hipsr_dsl.ir_builder.merging import DEAD, Fixed, Form, Mismatch, Unusable, as_if_merged, form_of, widen
from hipsr_dsl.ir_builder.values import describe, tensor

Variables = dict[str, Any]
Forms = dict[str, Form]


class TypeChange(Exception):
    """A variable leaves an iteration with another type than it entered with."""

    def __init__(self, name: str, before: Any, after: Any) -> None:
        self.name, self.before, self.after = name, before, after


def _plain_conflict(name: str, first: Any, second: Any) -> CompileError:
    return CompileError(
        f"this is {describe(first)} on one path and {describe(second)} on the other",
        "Give both one dtype and shape.",
    )


def branch(
    condition: tensor,
    if_true: Callable[[], Variables],
    if_false: Callable[[], Variables],
    conflict: Callable[[str, Any, Any], CompileError] = _plain_conflict,
) -> Variables:
    """Build both paths, and merge the variables that they return. One that a path lacks is `DEAD` on it.

    If the condition is known, the other path leaves no ops and need not compile. But it has its say in types.
    """
    builder = current()
    if condition.constant is not None:
        taken, skipped = (if_true, if_false) if condition.constant else (if_false, if_true)
        own, other = taken(), builder.dry_run(skipped) or {}
        return {name: as_if_merged(own.get(name, DEAD), other.get(name, DEAD)) for name in own | other}
    paths: list[Any] = [contextlib.nullcontext() if builder.selects_only else Draft() for _ in range(2)]
    with paths[0]:
        first = if_true()
    with paths[1]:
        second = if_false()
    forms = {
        name: _merge(name, first.get(name, DEAD), second.get(name, DEAD), conflict) for name in first | second
    }
    with paths[0]:
        left = _take_apart(forms, first)
    with paths[1]:
        right = _take_apart(forms, second)
    pairs = list(zip(left, right, strict=True))
    if not builder.selects_only and not all(path.is_empty for path in paths):
        return _put_together(forms, _create_if(condition, paths, pairs))
    if not builder.selects_only:
        for path in paths:
            path.discard()
    return _put_together(forms, [a if a is b else arithmetic.select(condition, a, b) for a, b in pairs])


def choose(condition: tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """`if_true() if condition else if_false()`."""
    if condition.constant is not None:
        return if_true() if condition.constant else if_false()
    return conditional(condition, if_true, if_false)


def conditional(condition: tensor, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
    """The same, but the result's type depends on both paths even if the condition is known."""
    value = branch(condition, lambda: {"": if_true()}, lambda: {"": if_false()})[""]
    if isinstance(value, Unusable):
        raise value.error
    return value


def _merge(name: str, first: Any, second: Any, conflict: Callable[[str, Any, Any], CompileError]) -> Form:
    if isinstance(first, Unusable) or isinstance(second, Unusable):
        return Fixed(first if isinstance(first, Unusable) else second)
    try:
        return merging.form_beside_dead(first) if second is DEAD else widen(Fixed(first), second)
    except Mismatch:
        return Fixed(Unusable(conflict(name, first, second)))


def _create_if(condition: tensor, paths: list[Draft], pairs: list[tuple[tensor, tensor]]) -> list[tensor]:
    builder = current()
    # A choice between constants, such as the flag that an early exit sets, needs no result.
    needs_result = [a is not b and (a.constant is None or b.constant is None) for a, b in pairs]
    carried = list(itertools.compress(pairs, needs_result))
    for side, path in enumerate(paths):
        with path:
            builder.create("scf.yield", [pair[side].handle for pair in carried])
    types = [builder.type(a.dtype, a.shape) for a, _ in carried]
    results = iter(builder.create("scf.if", [condition.handle], types, paths).results)
    return [
        tensor(next(results), a.dtype, a.shape) if is_carried else arithmetic.select(condition, a, b)
        for (a, b), is_carried in zip(pairs, needs_result, strict=True)
    ]


def counted_loop(
    bounds: Sequence[tensor],
    initial: Variables,
    body: Callable[[tensor, Variables], Variables],
    attributes: dict[str, Any],
) -> Variables:
    """An `scf.for` over (start, stop, step)."""
    builder, element = current(), bounds[0].dtype
    loop = _Loop(initial, body, [element])
    operands = [each.handle for each in (*bounds, *loop.carried)]
    return loop.results(builder.create("scf.for", operands, loop.types, [loop.draft], attributes))


def while_loop(
    initial: Variables, test: Callable[[Variables], tensor], body: Callable[[Variables], Variables]
) -> Variables:
    builder = current()
    loop = _Loop(initial, body, [])
    with Draft(loop.types) as before:
        arguments = list(before.block.arguments)
        condition = test(loop.variables(arguments))
        builder.create("scf.condition", [condition.handle, *arguments])
    operands = [each.handle for each in loop.carried]
    return loop.results(builder.create("scf.while", operands, loop.types, [before, loop.draft]))


class _Loop:
    """A finished loop body, which carries only the tensors that it changes."""

    def __init__(self, initial: Variables, body: Callable[..., Variables], indices: list[Any]) -> None:
        self.forms = {name: form_of(value) for name, value in initial.items()}
        while (built := self._try_body(initial, body, indices)) is None:
            self.draft.discard()
        arguments, following = built
        self.entering = _take_apart(self.forms, initial)
        self.changes = [after is not before for before, after in zip(arguments, following, strict=True)]
        self.carried = [each for each, changes in zip(self.entering, self.changes, strict=True) if changes]
        self.types = [current().type(each.dtype, each.shape) for each in self.carried]
        with self.draft:
            yielded = [each.handle for each, changes in zip(following, self.changes, strict=True) if changes]
            current().create("scf.yield", yielded)
        for index in reversed(range(len(arguments))):
            if not self.changes[index]:
                arguments[index].handle.replace_all_uses_with(self.entering[index].handle)
                self.draft.block.erase_argument(len(indices) + index)

    def _try_body(
        self, initial: Variables, body: Callable[..., Variables], indices: list[Any]
    ) -> tuple[list[tensor], list[tensor]] | None:
        """Build the body. If its results need wider forms, as when an offset grows to 64 bits, note them."""
        slots: list[tuple[Any, Any]] = [(element, ()) for element in indices]
        slots += [(slot.dtype, slot.shape) for form in self.forms.values() for slot in merging.slots_of(form)]
        with Draft([current().type(*slot) for slot in slots]) as self.draft:
            handles = self.draft.block.arguments
            tensors = [tensor(handle, *slot) for handle, slot in zip(handles, slots, strict=True)]
            arguments = tensors[len(indices) :]
            after = body(*tensors[: len(indices)], _put_together(self.forms, arguments))
            forms = {name: self._widen(name, initial[name], after.get(name, DEAD)) for name in self.forms}
            if forms == self.forms:
                return arguments, _take_apart(forms, after)
        self.forms = forms
        return None

    def _widen(self, name: str, before: Any, after: Any) -> Form:
        if isinstance(after, Unusable):
            raise after.error
        try:
            return widen(self.forms[name], after)
        except Mismatch:
            raise TypeChange(name, before, after) from None

    def variables(self, handles: Sequence[Any]) -> Variables:
        """The variables, given a value for each carried tensor."""
        remaining = iter(handles)
        tensors = [
            tensor(next(remaining), each.dtype, each.shape) if changes else each
            for each, changes in zip(self.entering, self.changes, strict=True)
        ]
        return _put_together(self.forms, tensors)

    def results(self, op: Any) -> Variables:
        return self.variables(list(op.results))


def _take_apart(forms: Forms, variables: Variables) -> list[tensor]:
    return [each for name in forms for each in merging.take_apart(forms[name], variables.get(name, DEAD))]


def _put_together(forms: Forms, tensors: list[tensor]) -> Variables:
    remaining = iter(tensors)
    return {name: merging.put_together(form, remaining) for name, form in forms.items()}
