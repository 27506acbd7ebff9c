"""A Python function that is to be compiled, and its source."""

from __future__ import annotations

import ast
import functools
import linecache
import os
import time
from collections.abc import Callable
from typing import Any

from hipsr_dsl.definitions import Definition, find_definition, recover_definition
from hipsr_dsl.errors import CompileError, HipsrError

_IMPORTED_AT = time.time()


class DeviceFunction:
    """What a kernel can call: a user's helper, or a library function written in the language."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn)
        self.fn = fn
        # The text is taken now, as the file may be edited and the prompt moves on. Parsing can wait.
        code = fn.__code__
        linecache.checkcache(code.co_filename)
        self._lines = linecache.getlines(code.co_filename, fn.__globals__)
        self._lines_are_current = _is_unchanged(code.co_filename)
        self._recovered = None if self._lines_are_current else self._find() or recover_definition(code)

    @property
    def file(self) -> str:
        """A name that `linecache` knows."""
        return self._definition.file

    @property
    def tree(self) -> ast.FunctionDef:
        """The definition without decorators, with the line and column numbers that it has in `file`."""
        return self._definition.tree

    @property
    def text(self) -> str:
        return self._definition.text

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

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise HipsrError(f"tl.{self.fn.__name__} can be called only inside a @hipsr.kernel function")

    def _find(self) -> Definition | None:
        code = self.fn.__code__
        return find_definition(code, code.co_filename, self._lines, trusted=self._lines_are_current)

    @functools.cached_property
    def _definition(self) -> Definition:
        if definition := self._recovered or self._find():
            return definition
        name, file = self.fn.__code__.co_name, self.fn.__code__.co_filename
        if os.path.isfile(file):
            raise CompileError(
                f"the source of `{name}` is gone: {file} has changed since it was imported",
                "Import the module again with `importlib.reload`, or restart Python.",
            )
        raise CompileError(
            f"the source of `{name}` cannot be found: Python did not keep the text of {file}",
            "Define the kernel in a file, in a notebook or at the prompt. For `exec`, keep the text in a "
            "variable, as in `exec(source)`, or register it with `linecache`.",
        )


def _is_unchanged(file: str) -> bool:
    try:
        return os.stat(file).st_mtime < _IMPORTED_AT - 0.05  # File times come from a coarser clock.
    except OSError:
        return False
