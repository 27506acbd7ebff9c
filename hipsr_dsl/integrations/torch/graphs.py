"""Puts a launch into a PyTorch graph, as the op `hipsr::launch`, whose schema says which tensors it writes.

Dynamo interprets `launch` and what that calls, down to `_add_to_graph`, which PyTorch runs on fake tensors.
A graph holds only tensors, numbers, strings and lists. So in it any other object is a string, its number in a
table, and a container is a list that starts with its type.
"""

from __future__ import annotations

import collections
import contextlib
import operator
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch._dynamo.comptime import comptime

from hipsr_dsl.cache import keys
from hipsr_dsl.errors import CompileError, HipsrError
from hipsr_dsl.integrations.imports import when_imported, wrap
from hipsr_dsl.integrations.storage_offsets import preserve_storage_offsets
from hipsr_dsl.integrations.torch.aliases import byte_offset, find_aliases, rejoined
from hipsr_dsl.integrations.torch.cuda import vendor
from hipsr_dsl.integrations.torch.modes import (
    INSIDE_OP,
    SHAPES_ONLY,
    is_building_graph,
    must_be_op,
    refuse_transformed,
)
from hipsr_dsl.jit.addresses import may_take_addresses
from hipsr_dsl.jit.autotune.autotuner import Autotuner
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.jit.guards import constant_key
from hipsr_dsl.jit.specialise import tensors_among
from hipsr_dsl.jit.wrappers import Heuristics, KernelWrapper
from hipsr_dsl.language.blocks import TensorDescriptor
from hipsr_dsl.language.markers import constexpr
from hipsr_dsl.runtime.protocols import is_tensor
from hipsr_dsl.runtime.tensors import Gpu, Tensor, element_type

_GRAPH_VALUES = (torch.Tensor, int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
_UNKNOWN_SIZE = 16  # Stands for a size that depends on data.
_EXAMPLE_SPACING = 1 << 12
_MAX_PASSING_SITES = 4096
# In the name of a site whose graph may be saved. Elsewhere the same numbers could stand for other objects.
# `torch.compile` does without, so that its caches hit: it always traces in the process that runs the graph.
_THIS_PROCESS = uuid.uuid4().hex[:12]

_objects: list[Any] = []
_numbers: dict[Hashable, str] = {}


class _Unrecordable(HipsrError, NotImplementedError):
    """Dynamo answers a `NotImplementedError` by breaking the graph."""


class _OpArgument(NamedTuple):
    """The place of one of the op's arguments."""

    position: int
    is_float: bool = False  # It travels in a tensor of no dimensions.


class _CallSite(NamedTuple):
    """All that is fixed about a launch."""

    kernel: Any
    call: Callable[[Sequence[Any]], Any]  # Gives the grids, the positional arguments and the keywords.
    choices: list[dict[str, Any]]  # For each grid, the configuration that it goes with.
    order: list[int]  # For each operand, its position among the op's ins, outs and sizes.
    outs: set[str]
    aliases: list[list[int]]  # Operands that share a storage. The last operands are their offsets in bytes.


_sites: dict[str, _CallSite] = {}
# Those that a dispatch mode saw outside any graph, oldest first. A training loop makes them without end.
_passing_sites: collections.deque[str] = collections.deque()
_noted = threading.local()

# What Dynamo interprets


def launch(kernel: Any, grid: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_dynamo_compiling():
        if _has_foreign_tensors((*args, *kwargs.values())):
            return _launch_outside_graph(kernel, grid, args, kwargs)
        return _add_to_graph(*_encode_launch(kernel, grid, args, kwargs))
    if not must_be_op(kernel.__name__, (*args, *kwargs.values())):
        return _launch_outside_graph(kernel, grid, args, kwargs)
    if SHAPES_ONLY.get():
        return None
    _call_op(*_encode_launch(kernel, grid, args, kwargs), may_be_saved=True)
    return None if is_building_graph() else kernel.compile(*args, **kwargs)


def _encode_launch(
    kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[str, Any, Any]:
    name = _name_of(kernel)
    named = {**kernel._defaults, **dict(zip(kernel.arg_names, args)), **kwargs}  # noqa: B905
    completions = _completions(kernel, _count_decorators(name), named)
    grids = [grid({**named, **added}) if callable(grid) else grid for added in completions]
    return name, _encode((grids, args, kwargs)), _encode(completions)


def _completions(kernel: Any, decorators: int, named: dict[str, Any]) -> list[dict[str, Any]]:
    """Each set of keywords that the decorators around a kernel may add."""
    if not decorators:
        return [{}]
    if isinstance(kernel, Heuristics):
        options: list[dict[str, Any]] = [{}]
        for name, heuristic in kernel.values.items():
            options[0][name] = heuristic({**named, **options[0]})
    else:
        options = [config.all_kwargs() for config in kernel.configs]
    return [
        {**added, **more}
        for added in options
        for more in _completions(kernel.fn, decorators - 1, {**named, **added})
    ]


def _has_foreign_tensors(values: Sequence[Any]) -> bool:
    for value in values:
        if isinstance(value, (*_GRAPH_VALUES, np.ndarray)):
            continue
        held = (value.base,) if isinstance(value, TensorDescriptor) else value
        if _has_foreign_tensors(held) if isinstance(held, tuple) else is_tensor(value):
            return True
    return False


def _encode(value: Any) -> Any:
    if value is None or isinstance(value, _GRAPH_VALUES):
        return value
    if isinstance(value, np.ndarray):  # Dynamo traces NumPy as PyTorch.
        return torch.from_numpy(value)
    if isinstance(value, constexpr):
        return [_name_of(constexpr), _encode(value.value)]
    if isinstance(value, TensorDescriptor):
        fields = value.base, value.shape, value.strides, value.block_shape, value.padding
        return [_name_of(TensorDescriptor), *[_encode(field) for field in fields]]
    if isinstance(value, dict):
        return [_name_of(dict), *[_encode(item) for item in value.items()]]
    if isinstance(value, (tuple, list)):
        kind = type(value) if hasattr(value, "_fields") or isinstance(value, list) else tuple
        return [_name_of(kind), *[_encode(item) for item in value]]
    return _name_of(value)


def _name_of(value: Any) -> str:
    if not torch.compiler.is_dynamo_compiling():
        return _register(value)
    comptime(_note_value)
    return _name_of_noted()


# What runs as it is


@torch.compiler.disable
def _launch_outside_graph(kernel: Any, grid: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """After a graph break, Dynamo would otherwise trace the frames of the launch itself."""
    return kernel.run(*args, grid=grid, warmup=False, **kwargs)


def _note_value(context: Any) -> None:
    """Fetches the object itself, under a guard on its identity.

    As an argument of `assume_constant_result` it would not do: PyTorch 2.9 refuses most objects there, and
    later releases pass one that the traced code has made without its attributes.
    """
    tracker = context.get_local("value")._i_will_not_complain_if_bc_breaks_VariableTracker()
    _noted.value = tracker.guard_as_python_constant()


@torch.compiler.assume_constant_result
def _name_of_noted() -> str:
    return _register(_noted.value)


@torch.compiler.assume_constant_result
def _count_decorators(name: str) -> int:
    """Dynamo 2.9 cannot follow `isinstance` on what it takes for Triton's kernel."""
    return len(_layers(_decode(name, ()))) - 1


def _register(value: Any) -> str:
    if (key := constant_key(value)) not in _numbers:
        _numbers[key] = str(len(_objects))
        _objects.append(value)
    getattr(value, "_defaults", None)  # A kernel computes these on first use, and Dynamo cannot follow that.
    return _numbers[key]


def _decode(value: Any, operands: Sequence[Any]) -> Any:
    return _decoder(value)(operands)


def _decoder(value: Any) -> Callable[[Sequence[Any]], Any]:
    """A function from the operands' values to the object. What holds no operand is decoded only once."""
    if isinstance(value, _OpArgument):
        read = operator.itemgetter(value.position)
        return (lambda operands: float(read(operands))) if value.is_float else read
    if not isinstance(value, list):
        decoded = _objects[int(value)] if isinstance(value, str) else value
        return lambda operands: decoded
    kind, parts = _objects[int(value[0])], list(map(_decoder, value[1:]))
    make = kind if kind in (tuple, list, dict) else lambda items: kind(*items)
    if _has_operands(value):
        return lambda operands: make([part(operands) for part in parts])
    whole = make([part(()) for part in parts])
    return lambda operands: whole


def _has_operands(value: Any) -> bool:
    return any(map(_has_operands, value)) if isinstance(value, list) else isinstance(value, _OpArgument)


def _extract_operands(value: Any, operands: list[Any]) -> Any:
    """Move tensors and symbolic numbers to `operands`. A symbolic bool becomes a constant, under a guard."""
    if isinstance(value, list):
        return [_extract_operands(item, operands) for item in value]
    if isinstance(value, torch.Tensor | torch.SymInt | torch.SymFloat):
        operands.append(value)
        return _OpArgument(len(operands) - 1, isinstance(value, torch.SymFloat))
    return bool(value) if isinstance(value, torch.SymBool) else value


def _as_operand(value: Any) -> Any:
    """PyTorch compiles again for each value of a float, unless its only uses are in arithmetic on tensors."""
    if isinstance(value, torch.SymFloat):
        return torch.ones((), dtype=torch.float64, device="cpu") * value
    return value


@torch.compiler.allow_in_graph
def _add_to_graph(name: str, call: list[Any], completions: list[Any]) -> None:
    if not is_building_graph():  # The graph is being run as it was captured.
        kernel, (grids, args, kwargs) = _decode(name, ()), _decode(call, ())
        torch.compiler.disable(_run)(kernel, grids, args, kwargs, _choices(kernel, _decode(completions, ())))
    elif not SHAPES_ONLY.get():
        _call_op(name, call, completions, may_be_saved=torch.compiler.is_exporting())


def _call_op(name: str, call: list[Any], completions: list[Any], may_be_saved: bool) -> None:
    kernel, operands = _decode(name, ()), list[Any]()
    call = _extract_operands(call, operands)
    refuse_transformed(kernel.__name__, [each for each in operands if isinstance(each, torch.Tensor)])
    with_added = operands.copy()
    completions = _extract_operands(completions, with_added)
    examples = [_example(position, value) for position, value in enumerate(with_added)]
    added, (_, args, kwargs) = _decode([_name_of(list), completions, call], examples)
    written = _find_outs(kernel, args, kwargs, added)

    operands = list(map(_as_operand, operands))
    aliases = find_aliases(operands, written.values())
    shared = [position for group in aliases for position in group]
    operands += [byte_offset(operands[position]) for position in shared]
    outs, groups = {*written.values(), *shared}, list[list[int]]([[], [], []])  # Ins, outs, sizes.
    for position, value in enumerate(operands):
        groups[position in outs if isinstance(value, torch.Tensor) else 2].append(position)
    order = np.argsort(np.array([position for group in groups for position in group])).tolist()
    site = (
        f"{kernel.__name__}:{keys.digest(repr((name, call, completions, order, sorted(written), aliases)))}"
    )
    if may_be_saved:
        site = f"{site}:{_THIS_PROCESS}"
    if not is_building_graph():
        site = f"{site}:passing"
        _make_room_for(site)
    _sites[site] = _CallSite(kernel, _decoder(call), _choices(kernel, added), order, set(written), aliases)
    torch.ops.hipsr.launch(site, *([operands[position] for position in group] for group in groups))


def _make_room_for(site: str) -> None:
    if site not in _sites:
        _passing_sites.append(site)
    if len(_passing_sites) > _MAX_PASSING_SITES:
        _sites.pop(_passing_sites.popleft(), None)


def _example(position: int, value: Any) -> Any:
    if isinstance(value, torch.SymInt | torch.SymFloat):
        return value.node.pytype(_UNKNOWN_SIZE if value.node.hint is None else value.node.hint)
    dtype = element_type("a tensor argument", value.dtype)
    gpu = Gpu(value.device.index, 0, vendor()) if value.is_cuda else None
    return Tensor((position + 1) * _EXAMPLE_SPACING, dtype, (1,), (1,), True, gpu, position)


def _layers(kernel: Any) -> list[Any]:
    return [kernel, *_layers(kernel.fn)] if isinstance(kernel, KernelWrapper) else [kernel]


def _find_outs(
    kernel: Any, args: Sequence[Any], kwargs: dict[str, Any], completions: list[dict[str, Any]]
) -> dict[str, int]:
    """The name and the operand of each tensor that some configuration writes."""
    *wrappers, inner = _layers(kernel)
    outs = {name for each in wrappers if isinstance(each, Autotuner) for name in each.reset_to_zero}
    failures = []
    for added in completions:
        try:
            outs.update((compiled := inner.compile(*args, **added | kwargs)).outs)
        except CompileError as error:  # Tuning prunes or skips such a configuration, or else reports it.
            failures.append(error)
        else:
            _refuse_hidden_effects(compiled)
    if len(failures) == len(completions):
        raise failures[0]
    tensors = tensors_among(inner._binder.bind(*args, **completions[0] | kwargs)[0])
    return {name: tensor.owner for name, tensor in tensors.items() if name in outs}


def _refuse_hidden_effects(compiled: CompiledKernel) -> None:
    """A graph would drop or move a launch whose effects its schema does not show."""
    if not is_building_graph():
        return
    if may_take_addresses(compiled):
        raise _Unrecordable(
            f"{compiled.name}() reaches memory through addresses, which a PyTorch graph cannot follow. "
            "Launch it from a hipsr.torch_op that takes those tensors"
        )
    if compiled._artifact.reports and not compiled.outs:
        raise _Unrecordable(f"{compiled.name}() only prints or asserts, so a PyTorch graph would drop it")


def _choices(kernel: Any, completions: list[dict[str, Any]]) -> list[dict[str, Any]]:
    configs = [config for each in _layers(kernel) for config in getattr(each, "configs", ())]
    tuned = {name for config in configs for name in config.all_kwargs()}
    return [{name: added[name] for name in tuned & added.keys()} for added in completions]


def _run(
    kernel: Any, grids: list[Any], args: Sequence[Any], kwargs: dict[str, Any], choices: list[dict[str, Any]]
) -> Any:
    def grid_for(arguments: dict[str, Any]) -> Any:
        for choice, grid in zip(choices, grids, strict=True):
            if choice.items() <= arguments.items():
                return grid
        raise HipsrError(f"in a PyTorch graph, {kernel.__name__}() can use only its listed configurations")

    is_fixed = grids.count(grids[0]) == len(grids)
    return kernel[grids[0] if is_fixed else grid_for](*args, **kwargs)


def _run_site(site: _CallSite, operands: list[Any]) -> Any:
    grids, args, kwargs = site.call(operands)
    return _run(site.kernel, grids, args, kwargs, site.choices)


def _run_rejoined(site: _CallSite, operands: list[Any]) -> Any:
    offsets = iter(operands[len(operands) - sum(map(len, site.aliases)) :])
    with contextlib.ExitStack() as stack:
        for group in site.aliases:
            together = rejoined([operands[position] for position in group], [next(offsets) for _ in group])
            for position, tensor in zip(group, stack.enter_context(together), strict=True):
                operands[position] = tensor
        return _run_site(site, operands)


def _launch_op(name: str, ins: list[torch.Tensor], outs: list[torch.Tensor], sizes: list[int]) -> None:
    if (site := _sites.get(name)) is None:
        raise HipsrError(
            f"this process does not know the launch of {name.partition(':')[0]}() that the graph holds. "
            "A graph runs only in the process that traced it"
        )
    given = [*ins, *outs, *sizes]
    operands = [given[position] for position in site.order]
    token = INSIDE_OP.set(True)
    try:
        compiled = _run_rejoined(site, operands) if site.aliases else _run_site(site, operands)
    finally:
        INSIDE_OP.reset(token)
    if compiled and not site.outs.issuperset(compiled.outs):
        raise HipsrError(
            f"{compiled.name}() now writes {', '.join(compiled.outs)}, more than when PyTorch traced it. "
            "Annotate each parameter that it may write with `hipsr.InOut`"
        )


def _save_if_portable(save: Callable[..., None], key: str, entry: Any, *args: Any, **kwargs: Any) -> None:
    """A process that found the entry would not trace the body of a `triton_op`, and so lack its sites."""
    if _THIS_PROCESS not in f"{entry.aot_forward_graph_str} {entry.aot_backward_graph_str}":
        save(key, entry, *args, **kwargs)


_library = torch.library.Library("hipsr", "FRAGMENT")
_library.define(
    "launch(str site, Tensor[] ins, Tensor(a!)[] outs, SymInt[] sizes) -> ()",
    tags=[torch.Tag.needs_exact_strides],  # The strides among the arguments were read while tracing.
)
_library.impl("launch", _launch_op, "CompositeExplicitAutograd")
_library.impl("launch", torch.library.fallthrough_kernel, "Autograd")  # As outside a graph, it sees nothing.
torch.library.register_fake("hipsr::launch", lambda *_: None, lib=_library)
preserve_storage_offsets()
when_imported(
    "torch._functorch._aot_autograd.autograd_cache",
    lambda module: wrap(module.AOTAutogradCache, "save", _save_if_portable),
)
