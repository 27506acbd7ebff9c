"""Quick ways through the decorators around a kernel, each written for one form of call.

A trampoline is a function of the grid and of a tuple of all the arguments. So a launch passes from one
decorator to the next with no keywords to match and no dicts to merge, which would take most of its time.
While the framework builds a graph, a decorator's trampoline leaves the launch to `through_run`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from hipsr_dsl.runtime import framework

Trampoline = Callable[..., Any]

_COMPUTING = """
def trampoline(grid, values):
    if (wrapper.values, wrapper.run, wrapper.fn.run) != state or framework.is_building_graph():
        return general(grid, values)
    {values}= values
    arguments = {{{items}}}
    {steps}
    return inner(grid, ({values}{computed}))
"""


class CallForm(NamedTuple):
    """How a call passes its arguments."""

    positional: int
    keywords: tuple[str, ...]

    def names(self, arg_names: Sequence[str]) -> list[str] | None:
        """None if the arguments do not each have a name of their own."""
        names = [*arg_names[: self.positional], *self.keywords]
        return names if len(set(names)) == self.positional + len(self.keywords) else None

    def adding(self, keywords: Mapping[str, Any]) -> CallForm:
        return CallForm(self.positional, (*self.keywords, *keywords))

    def split(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = self.positional
        return tuple(values[:count]), dict(zip(self.keywords, values[count:], strict=True))


def through_run(kernel: Any, form: CallForm) -> Trampoline:
    """The trampoline that suits any kernel and any call."""

    def trampoline(grid: Any, values: tuple[Any, ...]) -> Any:
        args, kwargs = form.split(values)
        if framework.is_building_graph():
            return framework.launch_as_op(kernel, grid)(*args, **kwargs)
        return kernel.run(*args, **{"grid": grid, "warmup": False} | kwargs)

    return trampoline


def computing(wrapper: Any, form: CallForm, names: Sequence[str], inner: Trampoline) -> Trampoline:
    """The trampoline of `heuristics`."""
    heuristics = dict(wrapper.values)
    variables = {"grid": "grid", "warmup": "False"} | variables_of(names, wrapper._defaults)
    source = _COMPUTING.format(
        values=listed(names),
        items=", ".join(f"{name!r}: {variable}" for name, variable in variables.items()),
        steps="; ".join(
            f"computed{position} = arguments[{name!r}] = heuristics[{name!r}](arguments)"
            for position, name in enumerate(heuristics)
        ),
        computed="".join(f"computed{position}, " for position in range(len(heuristics))),
    )
    general, state = through_run(wrapper, form), (heuristics, wrapper.run, wrapper.fn.run)
    return define(source, wrapper, heuristics=heuristics, inner=inner, state=state, general=general)


def variables_of(names: Sequence[str], defaults: Mapping[str, Any]) -> dict[str, str]:
    """The expression for each argument. A keyword may be any text, so none is used as a variable."""
    passed = {name: f"value{position}" for position, name in enumerate(names)}
    return {name: f"defaults[{name!r}]" for name in defaults} | passed


def listed(names: Sequence[str]) -> str:
    return "".join(f"value{position}, " for position in range(len(names)))


def define(source: str, wrapper: Any, **namespace: Any) -> Trampoline:
    namespace |= {"wrapper": wrapper, "defaults": wrapper._defaults, "framework": framework}
    exec(compile(source, f"<launch of {wrapper.__name__}>", "exec"), namespace)
    return namespace["trampoline"]
