"""The function that the package registers with Dynamo."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.compile_fx import compile_fx, compile_fx_inner
from torch._inductor.virtualized import V
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils._triton import has_triton_package

from hipsr_dsl.cache.keys import compiler_identity
from hipsr_dsl.errors import HipsrError
from hipsr_dsl.integrations.inductor.tiles import CpuChoices
from hipsr_dsl.integrations.triton.switch import is_stand_in
from hipsr_dsl.integrations.triton.user_kernels import adapt_pytorch

_FUSED = "template" if hasattr(config, "benchmark_template_fusion") else "epilogue"  # PyTorch renamed it.
_ON_EVERY_DEVICE = {
    "cpu_backend": "triton",
    "max_autotune_gemm_backends": "ATEN,TRITON",  # The third is C++.
}
_ON_THE_CPU = {
    "triton.prefer_nd_tiling": True,  # A row is then a loop, and no index is divided.
    "triton.autotune_pointwise": False,
    f"benchmark_{_FUSED}_fusion": False,  # The code that Inductor writes to time it on a CPU does not parse.
    "online_softmax": False,  # A second pass over a row in the cache costs less than a second `exp`.
}


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    """`mode` and `options` are Inductor's."""
    if not (has_triton_package() and is_stand_in(sys.modules.get("triton"))):  # PyTorch looks only once.
        raise HipsrError(
            'backend="hipsr" needs `import triton` to give this project. Start the program with `hipsr run`, '
            "or call hipsr_dsl.use_as_triton() before importing PyTorch"
        )
    settings: dict[str, Any] = dict(_ON_EVERY_DEVICE)
    if all(each.is_cpu for each in example_inputs if isinstance(each, torch.Tensor)):
        settings |= _ON_THE_CPU | ({"layout_optimization": False} if _weights_outweigh_images(graph) else {})
    settings |= list_mode_options(mode or "default")
    settings |= {name.replace("-", "_"): value for name, value in (options or {}).items()}
    adapt_pytorch()
    with _in_our_caches():
        return compile_fx(graph, example_inputs, _compile_part, config_patches=settings)


def _in_our_caches() -> contextlib.AbstractContextManager[None]:
    """PyTorch's keys leave out who chose the tiles, and with no GPU even Triton's version."""
    tag = torch.compiler.config.cache_key_tag.removesuffix(ours := f" hipsr {compiler_identity()}")
    return torch.compiler.config.patch(cache_key_tag=tag + ours)


def _weights_outweigh_images(graph: torch.fx.GraphModule) -> bool:
    """Convolutions are quicker with channels last, but the weights are then transposed at every call."""
    balance = 0
    for node in graph.graph.find_nodes(op="call_function", target=torch.conv2d):
        weight = node.kwargs.get("weight") or node.args[1]
        if "example_value" in node.meta:  # Dynamo has made the graph.
            balance += weight.meta["example_value"].numel() - node.meta["example_value"].numel()
    return statically_known_true(balance > 0)


def _compile_part(*args: Any, **kwargs: Any) -> Any:
    """The forward graph, or the backward one, which may come later and in another thread."""
    with _in_our_caches(), V.set_choices_handler(CpuChoices()):
        return compile_fx_inner(*args, **kwargs)
