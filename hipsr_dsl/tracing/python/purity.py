"""Decides whether a traced function is sure to do the same again for arguments of the same kind.

It is if all that it reaches outside itself is immutable, or is a function of the same sort. Anything else,
such as `np.random`, a list or an object's attribute, means that the function is run at every call.
"""

from __future__ import annotations

import builtins
import functools
from collections.abc import Iterator, Sequence
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np

from hipsr_dsl.jit.guards import MISSING, Guards
from hipsr_dsl.tracing.numpy.creation import MAKERS
from hipsr_dsl.tracing.numpy.op_table import FUNCTIONS, is_scipys
from hipsr_dsl.tracing.python.bytecode import summarise

_BUILTINS = """abs all any bool dict divmod enumerate float int isinstance len list map max min pow
range reversed round slice sum tuple zip"""
PURE_BUILTINS = [getattr(builtins, name) for name in _BUILTINS.split()]
_PURE_NUMPY = (
    np.dtype,
    np.finfo,
    np.iinfo,
    np.errstate,
    np.isscalar,
    np.ndarray,
    np.mgrid,
    np.ogrid,
    np.indices,
)
_PURE = {*map(id, (*_PURE_NUMPY, *MAKERS, *FUNCTIONS, *PURE_BUILTINS))}
_CONSTANTS = (type(None), type(...), bool, int, float, complex, str, range, np.number, np.bool_, np.dtype)


def is_constant(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(is_constant, value))
    if issubclass(type(value), type):
        return issubclass(value, np.generic) or value in (bool, int, float, complex)
    if type(value) is np.ufunc:  # One from `np.frompyfunc` runs any Python.
        return not all("O" in loop for loop in value.types)
    is_plain = type(value) in _CONSTANTS or str(type(value).__module__).startswith("numpy")
    return is_plain and isinstance(value, _CONSTANTS)


def is_pure(value: Any, guards: Guards, seen: set[FunctionType]) -> bool:
    """If it is, `guards` hold for as long as every name that it reads keeps its value."""
    if is_constant(value) or id(value) in _PURE or is_scipys(value):
        return True
    if isinstance(value, BuiltinFunctionType):
        return value.__module__ in ("math", "math.integer")
    if isinstance(value, type):
        return issubclass(value, Exception) and value.__module__ == "builtins"
    if getattr(type(value), "_is_traced", False):
        return not value._has_own_attributes() and is_pure(value.fn, guards, seen)
    if not isinstance(value, FunctionType) or vars(value) or summarise(value.__code__).has_effects:
        return False
    if value in seen:
        return True
    seen.add(value)
    return all(is_pure(each, guards, seen) for each in _reads(value, guards))


def _reads(function: FunctionType, guards: Guards) -> Iterator[Any]:
    """Its defaults, and the globals and free variables that it names. Each is guarded."""
    summary = summarise(code := guards.watch(lambda: function.__code__))
    yield from guards.watch(lambda: function.__defaults__) if function.__defaults__ else ()
    yield from (guards.read(table, name) for table in [function.__kwdefaults__ or {}] for name in table)
    for (name, *attributes), _ in summary.globals:
        found = guards.read(function.__globals__, name)
        yield _attribute(guards.read(vars(builtins), name) if found is MISSING else found, attributes, guards)
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    for name, *attributes in summary.free:
        try:
            found = guards.watch(functools.partial(getattr, cells[name], "cell_contents"))
        except ValueError:  # The cell is empty.
            found = MISSING
        yield _attribute(found, attributes, guards)


def _attribute(owner: Any, names: Sequence[str], guards: Guards) -> Any:
    """The end of a chain through modules. A function may yet be given an attribute, so it is not followed."""
    for name in names:
        if not isinstance(owner, ModuleType):
            return MISSING if isinstance(owner, FunctionType) else owner
        owner = guards.read(vars(owner), name)
    return owner
