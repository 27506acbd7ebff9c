"""Whether PyTorch is tracing, in which case a launch is recorded in its graph and does not run."""

from __future__ import annotations

import contextvars
import sys

SHAPES_ONLY = contextvars.ContextVar("shapes_only", default=False)  # Launches are left out altogether.


def is_dynamo_tracing() -> bool:
    """Dynamo interprets this function's bytecode, and answers the call with True."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def are_tensors_fake() -> bool:
    """As under `torch.export`, or while `torch.compile` differentiates a graph."""
    if "torch._subclasses.fake_tensor" not in sys.modules:
        return False
    native = sys.modules["torch"]._C
    return SHAPES_ONLY.get() or (
        native._len_torch_dispatch_stack() > 0  # Asking for one mode takes microseconds.
        and native._get_dispatch_mode(native._TorchDispatchModeKey.FAKE) is not None
    )
