"""After a launch, writes down how native code can repeat it for calls of the same kind."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import Structure
from typing import Any, Self

from hipsr_dsl import settings
from hipsr_dsl.jit import launchers, recording
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.guards import MISSING, Guards
from hipsr_dsl.jit.specialise import Call
from hipsr_dsl.launcher.abi import Binding, CpuLaunch, DictGuard, GuardSet, LaunchPlan
from hipsr_dsl.launcher.native import Launcher
from hipsr_dsl.runtime import framework
from hipsr_dsl.runtime.cpu import CpuKernel
from hipsr_dsl.runtime.device_kernel import DeviceKernel
from hipsr_dsl.runtime.drivers import driver_in_use, loaded_drivers
from hipsr_dsl.runtime.reporting import only_asserts, reporting_assertions


class Packed(bytes):
    """The bytes of a structure."""

    held: list[Any]  # Everything whose address is in it.

    @classmethod
    def of(cls, structure: Structure, *more: object) -> Self:
        packed = cls(structure)
        packed.held = [structure, *more]
        return packed


class PlanBytes(Packed):
    """Of a `LaunchPlan`. It holds all whose address is in its key too."""

    launcher: Launcher


def array_of(layout: Any, items: Sequence[Any]) -> Any:
    return (layout * len(items))(*items)


def guard_set(guards: Guards) -> GuardSet:
    entries = [
        DictGuard(table, key, *[value] * (value is not MISSING))
        for table, key, value in guards.entries.values()
    ]
    return GuardSet(array_of(DictGuard, entries), len(entries), *[guards.checks_hold] * bool(guards.checks))


def watch_environment() -> Guards:
    guards = Guards()
    for name in settings.READ_AT_EACH_LAUNCH:
        guards.read(settings.ENVIRONMENT, name)
    guards.read(recording.ACTIVE, "watchers")
    return guards


def make_plan(compiled: CompiledKernel, gpu: int | None, call: Call, guards: Guards) -> PlanBytes | None:
    """None if such calls need more than the dispatcher does. It adds to `guards`."""
    kernel, parameters = compiled._loaded[gpu], compiled._artifact.parameters
    owned = {name for name, tensor in call.tensors.items() if framework.owns(tensor.owner)}
    asserts = bool(compiled._artifact.reports)
    if asserts and not (gpu is None and only_asserts(compiled._artifact)):
        return None
    if call.converts or recording.ACTIVE["watchers"]:
        return None
    if isinstance(kernel, DeviceKernel):
        # Only the framework's GPU tensors have one known stream, and need no keeping alive.
        is_plain = owned and all(name in owned and tensor.gpu for name, tensor in call.tensors.items())
        if not (is_plain and guards.read(kernel.driver.state, "is_settled")):
            return None
    elif not isinstance(kernel, CpuKernel):
        return None
    if (launcher := launchers.dispatching()) is None:
        return None
    if owned:
        framework.attach(launcher)
    if not call.tensors:
        guards.checks.append(_stays_on_cpu(compiled.name, launcher))
    bindings = [
        Binding(
            call.flattened.index(each.name),
            not each.is_tensor and each.dtype == "fp32",
            each.role != "in" and gpu is None,
            each.role != "in" and each.name in owned,
        )
        for each in parameters
    ]
    hooks: dict[str, Any] = {}
    if asserts:
        hooks["run"] = reporting_assertions(
            compiled._artifact, kernel.library, lambda address: launcher.run(CpuLaunch.from_address(address))
        )
    fields = LaunchPlan(
        **{"cpu_code" if gpu is None else "gpu_code": kernel.native},
        **hooks,
        threads=settings.thread_count(),
        prefers_openmp=bool(owned),
        result=compiled,
        guards=guard_set(guards),
        bindings=array_of(Binding, bindings),
        binding_count=len(bindings),
        marked_count=sum(each.is_marked for each in bindings),
    )
    plan = PlanBytes.of(fields, kernel)
    plan.launcher = launcher
    return plan


def _stays_on_cpu(name: str, launcher: Launcher) -> Callable[[], bool]:
    """With no tensor to say where it runs, a launch follows a GPU that comes into use, and any tracer."""
    loads, loaded = launcher.count_loads(), loaded_drivers()
    return lambda: (
        launcher.count_loads() == loads and not (driver_in_use(loaded) or framework.must_be_op(name, ()))
    )
