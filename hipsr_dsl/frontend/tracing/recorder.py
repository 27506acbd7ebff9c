"""Collects the nodes of one call, with the values of its inputs and the user's line for each node."""

from __future__ import annotations

import itertools
import math
import sys
from types import CodeType, FrameType
from typing import Any

from hipsr_dsl.errors import CompileError, SourceLocation
from hipsr_dsl.frontend.tracing.graph import Graph, Node

MAX_NODES = 20_000
LARGE_BYTES = 1 << 31

Place = tuple[CodeType, int]  # A function, and the offset of one of its instructions.


class ShapeError(CompileError, ValueError):
    """Shapes do not fit together. NumPy raises a `ValueError` for that."""

    __module__ = "hipsr_dsl"


def user_frame() -> FrameType:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("hipsr_dsl.", "numpy.")):
        frame = frame.f_back
    return frame


def to_source_location(place: Place) -> SourceLocation:
    code, offset = place
    line, last_line, column, end = next(itertools.islice(code.co_positions(), offset // 2, None))
    span = (column or 0, end or 0) if line == last_line else ()
    return SourceLocation(code.co_filename, line or code.co_firstlineno, code.co_name, *span)


def error(cause: str, fix: str = "", kind: type[CompileError] = CompileError) -> CompileError:
    """An error at the user's current line."""
    frame = user_frame()
    return kind(cause, fix, [to_source_location((frame.f_code, frame.f_lasti))])


def unsupported(what: str, fix: str = "Call it outside the traced function.") -> CompileError:
    return error(f"{what} cannot be traced", fix)


class Recorder:
    """If it `specialises`, the last size of an array of two or more axes is compiled in."""

    def __init__(self, specialises: bool = True) -> None:
        self.specialises = specialises
        self.names: list[str] = []
        self.positions: dict[Node, int] = {}
        self.nodes: list[Node] = []
        self.places: list[Place] = []
        self.inputs: list[Any] = []  # What each `input` or `scalar` node stands for in this call.
        self.is_large = False
        self.is_open = True

    def capture(self, value: Any) -> Any:
        """The traced form of an array that the function did not get as an argument."""
        raise error(f"a traced value cannot be combined with a {type(value).__name__}")

    def is_array(self, array: Any) -> bool:
        """Whether NumPy would have an array here, and not a scalar."""
        return bool(array.shape)

    def check_read(self, array: Any) -> None:
        """Raises if a write to another array has changed this one."""

    def note_write(self, array: Any, new: Any) -> None:
        """Called just before `array` takes a new value."""

    def add_input(self, name: str, source: Any) -> int:
        self.names.append(f"{name}.{len(self.names)}" if name in self.names else name)
        self.inputs.append(source)
        return len(self.inputs) - 1

    def add(self, node: Node, shape: tuple[int, ...]) -> int:
        if not self.is_open:
            raise error(
                "a traced value is used after the call that made it has returned", "Return it instead."
            )
        self.is_large |= math.prod(shape) * node.dtype.itemsize >= LARGE_BYTES
        position = self.positions.setdefault(node, len(self.nodes))
        if position == len(self.nodes):
            if position >= MAX_NODES:
                raise error(
                    f"the function has more than {MAX_NODES:,} operations", "Trace one step of its loop."
                )
            frame = user_frame()
            self.nodes.append(node)
            self.places.append((frame.f_code, frame.f_lasti))
        return position

    def finish(self, results: tuple[int, ...]) -> Graph:
        self.is_open = False
        return Graph(tuple(self.nodes), results, self.is_large)
