"""Has a user's kernel mean in a PyTorch graph what it means in an eager launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.integrations.imports import when_imported, wrap
from hipsr_dsl.integrations.storage_offsets import preserve_storage_offsets, starts_storage
from hipsr_dsl.integrations.triton.inductor_copies import copy_of
from hipsr_dsl.integrations.triton.switch import with_stand_in
from hipsr_dsl.jit.addresses import parameters_written
from hipsr_dsl.jit.autotune.autotuner import Autotuner
from hipsr_dsl.jit.wrappers import KernelWrapper
from hipsr_dsl.language.markers import unwrap


def adapt_pytorch() -> None:
    """Each kernel calls this as it is made, since `triton` may be imported half way through these modules."""
    when_imported("torch._higher_order_ops.triton_kernel_wrap", _adapt_tracing)
    when_imported("torch._inductor.codegen.wrapper", _adapt_copying)
    when_imported("torch._inductor.runtime.triton_heuristics", _adapt_tuning)
    when_imported("torch._inductor.compile_worker.subproc_pool", _adapt_workers)
    preserve_storage_offsets()


@functools.cache
def _adapt_tracing(module: ModuleType) -> None:
    wrap(module.TritonHOPifier, "call_triton_kernel", _trace_launch)


@functools.cache
def _adapt_copying(module: ModuleType) -> None:
    vars(module)["user_defined_triton_kernel_transitive_closure_source_code"] = copy_of
    language.dtype.__repr__ = _as_code  # type: ignore[method-assign, assignment]


@functools.cache
def _adapt_tuning(module: ModuleType) -> None:
    wrap(module.CachingAutotuner, "autotune_to_one_config", _tune)


@functools.cache
def _adapt_workers(module: ModuleType) -> None:
    """PyTorch 2.16 puts its own folder first on their path, and Triton itself may be beside it."""
    wrap(module, "python_subprocess_env", lambda environment: with_stand_in(environment()))


def _as_code(dtype: language.dtype) -> str:
    """Inductor pastes the `repr` of a constexpr argument into its code."""
    return f"triton.language.dtype({dtype.name!r})"


def _trace_launch(
    trace: Callable[..., Any],
    tracer: Any,
    launch: Any,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    dynamo: Any,
) -> Any:
    """PyTorch leaves out defaults, and asks only an autotuner's first configuration what it writes."""
    kernel = launch.kernel
    given = {*kernel.arg_names[: len(args)], *kwargs}
    while isinstance(kernel, KernelWrapper):
        if isinstance(kernel, Autotuner):
            given.update(*(config.all_kwargs() for config in kernel.configs))
            if kernel.configs not in kernel._kernel.tuned_over:
                kernel._kernel.tuned_over.append(list(kernel.configs))
        given.update(getattr(kernel, "values", ()))
        kernel = kernel.fn
    defaults = {name: unwrap(value) for name, value in kernel._defaults.items() if name not in given}
    if dynamo:
        from torch._dynamo.variables.base import VariableTracker

        defaults = {name: VariableTracker.build(dynamo, value) for name, value in defaults.items()}
    if _needs_our_op([*args, *kwargs.values()], dynamo):
        return _trace_as_our_op(launch, args, kwargs, dynamo)
    return trace(tracer, launch, args, kwargs | defaults, dynamo)


def _needs_our_op(arguments: Sequence[Any], dynamo: Any) -> bool:
    """If tensors share memory. Older releases also lose track of a view's offset between launches."""
    import torch

    from hipsr_dsl.integrations.torch.aliases import find_aliases

    if dynamo:
        traced = (each for each in arguments if isinstance(each, torch._dynamo.variables.TensorVariable))
        arguments = [each.as_proxy().node.meta["example_value"] for each in traced]
    tensors = (each for each in arguments if isinstance(each, torch.Tensor))
    if torch.__version__ < "2.13" and not all(map(starts_storage, tensors)):
        return True
    return bool(find_aliases(arguments, outs=range(len(arguments))))  # Any may turn out to be written.


def _trace_as_our_op(launch: Any, args: Sequence[Any], kwargs: dict[str, Any], dynamo: Any) -> Any:
    """PyTorch's op for Triton copies each argument that is written, so the others would miss the writes."""
    from torch._dynamo.source import GlobalSource
    from torch._dynamo.variables import UserDefinedObjectVariable, UserFunctionVariable

    from hipsr_dsl.integrations.torch import graphs

    if not dynamo:
        return graphs.launch(launch.kernel, launch.grid, *args, **kwargs)
    name = dynamo.output.install_global_by_id("__hipsr_kernel", launch.kernel)  # For its guards to read.
    kernel = UserDefinedObjectVariable(launch.kernel, source=GlobalSource(name))
    return UserFunctionVariable(graphs.launch).call_function(dynamo, [kernel, launch.grid, *args], kwargs)


def _tune(tune: Callable[..., None], tuner: Any, *args: Any, **kwargs: Any) -> None:
    """Inductor's trials of a user's kernel undo only what `restore_value` names. These undo every write."""
    if not tuner.custom_kernel:
        return tune(tuner, *args, **kwargs)
    outs = parameters_written([result.kernel._compiled for result in tuner.compile_results])
    if outs is None:
        del tuner.launchers[1:]
        return None
    names = (each.name for each in tuner.fn.params if not each.is_constexpr)
    written = [getattr(each, "base", each) for name, each in zip(names, args, strict=False) if name in outs]
    saved = [(storage := tensor.untyped_storage(), storage.clone()) for tensor in written]

    def restore(spared: object = (), *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        for storage, before in saved:
            storage.copy_(before)
        return args, kwargs

    tuner.maybe_clone_args = (
        restore  # Each trial starts with this. A clone would lack what a view leaves out.
    )
    try:
        tune(tuner, *args, **kwargs)
    finally:
        del tuner.maybe_clone_args
        restore()
    return tuner.reset_to_zero_args(*args, **kwargs)
