"""Keeps Inductor from moving a tensor within its storage.

PyTorch copies what a kernel writes through `as_strided`, whose offset counts from the start of the storage.
The compiler loses that offset in several ways, after which the kernel would be given the wrong elements.
"""

from __future__ import annotations

import contextvars
import functools
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hipsr_dsl.core.scoped import setting
from hipsr_dsl.integrations.imports import when_imported, wrap

_MUTATING_OPS = ("auto_functionalized", "triton_kernel_wrapper")
_GRAPH_MUTATES = contextvars.ContextVar("graph_mutates", default=False)


def preserve_storage_offsets() -> None:
    when_imported("torch._higher_order_ops.auto_functionalize", _adapt_functionalisation)
    when_imported("torch._inductor.fx_passes.post_grad", _adapt_passes)
    when_imported("torch._inductor.graph", _adapt_lowering)


@functools.cache
def _adapt_functionalisation(module: ModuleType) -> None:
    wrap(module, "try_use_slice", _describe_as_slice)


@functools.cache
def _adapt_passes(module: ModuleType) -> None:
    wrap(module, "remove_noop_ops", _remove_idle_copies)
    for op, (is_noop, source) in module.noop_registry.items():
        if not getattr(op, "is_view", False):
            module.noop_registry[op] = functools.partial(_is_idle_copy, op, is_noop), source


@functools.cache
def _adapt_lowering(module: ModuleType) -> None:
    import torch

    wrap(module.GraphLowering, "run", _store_viewed_tensors)
    aten, lowerings = torch.ops.aten, module.lowerings
    lowerings[aten.sym_storage_offset.default] = _traced_offset
    lowerings[aten.as_strided.default] = functools.partial(_view_storage, lowerings[aten.as_strided.default])


def _describe_as_slice(describe: Callable[..., Any], base: Any, view: Any) -> Any:
    """PyTorch would count a slice's start from the storage, and apply it to the base."""
    return describe(base, view) if starts_storage(base) else None


def _remove_idle_copies(remove: Callable[..., None], graph: Any) -> None:
    with setting(_GRAPH_MUTATES, any(str(node.target).startswith(_MUTATING_OPS) for node in graph.nodes)):
        remove(graph)


def _is_idle_copy(op: Any, is_noop: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    """Inductor would replace the copy of a view by the view, and have a kernel update a clone's original."""
    import torch
    from torch.utils._pytree import tree_leaves

    if _GRAPH_MUTATES.get():
        tensors = (x for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.layout == torch.strided)
        if op is torch.ops.aten.clone.default or not all(map(starts_storage, tensors)):
            return False
    return is_noop(*args, **kwargs)


def starts_storage(tensor: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(tensor.storage_offset() == 0)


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


def _traced_offset(tensor: Any) -> Any:
    """Inductor would take a symbolic offset for zero."""
    from torch._inductor.virtualized import V

    return _expression(V.graph.current_node.meta["val"])


def _view_storage(
    lower: Callable[..., Any], tensor: Any, size: Any, stride: Any, storage_offset: Any = None
) -> Any:
    """Inductor's buffer may start later than the traced storage, as it does for an input that is a slice."""
    from torch._inductor import ir
    from torch._inductor.virtualized import V

    traced = None if storage_offset is None else V.graph.current_node.args[0].meta.get("val")
    if traced is not None:
        lowered = lower(tensor, [0], [1], storage_offset).get_layout().offset  # Empty, so within any bounds.
        if ir.is_storage_and_layout(tensor):
            distance = _expression(storage_offset) - _expression(traced.storage_offset())
            storage_offset = _expression(storage_offset) + tensor.get_layout().offset + distance - lowered
    return lower(tensor, size, stride, storage_offset)


def _expression(number: Any) -> Any:
    return number.node.expr if hasattr(number, "node") else number


def _is_view(node: Any) -> bool:
    return getattr(node.target, "is_view", False)
