"""Puts the pretence into PyTorch, and carries it to the places that the mode does not reach."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from hipsr_dsl import settings
from hipsr_dsl.core.scoped import setting
from hipsr_dsl.core.targets import GpuTarget, find_target
from hipsr_dsl.integrations.imports import when_imported, wrap
from hipsr_dsl.integrations.pretend import cuda, tensors
from hipsr_dsl.integrations.pretend.properties import CUDA_VERSION, ROCM_VERSION
from hipsr_dsl.integrations.pretend.tensors import any_on_gpu, in_pretence

_BACKEND_KEYS = ("", "CPU", "CUDA", "CompositeExplicitAutograd", "CompositeImplicitAutograd")
_BEFORE_PYTORCHS_OWN = 5  # The priority of a serializer.

# By library, op and dispatch key.
_KERNELS: weakref.WeakKeyDictionary[Any, dict[str, dict[str, Any]]] = weakref.WeakKeyDictionary()


def disguise() -> None:
    target = find_target(settings.pretended_gpu())
    assert isinstance(target, GpuTarget)
    is_amd = target.vendor == "amd"
    torch.version.hip, torch.version.cuda = (ROCM_VERSION, None) if is_amd else (None, CUDA_VERSION)
    cuda.replace_api(target)
    wrap(threading.Thread, "start", _start_thread)
    wrap(torch.autograd, "_engine_run_backward", _run_backward)
    wrap(torch.library.Library, "impl", _register_kernel)
    wrap(torch, "compile", _compile)
    wrap(torch.autocast, "__enter__", _enter_autocast)
    wrap(torch.autocast, "__exit__", _exit_autocast)
    when_imported("torch.utils.checkpoint", _check_recomputation_on_host)
    when_imported("torch._inductor.compile_fx", _compile_for_host)
    torch.serialization.register_package(_BEFORE_PYTORCHS_OWN, _locate_storage, _load_storage)
    tensors.Pretence().__enter__()


def _start_thread(start: Callable[..., None], thread: Any) -> None:
    thread.run = in_pretence(thread.run)
    start(thread)


def _run_backward(run: Callable[..., Any], outputs: Any, *args: Any, **kwargs: Any) -> Any:
    with setting(tensors.UNSEEN_ARE_ON_GPU, any_on_gpu(outputs)):
        return in_pretence(run)(outputs, *args, **kwargs)


def _enter_autocast(enter: Callable[..., Any], region: Any) -> Any:
    """PyTorch keeps the GPU's state, and the CPU's does the casting."""
    if region.device == "cuda":
        region.on_host = torch.autocast("cpu", region.fast_dtype, region._enabled, region._cache_enabled)
        enter(region.on_host)
    return enter(region)


def _exit_autocast(exit: Callable[..., Any], region: Any, *exception: object) -> Any:
    exit(region, *exception)
    return exit(region.on_host, *exception) if region.device == "cuda" else False


def _check_recomputation_on_host(checkpoint: Any) -> None:
    """It compares the devices of saved tensors, and first sees them inside an op, where the mode is off."""
    checks = checkpoint._allowed_determinism_checks_to_fns
    describe = checks["default"]
    checks["default"] = lambda tensor: describe(tensor) | {"device": None}


def _compile_for_host(inductor: Any) -> None:
    """Inductor would trace its patterns on a GPU. It compiles a backward graph later, with the mode on."""

    def compile_for_host(compile: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with tensors.out_of_pretence(), setting(cuda.IS_AVAILABLE, False):
            return compile(*args, **kwargs)

    for name in ("compile_fx", "compile_fx_backward"):
        wrap(inductor, name, compile_for_host)


def _locate_storage(storage: Any) -> str | None:
    marks = tensors.storage_marks(getattr(storage, "_untyped_storage", storage))
    return str(tensors.GPU) if marks.get("is_on_gpu") else None


def _load_storage(storage: Any, location: str) -> Any:
    if not location.startswith("cuda"):
        return None
    tensors.storage_marks(storage)["is_on_gpu"] = True
    return storage


def _register_kernel(
    register: Callable[..., None], library: Any, op: Any, fn: Any, dispatch_key: str = "", **options: Any
) -> None:
    """An op's kernel for CUDA is registered for the CPU, behind a choice by where the arguments are."""
    key = dispatch_key or library.dispatch_key
    is_pytorchs = library.ns in ("aten", "prims") and key != "CUDA"
    if key not in _BACKEND_KEYS or is_pytorchs or fn is torch.library.fallthrough_kernel:
        return register(library, op, fn, dispatch_key, **options)
    if key not in ("CPU", "CUDA"):
        return register(library, op, in_pretence(fn), dispatch_key, **options)
    name = f"{library.ns}::{(op if isinstance(op, str) else op.name()).rpartition('::')[2]}"
    kernels, fn = _KERNELS.setdefault(library, {}).setdefault(name, {}), in_pretence(fn)
    kernels[key] = fn if options.get("with_keyset") else lambda keys, *args, **kwargs: fn(*args, **kwargs)
    if len(kernels) > 1:  # The choice is registered already.
        return None
    otherwise = _present_kernel(name) or kernels[key]

    def choose(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return kernels.get("CUDA" if any_on_gpu(args, kwargs) else "CPU", otherwise)(keys, *args, **kwargs)

    return register(library, op, choose, "CPU", with_keyset=True, allow_override=True)


def _present_kernel(op: str) -> Callable[..., Any] | None:
    native = torch._C
    if native._dispatch_has_kernel(op) and native._dispatch_has_computed_kernel_for_dispatch_key(op, "CPU"):
        return torch.library.get_kernel(op, "CPU").call_boxed
    return None


def _compile(compile: Callable[..., Any], model: Any = None, **options: Any) -> Any:
    """Dynamo cannot see the pretence. So code runs eagerly, unless it asks for us, and then sees the CPU."""
    if model is None:
        return functools.partial(torch.compile, **options)
    if options.get("backend") != "hipsr":
        return compile(model, **options | {"disable": True})
    if not isinstance(compiled := compile(model, **options), torch.nn.Module):
        return _out_of_pretence(compiled)
    compiled.forward = _out_of_pretence(compiled.forward)
    return compiled


def _out_of_pretence(function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        on_gpu = any_on_gpu(args, kwargs) or next(tensors.tensors_in((args, kwargs)), None) is None
        with tensors.out_of_pretence(), setting(tensors.UNSEEN_ARE_ON_GPU, on_gpu):
            return tensors.placed(function(*args, **kwargs), on_gpu)

    return call
