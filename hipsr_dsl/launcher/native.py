"""The native launcher, loaded: this process's thread pool and dispatcher."""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_void_p
from typing import Any

from hipsr_dsl.host.cpu import has_unequal_cores
from hipsr_dsl.host.libraries import load_library, symbol_address
from hipsr_dsl.host.process import at_fork
from hipsr_dsl.launcher.abi import OBJECTS, Context, CpuLaunch

_METH_KEYWORDS, _METH_FASTCALL = 0x2, 0x80


class _MethodDefinition(ctypes.Structure):
    _fields_ = [("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p)]


class Launcher:
    """A process needs one, and it lasts as long as the process, since threads run its code."""

    def __init__(self, binary: bytes) -> None:
        self._library = load_library("hipsr-launcher", binary)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        if status := self._function("hipsr_initialise")():
            raise OSError(status, os.strerror(status))
        self._held: list[object] = []  # What native code points into.
        self._methods: dict[str, _MethodDefinition] = {}
        facts = {"main_thread": threading.main_thread().ident, "has_unequal_cores": has_unequal_cores()}
        self._context = self.shared(Context, OBJECTS | facts)
        self.run = self._function("hipsr_run", ctypes.POINTER(CpuLaunch))
        self.count_loads = self._function("hipsr_count_loads")
        self.dispatch, self.key = self.bound("hipsr_dispatch", None), self.bound("hipsr_key", None)
        # The dispatcher reads objects as they are laid out in builds that have a GIL.
        self.can_dispatch = object.__basicsize__ == 16
        at_fork(after_in_child=self._after_fork)

    def shared(self, layout: type[ctypes.Structure], fields: dict[str, Any]) -> Any:
        """Fill in the library's global of this layout, in the order of `fields`."""
        structure = layout.from_address(symbol_address(self._library, f"hipsr_{layout.__name__}"))
        self._held.append(structure)
        for name, value in fields.items():
            setattr(structure, name, value)
        return structure

    def borrow_threads(self, thread_number: int, team_size: int, parallel: int) -> None:
        """The last of OpenMP's functions tells native code that all are there."""
        self._context.openmp_thread_number, self._context.openmp_team_size = thread_number, team_size
        self._context.openmp_parallel = parallel

    def bound(self, symbol: str, owner: object, takes_keywords: bool = False) -> Callable[..., Any]:
        """A Python function, whose native code takes `owner` as its `self`."""
        address, flags = (
            symbol_address(self._library, symbol),
            _METH_FASTCALL | _METH_KEYWORDS * takes_keywords,
        )
        definition = self._methods.setdefault(symbol, _MethodDefinition(symbol.encode(), address, flags))
        prototype = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.py_object, c_void_p)
        return prototype(("PyCFunction_NewEx", ctypes.pythonapi))(ctypes.byref(definition), owner, None)

    def _function(self, symbol: str, *parameters: Any) -> Callable[..., int]:
        return ctypes.PYFUNCTYPE(c_int, *parameters)(symbol_address(self._library, symbol))

    def _after_fork(self) -> None:
        self._function("hipsr_forget_threads")()
        self._function("hipsr_forget_launches")()
        self._context.openmp_parallel, self._context.main_thread = None, threading.get_ident()
