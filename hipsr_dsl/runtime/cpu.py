"""Runs a kernel's CPU code."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping

from hipsr_dsl import settings
from hipsr_dsl.core.artifact import Artifact
from hipsr_dsl.host.libraries import load_library, symbol_address
from hipsr_dsl.launcher.abi import CpuCode, CpuLaunch
from hipsr_dsl.launcher.native import Launcher
from hipsr_dsl.launcher.plain import PlainLauncher
from hipsr_dsl.runtime import framework
from hipsr_dsl.runtime.allocations import allocation_of, is_unshared, memory_behind
from hipsr_dsl.runtime.kernel_arguments import Grid, Values, pack
from hipsr_dsl.runtime.tensors import Tensor

_FIRST_GUESS_NANOSECONDS = 1e5  # Until a kernel has been timed, its programs are taken to be worth sharing.


class CpuKernel:
    def __init__(
        self, artifact: Artifact, launcher: Launcher | PlainLauncher, raise_stray: Callable[[int, int], None]
    ) -> None:
        self._parameters, self._launcher, resources = artifact.parameters, launcher, artifact.resources
        self.library = load_library(artifact.symbol, artifact.binary)
        function, waits = symbol_address(self.library, artifact.symbol), resources.get("waits", 0)
        self.native = ctypes.pointer(
            CpuCode(
                function,
                resources["scratch_bytes"],
                waits,
                memory_behind,
                raise_stray,
                _FIRST_GUESS_NANOSECONDS,
                resources.get("locks", 0),
                is_unshared,
            )
        )

    def launch(
        self, grid: Grid, values: Values, given: Mapping[str, Tensor], one_thread: bool = False
    ) -> None:
        words, tensors = [*pack(self._parameters, values)], given.values()
        for each in self._parameters:
            words += (0, 0) if each.role == "in" else allocation_of(given[each.name])
        arguments = (ctypes.c_uint64 * len(words))(*words)
        spans = [high - low for low, high in (tensor.extent for tensor in tensors)]
        scalars = [value for each, value in zip(self._parameters, values, strict=True) if not each.is_tensor]
        threads = 1 if one_thread else settings.thread_count()
        # The framework's tensors are a sign that its threads have just been busy.
        prefers_openmp = any(framework.owns(tensor.owner) for tensor in tensors)
        if prefers_openmp and isinstance(self._launcher, Launcher):
            framework.attach(self._launcher)
        sizes = sum(spans), hash((grid, *spans, *scalars))
        written = (given[each.name].owner for each in self._parameters if each.role != "in")
        may_lock = self.native.contents.locks and all(map(is_unshared, written))
        address = ctypes.addressof(arguments)
        self._launcher.run(CpuLaunch(self.native, address, grid, threads, prefers_openmp, *sizes, may_lock))
