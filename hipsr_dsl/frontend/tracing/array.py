"""What a traced function gets in place of an array."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from hipsr_dsl.frontend.tracing.recorder import error, unsupported
from hipsr_dsl.frontend.tracing.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])

# NumPy's functions, and under `np.ufunc` all the ufuncs, as `functions` and `moves` implement them.
IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {}

_METHODS = (
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("clip", "dot", "round", "swapaxes", "squeeze", "ravel", "copy"),
)
_ARITHMETIC = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.divide, "pow": np.power},
    **{"floordiv": np.floor_divide, "mod": np.remainder, "matmul": np.matmul},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    **{"lshift": np.left_shift, "rshift": np.right_shift},
}
_OTHER_OPERATORS = {
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"gt": np.greater, "ge": np.greater_equal},
    **{"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert},
}


def implements(*functions: Any) -> Callable[[Function], Function]:
    def register(implementation: Function) -> Function:
        IMPLEMENTATIONS.update(dict.fromkeys(functions, implementation))
        return implementation

    return register


class TracedArray:
    """`value` changes when the array is written. A view keeps what its `base` held, to notice a write."""

    __slots__ = ("_value", "base", "base_value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, value: Value, view_of: TracedArray | None = None) -> None:
        self._value = value
        self.base: TracedArray | None = None
        if view_of is not None:
            self.base = view_of if view_of.base is None else view_of.base
            self.base_value = self.base._value

    @property
    def value(self) -> Value:
        if self.base is not None and self.base._value is not self.base_value:
            fix = "Take the view after the write, or write to a copy."
            raise error("this array shares memory with one that has since been written", fix)
        self._value.recorder.check_read(self if self.base is None else self.base)
        return self._value

    def write(self, value: Value) -> None:
        if self.base is not None:
            raise unsupported(
                "writing through a view", "Build the whole array, with np.where or np.concatenate."
            )
        self._value.recorder.note_write(self, value)
        self._value = value

    @property
    def shape(self) -> tuple[int, ...]:
        return self._value.shape

    @property
    def dtype(self) -> np.dtype:
        return self._value.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Any:
        return np.swapaxes(self, -1, -2)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, order: Any = "C") -> Any:
        return np.reshape(self, shape[0] if len(shape) == 1 else shape, order)

    def flatten(self) -> Any:
        return np.copy(np.ravel(self))

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return IMPLEMENTATIONS["astype"](self, dtype, copy=copy)

    def __getitem__(self, key: Any) -> Any:
        return IMPLEMENTATIONS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        if getattr(key, "dtype", None) == np.bool_ and key.shape == self.shape and not np.ndim(value):
            value, key = np.where(key, np.full_like(self, value), self), ...
        if not all(
            part is ... or isinstance(part, slice) and part == slice(None)
            for part in (key if isinstance(key, tuple) else (key,))
        ):
            raise unsupported("assigning to part of an array", "Use np.where or np.concatenate.")
        IMPLEMENTATIONS[np.copyto](self, value, "unsafe")

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **keywords: Any) -> Any:
        return IMPLEMENTATIONS[np.ufunc](ufunc, method, inputs, keywords)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        name = f"{function.__module__.replace('numpy', 'np', 1)}.{function.__name__}"
        if function not in IMPLEMENTATIONS:
            raise unsupported(name)
        try:
            return IMPLEMENTATIONS[function](*args, **kwargs)
        except TypeError as problem:
            if problem.__traceback__ and problem.__traceback__.tb_next is None:  # From binding the arguments.
                raise unsupported(f"{name} with these arguments", str(problem).partition(") ")[2]) from None
            raise

    def __bool__(self) -> bool:
        raise error(
            "a traced function cannot branch on an array's values, which are not known until it runs",
            "Choose between results with np.where, and combine conditions with & and |.",
        )

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise unsupported(
            "converting an array with np.array or np.asarray", "Use it as it is, or with .astype."
        )

    def __float__(self) -> float:
        raise unsupported(
            "converting an array to a Python number", "Use NumPy's functions, not those of math."
        )

    __int__ = __index__ = __complex__ = item = tolist = __float__

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"a traced array has no attribute {name!r}")
        raise unsupported(f"ndarray.{name}")

    def __repr__(self) -> str:
        return f"<traced {self.dtype} array of shape {self.shape}>"


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(TracedArray, name, method)


def _operator(ufunc: np.ufunc, order: int = 1, in_place: bool = False) -> Callable[..., Any]:
    def method(*inputs: Any) -> Any:
        # What NumPy makes a scalar of is immutable, so `+=` rebinds it.
        keywords = {"out": inputs[:1]} if in_place and inputs[0]._value.recorder.is_array(inputs[0]) else {}
        return IMPLEMENTATIONS[np.ufunc](ufunc, "__call__", inputs[::order], keywords)

    return method


def _forward(function: Any) -> Callable[..., Any]:
    return lambda *args, **kwargs: args[0].__array_function__(function, (), args, kwargs)


for _name in _METHODS:
    _define(_name, _forward(getattr(np, _name)))
for _name, _ufunc in (_ARITHMETIC | _OTHER_OPERATORS).items():
    _define(f"__{_name}__", _operator(_ufunc))
for _name, _ufunc in _ARITHMETIC.items():
    _define(f"__r{_name}__", _operator(_ufunc, order=-1))
    _define(f"__i{_name}__", _operator(_ufunc, in_place=True))
