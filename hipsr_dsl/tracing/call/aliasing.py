"""Orders a trace's reads and writes of real memory with those that NumPy itself makes during the call.

Reads and writes wait for the end of the call, so that they fuse. That would go wrong where the same memory
is used under another name meanwhile. So memory that may change is copied where it is read, and memory that
has an alias is written at once.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any

import numpy as np

from hipsr_dsl.tracing.call.memory import Memory, assign, describe, is_aliased
from hipsr_dsl.tracing.errors import TraceValueError, error, unsupported
from hipsr_dsl.tracing.graph import Graph, Node, backward_slice
from hipsr_dsl.tracing.numpy import prims
from hipsr_dsl.tracing.numpy.affine import Unroll
from hipsr_dsl.tracing.numpy.array import TracedArray
from hipsr_dsl.tracing.numpy.prims import Value
from hipsr_dsl.tracing.numpy.recorder import LARGE_BYTES, Recorder, Recording
from hipsr_dsl.tracing.python import effects
from hipsr_dsl.tracing.python.reachability import Reachable
from hipsr_dsl.tracing.pytorch import as_torch, is_tensor_class


class CallRecorder(Recorder):
    """With `as_numpy`, the function sees NumPy's arrays for the tensors that it is given."""

    def __init__(self, specialises: bool, as_numpy: bool, device: Any) -> None:
        super().__init__(specialises)
        self.as_numpy, self.device = as_numpy, device
        self.reachable: Reachable
        self.may_write: bool | None = None  # Whether the function may write to any array, once that is asked.
        self.arguments: list[Memory] = []  # They are the first inputs.
        self.given: dict[TracedArray, int] = {}  # The position of each.
        self.written: dict[int, Value] = {}  # By position: what the end of the call will write.
        self.captured: dict[int, tuple[weakref.ref[Any], Memory, Value]] = {}  # By id: what was last read.
        self.outside: weakref.WeakKeyDictionary[TracedArray, Memory] = weakref.WeakKeyDictionary()
        self.constants: set[int] = set()  # The inputs that are the same in every call of a pure function.
        self.owned: list[Value] = []  # Inputs that nothing else holds.
        self.results: list[int] = []

    def receive(self, name: str, memory: Memory) -> TracedArray:
        kind = np.ndarray if self.as_numpy and is_tensor_class(type(memory.array)) else type(memory.array)
        is_swapped = memory.is_foreign and not memory.array.dtype.isnative
        array = TracedArray(self._new_input(name, memory), kind, memory.strides, is_swapped)
        self.given[array], self.identities[array] = len(self.arguments), id(memory.array)
        self.arguments.append(memory)
        self.shaped.append(array.value)
        return array

    def begin(self, reachable: Reachable) -> None:
        """Call once the arguments are received."""
        self.reachable = reachable
        if (reachable.arrays or reachable.is_partial) and self._may_write():
            for array, position in self.given.items():
                if reachable.is_partial or self.arguments[position].overlaps_any(reachable.arrays):
                    self._mark_aliased(array)

    def capture(self, given: Any) -> TracedArray:
        source = np.asarray(given) if isinstance(given, list | tuple) else given
        if source is not given and source.dtype == object and TracedArray in map(type, source.flat):
            raise unsupported("a list of traced values as an operand", "Join them with np.stack.")
        memory = self._on_device(source)
        if memory is None:
            return super().capture(given)
        for position in self.written:
            if memory.overlaps(self.arguments[position]):
                cause = f"this array shares memory with `{self.names[position]}`, which has been written"
                raise error(cause, "Pass it as an argument, or read it before the write.")
        value = self._read("captured", source, memory)
        self.constants.add(value.node.detail[0])
        self.outside[array := TracedArray(value, type(source), memory.strides)] = memory
        return array

    def constant(self, array: np.ndarray) -> TracedArray:
        memory = self._on_device(array)
        assert memory
        self.constants.add(len(self.inputs))
        return TracedArray(self._new_input("constant", memory), np.ndarray, memory.strides)

    def own(self, array: np.ndarray) -> TracedArray:
        memory = self._on_device(array)
        assert memory
        value = self._new_input("computed", memory)
        self.owned += [value] * (memory.can_be_overwritten and self.device is None)
        return TracedArray(value, np.ndarray, memory.strides)

    def discard(self, first: int) -> None:
        super().discard(first)
        self.constants = {each for each in self.constants if each < len(self.inputs)}
        self.captured = {key: each for key, each in self.captured.items() if each[2].position < first}

    def _on_device(self, source: Any) -> Memory | None:
        memory = describe("captured", source)
        if (
            memory
            and self.device is not None
            and self.device.type != "cpu"
            and isinstance(source, np.ndarray)
        ):
            return describe("captured", as_torch(np.array(source)).to(self.device))
        return memory

    def write(self, array: TracedArray, new: Value) -> None:
        if (position := self.given.get(array)) is None:
            array.rebind(new)
            return
        memory = self.arguments[position]
        if not memory.is_writable:
            cause = f"`{self.names[position]}` is read-only, and the traced function writes to it"
            raise error(cause, kind=TraceValueError)
        aliases = [
            each for each, at in self.given.items() if at != position and self.arguments[at].overlaps(memory)
        ]
        if self.evaluate is None or not (aliases or array.reload):
            array.rebind(new)
            self.written[position] = new
            return
        if self.may_retry:
            raise self.retry(Unroll(None, "", is_final=True))
        result = self.evaluate(new)
        for each in (array, *aliases):
            self._mark_aliased(each)
        assign(memory.array, result)

    def are_aliases(self, first: Any, second: Any) -> bool:
        one, other = self._memory_behind(first), self._memory_behind(second)
        return one is not None and other is not None and one.overlaps(other)

    def _memory_behind(self, operand: Any) -> Memory | None:
        if type(operand) is not TracedArray:
            return describe("captured", operand)
        position = self.given.get(operand.root)
        return self.outside.get(operand.root) if position is None else self.arguments[position]

    def _may_write(self) -> bool:
        if self.may_write is None:
            self.may_write = effects.may_write(self.reachable)
        return self.may_write

    def _new_input(self, name: str, memory: Memory) -> Value:
        self.has_tensors |= not isinstance(memory.array, np.ndarray)
        self.requires_grad |= getattr(memory.array, "requires_grad", False)
        self.is_large |= memory.high - memory.low >= LARGE_BYTES
        return prims.new_input(self, name, memory, memory.dtype, memory.shape, memory.contiguity)

    def _read(self, name: str, source: Any, memory: Memory) -> Value:
        """What `memory` holds now. It is that of `source`, or a copy on the device."""
        known, last, found = self.captured.get(id(source), (lambda: None, memory, None))
        is_constant = memory.is_frozen or not self._may_write()
        if found and known() is source and (is_constant or last.has_same_bits(memory)):
            return found
        memory = memory if is_constant else memory.snapshot()
        self.captured[id(source)] = weakref.ref(source), memory, (found := self._new_input(name, memory))
        return found

    def _mark_aliased(self, argument: TracedArray) -> None:
        """Leave earlier reads a copy, and have later ones look again."""
        if argument.reload:
            return
        position, first = self.given[argument], argument.value
        name, memory = self.names[position], self.arguments[position]
        self.inputs[position] = copy = memory.snapshot()
        self.nodes[first.position] = first.node._replace(detail=(position, copy.contiguity))
        self.captured[id(memory.array)] = weakref.ref(memory.array), copy, first
        argument.reload = functools.partial(self._read, name, memory.array, memory)

    def add_result(self, stored: Value) -> int:
        """Each result has memory of its own, so a value that has some already is copied."""
        while stored.node.op in ("input", "scalar", "constant") or stored.position in self.results:
            stored = prims.copy(stored)
        self.results.append(stored.position)
        return len(self.results) - 1

    def donations(self, written: dict[int, int]) -> tuple[tuple[int, int], ...]:
        """The arguments that launches may overwrite, as no alias needs what they held."""
        free = [at for at in written if self.arguments[at].can_be_overwritten]
        pairs = [(written[at], self.shaped[at].position) for at in free if not is_aliased(self.inputs, at)]
        copies = {self.nodes[each]: result for result, each in enumerate(self.results)}
        for each in self.owned:
            loops = (tuple(range(len(each.shape))),)
            result = copies.get(Node("map", each.dtype, each.static, (each.position,), loops, ("copy", ())))
            pairs += [] if result is None or result in written.values() else [(result, each.position)]
        return tuple(pairs)

    def recording_of(self, wanted: Value) -> Recording:
        """Only what one value needs, so that each turn of a loop gives the same graph."""
        needed = backward_slice(self.nodes, prims.copy(wanted).position)
        renumbered = {old: new for new, old in enumerate(needed)}
        nodes: list[Node] = []
        inputs: list[Any] = []
        for node in map(self.nodes.__getitem__, renumbered):
            if node.op in ("input", "scalar"):
                inputs.append(self.inputs[node.detail[0]])
                node = node._replace(detail=(len(inputs) - 1, node.detail[1]))
            nodes.append(node._replace(operands=tuple(map(renumbered.__getitem__, node.operands))))
        names, sites = [f"input.{at}" for at in range(len(inputs))], [self.sites[at] for at in renumbered]
        return Recording(Graph(tuple(nodes), (len(nodes) - 1,), self.is_large), names, inputs, sites)

    def release(self) -> None:
        """Let go of all real memory. The recorder is in cycles with its arrays, so it lingers."""
        for array in self.given:
            array.reload = None
        self.inputs, self.arguments, self.captured, self.evaluate = [], [], {}, None
        self.outside.clear()
        vars(self).pop("reachable", None)
