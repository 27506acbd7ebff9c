"""Keeps Inductor from moving a tensor within its storage.

PyTorch copies what a kernel writes through `as_strided`, whose offset counts from the start of the storage.
Inductor changes that offset in two ways, after which the kernel would be given the wrong elements.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hipsr_dsl.integrations.imports import when_imported, wrap


def preserve_storage_offsets() -> None:
    when_imported("torch._inductor.fx_passes.post_grad", _adapt_passes)
    when_imported("torch._inductor.graph", _adapt_lowering)


@functools.cache
def _adapt_passes(module: ModuleType) -> None:
    for op, (is_noop, source) in module.noop_registry.items():
        if not getattr(op, "is_view", False):
            module.noop_registry[op] = functools.partial(_copies_in_vain, is_noop), source


@functools.cache
def _adapt_lowering(module: ModuleType) -> None:
    wrap(module.GraphLowering, "run", _store_viewed_tensors)


def _copies_in_vain(is_noop: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Inductor would replace the copy of a view by the view."""
    import torch
    from torch.fx.experimental.symbolic_shapes import statically_known_true
    from torch.utils._pytree import tree_leaves

    tensors = (x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
    return all(statically_known_true(x.storage_offset() == 0) for x in tensors) and is_noop(*args, **kwargs)


def _store_viewed_tensors(run: Callable[..., Any], lowering: Any, *args: Any) -> Any:
    """Inductor would compute a view alone, into a buffer of its own."""
    import torch

    for node in lowering.module.graph.find_nodes(
        op="call_function", target=torch.ops.aten.as_strided.default
    ):
        while _is_view(node) or node.target is operator.getitem and _is_view(node.args[0]):
            node = node.args[0]
        if node.op == "call_function":
            node.meta["inductor_realize_to_strides"] = True
    return run(lowering, *args)


def _is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False)
