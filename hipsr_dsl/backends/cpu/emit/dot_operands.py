"""Where a micro-kernel finds its operands."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame, held_as
from hipsr_dsl.backends.cpu.emit.unpacked import whereabouts_of
from hipsr_dsl.backends.cpu.storage import stride
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import Element, beneath_views


@contextlib.contextmanager
def each_iteration(frame: Frame, iterations: llvm.Value) -> Iterator[Frame]:
    """A loop over the slots of a batch, which ends with the current ones."""
    code = frame.code
    with code.count(code.sub(llvm.i64(1), iterations), 1) as age:
        yield dataclasses.replace(frame, slots={x: code.add(slot, age) for x, slot in frame.slots.items()})


class Operand(NamedTuple):
    """A matrix in scratch, or one panel of it."""

    start: llvm.Value
    element: str
    row_stride: llvm.Value
    column_stride: llvm.Value

    @classmethod
    def at(cls, frame: Frame, operand: Element, corner: list[llvm.Value]) -> Operand:
        code, (tile, point) = frame.code, beneath_views(operand)
        if tile in frame.whereabouts:
            start, row_stride = whereabouts_of(frame, tile)
            return cls(start, held_as(tile), row_stride, llvm.i64(1)).moved(code, *corner)
        start = frame.address(tile, Evaluator(frame, dict(enumerate(corner))).indices(point))
        steps = {each.axis: stride(tile, axis) for axis, each in enumerate(point)}
        row_stride, column_stride = (llvm.i64(steps.get(len(corner) - back, 0)) for back in (2, 1))
        # Seeing through to the outer loops, LLVM would spend most of its time on these addresses.
        return cls(code.hidden(start), held_as(tile), row_stride, column_stride)

    def moved(self, code: llvm.Function, rows: llvm.Value | int, columns: llvm.Value | int) -> Operand:
        start = code.offset(self.start, self.element, code.mul(self.row_stride, rows))
        return self._replace(start=code.offset(start, self.element, code.mul(self.column_stride, columns)))

    def load(self, code: llvm.Function, row: llvm.Value | int, column: int, lanes: int) -> llvm.Value:
        return code.load(llvm.vector_of(self.element, lanes), self.moved(code, row, column).start)
