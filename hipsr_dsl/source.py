"""A Python function that is to be compiled, and its source."""

from __future__ import annotations

import ast
import functools
import inspect
from collections.abc import Callable
from typing import Any


class DeviceFunction:
    """What a kernel can call: a user's helper, or a library function written in the language."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        functools.update_wrapper(self, fn)  # type: ignore[arg-type]

    @property
    def file(self) -> str:
        return self.fn.__code__.co_filename

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        """The definition, with the line and column numbers that it has in `file`."""
        lines, first_line = inspect.getsourcelines(self.fn)
        indented = lines[0][0].isspace()
        module = ast.parse("if 1:\n" * indented + "".join(lines))
        ast.increment_lineno(module, first_line - 1 - indented)
        return next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))

    def lookup(self, name: str) -> Any:
        """The current value of a name that is not local: closure, global, then builtin. Else `KeyError`."""
        code = self.fn.__code__
        if name in code.co_freevars:
            try:
                return (self.fn.__closure__ or ())[code.co_freevars.index(name)].cell_contents
            except ValueError:
                raise KeyError(name) from None
        if name in self.fn.__globals__:
            return self.fn.__globals__[name]
        return self.fn.__builtins__[name]
