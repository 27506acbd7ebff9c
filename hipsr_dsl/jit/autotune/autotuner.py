"""`@autotune`: picks the fastest of a kernel's configurations. The attributes are those of Triton's."""

from __future__ import annotations

import functools
import math
import operator
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from hipsr_dsl import settings
from hipsr_dsl.core.targets import find_target
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.host.locks import LOCK
from hipsr_dsl.jit.autotune.config import Config
from hipsr_dsl.jit.autotune.search import Tuning, first_that_fits, has_model, ranked_by_model
from hipsr_dsl.jit.autotune.shortcuts import TunedShortcut
from hipsr_dsl.jit.autotune.trials import NoSafeTrial, fill_with_zeros
from hipsr_dsl.jit.compiled import CompiledKernel, TuningResult
from hipsr_dsl.jit.placement import place_of
from hipsr_dsl.jit.recording import Launch
from hipsr_dsl.jit.shortcuts import CallSite, key_part
from hipsr_dsl.jit.specialise import tensors_among
from hipsr_dsl.jit.trampolines import CallForm, Trampoline
from hipsr_dsl.jit.wrappers import KernelWrapper, wrapped_by

Hook = Callable[..., object]

_dtype_name = functools.lru_cache(maxsize=256, typed=True)(str)  # NumPy takes microseconds to spell one.


class Autotuner(KernelWrapper):
    _CACHES = (*KernelWrapper._CACHES, "_winners", "_thread")

    def __init__(
        self,
        fn: Any,
        arg_names: Sequence[str],
        configs: Sequence[Config],
        key: Sequence[str],
        reset_to_zero: Sequence[str] | None = None,
        restore_value: Sequence[str] | None = None,
        pre_hook: Hook | None = None,
        post_hook: Hook | None = None,
        prune_configs_by: Mapping[str, Any] | None = None,
        warmup: float | None = None,
        rep: float | None = None,
        use_cuda_graph: bool = False,
        do_bench: Callable[..., Any] | None = None,
        cache_results: bool = False,
    ) -> None:
        super().__init__(fn, arg_names)
        self.configs = list(configs or ()) or [Config({})]
        self.keys = list(key)
        self.reset_to_zero, self.restore_value = list(reset_to_zero or ()), list(restore_value or ())
        self.restore_copies: dict[str, Any] = {}
        self.user_defined_pre_hook, self.user_defined_post_hook = bool(pre_hook), bool(post_hook)
        self.pre_hook: Hook = pre_hook or self._zero_arguments
        self.post_hook: Hook = post_hook or (lambda arguments, exception: None)
        pruning = prune_configs_by or {}
        self.early_config_prune = pruning.get("early_config_prune")
        self.perf_model, self.configs_top_k = pruning.get("perf_model"), pruning.get("top_k", 1.0)
        self.num_warmups, self.num_reps, self.use_cuda_graph = warmup, rep, use_cuda_graph
        self.do_bench, self.cache_results = do_bench, cache_results
        self.cache: dict[tuple[Any, ...], Config] = {}
        self.configs_timings: dict[Config, float] = {}
        self._tuned: dict[tuple[Any, ...], dict[Hashable, Config]] = {}  # By key, then by device.
        for name in (*self.keys, *self.reset_to_zero, *self.restore_value):
            if name not in arg_names:
                warnings.warn(
                    f"autotune ignores `{name}`, which is no parameter of {self.__name__}()", stacklevel=3
                )

    def _clear_caches(self) -> None:
        super()._clear_caches()
        self._winners: dict[str, CompiledKernel] = {}
        self._thread = threading.local()

    @property
    def nargs(self) -> dict[str, Any] | None:
        """The positional arguments, by name, of the launch that this thread is tuning."""
        return getattr(self._thread, "nargs", None)

    @nargs.setter
    def nargs(self, arguments: dict[str, Any] | None) -> None:
        self._thread.nargs = arguments

    @property
    def best_config(self) -> Config:
        """That of this thread's latest launch, or else of any thread's."""
        return getattr(self._thread, "config", None) or self._latest_config

    @best_config.setter
    def best_config(self, config: Config) -> None:
        self._thread.config = self._latest_config = config

    def run(self, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        if kwargs.get("warmup"):
            return self._compile(args, kwargs, None)
        arguments = self._named(args, kwargs)
        key, device = self._identify(arguments)
        config = self._known(key, device)
        if is_new := config is None:
            with LOCK:  # Other tuning or compiling would disturb the timings.
                config = self._known(key, device) or self._tune(key, device, args, kwargs)
        self._thread.config = self._latest_config = config
        compiled = self.fn.run(*args, **self._prepared(config, arguments, kwargs))
        if compiled and (is_new or compiled.id not in self._winners):
            self._note_winner(compiled, config, arguments)
        return compiled

    _own_run = run

    def _make_trampoline(self, form: CallForm, names: list[str]) -> Trampoline:
        site = CallSite(self, form, names)

        def make_shortcut(values: Sequence[Any]) -> TunedShortcut | None:
            key, device = self._identify(site.named(values))
            config, is_watchable = self._known(key, device), type(vars(self).get("cache")) is dict
            return TunedShortcut(site, values, key, config) if config and is_watchable else None

        return site.trampoline(self.keys, make_shortcut)

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> CompiledKernel:
        """Compile the configuration tuned for these arguments on `target`, or else the likeliest."""
        return self._compile(args, kwargs, target)

    def warmup(self, *args: Any, grid: Any = None, **kwargs: Any) -> list[CompiledKernel]:
        """Compile every configuration that survives pruning."""
        arguments, kwargs = self._named(args, kwargs), kwargs | {"grid": grid, "warmup": True}
        candidates = self._candidates(args, kwargs)
        return [self.fn.run(*args, **self._prepared(config, arguments, kwargs)) for config in candidates]

    def prune_configs(self, kwargs: dict[str, Any]) -> list[Config]:
        configs, nargs = self.configs, self.nargs or {}
        if self.early_config_prune:
            configs = list(self.early_config_prune(configs, nargs, **kwargs) or ())
            if not configs:
                raise HipsrError(f"`early_config_prune` left no configuration of {self.__name__}()")
        if perf_model := self.perf_model:
            top_k = self.configs_top_k
            count = max(1, int(len(configs) * top_k if isinstance(top_k, float) and top_k <= 1 else top_k))
            configs = sorted(configs, key=lambda one: perf_model(**nargs | kwargs | one.all_kwargs()))[:count]
        return configs

    def _bench(self, *args: Any, config: Config, **kwargs: Any) -> list[float]:
        """For subclasses that search by themselves: three quantiles of one configuration's time."""
        try:
            return [Tuning(self, args, kwargs).timings([config]).get(config, math.inf)] * 3
        except NoSafeTrial:  # All that fit are then equally good.
            return [1.0] * 3

    def _identify(self, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], Hashable]:
        """The key into `cache`, and something that differs between the devices that a call may run on."""
        key = [key_part(arguments[name]) for name in self.keys if name in arguments]
        device: object = None
        for value in map(arguments.get, self._run_time_names):
            if (dtype := getattr(value, "dtype", None)) is not None:
                key.append(_dtype_name(dtype))
                device = device or getattr(value, "device", "unknown")
        # NumPy calls the host "cpu", and PyTorch has an object for it. CuPy's devices cannot be hashed.
        return tuple(key), (settings.host_target_name(), str(device))

    def _known(self, key: tuple[Any, ...], device: Hashable) -> Config | None:
        """`cache` has no room for the device. What others put there, or take out, holds for all devices."""
        if len(self.configs) == 1:
            return self.configs[0]
        config, tuned = self.cache.get(key), self._tuned.get(key, {})
        if tuned.get(device) is config or not any(config is other for other in tuned.values()):
            return config
        return tuned.get(device)

    def _tune(
        self, key: tuple[Any, ...], device: Hashable, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Config:
        tuning = Tuning(self, args, kwargs)
        if tuning.place.is_capturing():
            return tuning.guess(self._candidates(args, kwargs), key)
        config = tuning.choose(self._candidates(args, kwargs), key)
        self.pre_hook(self._named(args, kwargs) | config.all_kwargs(), reset_only=True)
        if not tuning.is_empty:
            self._tuned[key] = self._tuned.get(key, {}) | {device: config}
            self.cache[key] = config
        return config

    def _candidates(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Config]:
        self.nargs = dict(zip(self.arg_names, args, strict=False))
        try:
            return self.prune_configs(kwargs) if len(self.configs) > 1 else self.configs
        finally:
            self.nargs = None

    def _compile(self, args: Sequence[Any], kwargs: dict[str, Any], target: str | None) -> CompiledKernel:
        arguments = self._named(args, kwargs)
        keywords = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        is_here = target is None or place_of(self._tensors_among(arguments)).has(find_target(target))
        known = self._known(*self._identify(arguments)) if is_here else None
        configs = [known] if known else self._candidates(args, kwargs)
        if len(configs) > 1 and target and has_model(machine := find_target(target)):
            ranking = ranked_by_model(self._launches(configs, args, kwargs), machine)
            configs = [configs[position] for position in ranking] or configs
        config, compiled = first_that_fits(
            configs,
            lambda config: self.fn.compile(
                *args, target=target, **self._prepared(config, arguments, keywords)
            ),
        )
        self._note_winner(compiled, config, arguments)
        return compiled

    def _launches(
        self, configs: Sequence[Config], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Iterator[Launch]:
        """Each hook is called as its launch is taken. The grid is as it was given, if at all."""
        arguments = self._named(args, kwargs)
        keywords = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        for config in configs:
            yield Launch(
                self.fn, kwargs.get("grid", ()), tuple(args), self._prepared(config, arguments, keywords)
            )

    def _prepared(self, config: Config, arguments: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The keywords of a launch with `config`, whose hook has been called."""
        if not kwargs.keys().isdisjoint(config.kwargs):
            names = ", ".join(f"`{name}`" for name in kwargs if name in config.kwargs)
            raise ValueError(f"autotune chooses {names} for {self.__name__}(), so a launch cannot pass that")
        keywords = config.all_kwargs()
        keywords.update(kwargs)
        if config.pre_hook:
            config.pre_hook(arguments | keywords)
        return keywords

    def _note_winner(self, compiled: CompiledKernel, config: Config, arguments: dict[str, Any]) -> None:
        """Bundles carry this."""
        key = {
            name: value for name in self.keys if isinstance(value := arguments.get(name), int | float | str)
        }
        result = TuningResult(key, config.all_kwargs(), not self.early_config_prune, bool(config.pre_hook))
        if result not in compiled._tuning_results:
            compiled._tuning_results.append(result)
        self._winners[compiled.id] = compiled

    def _zero_arguments(self, arguments: dict[str, Any], reset_only: bool = False) -> None:
        tensors = tensors_among({name: arguments.get(name) for name in self.reset_to_zero})
        for tensor in filter(operator.attrgetter("writable"), tensors.values()):
            fill_with_zeros(tensor, place_of(tensors))


def autotune(
    configs: Sequence[Config],
    key: Sequence[str],
    prune_configs_by: Mapping[str, Any] | None = None,
    reset_to_zero: Sequence[str] | None = None,
    restore_value: Sequence[str] | None = None,
    pre_hook: Hook | None = None,
    post_hook: Hook | None = None,
    warmup: float | None = None,
    rep: float | None = None,
    use_cuda_graph: bool = False,
    do_bench: Callable[..., Any] | None = None,
    cache_results: bool = False,
) -> Callable[[Any], Autotuner]:
    """Time `configs` when the arguments named in `key`, or the dtypes, are new, and keep the fastest.

    What the kernel writes is restored after each trial, and results are always kept in the cache. `warmup`,
    `rep`, `use_cuda_graph` and `cache_results` are accepted for Triton's sake and change nothing.
    """
    options = locals().copy()
    return lambda fn: Autotuner(fn, wrapped_by(fn, "arg_names"), **options)
