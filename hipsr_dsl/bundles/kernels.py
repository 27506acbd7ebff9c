"""The kernels of a bundle, and the choice among their variants."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Hashable
from typing import Any

from hipsr_dsl import settings
from hipsr_dsl.bundles import constants, encoding
from hipsr_dsl.core import dtypes
from hipsr_dsl.core.facts import FACTS, Fact
from hipsr_dsl.core.signature import (
    ArgumentSpec,
    ConstantSpec,
    Options,
    ScalarSpec,
    Signature,
    TensorSpec,
    TupleSpec,
    flatten,
)
from hipsr_dsl.core.targets import TARGETS, CpuTarget, Target
from hipsr_dsl.errors import BundleError
from hipsr_dsl.jit import launchers
from hipsr_dsl.jit.autotune.config import Config
from hipsr_dsl.jit.compiled import CompiledKernel, TuningResult
from hipsr_dsl.jit.guards import Guards
from hipsr_dsl.jit.launchable import Launchable, Variant
from hipsr_dsl.jit.shortcuts import CallSite, Shortcut, key_part
from hipsr_dsl.jit.trampolines import CallForm, Trampoline
from hipsr_dsl.jit.wrappers import KernelWrapper

_SYSTEM_NAMES = {"linux": "Linux", "macos": "macOS", "windows": "Windows"}
_WIDENINGS = (("an int32", "an int64"), ("a float32", "a Python float"))


class BundledKernel(Launchable):
    """It compiles nothing. `compile(...)` returns the variant that would serve the call."""

    def __init__(self, name: str, content: encoding.Fields, path: str) -> None:
        super().__init__()
        launchers.offer(content["launchers"], content["launcher_identity"])
        record = content["kernels"][name]
        self.__name__ = self.__qualname__ = name
        self._path, self._content = path, content | {"kernels": {name: record}}
        self._parameters = tuple(map(encoding.to_parameter, record["parameters"]))
        self.variants = list(map(encoding.to_variant, record["variants"]))
        for variant in self.variants:
            variant._kernel = self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return BundledKernel, (self.__name__, self._content, self._path)

    def _find_variant(self, signature: Signature, target: Target, options: Options) -> Variant:
        guards = Guards()
        for spec in flatten(signature).values():
            if isinstance(spec, ConstantSpec) and constants.can_change(spec.value):
                guards.watch(functools.partial(encoding.from_value, spec.value))
        misfits = {variant: _misfits(variant, signature, options) for variant in self._runnable_on(target)}
        if fitting := [variant for variant, reasons in misfits.items() if not reasons]:
            return Variant(max(fitting, key=lambda each: _merit(each, options)), guards, signature)
        nearest = min(misfits.values(), key=len)
        raise BundleError(
            f"no variant of {self.__name__}() in {self._path} fits this call. In the nearest, "
            f"{'; '.join(nearest)}. Export one that is compiled for such arguments"
        )

    def _runnable_on(self, target: Target) -> list[CompiledKernel]:
        if not isinstance(target, CpuTarget):
            runnable = [variant for variant in self.variants if target.runs(variant._target)]
        else:
            lacking = {
                variant: variant._target.lacking_from(target)
                for variant in self.variants
                if isinstance(variant._target, CpuTarget) and variant._target.platform == target.platform
            }
            runnable = [variant for variant, features in lacking.items() if not features]
            if lacking and not runnable:
                fewest = min(lacking.values(), key=len)
                raise BundleError(
                    f"this CPU lacks {', '.join(fewest)}, which {self.__name__}() in {self._path} needs. "
                    f"Export it for {_baseline_for(target)}"
                )
        if not runnable:
            held = ", ".join(dict.fromkeys(_full_name(variant._target) for variant in self.variants))
            here = target.name
            if isinstance(target, CpuTarget):
                here = f"an {target.architecture} CPU under {_SYSTEM_NAMES[target.system]}"
                here += f". Add a variant for {_baseline_for(target)}"
            raise BundleError(f"{self._path} has {self.__name__}() for {held}, and this call runs on {here}")
        return runnable

    def __repr__(self) -> str:
        return f"<kernel {self.__name__} from {self._path}>"


def _full_name(target: Target) -> str:
    """The name alone may have meant the machine or the system that exported it."""
    if not isinstance(target, CpuTarget):
        return target.name
    name = target.name.removesuffix(f"-{target.system}")
    return (
        f"{f'one {target.architecture} CPU' if name == 'cpu' else name} under {_SYSTEM_NAMES[target.system]}"
    )


def _baseline_for(machine: CpuTarget) -> str:
    """The plainest target that runs there, by a name that means the same wherever it is exported."""
    for name, target in TARGETS.items():
        if (
            isinstance(target, CpuTarget)
            and name.endswith(machine.system)
            and not target.lacking_from(machine)
        ):
            return name
    return "cpu, on such a machine"


def target_merit(variant: CompiledKernel) -> tuple[int, ...]:
    target = variant._target
    if isinstance(target, CpuTarget):
        return target.vector_bytes, target.name == "cpu"
    return (target.name != target.family,)


def _merit(variant: CompiledKernel, options: Options) -> tuple[int, ...]:
    """The better target, then the call's own options, then the more that it assumes."""
    specs = flatten(variant._signature).values()
    agreements = sum(value == getattr(options, name) for name, value in vars(variant._options).items())
    assumptions = sum(
        isinstance(spec, ConstantSpec)
        - getattr(spec, "weak", False)
        + sum(_strength(spec, fact) for fact in FACTS)
        for spec in specs
    )
    return *target_merit(variant), agreements, assumptions


def _strength(spec: ArgumentSpec, fact: Fact) -> int:
    """A variant serves a call that is at least as strong in every fact."""
    return getattr(spec, fact.name, False) * (-1 if fact.is_hazard else 1)


def _misfits(variant: CompiledKernel, signature: Signature, options: Options) -> list[str]:
    assumed, given = flatten(variant._signature), flatten(signature)
    if variant._rules == 1:
        given = {name: _by_first_rules(spec) for name, spec in given.items()}
    # Tensors that are only read may overlap freely.
    has_hazard = any(getattr(given.get(name), "overlaps", False) for name in variant.outs)
    reasons = [
        f"`{name}` {reason}"
        for name, spec in assumed.items()
        if name in given and (reason := _misfit(spec, given[name], has_hazard, variant._rules))
    ]
    if variant._options.enable_fp_fusion and not options.enable_fp_fusion:
        reasons.append("`enable_fp_fusion` is on")
    return reasons


def _by_first_rules(spec: ArgumentSpec) -> ArgumentSpec:
    """In release 0.1 a Python float was a float32, and a tensor was large once its view spanned 2 GiB."""
    if isinstance(spec, TensorSpec):
        return dataclasses.replace(spec, large=spec.huge, huge=False)
    return ScalarSpec(dtypes.float32) if isinstance(spec, ScalarSpec) and spec.weak else spec


def _misfit(assumed: ArgumentSpec, given: ArgumentSpec, has_hazard: bool, rules: int) -> str | None:
    if isinstance(assumed, ScalarSpec) and isinstance(given, ConstantSpec) and repr(given.value) == "1":
        given = ScalarSpec(dtypes.int32)
    widens = isinstance(assumed, ScalarSpec) and (_kind(given), _kind(assumed)) in _WIDENINGS
    if _kind(assumed) != _kind(given) and not widens:
        return f"must be {_kind(assumed)}, not {_kind(given)}"
    if isinstance(assumed, ConstantSpec) and isinstance(given, ConstantSpec):
        differs = constants.differ_unseen(assumed.value, given.value)
        return f"must hold what {_kind(assumed)} held when it was exported" if differs else None
    for fact in FACTS:
        if _strength(assumed, fact) > _strength(given, fact):
            if (fact.name, rules) == ("large", 1):
                return "must span less than 2 GiB"
            if fact.name != "overlaps" or has_hazard:
                return f"must {fact.requirement}"
    return None


def _kind(spec: ArgumentSpec) -> str:
    if isinstance(spec, ConstantSpec):
        return constants.spell(spec.value)
    if isinstance(spec, TupleSpec):
        return f"a tuple of {', '.join(spec.fields) or len(spec.items)}"
    if isinstance(spec, ScalarSpec) and spec.weak:
        return "a Python float"
    name = spec.dtype.array_name
    return f"{'an' if name[0] == 'i' else 'a'} {name}{' tensor' * isinstance(spec, TensorSpec)}"


class TunedKernel(KernelWrapper):
    """Supplies the configuration that was tuned for the call's key, or else for the nearest key."""

    def __init__(self, kernel: BundledKernel) -> None:
        super().__init__(kernel, kernel.arg_names)
        self.variants = kernel.variants
        results = {repr(result): result for each in kernel.variants for result in each._tuning_results}
        self._results = list(results.values())
        self.configs = [Config(result.keywords, None, None, None) for result in self._results]
        self._key_names = list({name: None for result in self._results for name in result.key})
        self._tuned = {name for result in self._results for name in result.keywords} & set(self.arg_names)
        self._chosen: dict[Hashable, dict[str, Any]] = {}

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return TunedKernel, (self.fn,)

    def run(self, *args: Any, **kwargs: Any) -> CompiledKernel | None:
        return self.fn.run(*args, **self._completed(args, kwargs, None))

    _own_run = run

    def _make_trampoline(self, form: CallForm, names: list[str]) -> Trampoline:
        site = CallSite(self, form, names)
        return site.trampoline(
            self._key_names, lambda values: Shortcut(site, values, self._completed(*form.split(values), None))
        )

    def compile(self, *args: Any, target: str | None = None, **kwargs: Any) -> CompiledKernel:
        return self.fn.compile(*args, target=target, **self._completed(args, kwargs, target))

    def _completed(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> dict[str, Any]:
        if not self._tuned.isdisjoint([*self.arg_names[: len(args)], *kwargs]):
            return kwargs  # The caller has chosen.
        named = self._named(args, kwargs)
        tensors = [
            (each.dtype, str(getattr(each, "device", "")))
            for name, each in named.items()
            if name in self._run_time_names and hasattr(each, "dtype")
        ]
        key = (target, settings.host_target_name(), *map(key_part, map(named.get, self._key_names)), *tensors)
        if key not in self._chosen:
            self._chosen[key] = self._choose(args, kwargs, target)
        return self._chosen[key] | kwargs

    def _choose(self, args: tuple[Any, ...], kwargs: dict[str, Any], target: str | None) -> dict[str, Any]:
        named, failure = self._named(args, kwargs), None
        keywords = {name: value for name, value in kwargs.items() if name not in ("grid", "warmup")}
        for result in sorted(self._results, key=lambda result: _distance(result, named)):
            if result.suits_other_keys or not _distance(result, named):
                try:
                    variant = self.fn.compile(*args, target=target, **result.keywords | keywords)
                except BundleError as error:
                    failure = failure or error
                else:
                    if result in variant._tuning_results:  # Not one for another target or dtype.
                        return result.keywords
        key = ", ".join(f"{name}={named.get(name)}" for name in self._key_names)
        raise failure or BundleError(
            f"no variant of {self.__name__}() in {self.fn._path} was tuned for {key}. "
            f"Export one, or pass {', '.join(sorted(self._tuned))} yourself"
        )


def _distance(result: TuningResult, named: dict[str, Any]) -> float:
    def between(tuned: Any, given: Any) -> float:
        if isinstance(tuned, int | float) and isinstance(given, int | float) and tuned != given:
            return abs(math.asinh(tuned) - math.asinh(given))
        return 0 if tuned == given else math.inf

    return sum(between(value, named.get(name)) for name, value in result.key.items())
