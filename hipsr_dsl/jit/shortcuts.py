"""The trampoline of a wrapper that chooses keywords by a key: an inline cache, which native code searches.

The first call of a kind goes through `run`, and leaves a shortcut. A later call takes that if it has the same
key, types, dtypes and device, and if nobody has changed the wrapper. Only then is a grid function called.
Where the wrapper is directly above its kernel, the shortcut leads straight to the dispatcher.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from ctypes import c_int64
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl import settings
from hipsr_dsl.jit import launchers, trampolines
from hipsr_dsl.jit.binder import MAX_REMEMBERED_CALLS
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.guards import Guards
from hipsr_dsl.jit.plans import Packed, PlanBytes, array_of, guard_set
from hipsr_dsl.jit.trampolines import CallForm, Trampoline
from hipsr_dsl.jit.wrappers import KernelWrapper, runs_its_own_way, runs_plainly
from hipsr_dsl.launcher import abi
from hipsr_dsl.runtime import framework

_MOST_KINDS = 32  # For one key.

Attribute = tuple[object, str, object]  # An owner, a name and a value.


def key_part(value: Any) -> Any:
    """In a tuning key a tensor counts by its shape, and a list or a dict by its items."""
    if isinstance(value, list | tuple):
        return tuple(map(key_part, value))
    if isinstance(value, dict):
        return key_part([*value.items()])
    is_tensor = isinstance(getattr(value, "shape", None), tuple | list) and not isinstance(value, np.generic)
    return tuple(value.shape) if is_tensor else value


def _real_key_part(value: Any) -> Any:
    """In a graph it may be symbolic, and must not be hashed."""
    return object() if framework.is_building_graph() else key_part(value)


class CallSite:
    """The shortcuts for one form of call."""

    def __init__(self, wrapper: KernelWrapper, form: CallForm, names: Sequence[str]) -> None:
        self.wrapper, self.form, self.names = wrapper, form, tuple(names)
        self.run_time = [name for name in wrapper._run_time_names if name in names]
        others = [name for name in names if name not in self.run_time]
        self.order = [*map(names.index, self.run_time + others)]  # As the dispatcher takes them.
        self._shortcuts: dict[Hashable, tuple[Packed, ...]] = {}  # The latest first.

    def trampoline(self, keys: Sequence[str], make: Callable[[Sequence[Any]], Shortcut | None]) -> Trampoline:
        """`make` takes the values of a call that has just been run."""
        general = trampolines.through_run(self.wrapper, self.form)
        if (launcher := launchers.dispatching()) is None:
            return general

        def learn(key: Hashable, grid: Any, values: tuple[Any, ...]) -> CompiledKernel | None:
            compiled = general(grid, values)
            if compiled and runs_its_own_way(self.wrapper) and (shortcut := make(values)):
                self._add(key, shortcut)
            return compiled

        positions = [self.names.index(name) for name in keys if name in self.names]
        site = abi.CallSite(
            shortcuts=self._shortcuts,
            learn=learn,
            key_part=_real_key_part,
            keys=array_of(c_int64, positions),
            key_count=len(positions),
            names=self.names,
            order=array_of(c_int64, self.order),
            value_count=len(self.names),
            run_time_count=len(self.run_time),
            no_options={},
        )
        return launcher.bound("hipsr_take_shortcut", Packed.of(site))

    def named(self, values: Sequence[Any]) -> dict[str, Any]:
        return self.wrapper._named(*self.form.split(values))

    def _add(self, key: Hashable, new: Shortcut) -> None:
        if len(self._shortcuts) >= MAX_REMEMBERED_CALLS:
            self._shortcuts.clear()
        others = (each for each in self._shortcuts.get(key, ()) if new.kind != each.held[-1])  # Not stale.
        self._shortcuts[key] = (new.packed(), *others)[:_MOST_KINDS]


class _Kind(NamedTuple):
    """What a choice depends on, besides the key. Arguments are known by their positions."""

    types: dict[int, type]
    attributes: list[tuple[int, str, Any]]
    target: object


class Shortcut:
    """Adds `keywords` to the calls that are of the same kind as the one with these `values`."""

    def __init__(self, site: CallSite, values: Sequence[Any], keywords: dict[str, Any]) -> None:
        wrapper, self.site, self.guards = site.wrapper, site, Guards()
        self.required: list[Attribute] = []
        self.assigned: list[Attribute] = []  # By each call that takes it.
        self.kind = self._kind_of(values)
        self.keywords = {name: value for name, value in keywords.items() if name not in site.names}
        self._added = tuple(self.keywords.values())
        self._inner = wrapper._inner_trampoline(site.form.adding(self.keywords))
        self._plans: dict[bytes, PlanBytes] = {}  # By the key of the caller's values alone.

        self.guards.read(vars(wrapper), "fn")
        self._watch_run(wrapper)
        # A trampoline of any other kind watches its own `run`.
        if is_direct := wrapper.fn is wrapper._kernel and runs_plainly(wrapper.fn):
            self._watch_run(wrapper.fn)
        # Plans find the run-time arguments by their places, so the caller has to give them all.
        self.may_dispatch = is_direct and site.run_time == wrapper.fn._run_time_names

    def _kind_of(self, values: Sequence[Any]) -> _Kind:
        types = {at: type(values[at]) for at in self.site.order[: len(self.site.run_time)]}
        tensors = [at for at in types if hasattr(values[at], "dtype")]
        read = [(at, "dtype") for at in tensors]
        if not tensors or types[tensors[0]] is not np.ndarray:  # That is on the host, and in no graph.
            read += [(at, "device") for at in tensors[:1] if hasattr(values[at], "device")]
            self.guards.checks.append(lambda: not framework.is_building_graph())
        attributes = [(at, name, getattr(values[at], name)) for at, name in read]
        return _Kind(types, attributes, self.guards.read(settings.ENVIRONMENT, settings.TARGET_KEY))

    def _watch_run(self, owner: Any) -> None:
        self.guards.read(vars(owner), "run")
        self.required.append((type(owner), "run", type(owner).run))

    def packed(self) -> Packed:
        types = [abi.Attribute(position=at, value=type) for at, type in self.kind.types.items()]
        tests = [abi.Attribute(position=at, name=name, value=x) for at, name, x in self.kind.attributes]
        tests += [abi.Attribute(*each) for each in self.required]
        shortcut = abi.Shortcut(
            types=array_of(abi.Attribute, types),
            type_count=len(types),
            tests=array_of(abi.Attribute, tests),
            test_count=len(tests),
            guards=guard_set(self.guards),
            assignments=array_of(abi.Attribute, [abi.Attribute(*each) for each in self.assigned]),
            assignment_count=len(self.assigned),
            arguments=self.site.wrapper._defaults | dict.fromkeys(self.site.names) | self.keywords,
            plans=self._plans,
            follow=self.follow,
        )
        return Packed.of(shortcut, self.kind)

    def follow(self, grid: Any, values: tuple[Any, ...]) -> CompiledKernel | None:
        """Launch through what the wrapper wraps."""
        if (compiled := self._inner(grid, values + self._added)) and self.may_dispatch:
            self._borrow_plan(values)
        return compiled

    def _borrow_plan(self, values: Sequence[Any]) -> None:
        site, (args, kwargs) = self.site, self.site.form.split(values)
        if plan := site.wrapper.fn._binder.plan_for(*args, **kwargs, **self.keywords):
            if len(self._plans) >= MAX_REMEMBERED_CALLS:
                self._plans.clear()
            ordered = (values[position] for position in site.order)
            self._plans[plan.launcher.key([], None, len(site.run_time), {}, *ordered)] = plan
