"""One traced call: its arguments on the way in, what it wrote to them, and its results on the way out."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl.frontend.tracing import functions, value  # noqa: F401  # It fills `IMPLEMENTATIONS`.
from hipsr_dsl.frontend.tracing.array import TracedArray
from hipsr_dsl.frontend.tracing.graph import Layout
from hipsr_dsl.frontend.tracing.recorder import LARGE_BYTES, Recorder, error
from hipsr_dsl.frontend.tracing.ufuncs import deliver
from hipsr_dsl.frontend.tracing.value import Value

_COPIED_BYTES = 1 << 16  # A small array is taken as it is now, as the function may go on to change it.


class Memory(NamedTuple):
    """An array that is an input."""

    array: Any
    dtype: np.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # In elements.
    extent: tuple[int, int]  # Its first byte, and the one after its last.

    @property
    def layout(self) -> Layout:
        longer = [axis for axis, size in enumerate(self.shape) if size > 1]
        step = 1
        for axis in reversed(longer if all(self.shape) else []):
            if self.strides[axis] != step:
                return Layout(False, max((axis for axis in longer if self.strides[axis] == 1), default=None))
            step *= self.shape[axis]
        return Layout()

    def meets(self, other: Memory) -> bool:
        if max(self.extent[0], other.extent[0]) >= min(self.extent[1], other.extent[1]):
            return False
        if not (isinstance(self.array, np.ndarray) and isinstance(other.array, np.ndarray)):
            return True
        try:
            return bool(np.shares_memory(self.array, other.array, max_work=10_000))  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True


class Slot(NamedTuple):
    """Stands for an array in what the function returned."""

    is_input: bool
    position: int  # Among the inputs, or the graph's results.


class CallRecorder(Recorder):
    """`describe(name, value)` gives the memory of an array, and `None` for anything else."""

    def __init__(self, describe: Callable[[str, Any], Memory | None], specialises: bool) -> None:
        super().__init__(specialises)
        self.describe = describe
        self.arrays: dict[int, tuple[TracedArray, int]] = {}  # By id: an input, and its position.
        self.captured: dict[int, tuple[TracedArray, Any]] = {}  # By id, with the object that has that id.
        self.written: dict[int, TracedArray] = {}  # By position.
        self.stale: dict[int, int] = {}  # The inputs that a write to another has changed.
        self.results: list[int] = []

    def receive(self, name: str, memory: Memory) -> TracedArray:
        self.is_large |= memory.extent[1] - memory.extent[0] >= LARGE_BYTES
        array = TracedArray(value.new_input(self, name, memory, memory.dtype, memory.shape, memory.layout))
        self.arrays[id(array)] = array, len(self.inputs) - 1
        return array

    def capture(self, given: Any) -> TracedArray:
        if id(given) in self.captured:
            return self.captured[id(given)][0]
        source = np.asarray(given) if isinstance(given, list | tuple) else given
        if (memory := self.describe("captured", source)) is None:
            return super().capture(given)
        for position in self.written:
            if memory.meets(self.inputs[position]):
                raise self._stale_error("an array from outside the function", position)
        if isinstance(source, np.ndarray) and source.nbytes <= _COPIED_BYTES:
            return self.receive("captured", self.describe("captured", source.copy()))  # type: ignore[arg-type]
        self.captured[id(given)] = self.receive("captured", memory), given
        return self.captured[id(given)][0]

    def is_array(self, array: TracedArray) -> bool:
        return bool(array.shape) or id(array) in self.arrays

    def check_read(self, array: TracedArray) -> None:
        if self.stale and id(array) in self.arrays and (position := self.arrays[id(array)][1]) in self.stale:
            raise self._stale_error(f"`{self.names[position]}`", self.stale[position])

    def _stale_error(self, subject: str, written: int) -> Exception:
        cause = f"{subject} shares memory with `{self.names[written]}`, which has been written"
        return error(cause, "Pass a copy, or read it before the write.")

    def note_write(self, array: TracedArray, new: Value) -> None:
        if id(array) not in self.arrays:
            return
        self.check_read(array)
        position = self.arrays[id(array)][1]
        memory = self.inputs[position]
        for other, at in self.arrays.values():
            if at != position and self.inputs[at].array is memory.array:
                other._value = new
                self.written.pop(at, None)
            elif at != position and self.inputs[at].meets(memory):
                self.stale[at] = position
        self.written[position] = array

    def result(self, stored: Value) -> int:
        """Each result has memory of its own, so a value that has some already is copied."""
        while stored.node.op in ("input", "scalar", "constant") or stored.position in self.results:
            stored = value.copy(stored)
        self.results.append(stored.position)
        return len(self.results) - 1

    def slots_for(self, returned: Any) -> Any:
        slots: dict[int, Slot] = {key: Slot(True, position) for key, (_, position) in self.arrays.items()}

        def slot_for(_: str, leaf: Any) -> Any:
            if type(leaf) is not TracedArray:
                return leaf
            if leaf._value.recorder is not self:
                raise error("a traced value from another call is returned", "Pass it as an argument.")
            if id(leaf) not in slots:
                slots[id(leaf)] = Slot(False, self.result(leaf.value))
            return slots[id(leaf)]

        return map_leaves(slot_for, returned)


def map_leaves(function: Callable[[str, Any], Any], tree: Any, path: str = "") -> Any:
    """`tree`, with `function(path, leaf)` in place of whatever is no tuple, list or dict."""
    kind = type(tree)
    if kind is dict:
        return {key: map_leaves(function, item, f"{path}.{key}") for key, item in tree.items()}
    if kind in (tuple, list) or isinstance(tree, tuple) and hasattr(kind, "_make") and kind is not Slot:
        items = [map_leaves(function, item, f"{path}.{position}") for position, item in enumerate(tree)]
        return getattr(kind, "_make", kind)(items)
    return function(path, tree)


def deliver_results(returned: Any, out: Any) -> Any:
    """Write a function's results to the `out=` of its call, as a ufunc would."""
    results, destinations = (each if isinstance(each, tuple | list) else (each,) for each in (returned, out))
    if len(results) != len(destinations) or any(
        type(each) is not TracedArray for each in (*results, *destinations)
    ):
        raise TypeError(
            f"out= must have an array for each array that the function returns, which is {len(results)}"
        )
    delivered = tuple(map(deliver, [each.value for each in results], destinations))
    return delivered if results is returned else delivered[0]
