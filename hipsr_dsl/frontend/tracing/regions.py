"""Traces the functions of a sparse operation. Each takes single values, and they share one graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl.frontend.tracing import functions, value  # noqa: F401  # It fills `IMPLEMENTATIONS`.
from hipsr_dsl.frontend.tracing.array import TracedArray
from hipsr_dsl.frontend.tracing.graph import Graph, Layout
from hipsr_dsl.frontend.tracing.recorder import Place, Recorder, error
from hipsr_dsl.frontend.tracing.ufuncs import Operand, result_type
from hipsr_dsl.frontend.tracing.value import Value


class SetOperation(NamedTuple):
    """The graph's inputs are the operands, and it has a result for each of the non-empty `regions`."""

    op: str
    graph: Graph
    regions: tuple[str, ...]
    dtype: np.dtype


class TracedRegions(NamedTuple):
    operation: SetOperation
    numbers: list[Any]  # Those that are passed at run time.
    places: list[Place]


def trace_regions(
    op: str,
    operands: Sequence[np.dtype],
    regions: Mapping[str, tuple[Callable[..., Any] | None, Sequence[int]]],
    dtype: np.dtype | None = None,
) -> TracedRegions:
    """Each region is a function, with the operands that it takes. `dtype` sets that of the result."""
    recorder = Recorder()
    inputs = [
        value.new_input(recorder, f"operand{at}", None, each, (), Layout())
        for at, each in enumerate(operands)
    ]
    results: dict[str, Operand] = {}
    try:
        for name, (function, taken) in regions.items():
            if function is None:
                continue
            if not callable(function):
                raise TypeError(f"`{name}` must be a function of the values, not {function!r}")
            results[name] = _checked(
                name, without_branches(function)(*(TracedArray(inputs[at]) for at in taken)), recorder
            )
        if dtype is None:
            dtype = _storable(result_type([*results.values()] or [*inputs]))
        converted = [
            value.convert(each, dtype)
            if isinstance(each, Value)
            else value.number(recorder, each, dtype, is_constant=False)
            for each in results.values()
        ]
        for node in recorder.nodes:
            if node.shape or node.op not in ("input", "scalar", "constant", "map"):
                raise error(
                    "the functions of a sparse operation compute on single values, and make no arrays"
                )
    finally:
        recorder.is_open = False
    graph = recorder.finish(tuple(each.position for each in converted))
    return TracedRegions(
        SetOperation(op, graph, tuple(results), dtype), recorder.inputs[len(inputs) :], recorder.places
    )


def without_branches(function: Callable[..., Any]) -> Callable[..., Any]:
    return np.maximum if function is max else np.minimum if function is min else function


def _checked(name: str, result: Any, recorder: Recorder) -> Operand:
    if type(result) is TracedArray and result.value.recorder is recorder:
        return result.value
    if isinstance(result, bool):
        return np.bool_(result)
    if isinstance(result, int | float | np.number | np.bool_):
        return result
    raise TypeError(f"`{name}` must give one number, not {result!r}; leave it out to store nothing there")


def _storable(dtype: np.dtype) -> np.dtype:
    """SciPy has no floats narrower than 32 bits."""
    return dtype if dtype.kind in "biu" or dtype.itemsize >= 4 else np.dtype(np.float32)
