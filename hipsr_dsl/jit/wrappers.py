"""Decorators that stack on a kernel and supply some of its arguments."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from sys import modules
from types import MethodType
from typing import Any

from hipsr_dsl.jit import launchers, trampolines
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.launchable import Launchable
from hipsr_dsl.jit.specialise import tensors_among
from hipsr_dsl.jit.trampolines import CallForm, Trampoline
from hipsr_dsl.pickling import Portable
from hipsr_dsl.runtime import framework
from hipsr_dsl.runtime.tensors import Tensor

_PLAIN_RUN = Launchable.run


class _Trampolines(dict[Any, Trampoline]):
    """By the two fields of a `CallForm`, or by the first alone if it has no keywords."""

    def __init__(self, wrapper: KernelWrapper) -> None:
        self._wrapper = wrapper

    def __missing__(self, form: Any) -> Trampoline:
        self[form] = trampoline_of(
            self._wrapper, CallForm(form, ()) if type(form) is int else CallForm(*form)
        )
        return self[form]


class KernelWrapper(Portable):
    """Libraries override or patch `run`. Where none has, launches take a quicker trampoline."""

    __name__: str
    _own_run: Any = None  # The `run` that `_make_trampoline` stands for.
    _CACHES: tuple[str, ...] = ("_launch", "_trampolines", "_inner_trampolines", "base_fn", "_defaults")

    def __init__(self, fn: Any, arg_names: Sequence[str]) -> None:
        self.fn, self.arg_names = fn, arg_names
        while not isinstance(fn, Launchable):
            fn = wrapped_by(fn, "fn")
        self._kernel: Any = fn
        self._clear_caches()
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(fn, name, fn.__name__))

    def _clear_caches(self) -> None:
        vars(self).pop("_launch", None)
        self._trampolines = _Trampolines(self)
        self._inner_trampolines: dict[tuple[Any, CallForm], Trampoline] = {}

    @functools.cached_property
    def base_fn(self) -> Any:
        return getattr(self._kernel, "fn", None)

    @functools.cached_property
    def _defaults(self) -> dict[str, Any]:
        return self._kernel._defaults

    @functools.cached_property
    def _run_time_names(self) -> list[str]:
        constexprs = set(self._kernel.arg_names) - set(self._kernel._run_time_names)
        return [name for name in self.arg_names if name not in constexprs]

    def _tensors_among(self, arguments: Mapping[str, Any]) -> dict[str, Tensor]:
        return tensors_among({name: arguments[name] for name in self._run_time_names if name in arguments})

    def __getitem__(self, grid: Any) -> Callable[..., CompiledKernel | None]:
        if framework.COMPILER in modules and framework.is_compiling():
            return framework.launch_as_op(self, grid)
        return functools.partial(self._launch, grid) if grid is None else MethodType(self._launch, grid)

    def _launch(self, grid: Any, /, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        """Native code takes its place, where it can."""
        if launcher := launchers.dispatching():
            vars(self)["_launch"] = launcher.bound("hipsr_enter", self._trampolines, takes_keywords=True)
        return self._trampolines[(len(args), tuple(kwargs)) if kwargs else len(args)](
            grid, (*args, *kwargs.values())
        )

    def _make_trampoline(self, form: CallForm, names: list[str]) -> Trampoline | None:
        raise NotImplementedError

    def _inner_trampoline(self, form: CallForm) -> Trampoline:
        if (key := (self.fn.run, form)) not in self._inner_trampolines:
            self._inner_trampolines[key] = trampoline_of(self.fn, form)
        return self._inner_trampolines[key]

    def run(self, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        raise NotImplementedError

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> Any:
        return self.run(*args, grid=grid, warmup=True, **kwargs)

    @property
    def cache_key(self) -> str:
        return self._kernel.cache_key

    def _named(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**self._defaults, **dict(zip(self.arg_names, args, strict=False)), **kwargs}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._kernel(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of {self.fn!r}>"


def runs_plainly(kernel: Any) -> bool:
    return getattr(kernel.run, "__func__", None) is _PLAIN_RUN


def runs_its_own_way(wrapper: Any) -> bool:
    """Whether its `run` is the one that its trampolines stand for."""
    return isinstance(wrapper, KernelWrapper) and wrapper.run == wrapper._own_run


def trampoline_of(kernel: Any, form: CallForm) -> Trampoline:
    """It does what `kernel.run` does now."""
    trampoline = None
    if {"grid", "warmup"}.isdisjoint(form.keywords):
        if runs_plainly(kernel) and (names := form.names(kernel.arg_names)):
            trampoline = kernel._binder.trampoline(names, form.positional)
        elif runs_its_own_way(kernel) and (names := form.names(kernel.arg_names)):
            trampoline = kernel._make_trampoline(form, names)
    return trampoline or trampolines.through_run(kernel, form)


def wrapped_by(wrapper: Any, attribute: str) -> Any:
    if not hasattr(wrapper, attribute):
        raise TypeError(f"{wrapper!r} is not a kernel: `autotune` and `heuristics` go above `@hipsr.kernel`")
    return getattr(wrapper, attribute)


class Heuristics(KernelWrapper):
    def __init__(self, fn: Any, arg_names: Sequence[str], values: Mapping[str, Callable[..., Any]]) -> None:
        super().__init__(fn, arg_names)
        self.values = values

    def run(self, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        return self.fn.run(*args, **self._completed(args, kwargs))

    _own_run = run

    def _make_trampoline(self, form: CallForm, names: list[str]) -> Trampoline | None:
        if not self.values.keys().isdisjoint(names):
            return None
        return trampolines.computing(self, form, names, self._inner_trampoline(form.adding(self.values)))

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> CompiledKernel:
        return self.fn.compile(*args, target=target, **self._completed(args, kwargs))

    def _completed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = self._named(args, kwargs)
        for name, heuristic in self.values.items():
            kwargs[name] = arguments[name] = heuristic(arguments)
        return kwargs


def heuristics(values: Mapping[str, Callable[[dict[str, Any]], Any]]) -> Callable[[Any], Heuristics]:
    """Compute some arguments at each launch. Each function takes the dict of the arguments known so far."""
    return lambda fn: Heuristics(fn, wrapped_by(fn, "arg_names"), values)
