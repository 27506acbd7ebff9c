"""Finds everything outside a kernel's arguments that its code depends on, without compiling it.

That is its source, and each helper, global, closure value and attribute that it can reach. Every value found
is written into the cache key, and every place that it was read from is guarded.
"""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import functools
import importlib
import operator
import os
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl import settings
from hipsr_dsl.cache.keys import digest
from hipsr_dsl.dtypes import dtype
from hipsr_dsl.jit.guards import MISSING, Guards
from hipsr_dsl.jit.references import code_objects, identifiers, imports_of, summary
from hipsr_dsl.runtime.tensors import is_torch_tensor
from hipsr_dsl.source import DeviceFunction

_OWN_PACKAGES = ("hipsr_dsl", "triton")  # The compiler's identity covers these.
_OPAQUE_PACKAGES = frozenset({*_OWN_PACKAGES, "numpy", "torch", "ml_dtypes", *sys.stdlib_module_names})
_PRIMITIVES = (type(None), bool, int, float, complex, str, bytes, range, type(...))
_CONTAINERS = (tuple, list, dict, set, frozenset)
_LONGEST_TEXT = 120
_MOST_COMPUTED_STEPS = 4  # A property such as `parent` or `T` may make new objects without end.
_THIS_PROCESS = os.urandom(8).hex()


class _BareRecord(NamedTuple):
    """It has the members that every named tuple has."""


class Dependencies:
    def __init__(self) -> None:
        self.key: dict[str, str] = {}
        self.guards = Guards()
        self.functions: list[DeviceFunction] = []
        self._labels: dict[int, tuple[str, object]] = {}  # The object is held so that its id stays its own.
        self._attribute_names: set[str] = set()
        self._passed_around: list[tuple[str, object]] = []

    def add(self, label: str, value: object) -> None:
        text = self._describe(value)
        self.key[label] = text if len(text) <= _LONGEST_TEXT else f"{text[:60]}... {digest(text)}"

    def add_kernel(self, kernel: DeviceFunction) -> None:
        self._labels[id(kernel)] = "<the kernel>", kernel
        self._add_device_function("source", "", kernel)

    def finish(self) -> None:
        """An object that is passed around may have any attribute read that the reached code mentions."""
        tried: set[tuple[str, str]] = set()
        computed_steps: dict[str, int] = {}
        while pending := [
            (label, owner, name)
            for label, owner in self._passed_around
            for name in sorted(self._attribute_names)
            if (label, name) not in tried and computed_steps.get(label, 0) < _MOST_COMPUTED_STEPS
        ]:
            for label, owner, name in pending:
                tried.add((label, name))
                if (value := _attribute(owner, name)) is not MISSING:
                    known = len(self._passed_around)
                    self.add(f"attribute {label}.{name}", again := self._read_attribute(owner, name))
                    steps = computed_steps.get(label, 0) + (again is not value)
                    computed_steps |= {reached: steps for reached, _ in self._passed_around[known:]}

    # Functions

    def _add_device_function(self, label: str, suffix: str, function: DeviceFunction) -> None:
        self.functions.append(function)
        text, chains, attribute_names = summary(function.tree, function.fn.__code__)
        self.key[label] = text
        self._attribute_names |= attribute_names
        self._add_references(function.fn, chains, suffix)
        if suffix:  # A launch's defaults are among its arguments.
            self._watch_defaults(function.fn)

    def _add_python_function(self, label: str, fn: types.FunctionType) -> None:
        """A function that runs at compile time. It may have no source, so its bytecode stands for it."""
        codes = list(code_objects(fn.__code__))
        constants = [
            [item for item in code.co_consts if not isinstance(item, types.CodeType)] for code in codes
        ]
        shape = [(code.co_code, code.co_names, code.co_varnames, code.co_freevars) for code in codes]
        self.key[f"function {label}"] = digest(repr(shape) + self._describe(constants))
        names = {name for code in codes for name in code.co_names}
        self._attribute_names |= names | identifiers(item for items in constants for item in items)
        roots = [name for name in sorted(names) if name in fn.__globals__] + list(fn.__code__.co_freevars)
        self._add_references(fn, [(root,) for root in roots], f" in {label}")
        self._watch_defaults(fn)
        self.guards.watch(lambda: fn.__code__)  # A notebook's `autoreload` replaces it.
        if not names.isdisjoint(("environ", "getenv")):
            self._add_environment()
        for name in imports_of(fn):
            if _package(name) not in _OPAQUE_PACKAGES:
                with contextlib.suppress(Exception):  # It is no module, or the compiler will report it.
                    self.add(f"module {name}", importlib.import_module(name))

    def _watch_defaults(self, fn: Any) -> None:
        if fn.__defaults__:
            self.guards.watch(lambda: fn.__defaults__)
        for name in fn.__kwdefaults__ or ():
            self.guards.read(fn.__kwdefaults__, name)

    def _add_environment(self) -> str:
        """All of it, as a name may be computed. Entries hold only a digest, as it may have secrets."""
        snapshot = dict(settings.ENVIRONMENT)
        self.guards.checks.append(lambda: snapshot == settings.ENVIRONMENT)
        self.key["the environment"] = digest(repr(sorted(snapshot.items())))
        return "os.environ"

    def _add_references(self, fn: Any, chains: Iterable[tuple[str, ...]], suffix: str) -> None:
        for root, *attributes in chains:
            if root in fn.__code__.co_freevars:
                cell = fn.__closure__[fn.__code__.co_freevars.index(root)]
                path, value = f"closure value {root}", self.guards.watch(functools.partial(_contents, cell))
            else:
                path, value = f"global {root}", self.guards.read(fn.__globals__, root)
            for name in attributes:
                if value is MISSING or not _attribute_matters(value, name):
                    break
                path, value = f"{path}.{name}", self._read_attribute(value, name)
            if value is not MISSING:
                self.add(path + suffix, value)
        annotations = tuple(fn.__annotations__.items())
        defaults = (*(fn.__defaults__ or ()), *(fn.__kwdefaults__ or {}).values())
        self.key[f"parameters{suffix}"] = digest(self._describe((annotations, defaults)))

    def _read_attribute(self, owner: object, name: str) -> Any:
        if isinstance(owner, types.ModuleType) and name in vars(owner):
            return self.guards.read(vars(owner), name)
        return self.guards.watch(functools.partial(_attribute, owner, name))

    # Values

    def _describe(self, value: Any) -> str:
        """Text that differs if the value could compile differently, and is the same in every process."""
        if type(value) is float and value != value:
            return "-nan" if np.signbit(value) else "nan"
        if type(value) is int and value.bit_length() > 128:
            return hex(value)
        if type(value) in _PRIMITIVES or isinstance(value, np.generic):
            return repr(value)
        if id(value) in self._labels:
            return self._labels[id(value)][0]
        if value is os.environ:
            return self._add_environment()
        if isinstance(value, _CONTAINERS):
            text = self._describe_container(value)
            return f"{self._pass_around(value, _kind(value))} {text}" if _is_extended(value) else text
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType) and _is_bound(value):
            return self._list(f"{value.__name__} of (", [value.__self__], ")")
        if isinstance(value, types.MethodType):
            return self._list("method(", (value.__func__, value.__self__), ")")
        if isinstance(value, functools.partial):
            return self._list("partial(", (value.func, value.args, value.keywords), ")")
        if isinstance(value, np.ndarray):
            return self.guards.watch(lambda: f"{value.dtype}{value.shape} {digest(value.tobytes())}")
        if is_torch_tensor(value):
            return self.guards.watch(functools.partial(_tensor_text, value))
        if isinstance(value, DeviceFunction | types.FunctionType):
            return self._describe_function(value)
        return self._describe_object(value)

    def _list(self, opening: str, items: Iterable[object], closing: str) -> str:
        return opening + ", ".join(map(self._describe, items)) + closing

    def _describe_container(self, container: Any) -> str:
        if isinstance(container, tuple):
            return _kind(container) + self._list("(", container, ")")

        def items() -> list[object]:
            return [*container, *container.values()] if isinstance(container, dict) else list(container)

        def unchanged() -> bool:
            now = items()
            return len(now) == len(snapshot) and all(map(operator.is_, now, snapshot))

        snapshot = items()
        self.guards.checks.append(unchanged)
        self._labels[id(container)] = "...", container  # It may contain itself.
        ordered = sorted(snapshot, key=repr) if isinstance(container, set | frozenset) else snapshot
        text = _kind(container) + self._list("[", ordered, "]")
        del self._labels[id(container)]
        return text

    def _describe_function(self, function: Any) -> str:
        fn: Any = function.fn if isinstance(function, DeviceFunction) else function
        if _package(fn.__globals__.get("__name__")) in _OPAQUE_PACKAGES and not _is_users(fn):
            label = self._label(function, f"{fn.__module__}.{fn.__name__}")
            closure = [_contents(cell) for cell in fn.__closure__ or ()]  # It may come from a factory.
            telling = (DeviceFunction, types.FunctionType, dtype, tuple, *_PRIMITIVES)
            held = [item for item in closure if isinstance(item, telling)]
            return label + (self._list("(", held, ")") if held else "")
        label = self._label(function, fn.__name__)
        if isinstance(function, DeviceFunction):
            self._add_device_function(f"helper {label}", f" in {label}", function)
        else:
            self._add_python_function(label, fn)
        return label

    def _describe_object(self, value: Any) -> str:
        if isinstance(value, types.ModuleType | type | types.BuiltinFunctionType):
            module = value.__name__ if isinstance(value, types.ModuleType) else value.__module__
            name = getattr(value, "__qualname__", "module")
            if _package(module) in _OPAQUE_PACKAGES:
                return f"{module}.{name}"
            return self._pass_around(value, name)
        if _package(type(value).__module__) in _OWN_PACKAGES:
            return self._describe_own_object(value)
        if hasattr(value, "__dict__") or hasattr(value, "__slots__"):
            label = self._pass_around(value, type(value).__qualname__)
            if isinstance(value, enum.Enum):
                return self._list(f"{label}(", (value.name, value.value), ")")
            if isinstance(value, _PRIMITIVES) or _package(type(value).__module__) in _OPAQUE_PACKAGES:
                return f"{label}({self._opaque_text(value)})"
            return label
        return self._opaque_text(value)

    def _describe_own_object(self, value: Any) -> str:
        """A dtype, a `constexpr`, a builtin of the language, or a wrapper around a function."""
        for name in ("fn", "value"):
            if (inner := _attribute(value, name)) is not MISSING:
                if name in getattr(value, "__dict__", ()):
                    self.guards.read(vars(value), name)
                return self._list(f"{type(value).__name__}(", [inner], ")")
        return self._opaque_text(value)

    def _opaque_text(self, value: object) -> str:
        is_mutable = isinstance(value, Collection) and not isinstance(value, _PRIMITIVES)
        text = self.guards.watch(lambda: repr(value)) if is_mutable else repr(value)
        return f"{text} {_THIS_PROCESS}" if " at 0x" in text or "..." in text else text

    def _pass_around(self, value: Any, name: str) -> str:
        label = self._label(value, name)
        self._passed_around.append((label, value))
        if "__wrapped__" in getattr(value, "__dict__", ()):
            self.add(f"attribute {label}.__wrapped__", value.__wrapped__)
        if dataclasses.is_dataclass(value):  # Generated methods, such as `__eq__`, read all the fields.
            self._attribute_names |= {field.name for field in dataclasses.fields(value)}
        for base in (value if isinstance(value, type) else type(value)).__mro__:
            if _package(base.__module__) not in _OPAQUE_PACKAGES:
                for member_name, member in vars(base).items():
                    is_operator = member_name.startswith("__") and member_name != "__repr__"
                    if is_operator and isinstance(member, types.FunctionType):
                        self.add(f"method {label}.{member_name} of {base.__name__}", member)
        return label

    def _label(self, value: object, name: str) -> str:
        """A name for the object within this key. A second object of the same name gets a number."""
        taken = {label for label, _ in self._labels.values()}
        label = next(
            text for n in range(1, len(taken) + 2) if (text := f"{name}#{n}" if n > 1 else name) not in taken
        )
        self._labels[id(value)] = label, value
        return label


def _package(module_name: str | None) -> str:
    return (module_name or "").partition(".")[0]


def _is_users(fn: types.FunctionType) -> bool:
    """A user's module may have the name of one in the standard library."""
    package = _package(fn.__globals__.get("__name__"))
    library = os.path.dirname(os.__file__)
    return package in sys.stdlib_module_names and not fn.__code__.co_filename.startswith((library, "<frozen"))


def _attribute_matters(value: object, name: str) -> bool:
    """Otherwise describing the value itself covers the attribute."""
    if isinstance(value, types.ModuleType) and _package(value.__name__) in _OWN_PACKAGES:
        member = vars(value).get(name, value)  # Libraries sometimes add functions of their own to `tl`.
        home = member.__name__ if isinstance(member, types.ModuleType) else getattr(member, "__module__", "")
        return _package(home) not in _OWN_PACKAGES
    if isinstance(value, (*_PRIMITIVES, *_CONTAINERS)):
        return hasattr(value, "__dict__")
    return _package(type(value).__module__) not in _OWN_PACKAGES


def _is_extended(container: object) -> bool:
    """Whether its class gives it more than its items: a property, a method, an attribute."""
    usual = {*vars(_BareRecord), "__annotations__", *getattr(container, "_fields", ())}
    return any(
        _package(base.__module__) not in _OPAQUE_PACKAGES and not usual.issuperset(vars(base))
        for base in type(container).__mro__
    )


def _is_bound(method: Any) -> bool:
    return not isinstance(method.__self__, types.ModuleType | type | None)


def _tensor_text(tensor: Any) -> str:
    """Its `repr` is rounded. Only a host tensor's elements are read, as a GPU would have to be waited for."""
    elements = digest(repr(tensor.tolist())) if tensor.is_cpu else f"{id(tensor)} {_THIS_PROCESS}"
    return f"{tensor.dtype}{tuple(tensor.shape)} {elements}"


def _kind(container: object) -> str:
    kind = type(container)
    return (
        ""
        if kind in (tuple, list)
        else kind.__name__ + "".join(f" {n}" for n in getattr(kind, "_fields", ()))
    )


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except Exception:  # Whatever a property raises, the compiler reports if the kernel does read it.
        return MISSING


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING
