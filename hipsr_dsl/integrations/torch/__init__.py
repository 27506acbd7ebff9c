"""All that knows PyTorch. Importing this tells the layers below of it, and does not import PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from hipsr_dsl.integrations.torch import cuda, modes, native, tensors
from hipsr_dsl.runtime import framework


def _launch_as_op(kernel: Any, grid: Any) -> Callable[..., Any]:
    from hipsr_dsl.integrations.torch.graphs import launch

    return functools.partial(launch, kernel, grid)


def _routines() -> Sequence[Any]:
    from hipsr_dsl.integrations.torch.codegen import ROUTINES

    return ROUTINES


framework.owns, framework.describe, framework.peek = tensors.is_torch_tensor, tensors.describe, tensors.peek
framework.storage_bounds, framework.is_unshared = tensors.storage_bounds, tensors.is_unshared
framework.mark_written, framework.snapshot, framework.clear = (
    tensors.mark_written,
    tensors.snapshot,
    tensors.clear,
)

framework.owns_device, framework.gpu_of, framework.current_gpu = cuda.is_device, cuda.gpu_of, cuda.current_gpu
framework.vendor_in_use, framework.loads_hip_early = cuda.vendor_in_use, cuda.is_built_for_hip
framework.is_capturing, framework.capture = cuda.is_capturing, cuda.capture
framework.stream_getter, framework.synchronize = cuda.stream_getter, cuda.synchronize

framework.routines, framework.attach = _routines, native.attach

framework.COMPILER, framework.is_compiling = "torch._dynamo", modes.is_dynamo_tracing
framework.is_building_graph, framework.must_be_op = modes.is_building_graph, modes.must_be_op
framework.launch_as_op = _launch_as_op
