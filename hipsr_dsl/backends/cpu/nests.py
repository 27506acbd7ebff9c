"""Writes the loops of a fused nest."""

from __future__ import annotations

import math

from hipsr_dsl.backends.cpu import memory
from hipsr_dsl.backends.cpu.evaluating import Evaluator
from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.cpu.fusing import Nest
from hipsr_dsl.backends.cpu.points import inputs, reach, whole
from hipsr_dsl.backends.cpu.reductions import RowReduction, reduce_across_rows
from hipsr_dsl.backends.cpu.rows import Row
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.ir.program import Op

_UNROLL = 4  # Independent vectors in flight, and so accumulators for each reduction.
_LONGEST_UNROLLED_BODY = 60


def emit_nest(frame: Frame, nest: Nest) -> None:
    if nest.is_atomic:
        _emit_atomic(frame, nest)
        return
    narrow, wide = _choose_lanes(frame, nest)
    with frame.loops(nest.shape, (axis for axis in range(len(nest.shape)) if axis != nest.axis)) as counters:
        _RowLoops(Row(frame, nest, counters), narrow, wide).emit()


def _choose_lanes(frame: Frame, nest: Nest) -> tuple[int, int]:
    """The vector length for the edges of a row, and for its full zone."""
    length = nest.shape[nest.axis]
    values = [
        value for value, _ in reach(element for op in nest.ops for element in inputs(op)) if value.shape
    ]
    native = frame.native_lanes(
        max((value.type.itemsize for value in values if value.type.is_float), default=4)
    )
    if any(op.name == "reduce" and "identity" not in op.attributes for op in nest.ops):
        return (math.gcd(native, length),) * 2  # With no identity to pad with, every lane must count.
    narrow = min(native, 1 << (length - 1).bit_length())
    arithmetic = sum(
        value.type.is_float and value.op is not None and value.op.is_elementwise for value in values
    )
    unroll = _UNROLL if arithmetic <= _LONGEST_UNROLLED_BODY else 1
    return narrow, max(narrow, min(native * unroll, 1 << length.bit_length() - 1))


class _RowLoops:
    def __init__(self, row: Row, narrow: int, wide: int) -> None:
        self.row, self.narrow, self.wide = row, narrow, wide
        self.frame, self.code, self.nest = row.frame, row.frame.code, row.nest
        self.point = whole(self.nest.shape)
        self.counter = self.code.variable(llvm.i64(0))
        self.reductions = {
            op: RowReduction(self.frame, op, {narrow, wide})
            for op in self.nest.ops
            if op.name == "reduce" and op.attributes["axis"] == self.nest.axis
        }

    def emit(self) -> None:
        row = self.row
        if row.full_start.known == 0:
            self.emit_full_zone()
        length = self.nest.shape[self.nest.axis]
        if (row.full_start.known, row.full_stop.known) != (0, length) or length % self.wide:
            with self.code.loop() as continue_while:
                if row.full_start.known != 0:
                    with self.code.when(self.code.compare("sge", self.counter.get(), row.full_start)):
                        self.emit_full_zone()
                count = self.counter.get()
                continue_while(self.code.compare("slt", count, row.dead_start))
                self.emit_vector(row.partial(count, self.narrow), self.nest.ops)
            if row.has_dead_zone:
                self.emit_dead_zone()
        for reduction in self.reductions.values():
            reduction.finish(row.uniform)

    def emit_full_zone(self) -> None:
        last = self.code.sub(self.row.full_stop, self.wide)
        with self.code.loop() as continue_while:
            count = self.counter.get()
            continue_while(self.code.compare("sle", count, last))
            self.emit_vector(self.row.full(count, self.wide), self.nest.ops)

    def emit_dead_zone(self) -> None:
        code, row, start = self.code, self.row, self.counter.get()
        settled = [
            op
            for op, reduction in self.reductions.items()
            if reduction.can_repeat and row.settles(*inputs(op)[0])
        ]
        with code.when(code.compare("slt", start, row.length)):
            evaluate = row.dead(start, 1)
            for op in settled:
                self.reductions[op].add_repeated(evaluate(*inputs(op)[0]), code.sub(row.length, start))
        with code.loop() as continue_while:
            count = self.counter.get()
            continue_while(code.compare("slt", count, row.length))
            self.emit_vector(row.dead(count, self.narrow), [op for op in self.nest.ops if op not in settled])

    def emit_vector(self, evaluate: Evaluator, ops: list[Op]) -> None:
        """One vector of each op, then on to the next."""
        frame, point = self.frame, self.point
        for op in ops:
            if op in self.reductions:
                self.reductions[op].add(evaluate)
            elif op.name == "reduce":
                reduce_across_rows(op, evaluate)
            elif op.name == "copy":
                values = evaluate.vector(
                    op.result, point
                )  # Even if unwritten: a later op may change its source.
                if op.result in frame.buffers:
                    frame.write(op.result, evaluate.indices(point), values, evaluate.in_tile)
            elif (mask := evaluate(op.operands[2], point)).known != 0:
                values = evaluate.vector(op.operands[3], point)
                address = evaluate.address(op, point, llvm_element(op.operands[3].type.element))
                memory.store(frame, address, evaluate.active(mask), values)
        self.counter.set(
            self.code.binary("add", evaluate.counters[self.nest.axis], evaluate.lanes, "nsw nuw")
        )


def _emit_atomic(frame: Frame, nest: Nest) -> None:
    (op,) = nest.ops
    with frame.loops(nest.shape, range(len(nest.shape))) as counters:
        evaluate = Evaluator(frame, counters)
        old = memory.atomic(frame, op, [evaluate(*element) for element in inputs(op)])
        frame.write(op.result, list(counters.values()), old)
