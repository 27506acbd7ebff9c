"""How a Python function becomes part of the language."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.ir_builder.arithmetic import math_op
from hipsr_dsl.ir_builder.builder import is_building

Function = TypeVar("Function", bound=Callable[..., Any])
Definition = TypeVar("Definition")

METHODS: dict[str, Any] = {}


def builtin(function: Function) -> Function:
    """Mark a function that runs while a kernel compiles, and builds ops from tensors and Python values."""

    @functools.wraps(function)
    def inside_kernel(*args: Any, **kwargs: Any) -> Any:
        if not is_building():
            raise HipsrError(f"tl.{function.__name__} can be called only inside a @hipsr.kernel function")
        return function(*args, **kwargs)

    inside_kernel.is_builtin = True  # type: ignore[attr-defined]
    return inside_kernel  # type: ignore[return-value]


def is_builtin(value: Any) -> bool:
    return getattr(value, "is_builtin", False) is True


def method(function: Definition) -> Definition:
    """Make a builtin or a `DeviceFunction` a method of tensors too."""
    METHODS[function.__name__] = function  # type: ignore[attr-defined]
    return function


def math_builtin(name: str, op: str, doc: str = "") -> Callable[..., Any]:
    """The builtin `name`, which applies `math.<op>` to floats."""

    def unary(x: Any) -> Any:
        return math_op(op, x, floats_only=True)

    def binary(x: Any, y: Any) -> Any:
        return math_op(op, x, y, floats_only=True)

    apply: Callable[..., Any] = binary if op in ("atan2", "copysign", "powf") else unary
    return named_builtin(name, apply, doc)


def named_builtin(name: str, function: Function, doc: str = "") -> Function:
    """For one of a family that a factory makes: messages and cache keys tell them apart by name."""
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return builtin(function)
