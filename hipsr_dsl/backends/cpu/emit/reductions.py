"""Reductions, as parts of a loop nest."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame, held_as
from hipsr_dsl.backends.cpu.emit.transposes import exchange
from hipsr_dsl.backends.cpu.storage import inner_axis
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import element_constant
from hipsr_dsl.tile.analysis.elements import Point, inputs, whole
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import AXIS, REDUCTION, identity_of

_SMALLEST_GROUP = 4


class RowReduction:
    """A reduction along the vectors: each lane accumulates alone, and the lanes meet when the row ends.

    Folding one vector leaves most of its lanes idle. So the vectors of a *group* of rows wait for each other,
    and are folded together, two into one at each step. The order of each row's operations is the same.
    """

    def __init__(self, frame: Frame, op: Op, vector_lengths: Collection[int]) -> None:
        self.frame, self.op = frame, op
        self.accumulators = {
            lanes: [frame.code.variable(each) for each in self._identities(lanes)]
            for lanes in sorted(vector_lengths, reverse=True)
        }

    def _identities(self, lanes: int) -> list[llvm.Value]:
        return [element_constant(x.type.element, identity_of(self.op) or 0, lanes) for x in self.op.results]

    @property
    def can_repeat(self) -> bool:
        """Whether taking in one number many times has a closed form."""
        return self.op[REDUCTION] not in ("", "mul", "xor") and self.op.result.type.bits > 1

    def add(self, evaluate: Evaluator) -> None:
        code, accumulators = self.frame.code, self.accumulators[evaluate.lanes]
        old = [accumulator.get() for accumulator in accumulators]
        values = [evaluate.vector(*element) for element in inputs(self.op)]
        combined = self.frame.combine(self.op.blocks[0], old, values)
        if not self.op[REDUCTION]:
            combined = _unless_first(self.op, evaluate, combined, values)
        for accumulator, before, after in zip(accumulators, old, combined, strict=True):
            accumulator.set(code.select(evaluate.in_tile, after, before))

    def add_repeated(self, value: llvm.Value, times: llvm.Value) -> None:
        code, (accumulator,) = self.frame.code, self.accumulators[lanes := min(self.accumulators)]
        if self.op[REDUCTION] == "add" and llvm.is_float(value.type):
            value = code.binary("fmul", value, code.cast("sitofp", times, value.type))
        elif self.op[REDUCTION] == "add":
            value = code.mul(value, code.resize(times, value.type))
        padded = code.insert(self._identities(lanes)[0], value, 0)
        accumulator.set(*self.frame.combine(self.op.blocks[0], [accumulator.get()], [padded]))

    def finish(self, row: Evaluator, waiting_places: Iterator[llvm.Value]) -> None:
        indices, group = row.indices(_result_point(self.op)), self._group_size()
        totals = self._fold_to(group)
        if group == 1:
            self._write(indices, totals)
            return
        code, axis = self.frame.code, inner_axis(self.op.results[0])
        places, member = [next(waiting_places) for _ in totals], code.binary("and", indices[axis], group - 1)
        for place, total in zip(places, totals, strict=True):
            code.store(total, code.offset(place, total.type, member))
        with code.when(code.compare("eq", member, group - 1)):
            rows = [
                [code.load(x.type, code.offset(at, x.type, n)) for at, x in zip(places, totals, strict=True)]
                for n in range(group)
            ]
            indices[axis] = code.sub(indices[axis], group - 1)
            self._write(indices, self._fold_together(rows))

    def _group_size(self) -> int:
        types = [result.type for result in self.op.results]
        if not types[0].shape or any(type.bits == 1 for type in types):
            return 1
        lanes = min(*self.accumulators, *(self.frame.native_lanes(type.itemsize) for type in types))
        group = math.gcd(types[0].shape[inner_axis(self.op.results[0])], lanes)
        return group if group >= _SMALLEST_GROUP else 1

    def _fold_to(self, length: int) -> list[llvm.Value]:
        frame, code, combiner = self.frame, self.frame.code, self.op.blocks[0]
        lanes = max(self.accumulators)
        totals = [accumulator.get() for accumulator in self.accumulators[lanes]]
        while (lanes := lanes // 2) >= length:
            halves = (
                [code.shuffle(total, range(start, start + lanes)) for total in totals] for start in (0, lanes)
            )
            totals = frame.combine(combiner, *halves)
            if lanes in self.accumulators:
                totals = frame.combine(combiner, totals, [each.get() for each in self.accumulators[lanes]])
        return totals

    def _fold_together(self, rows: list[list[llvm.Value]]) -> list[llvm.Value]:
        """Lane `n` of the result is the fold of row `n`. There are as many rows as lanes."""
        code = self.frame.code
        while half := len(rows) // 2:
            pairs, rows = zip(rows[:half], rows[half:], strict=True), []
            for first, second in pairs:
                halves = [exchange(code, a, b, half) for a, b in zip(first, second, strict=True)]
                rows.append(self.frame.combine(self.op.blocks[0], *zip(*halves, strict=True)))
        return rows[0]

    def _write(self, indices: list[llvm.Value], totals: list[llvm.Value]) -> None:
        for result, total in zip(self.op.results, totals, strict=True):
            if result.shape:
                self.frame.write(result, indices, total)
            else:
                self.frame.scalars[result] = total


class StripReduction:
    """A reduction across the vectors, whose totals stay in registers while a strip runs down its rows."""

    def __init__(self, op: Op, strip: Evaluator) -> None:
        self.frame, self.op, self.in_tile = strip.frame, op, strip.in_tile
        self.indices = strip.indices(_result_point(op))
        self.total = self.frame.code.variable(self.frame.read(op.result, self.indices, strip.lanes))

    def add(self, evaluate: Evaluator) -> None:
        values = [evaluate.vector(*element) for element in inputs(self.op)]
        self.total.set(*self.frame.combine(self.op.blocks[0], [self.total.get()], values))

    def finish(self) -> None:
        self.frame.write(self.op.result, self.indices, self.total.get(), self.in_tile)


def reduce_across_rows(op: Op, evaluate: Evaluator) -> None:
    """One vector of a reduction across the vectors, which accumulates in its result."""
    frame, indices = evaluate.frame, evaluate.indices(_result_point(op))
    values = [evaluate.vector(*element) for element in inputs(op)]
    combined = frame.combine(
        op.blocks[0], [frame.read(each, indices, evaluate.lanes) for each in op.results], values
    )
    combined = combined if op[REDUCTION] else _unless_first(op, evaluate, combined, values)
    for result, total in zip(op.results, combined, strict=True):
        frame.write(result, indices, total, evaluate.in_tile)


def start_across_rows(frame: Frame, op: Op) -> None:
    """Fill the result with the identity, if there is one."""
    if (identity := identity_of(op)) is None:
        return
    type, origin = op.result.type, [llvm.i64(0)] * len(op.result.shape)
    lanes, held = math.gcd(type.size, frame.native_lanes(type.itemsize)), held_as(op.result)
    values = frame.code.cast("zext", element_constant(type.element, identity, lanes), held)
    with frame.code.count(0, type.size, lanes) as at:
        frame.code.store(values, frame.code.offset(frame.address(op.result, origin), held, at))


def _result_point(op: Op) -> Point:
    point, axis = whole(op.operands[0].shape), op[AXIS]
    return point[:axis] + point[axis + 1 :]


def _unless_first(
    op: Op, evaluate: Evaluator, combined: list[llvm.Value], first: list[llvm.Value]
) -> list[llvm.Value]:
    code = evaluate.frame.code
    is_first = code.compare("eq", evaluate.counters[op[AXIS]], 0)
    return [code.select(is_first, *pair) for pair in zip(first, combined, strict=True)]
