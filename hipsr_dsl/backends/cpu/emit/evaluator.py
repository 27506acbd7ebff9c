"""Computes one vector of a tile, from whatever it is lazily made of."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.frame import Frame, held_as
from hipsr_dsl.backends.cpu.emit.nibbles import find_nibbles, look_up
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES
from hipsr_dsl.backends.cpu.storage import inner_axis, stride
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.tile.analysis.elements import (
    COMPUTED,
    Element,
    Point,
    beneath_views,
    is_lazy,
    operand_elements,
)
from hipsr_dsl.tile.analysis.indices.affine import Affine
from hipsr_dsl.tile.analysis.indices.scalars import Scalar
from hipsr_dsl.tile.analysis.memory import is_volatile
from hipsr_dsl.tile.ir import Op, Value
from hipsr_dsl.tile.ops import RARE, SOURCE

_LONGEST_STRIDE = 4


class Strided(NamedTuple):
    """An affine form, evaluated."""

    base: llvm.Value
    steps: dict[int, llvm.Value]

    def at_row(self, code: llvm.Function, counters: Mapping[int, llvm.Value]) -> llvm.Value:
        """With 0 on the axes that have no counter."""
        first = self.base
        for axis in (axis for axis in self.steps if axis in counters):
            first = code.add(first, code.mul(self.steps[axis], code.resize(counters[axis], first.type)))
        return first


class Run(NamedTuple):
    """The lanes of an index, at constant distances from the first."""

    first: llvm.Value  # In 64 bits.
    distances: tuple[int, ...]

    @property
    def is_contiguous(self) -> bool:
        return self.distances == tuple(range(len(self.distances)))

    def offsets(self, code: llvm.Function) -> llvm.Value:
        distances = llvm.constant_vector("i64", self.distances)
        return code.add(code.splat(self.first, distances.lanes), distances)

    @property
    def is_dense(self) -> bool:
        """Whether loading the gaps too is faster than a gather."""
        return max(self.distances) - min(self.distances) < _LONGEST_STRIDE * len(self.distances)


@dataclass
class Evaluator:
    """Evaluates elements for `lanes` consecutive counts of loop `axis`.

    A result that is the same in every lane comes back as a scalar.
    """

    frame: Frame
    counters: Mapping[int, llvm.Value]
    axis: int | None = None
    lanes: int = 1
    known: dict[Element | Scalar, llvm.Value] = field(default_factory=dict)
    row_starts: Mapping[Element, llvm.Value] = field(default_factory=dict)  # Of offsets that rise by one.
    in_tile: llvm.Value = llvm.TRUE  # False for lanes past the end of a ragged tile.
    recomputes: Callable[[Value, Point], bool] = lambda copy, point: False  # Rather than read from scratch.
    patterns: dict[Element, Run] = field(default_factory=dict)

    def __call__(self, value: Value, point: Point) -> llvm.Value:
        value, point = element = beneath_views((value, point))
        if element not in self.known:
            if not value.shape:
                return self.frame.scalars[value]
            if value.op and is_lazy(value):
                self.known[element] = self._compute(value.op, point)
            elif (copy := value.made_by(*COMPUTING_COPIES)) and self.recomputes(value, point):
                self.known[element] = self(copy[SOURCE], point)
            else:
                self.known[element] = self._read(value, point)
        return self.known[element]

    def vector(self, value: Value, point: Point) -> llvm.Value:
        return self.frame.code.splat(self(value, point), self.lanes)

    def copy(self, op: Op, point: Point) -> None:
        """Computes the vector even if it is not written, as a later op may change its source."""
        values = self.vector(op.result, point)
        if op.result.type.buffer:
            self.frame.write(op.result, self.indices(point), values, self.in_tile)

    def scalar(self, term: Scalar) -> llvm.Value:
        """An expression that the index analysis has made."""
        if term.known is not None:
            return llvm.constant(f"i{term.bits}", term.known)
        if term.symbol:
            return term.symbol if isinstance(term.symbol, llvm.Value) else self(*term.symbol)
        if term not in self.known:
            self.known[term] = _emit_term(self.frame.code, term, *map(self.scalar, term.operands))
        return self.known[term]

    def strided(self, form: Affine) -> Strided:
        return Strided(self.scalar(form.base), {axis: self.scalar(step) for axis, step in form.steps.items()})

    def indices(self, point: Point) -> list[llvm.Value]:
        """The position of the first lane."""
        return [
            llvm.i64(offset) if axis is None or axis < 0 else self.frame.code.add(self.counters[axis], offset)
            for axis, offset in point
        ]

    def run(self, index: Element) -> Run | None:
        index = beneath_views(index)
        if self.axis is not None and (start := self.row_starts.get(index)):
            return Run(self.frame.code.add(start, self.counters[self.axis]), tuple(range(self.lanes)))
        return self.patterns.get(index)

    def active(self, mask: llvm.Value) -> llvm.Value:
        """`mask`, less the lanes that are past the end of the tile."""
        if self.in_tile.known:
            return mask
        return self.frame.code.binary("and", self.frame.code.splat(mask, self.lanes), self.in_tile)

    def _compute(self, op: Op, point: Point) -> llvm.Value:
        code, element = self.frame.code, op.result.type.element
        operands = operand_elements(op, point)
        match op.name:
            case "iota":
                first = code.resize(self.indices(point)[0], element)
                if point[0].axis is None or point[0].axis != self.axis:
                    return first
                return code.add(
                    code.splat(first, self.lanes), llvm.constant_vector(element, range(self.lanes))
                )
            case "load":
                return self._load(op, point)
            case "gather" if COMPUTED not in operands[0][1]:  # There is only one element to choose.
                return self(*operands[0])
            case "gather":
                return self._gather(*operands)
            case "arith.sitofp" if nibbles := find_nibbles(op, self.frame.target, self.lanes):
                if (words := self(nibbles.words, point)).lanes > 1:
                    return look_up(code, nibbles.table, words)
            case "arith.select" if (condition := self(*operands[0]).known) is not None:
                return self(*operands[1 if condition else 2])
            case "arith.select" if op[RARE]:
                return self._select_rarely(op, *operands)
        values = []
        for operand in operands:  # Not a comprehension, which would be one more frame at each level.
            values.append(self(*operand))
        return self.frame.compute(op, values)

    def _select_rarely(self, op: Op, condition: Element, rare: Element, usual: Element) -> llvm.Value:
        """The rare side is computed only if some lane takes it."""
        code, chosen = self.frame.code, self(*condition)
        result = code.variable(self.vector(*usual) if chosen.lanes > 1 else self(*usual))
        with code.when(memory.any_true(code, chosen)):
            inside = replace(self, known=dict(self.known))
            result.set(self.frame.compute(op, [chosen, inside(*rare), result.get()]))
        return result.get()

    def _load(self, op: Op, point: Point) -> llvm.Value:
        base, offsets, mask, other = op.operands
        code, element = self.frame.code, llvm_element(op.result.type.element)
        wanted = self(mask, point)
        if wanted.known == 0:
            return self(other, point)
        if not (run := self.run((offsets, point))):
            offset, fill = self(offsets, point), self(other, point)
            if offset.lanes == wanted.lanes == fill.lanes == 1:
                return memory.load(
                    self.frame, code.offset(self(base, ()), element, offset), wanted, fill, is_volatile(op)
                )
        wanted = self.active(wanted)
        fill = llvm.poison(llvm.vector_of(element, self.lanes)) if wanted.known else self.vector(other, point)
        if run and wanted.known and run.is_dense and not (run.is_contiguous or is_volatile(op)):
            return memory.load_pattern(
                code, code.offset(self(base, ()), element, run.first), element, run.distances
            )
        index = run.first if run and run.is_contiguous else self.vector(offsets, point)
        return memory.load(
            self.frame, code.offset(self(base, ()), element, index), wanted, fill, is_volatile(op)
        )

    def _gather(self, source: Element, index: Element) -> llvm.Value:
        (tile, point), run = source, self.run(index)
        is_in_one_row = point.index(COMPUTED) == inner_axis(tile) and all(x.axis != self.axis for x in point)
        if not (run and run.is_dense and is_in_one_row):
            return self._read(tile, point, computed=self(*index))
        indices = [
            run.first if x == COMPUTED else at for x, at in zip(point, self.indices(point), strict=True)
        ]
        return self._read_pattern(tile, indices, run.distances)

    def _read_pattern(self, tile: Value, indices: list[llvm.Value], distances: Sequence[int]) -> llvm.Value:
        held = memory.load_pattern(
            self.frame.code, self.frame.address(tile, indices), held_as(tile), distances
        )
        return self.frame.code.cast("trunc", held, llvm_element(tile.type.element))

    def _read(self, tile: Value, point: Point, computed: llvm.Value | None = None) -> llvm.Value:
        frame, code, indices = self.frame, self.frame.code, self.indices(point)
        along = [axis for axis, each in enumerate(point) if each.axis is not None and each.axis == self.axis]
        if computed and computed.lanes == 1 and COMPUTED in point:
            indices[point.index(COMPUTED)] = code.resize(computed, "i64")
        is_scattered = computed is not None and computed.lanes > 1 and COMPUTED in point
        if not is_scattered and (self.lanes == 1 or along in ([], [inner_axis(tile)])):
            return frame.read(tile, indices, self.lanes if along else 1)
        step = stride(tile, along[0]) if along else 0
        distances = [lane * step for lane in range(self.lanes)]
        if not is_scattered and step <= _LONGEST_STRIDE and self.in_tile.known:
            return self._read_pattern(tile, indices, distances)
        offsets = llvm.constant_vector("i32", distances)
        if computed and is_scattered:
            offsets = code.add(offsets, code.mul(computed, stride(tile, point.index(COMPUTED))))
        offsets = code.select(self.in_tile, offsets, llvm.constant(offsets.type, 0))
        addresses = code.offset(frame.address(tile, indices), held_as(tile), offsets)
        held = memory.load(
            frame, addresses, llvm.TRUE, llvm.poison(llvm.vector_of(held_as(tile), self.lanes))
        )
        return code.cast("trunc", held, llvm_element(tile.type.element))


def _emit_term(code: llvm.Function, term: Scalar, *operands: llvm.Value) -> llvm.Value:
    match term.opcode:
        case "sext" | "zext" | "trunc":
            return code.cast(term.opcode, operands[0], f"i{term.bits}")
        case "smin" | "smax":
            return (code.minimum if term.opcode == "smin" else code.maximum)(*operands)
        case "select":
            return code.select(*operands)
        case "sge":
            return code.compare("sge", *operands)
    return functools.reduce(functools.partial(code.binary, term.opcode), operands)
