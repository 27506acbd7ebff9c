"""What a kernel's parameters may be annotated with, and compile-time values on the host."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any


class In:
    """A tensor that the kernel only reads."""


class Out:
    """A tensor that the kernel writes, and whose earlier contents it does not need."""


class InOut:
    """A tensor that the kernel reads and writes."""


class const(In):
    """Triton's name for `In`."""


class constexpr:
    """Marks a parameter or variable as known at compile time. `constexpr(value)` acts as `value` does."""

    def __init__(self, value: Any) -> None:
        self.value: Any = unwrap(value)

    def __class_getitem__(cls, _: object) -> type[constexpr]:
        return cls

    def __getattr__(self, name: str) -> Any:
        if name == "value" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.value, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.value(*args, **kwargs)

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


def _forward_operators() -> None:
    def forward(name: str, function: Callable[..., Any], wrap: Callable[[Any], Any], order: int = 1) -> None:
        setattr(constexpr, f"__{name}__", lambda *values: wrap(function(*map(unwrap, values[::order]))))

    arithmetic = "add sub mul truediv floordiv mod pow lshift rshift and or xor"
    for name in arithmetic.split():
        forward(name, getattr(operator, f"__{name}__"), constexpr)
        forward(f"r{name}", getattr(operator, f"__{name}__"), constexpr, order=-1)
    for name in ("neg", "pos", "invert"):
        forward(name, getattr(operator, name), constexpr)
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "index", "getitem"):
        forward(name, getattr(operator, name), unwrap)
    for conversion in (bool, int, float, iter, len):
        forward(conversion.__name__, conversion, unwrap)


_forward_operators()


class constexpr_function:
    """Marks a plain Python function that kernels may call on compile-time values."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        functools.update_wrapper(self, fn)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*map(unwrap, args), **{name: unwrap(value) for name, value in kwargs.items()})

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else constexpr_function(functools.partial(self.fn, instance))
