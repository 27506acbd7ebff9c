"""Collects the nodes of one call, with the values of its inputs and the user's line for each node."""

from __future__ import annotations

import gc
import math
import threading
import weakref
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.tracing.errors import TooLong, error
from hipsr_dsl.tracing.frames import CallSite, user_site
from hipsr_dsl.tracing.graph import Graph, Node
from hipsr_dsl.tracing.numpy.affine import Unroll, largest
from hipsr_dsl.tracing.pytorch import as_numpy

MAX_NODES = 20_000
LARGE_BYTES = 1 << 31


class Recording(NamedTuple):
    """A graph, with its inputs' names and values, and the site of each node."""

    graph: Graph
    names: Sequence[str]
    inputs: Sequence[Any]
    sites: Sequence[CallSite]


class Recorder:
    """If it `specialises`, the last size of an array of two or more axes is compiled in."""

    def __init__(self, specialises: bool = True) -> None:
        self.specialises = specialises
        self.names: list[str] = []
        self.positions: dict[Node, int] = {}
        self.nodes: list[Node] = []
        self.sites: list[CallSite] = []
        self.inputs: list[Any] = []  # What each `input` or `scalar` node stands for in this call.
        self.is_large = False
        self.is_open = True
        self.loops: list[Any] = []  # The bodies that are being recorded, the innermost last.
        self.epoch = 0  # How many have been begun. It tells the arrays that a body made from those it found.
        self.unroll: Unroll | None = None  # It stands, even if a library swallows it.
        self.numbers: weakref.WeakValueDictionary[int, Any] = (
            weakref.WeakValueDictionary()
        )  # Traced ones, by id.
        self.shaped: list[Any] = []  # The arguments' values, which new arrays may take their sizes from.

        self.lock = threading.RLock()  # The function may hand its arrays to threads.
        self.entry: FrameType | None = None  # The frame that calls the function, while it does.
        self.site = user_site()  # Of the operation in progress.
        self.added: list[tuple[Node, tuple[int, ...], int]] = []  # Its nodes, with shapes and positions.
        self.computed: list[Any] = []  # Its arithmetic, for `checks` to look over.
        self.required: list[Any] = []  # And the checks that it always needs.
        self.where: Any = None  # The elements that NumPy would do it for, if not all.
        self.checks: Any = None  # The tests for errors that depend on values, once there are any.
        self.evaluate: Callable[[Any], Any] | None = None  # Gives the real array for a value, at once.
        self.has_evaluated = False
        self.has_used_sizes = False  # Other than through the graph, so that others might give another.
        self.proxies: dict[Any, weakref.ref[Any]] = {}  # For each array that has had one.
        self.identities: dict[Any, int] = {}  # For each argument, the id of the real array.
        self.refusal: HipsrError | None = None  # It stands, even if the function catches it.
        self.refused: Sequence[Any] = ()
        self.device: Any = None  # Of the tensors among the arguments.
        self.may_retry = False  # Whether the function may be run again, so that it must leave no mark yet.
        self.as_numpy = False  # Whether the function sees NumPy's arrays for them.
        self.has_tensors = self.requires_grad = False
        self.has_byte_masks = False  # Whether PyTorch would have made bytes of a ufunc's bools.
        self.has_shown_dtype = False  # Whether the function has been given a dtype of PyTorch's.
        self.numpy_only: list[CallSite] = []  # Where PyTorch would have raised, and NumPy would not.
        self.ambiguous: list[CallSite] = []  # Where PyTorch's meaning was taken, and NumPy has another.

    def capture(self, value: Any) -> Any:
        """The traced form of an array that the function did not get as an argument."""
        raise error(f"a traced value cannot be combined with a {type(value).__name__}")

    def constant(self, array: Any) -> Any:
        """The traced form of a new array that is the same in every call."""
        return self.capture(array)

    def own(self, array: Any) -> Any:
        """The traced form of a new array, made for this call alone, whose memory a result may take."""
        return self.capture(array)

    def now(self, value: Any, what: str) -> np.ndarray:
        """Its elements, which `what` cannot be recorded without."""
        if self.evaluate is None:
            raise self.refuse(error(f"{what} needs values, so it cannot be compiled ahead of a call"))
        found = self.evaluate(value)
        return found if isinstance(found, np.ndarray) else as_numpy(found)

    def retry(self, unroll: Unroll) -> Unroll:
        self.unroll = self.unroll or unroll
        return unroll

    def write(self, array: Any, new: Any) -> None:
        array.rebind(new)

    def are_aliases(self, first: Any, second: Any) -> bool:
        """Whether the real memory behind two operands, traced or not, may overlap."""
        return False

    def refuse(self, refusal: HipsrError, arrays: Sequence[Any] = ()) -> HipsrError:
        """`arrays` are those that it is about."""
        if self.refusal is None:
            self.refusal, self.refused = refusal, arrays
        return refusal

    def require_open(self) -> None:
        if not self.is_open:
            raise error("a traced value is used after its call has returned", "Return it instead.")
        if self.refusal:
            raise self.refusal

    def alive(self) -> list[Any]:
        """The arrays whose proxies something still holds."""
        return [array for array, proxy in self.proxies.items() if proxy() is not None]

    def collect_garbage(self, wanted: set[Any]) -> None:
        """Until only the `wanted` are alive. The others may be held by a cycle that is garbage."""
        for generation in range(3):
            if not wanted.issuperset(self.alive()):
                gc.collect(generation)

    def add_input(self, name: str, source: Any) -> int:
        is_taken = name == "number" or name in self.names
        self.names.append(f"{name}.{len(self.names)}" if is_taken else name)
        self.inputs.append(source)
        return len(self.inputs) - 1

    def add(self, node: Node, shape: tuple[int, ...]) -> int:
        self.is_large |= math.prod(largest(shape)) * node.dtype.itemsize >= LARGE_BYTES
        position = self.positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            if position >= MAX_NODES:
                del self.positions[node]
                raise error(
                    f"the function has over {MAX_NODES:,} operations", "Trace one step of its loop.", TooLong
                )
            self.nodes.append(node)
            self.sites.append(self.site)
        self.added.append((node, shape, position))
        return position

    def forget(self, first: int) -> None:
        """Reuse none of the nodes from that one on, as they are in a loop that has ended."""
        for node in self.nodes[first:]:
            self.positions.pop(node, None)

    def discard(self, first: int) -> None:
        """Remove the nodes from that one on."""
        self.forget(first)
        inputs = len(self.inputs) - sum(node.op in ("input", "scalar") for node in self.nodes[first:])
        del self.nodes[first:], self.sites[first:], self.inputs[inputs:], self.names[inputs:]

    def graph(self, results: tuple[int, ...], donated: tuple[tuple[int, int], ...] = ()) -> Graph:
        return Graph(tuple(self.nodes), results, self.is_large, donated, bool(self.checks))
