"""Decides where a call runs, and runs it there."""

from __future__ import annotations

import functools
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

from hipsr_dsl import settings
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.jit import compilation, launchers
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.options import Grid
from hipsr_dsl.jit.specialise import Call
from hipsr_dsl.runtime.cpu import CpuKernel
from hipsr_dsl.runtime.device_kernel import DeviceKernel
from hipsr_dsl.runtime.gpu import Driver, driver_for
from hipsr_dsl.runtime.reporting import launch_and_report
from hipsr_dsl.runtime.tensors import Tensor, is_torch_tensor
from hipsr_dsl.targets import CpuTarget, GpuTarget, Target, find_target, host_cpu


class Place(NamedTuple):
    target: Target
    gpu: int | None = None  # None is the host, where a GPU's code runs on the simulator.
    stream: int = 0

    @property
    def driver(self) -> Driver:
        assert isinstance(self.target, GpuTarget)
        return driver_for(self.target.vendor)


def place_of(tensors: Mapping[str, Tensor]) -> Place:
    on_gpu = {name: tensor for name, tensor in tensors.items() if tensor.gpu}
    if not on_gpu:
        return Place(find_target(settings.host_target_name()))
    if len(on_gpu) < len(tensors):
        host = ", ".join(f"`{name}`" for name in tensors if name not in on_gpu)
        gpu = ", ".join(f"`{name}`" for name in on_gpu)
        raise ValueError(f"the tensors must be on one device, but the host has {host} and a GPU has {gpu}")
    driver = driver_for(next((t.gpu.vendor for t in on_gpu.values() if t.gpu and t.gpu.vendor), None))
    devices = driver.devices()
    numbers = {
        name: driver.device_of(tensor.address) if tensor.gpu.number is None else tensor.gpu.number
        for name, tensor in on_gpu.items()
        if tensor.gpu and tensor.address  # An empty tensor may have no address, and so no device.
    }
    if len(set(numbers.values())) > 1:
        places = ", ".join(f"`{name}` is on GPU {number}" for name, number in numbers.items())
        raise ValueError(f"the tensors must be on one device, but {places}")
    number = next(iter(numbers.values()), 0)
    return Place(find_target(devices[number].target), number, next(iter(_streams(on_gpu)), 0))


def _streams(tensors: Mapping[str, Tensor]) -> list[int]:
    """The streams that the tensors were last used on. PyTorch's is first: its allocator relies on that."""
    ordered = sorted(tensors.values(), key=lambda tensor: not is_torch_tensor(tensor.owner))
    return list(dict.fromkeys(t.gpu.stream for t in ordered if t.gpu and t.gpu.stream is not None))


def execute(compiled: CompiledKernel, place: Place, grid: Grid, call: Call) -> None:
    artifact = compiled._artifact
    for name in compiled.outs:
        if not call.tensors[name].writable:
            raise ValueError(f"`{name}` is read-only, and {compiled.name}() writes to it")
    values = [call.values[parameter.name] for parameter in artifact.parameters]
    kernel = loaded(compiled, place)
    if written := tuple(filter(is_torch_tensor, (call.tensors[name].owner for name in compiled.outs))):
        sys.modules["torch"].autograd.graph.increment_version(written)
    if not artifact.reports:
        _launch(kernel, place, grid, call, values)
        return
    launch = functools.partial(_launch, kernel, place, grid, call, values)
    log = kernel.log() if place.gpu is None else kernel.log(place.stream)
    launch_and_report(artifact, log, launch, grid, call.tensors)


def _launch(
    kernel: Any, place: Place, grid: Grid, call: Call, values: list[int | float], one_thread: bool = False
) -> None:
    if isinstance(kernel, CpuKernel):
        kernel.launch(grid, values, list(call.tensors.values()), one_thread)
        return
    if place.gpu is None:
        kernel.launch(grid, values)
        return
    for stream in _streams(call.tensors)[1:]:
        place.driver.synchronize(place.gpu, stream)
    owners = tuple(tensor.owner for tensor in call.tensors.values() if not is_torch_tensor(tensor.owner))
    kernel.launch(grid, values, place.stream, owners)


def loaded(compiled: CompiledKernel, place: Place) -> Any:
    """The runtime's kernel object for this place."""
    if place.gpu not in compiled._loaded:
        compiled._loaded.setdefault(place.gpu, _load(compiled, place))
    return compiled._loaded[place.gpu]


def _load(compiled: CompiledKernel, place: Place) -> Any:
    artifact = compiled._artifact
    if place.gpu is not None:
        return DeviceKernel(place.driver, artifact, place.gpu)
    if isinstance(place.target, CpuTarget):
        if lacking := place.target.lacking_from(host_cpu()):
            raise HipsrError(f"code for {place.target.name} needs {', '.join(lacking)}, which this CPU lacks")
        return CpuKernel(artifact, launchers.current())
    from hipsr_dsl.runtime.simulator import SimulatedKernel

    return SimulatedKernel(compilation.obtain_simulation(artifact))
