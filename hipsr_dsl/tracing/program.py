"""A traced function's compiled program: its kernels, and the plan that sizes its arrays and launches them."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from hipsr_dsl.cache import keys
from hipsr_dsl.core import dtypes
from hipsr_dsl.core.signature import ScalarSpec, TensorSpec
from hipsr_dsl.core.targets import Target
from hipsr_dsl.host.locks import LOCK
from hipsr_dsl.jit import compilation
from hipsr_dsl.jit.compiled import CompiledKernel, Stages
from hipsr_dsl.jit.text_kernel import TextKernel
from hipsr_dsl.tracing.frames import to_source_location
from hipsr_dsl.tracing.host.executable import Executable
from hipsr_dsl.tracing.host.plan import Geometry, HostPlan
from hipsr_dsl.tracing.memo import Memo
from hipsr_dsl.tracing.numpy.recorder import Recording
from hipsr_dsl.tracing.pytorch import as_numpy, is_tensor_class

# The traced function whose launches are being made, with its arguments, unless the call is a replay.
CURRENT_CALL: contextvars.ContextVar[tuple[Any, Any, Any] | None] = contextvars.ContextVar(
    "traced_call", default=None
)


class Program:
    """One graph. Tiles depend on the target, so each has a plan; their kernels take the same parameters."""

    def __init__(self, name: str, origin: str, recording: Recording) -> None:
        self.name, self.origin, self.recording = name, origin, recording._replace(inputs=())
        self._lowered: dict[Target, tuple[HostPlan, Mapping[str, str]]] = {}
        self._kernels: dict[int, TextKernel] = {}
        self._executables: dict[Hashable, Executable] = Memo(1024)

    def executable(self, target: Target, geometry: Sequence[Geometry], device: Any) -> Executable:
        if (found := self._executables.get(key := (target.name, device, *geometry))) is None:
            plan = self.lowered(target)[0]
            kernels = [self.kernel(plan, number) for number in range(len(plan.calls))]
            found = self._executables[key] = Executable(plan, kernels, target, geometry, device)
        return found

    def compile(
        self, executable: Executable, inputs: list[Any], given: int, errors: Sequence[Sequence[str]]
    ) -> CompiledProgram:
        """So many of the inputs are `given` as arguments. A last result may number one of `errors`."""
        target, values = executable.target, executable.values(inputs, executable.allocate(inputs))
        texts: Mapping[str, str] = self.lowered(target)[1]
        if inputs[given:] or errors:
            nodes = [node for node in self.recording.graph.nodes if node.op in ("input", "scalar")]
            real = [
                as_numpy(each) if is_tensor_class(type(each)) else each
                for each in values[: len(inputs)][given:]
            ]
            defaults = {
                at: np.array(each, getattr(each, "dtype", nodes[at].dtype))
                for at, each in enumerate(real, given)
            }
            complete = functools.partial(
                _completed, texts["hipsr"], defaults, [each.shape for each in values[:given]], errors
            )
            texts = Stages({}, _on_request(texts) | {"hipsr": complete}, None)
        locate = functools.partial(self.located_text, target)
        return CompiledProgram(
            self.name, target, executable.compile(values), texts, [], [], executable.pool_bytes, locate
        )

    def lowered(self, target: Target) -> tuple[HostPlan, Mapping[str, str]]:
        """The plan, and the text of each stage."""
        graph, input_names, _, _ = self.recording
        if not graph.results:  # It only makes views, which takes no compiler.
            return HostPlan(), {"hipsr": "module {\n}\n"}

        def build() -> dict[str, Any]:
            compilation.debug(f"lowering the trace of {self.name} for {target.name}")
            plan, stages = self._lower(target)
            for stage, text in stages.items():
                compilation.debug(f"the {stage} stage of {self.name}:\n{text}")
            return {"plan": plan, "stages": stages}

        if target not in self._lowered:
            digest = keys.digest(repr((self.name, graph, input_names, target.identity)))
            record = compilation.obtain_support(f"trace {digest}", build)
            self._lowered[target] = HostPlan.from_record(record["plan"]), record["stages"]
        return self._lowered[target]

    def _lower(self, target: Target, with_locations: bool = False) -> tuple[HostPlan, dict[str, str]]:
        from hipsr_dsl.tracing.lowering import lower

        graph, names, _, sites = self.recording
        return lower(self.name, graph, names, [*map(to_source_location, sites)], target, with_locations)

    def located_text(self, target: Target) -> str:
        with LOCK:
            return self._lower(target, with_locations=True)[1]["hipsr"]

    def _key(self, plan: HostPlan) -> dict[str, str]:
        """What `hipsr cache` knows its kernels by, and tells them apart with."""
        graph, names, _, _ = self.recording
        inputs = [node for node in graph.nodes if node.op in ("input", "scalar")]
        types = [f"{node.dtype}[{', '.join(str(size or '?') for size in node.shape)}]" for node in inputs]
        arguments = ", ".join(map("{}: {}".format, names, types))
        return {"function": self.name, "traced for": arguments, "kernels": str(len(plan.calls))}

    def kernel(self, plan: HostPlan, number: int) -> TextKernel:
        def text_for(target: Target) -> str:
            return self.lowered(target)[0].calls[number].text

        if number not in self._kernels:
            call = plan.calls[number]
            tensor = functools.partial(TensorSpec, aligned=True, large=self.recording.graph.is_large)
            assumed = {
                name: (tensor if is_tensor else ScalarSpec)(dtypes.BY_NAME[dtype])
                for name, dtype, is_tensor in call.parameters
            }
            self._kernels[number] = TextKernel(call.name, assumed, text_for, self.origin, self._key(plan))
        return self._kernels[number]


def _on_request(texts: Mapping[str, str]) -> dict[str, Callable[[], str]]:
    return {stage: functools.partial(texts.__getitem__, stage) for stage in texts}


def _completed(*arguments: Any) -> str:
    with LOCK:
        from hipsr_dsl.tracing.tensor_form.reading import completed

        return completed(*arguments)


class CompiledProgram:
    """What compiling a traced function gives. `kernels` has one compiled kernel for each launch, in order."""

    def __init__(
        self,
        name: str,
        target: Target,
        kernels: Sequence[CompiledKernel],
        texts: Mapping[str, str],
        ins: list[str],
        outs: list[str],
        pool_bytes: int = 0,
        locate: Callable[[], str] | None = None,
    ) -> None:
        self.name, self.target, self.kernels, self._target = name, target.name, list(kernels), target
        self.ins, self.outs, self.pool_bytes, self._texts = ins, outs, pool_bytes, texts
        stages = {"tiled": "hipsr", "llvm": "llvm", "isa": "isa"}
        joined = {stage: functools.partial(self._joined, own) for stage, own in stages.items()}
        self.asm: Mapping[str, str] = Stages({}, _on_request(texts) | joined, locate)
        self._portable: Any = (
            "it is not a traced function's"  # What a bundle needs besides, or why there is none.
        )

    @functools.cached_property
    def stages(self) -> dict[str, str]:
        """The program after each of its own stages, and then all its kernels after each of their passes."""
        found = dict(self._texts)
        for kernel in self.kernels:
            for stage, text in kernel.stages.items():
                stage = "tiled" if stage == "hipsr" else stage
                found[stage] = f"{found[stage]}\n{text}" if stage in found else text
        return found

    def _joined(self, stage: str) -> str:
        return "\n".join(kernel.asm[stage] for kernel in self.kernels)

    @functools.cached_property
    def binary(self) -> bytes:
        """One code object that holds every kernel."""
        if len(self.kernels) <= 1:
            return b"".join(kernel.binary for kernel in self.kernels)
        with LOCK:
            from hipsr_dsl import compiler

            return compiler.link([kernel.asm["llvm"] for kernel in self.kernels], self._target)

    @property
    def resources(self) -> dict[str, int]:
        """The most that any kernel uses, and the lowest occupancy."""
        tables = [kernel.resources for kernel in self.kernels]
        used = {name: [each.get(name, 0) for each in tables] for table in tables for name in table}
        return {name: min(amounts) if name == "occupancy" else max(amounts) for name, amounts in used.items()}

    def __repr__(self) -> str:
        return f"<compiled program {self.name} for {self.target}, {len(self.kernels)} kernels>"
