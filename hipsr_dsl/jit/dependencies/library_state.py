"""Which functions and objects of libraries are known to keep no state. Any other may hide some."""

from __future__ import annotations

import os
import sys
import types
from typing import Any

import numpy as np

OWN_PACKAGES = ("hipsr_dsl", "triton")  # The compiler's identity covers their code.
_LIBRARIES = frozenset({*OWN_PACKAGES, "numpy", "torch", "ml_dtypes", *sys.stdlib_module_names})

# All the functions and classes of these, and of their submodules.
_MODULES = """abc bisect _bisect cmath collections _collections _collections_abc dataclasses enum fractions
_functools heapq _heapq itertools math ml_dtypes numbers operator _operator re struct _struct typing _typing
hipsr_dsl.core.dtypes hipsr_dsl.core.signature hipsr_dsl.ir_builder hipsr_dsl.jit.arithmetic
hipsr_dsl.language"""
_PREFIXES = tuple(f"{name}." for name in _MODULES.split())
_BUILTINS = """abs all any bin bool bytearray bytes callable chr complex dict divmod enumerate filter float
frozenset hex int isinstance issubclass iter len list map mappingproxy max min next object oct ord pow print
range reversed round set slice sorted str sum tuple type zip"""
_NAMES = {
    *(f"builtins.{name}" for name in _BUILTINS.split()),
    *(f"numpy.{name}" for name in ["arange", "array", "asarray", "eye", "full", "ndarray", "ones", "zeros"]),
    *("numpy.dtype", "numpy.finfo", "numpy.iinfo"),
    *("argparse.Namespace", "argparse._AttributeHolder", "functools.partial", "types.SimpleNamespace"),
    *("torch.Size", "torch.device", "torch.dtype"),
    "reprlib.__repr__",  # From Python 3.13, it wraps that of each dataclass.
}
# These reach attributes by names that are computed, or call what they are given.
_REFLECTIVE = ("getattr", "hasattr", "attrgetter", "methodcaller", "call")
_NUMPY_WITH_STATE = ("array2string", "array_repr", "array_str", "empty_like")


def is_library_module(name: object) -> bool:
    """MLIR's bindings count, and so does the code that `namedtuple` generates."""
    return _package_of(name) in _LIBRARIES or str(name).startswith(("iree.", "namedtuple_"))


def _package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_library(value: Any) -> bool:
    """Whether a module, class or function is one whose code is not looked into."""
    if not isinstance(value, types.FunctionType):
        return _package_of(_module_of(value)) in _LIBRARIES
    package = _package_of(value.__globals__.get("__name__"))
    if package in sys.stdlib_module_names:  # A user's module may have the name of one of those.
        return value.__code__.co_filename.startswith((os.path.dirname(os.__file__), "<frozen"))
    return package in _LIBRARIES


def is_own(value: Any) -> bool:
    return _package_of(_module_of(value)) in OWN_PACKAGES


def is_reflective(function: Any) -> bool:
    return _module_of(function) in ("builtins", "operator", "_operator") and _name_of(function) in _REFLECTIVE


def is_stateless(value: Any) -> bool:
    """Whether all that a library's function or class does follows from its arguments."""
    if isinstance(value, types.MethodDescriptorType | types.WrapperDescriptorType):
        return is_stateless(value.__objclass__)
    if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, type):
        return is_stateless(value.__self__) and value.__name__ != "__subclasses__"
    if isinstance(value, type) and issubclass(value, BaseException | np.generic | np.dtype):
        return True
    module, name = _module_of(value), _name_of(value)
    if isinstance(value, np.ufunc | type(np.prod)):
        return vars(np).get(name) is value and name not in _NUMPY_WITH_STATE
    is_listed = f"{module}.".startswith(_PREFIXES) or f"{module}.{name}" in _NAMES
    return is_listed and not is_reflective(value)


def _module_of(value: Any) -> str:
    if isinstance(value, types.ModuleType):
        return value.__name__
    if isinstance(value, types.FunctionType):  # `functools.wraps` gives it another's `__module__`.
        return str(value.__globals__.get("__name__"))
    return str((value if isinstance(value, type | types.BuiltinFunctionType) else type(value)).__module__)


def _name_of(value: Any) -> str:
    is_named = isinstance(
        value, type | types.FunctionType | types.BuiltinFunctionType | np.ufunc | type(np.prod)
    )
    return (value if is_named else type(value)).__name__
