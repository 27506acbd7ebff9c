"""Traces one call, and runs what comes of it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl.frontend.tracing.call import CallRecorder, Memory, Slot, deliver_results, map_leaves
from hipsr_dsl.frontend.tracing.graph import Graph
from hipsr_dsl.jit import arrays
from hipsr_dsl.jit.programs import Sized
from hipsr_dsl.jit.purity import is_constant
from hipsr_dsl.runtime.tensors import is_torch_tensor


class Trace(NamedTuple):
    graph: Graph
    recorder: CallRecorder
    given: int  # How many of the inputs are arguments. They come first.
    template: Any  # What the function returned, with a `Slot` for each array.
    written: dict[int, int]  # The result that each input that was written ends up holding.

    @property
    def inputs(self) -> list[Any]:
        return [each.array if type(each) is Memory else each for each in self.recorder.inputs]


def leaves_of(tree: Any) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(lambda _, leaf: leaves.append(leaf), tree)
    return leaves


def run_trace(
    function: Callable[..., Any],
    names: Sequence[str],
    args: Sequence[Any],
    kwargs: dict[str, Any],
    *,
    takes_out: bool,
    specialises: bool,
) -> Trace:
    """`names` are those of `args`. Unless the function `takes_out`, its results are written to `out=`."""
    on_gpu = next(
        (leaf for leaf in leaves_of((args, kwargs)) if is_torch_tensor(leaf) and leaf.is_cuda), None
    )

    def describe_captured(name: str, value: Any) -> Memory | None:
        is_stranded = on_gpu is not None and isinstance(value, np.ndarray)
        return arrays.describe(name, arrays.as_torch(value).to(on_gpu.device) if is_stranded else value)  # type: ignore[union-attr]

    def receive(name: str, leaf: Any) -> Any:
        memory = arrays.describe(name, leaf)
        return leaf if memory is None else recorder.receive(name, memory)

    recorder = CallRecorder(describe_captured, specialises)
    received = [map_leaves(receive, each, name) for name, each in zip(names, args, strict=True)]
    keywords = {name: map_leaves(receive, each, name) for name, each in kwargs.items()}
    out = None if takes_out else keywords.pop("out", None)
    given, before = len(recorder.inputs), leaves_of((received, keywords))
    try:
        returned = function(*received, **keywords)
        template = recorder.slots_for(returned if out is None else deliver_results(returned, out))
        written = {position: recorder.result(array._value) for position, array in recorder.written.items()}
    finally:
        graph = recorder.finish(tuple(recorder.results))
    if [*map(id, before)] != [*map(id, leaves_of((received, keywords)))]:
        raise ValueError(
            "a traced function cannot change a list or a dict that it is given; return a new one"
        )
    return Trace(graph, recorder, given, template, written)


class Call:
    """Runs a trace on any arguments of the same shapes and strides. It holds none of its own."""

    def __init__(self, trace: Trace, sized: Sized) -> None:
        inputs: Sequence[Any] = trace.recorder.inputs
        self.sized, self.template, self.written = sized, trace.template, trace.written
        self.names = trace.recorder.names[: trace.given]
        self.numbers = [each for each in inputs[trace.given :] if type(each) is not Memory]
        overlapping = [at for at in trace.written if _meets_another(inputs, at)]
        self.direct = [
            at
            for at in trace.written
            if inputs[at].layout.contiguous and at not in sized.read and at not in overlapping
        ]
        self.is_repeatable = (
            len(self.numbers) == len(inputs) - trace.given
            and not overlapping
            and all(type(leaf) is Slot or is_constant(leaf) for leaf in leaves_of(trace.template))
        )
        self.is_simple = type(trace.template) is Slot and not trace.template.is_input and not trace.written

    def can_repeat(self, given: list[Any]) -> bool:
        """What a write does to other arguments was settled for ones that share no memory."""
        memories = [*map(arrays.describe, self.names, given)]
        return not any(_meets_another(memories, at) for at in self.written)

    def run(self, inputs: list[Any]) -> Any:
        sized = self.sized
        outputs = sized.allocate()
        if self.is_simple:
            sized.run(inputs, outputs)
            return _as_returned(outputs[0])
        for at in self.written:
            if isinstance(inputs[at], np.ndarray) and not inputs[at].flags.writeable:
                raise ValueError(f"`{self.names[at]}` is read-only, and the traced function writes to it")
        for at in self.direct:
            outputs[self.written[at]] = inputs[at]
        sized.run(inputs, outputs)
        for at, result in self.written.items():
            if at not in self.direct:
                arrays.assign(inputs[at], outputs[result])

        def fill(_: str, leaf: Any) -> Any:
            if type(leaf) is not Slot:
                return leaf
            return inputs[leaf.position] if leaf.is_input else _as_returned(outputs[leaf.position])

        return map_leaves(fill, self.template)


def _as_returned(array: Any) -> Any:
    return array[()] if type(array) is np.ndarray and not array.shape else array


def _meets_another(inputs: Sequence[Any], position: int) -> bool:
    own = inputs[position]
    return any(type(each) is Memory and each is not own and own.meets(each) for each in inputs)
