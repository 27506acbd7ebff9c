"""Calls of plain Python: its builtins, and whatever is safe to run on compile-time values."""

from __future__ import annotations

import builtins
import contextvars
import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.core import dtypes
from hipsr_dsl.errors import CompileError
from hipsr_dsl.frontend.scope import from_host, is_library
from hipsr_dsl.ir_builder import arithmetic, casts
from hipsr_dsl.ir_builder.builder import on_host
from hipsr_dsl.ir_builder.merging import map_items
from hipsr_dsl.ir_builder.values import Record, describe, static, tensor, to_numeric
from hipsr_dsl.language.markers import constexpr, constexpr_function
from hipsr_dsl.language.registry import is_builtin

# These only rearrange or inspect their arguments, which may therefore be tensors.
_STRUCTURAL = frozenset({len, tuple, list, zip, enumerate, reversed, type, slice, constexpr})
_ON_CONSTANTS = frozenset({abs, all, any, bool, divmod, float, int, max, min, pow, round, sorted, str, sum})
_PURE_MODULES = frozenset({"math", "math.integer", "_operator"})

# If set, it makes each call whose result may depend on the host's state: `runner(function, args, kwargs)`.
RUNNER: contextvars.ContextVar[Callable[..., Any] | None] = contextvars.ContextVar("runner", default=None)


def _extreme(choose: Callable[..., tensor], *values: Any, propagate_nan: Any = None) -> tensor:
    if len(values) == 1 and not isinstance(values := values[0], tuple):
        raise CompileError(
            "Python's min and max compare their arguments", "Reduce a tile with tl.min or tl.max."
        )
    return functools.reduce(functools.partial(choose, propagate_nan=propagate_nan), values)


_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    min: functools.partial(_extreme, language.minimum),
    max: functools.partial(_extreme, language.maximum),
    abs: language.abs,
    bool: arithmetic.truth,
    float: lambda x: arithmetic.divide(x, 1.0),
    int: lambda x: x if casts.kind_rank(to_numeric(x).dtype) == 1 else casts.convert(x, dtypes.int32),
}


def _is_instance(value: Any, kinds: Any) -> bool:
    """Any value but a tensor counts as a constexpr, and a list display is a tuple."""
    if isinstance(kinds, tuple):
        return any(_is_instance(value, kind) for kind in kinds)
    if kinds is constexpr:
        return not isinstance(value, tensor | tuple | Record)
    return on_host(isinstance, value, tuple if kinds is list else kinds)


def _print(prefix: Any = "", *values: Any, hex: bool = False) -> None:
    arguments = (prefix, *values) if isinstance(prefix, str) else ("", prefix, *values)
    language.device_print(*arguments, hex=hex)


_REPLACED: dict[Any, Callable[..., Any]] = {range: language.range, isinstance: _is_instance, print: _print}


def holds_tensor(value: Any) -> bool:
    return isinstance(value, tensor) or (isinstance(value, tuple) and any(map(holds_tensor, value)))


def call_python(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not callable(function) or type(function).__hash__ is None:
        raise CompileError(f"{describe(function)} cannot be called")
    at_run_time = holds_tensor((*args, *kwargs.values()))
    if (own := _own_version(function, at_run_time)) is not None:
        try:
            return own(*args, **kwargs)
        except (TypeError, ValueError):  # Unless the arguments are the trouble, we are.
            for argument in bind(own, args, kwargs, function.__name__).values():
                if hasattr(type(argument), "__dlpack__"):
                    to_numeric(argument)
            raise
    if is_builtin(function) or function in (getattr, hasattr):
        return _run(function, args, kwargs)
    if getattr(function, "__triton_builtin__", False) is True:
        return _run(function, tuple(map(_marked, args)), {name: _marked(kwargs[name]) for name in kwargs})
    if _is_named_tuple(function) or function in _STRUCTURAL:
        result = on_host(function, *args, **kwargs)
        return on_host(tuple, result) if function in (zip, enumerate, reversed) else result
    known, named = map_items(static, args), dict(map_items(static, tuple(kwargs.items())))
    is_marked = isinstance(function, constexpr_function)
    if not is_marked and (not _is_pure(function) or holds_tensor((*known, *named.values()))):
        raise _refusal(function)
    try:
        return _run(function, known, named)
    except CompileError as error:  # It may ask a known scalar for what only a tensor has, such as a dtype.
        if not (at_run_time and isinstance(error.__cause__, AttributeError)):
            raise
    return _run(function, args, kwargs)


def _marked(value: Any) -> Any:
    """As Triton passes it to a library's own builtin."""
    return value if isinstance(value, tensor | tuple | Record) else constexpr(value)


def _own_version(function: Any, at_run_time: bool) -> Callable[..., Any] | None:
    """The part of the language that a call goes to, if any."""
    if is_library(function) and is_builtin(function):
        return function
    if at_run_time and is_library(function) and getattr(function, "__name__", "") == "cdiv":
        return language.cdiv
    return _REPLACED.get(function) or (_ON_TENSORS.get(function) if at_run_time else None)


def bind(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> dict[str, Any]:
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        fix = f"Its parameters are ({', '.join(signature.parameters)})."
        raise CompileError(f"`{name}` cannot be called like this: {error}", fix) from None
    bound.apply_defaults()
    return {parameter: from_host(value) for parameter, value in bound.arguments.items()}


def _run(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    runner = RUNNER.get()
    return on_host(runner, function, args, kwargs) if runner else on_host(function, *args, **kwargs)


def _is_named_tuple(function: Any) -> bool:
    return isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields")


def _is_pure(function: Any) -> bool:
    """Whether a kernel may call it. The cache's key covers what it reads, or each launch calls it again."""
    owner = getattr(function, "__self__", None)
    return (
        function in _ON_CONSTANTS
        or isinstance(function, constexpr_function | enum.EnumMeta)
        or is_library(function)
        or getattr(function, "__module__", None) in _PURE_MODULES
        or isinstance(owner, str | int | float | tuple | dict)
    )


def _refusal(function: Any) -> CompileError:
    name = getattr(function, "__name__", type(function).__name__)
    package = (getattr(function, "__module__", None) or type(function).__module__).partition(".")[0]
    instead = f"Use tl.{name}." if hasattr(language, name) else ""
    if _is_pure(function):
        fix = instead or "Annotate the parameters that its arguments come from with tl.constexpr."
        return CompileError(f"`{name}` takes only compile-time values, but it is given a run-time one", fix)
    if package in ("numpy", "torch", "scipy", "random", "time") or hasattr(builtins, name):
        return CompileError(
            f"{package}.{name} runs on the host, so a kernel cannot call it",
            instead or "Call it before the launch, and pass the result as an argument.",
        )
    return CompileError(
        f"`{name}` is a plain Python function, so a kernel cannot call it",
        "Decorate it with @hipsr.kernel, or with @tl.constexpr_function if it takes only constexprs.",
    )
