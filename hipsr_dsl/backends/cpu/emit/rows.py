"""What can be known about one row of a loop nest before its vectors run.

Masks cut a row into zones. In the *full* zone they are all true, so accesses are plain; in the *dead* zone,
at the end, they are all false, so memory is not touched. Only what lies between computes its masks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator, Run
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.interior import Interior
from hipsr_dsl.backends.cpu.emit.segments import cut
from hipsr_dsl.backends.cpu.nests import Nest
from hipsr_dsl.backends.cpu.ops import COMPUTING_COPIES
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import (
    COMPUTED,
    Element,
    Point,
    beneath_views,
    conjuncts,
    inputs,
    is_index_arithmetic,
    is_lazy,
    is_stored,
    loads_behind,
    operand_elements,
    reach,
    whole,
)
from hipsr_dsl.tile.analysis.indices.affine import Affine, AffineAnalysis
from hipsr_dsl.tile.analysis.indices.lanes import LaneAnalysis, Pattern
from hipsr_dsl.tile.analysis.indices.scalars import Scalar
from hipsr_dsl.tile.analysis.memory import is_access
from hipsr_dsl.tile.ir import Op, Value
from hipsr_dsl.tile.ops import INDICES, MASK, OFFSETS

_REMAINDERS = ("arith.remsi", "arith.remui", "arith.andi")


class Row:
    """With `divisions`, this is the segment of the row that begins at `start`."""

    def __init__(
        self,
        frame: Frame,
        nest: Nest,
        counters: Mapping[int, llvm.Value],
        interior: Interior,
        divisions: list[Element],
        start: llvm.Value,
    ) -> None:
        self.frame, self.nest, self.counters, self.interior = frame, nest, counters, interior
        self._own_copies = {op.result for op in nest.ops if op.name in COMPUTING_COPIES}
        self.uniform = Evaluator(frame, counters, recomputes=lambda copy, point: copy in self._own_copies)
        self._affine = AffineAnalysis({nest.axis: nest.shape[nest.axis]})
        for mask in interior.true_masks:
            self.uniform.known[mask] = llvm.TRUE
            self._affine.varies.assume_steady(mask)

        self.stop, self._remainders = cut(divisions, start, self._affine, self.uniform)
        self.full_start, self.full_stop, self.dead_start = start, self.stop, self.stop
        self._true_when_full: dict[Element, llvm.Value] = {}
        self._false_when_dead: dict[Element, llvm.Value] = {}
        self.starts_when_full: dict[Element, llvm.Value] = {}
        self._starts_always: dict[Element, llvm.Value] = {}
        self._irregular: list[Element] = []  # The indices that do not just rise by one.
        self.patterns = functools.cache(self._find_patterns)
        self._settled: dict[Element, bool] = {}

        accesses = [(op, whole(nest.shape)) for op in nest.ops if is_access(op)]
        earlier_copies = []
        for value, point in reach(
            nest.inputs, lambda value, point: is_lazy(value) and self._affine.varies(value, point)
        ):
            if not self._affine.varies(value, point):
                self.uniform(value, point)  # Here, before the vector loops.
            elif load := value.made_by("load"):
                accesses.append((load, point))
            elif gather := value.made_by("gather"):
                self._irregular.append(beneath_views((gather[INDICES], point)))
            elif value.made_by(*COMPUTING_COPIES) and value not in self._own_copies:
                earlier_copies.append((value, point))
        for access, point in accesses:
            self._find_start(access, point)
        masks = [beneath_views((access[MASK], point)) for access, point in accesses]
        self._find_zones(list(dict.fromkeys([*masks, *_masks_behind(earlier_copies)])))

    @property
    def has_dead_zone(self) -> bool:
        return bool(self._false_when_dead)

    def is_guarded(self, lanes: int) -> bool:
        """Whether a vector of the full zone may fail a test."""
        return any(pattern.alignments for pattern in self.patterns(lanes).values())

    def full(self, counter: llvm.Value, lanes: int, require: Callable[[llvm.Value], None]) -> Evaluator:
        """`require` is given each condition on which the evaluator is right."""
        code, patterns = self.frame.code, self.patterns(lanes)
        zone = self._true_when_full, self.starts_when_full
        evaluate = self._evaluator(counter, lanes, *zone, llvm.TRUE)
        first_lane = self._evaluator(counter, 1, *zone, llvm.TRUE) if patterns else evaluate
        for each in dict.fromkeys(each for pattern in patterns.values() for each in pattern.alignments):
            start = code.sub(first_lane(*each.element), each.residue)
            require(code.compare("eq", code.binary("and", start, each.modulus - 1), 0))
            require(code.compare("ult", start, (1 << llvm.bits_of(start.type) - 1) - 1 - each.reach))
        for index, pattern in patterns.items():
            if pattern.is_exact:
                evaluate.known[index] = llvm.constant_vector(index[0].type.element, pattern.sample)
            if pattern.is_uniform:
                evaluate.known[index] = first_lane(*index)
            else:
                evaluate.patterns[index] = Run(code.resize(first_lane(*index), "i64"), pattern.distances)
        return evaluate

    def partial(self, counter: llvm.Value, lanes: int, in_tile: llvm.Value) -> Evaluator:
        return self._evaluator(counter, lanes, {}, self._starts_always, in_tile)

    def dead(self, counter: llvm.Value, lanes: int, in_tile: llvm.Value) -> Evaluator:
        evaluator = self._evaluator(counter, lanes, self._false_when_dead, self._starts_always, in_tile)
        evaluator.recomputes = lambda copy, point: copy in self._own_copies or self.settles(copy, point)
        return evaluator

    def is_idle_when_dead(self, op: Op) -> bool:
        return is_access(op) and beneath_views(inputs(op)[2]) in self._false_when_dead

    def settles(self, value: Value, point: Point) -> bool:
        """Whether an element is one number throughout the dead zone, computed from scalars alone."""
        value, point = element = beneath_views((value, point))
        if element in self._false_when_dead or element in self.uniform.known or not value.shape:
            return True
        if element not in self._settled:
            op = value.op
            if op is None or not (op.is_elementwise or op.name in ("load", "constant", *COMPUTING_COPIES)):
                return False
            if op.name in COMPUTING_COPIES and value not in self._own_copies and not _is_shallow(element):
                return False
            operands = operand_elements(op, point)
            if op.name == "load":
                if beneath_views(operands[2]) not in self._false_when_dead:
                    return False
                operands = operands[3:]
            elif op.name == "arith.select" and beneath_views(operands[0]) in self._false_when_dead:
                operands = operands[2:]
            self._settled[element] = False
            for operand in operands:
                if not self.settles(*operand):
                    return False
            self._settled[element] = True
        return self._settled[element]

    def _evaluator(
        self,
        counter: llvm.Value,
        lanes: int,
        masks: Mapping[Element, llvm.Value],
        starts: Mapping[Element, llvm.Value],
        in_tile: llvm.Value,
    ) -> Evaluator:
        counters, known = {**self.counters, self.nest.axis: counter}, dict(self.uniform.known)
        known.update(masks.items())
        code = self.frame.code
        for remainder, base in self._remainders.items():
            first = code.splat(code.add(base, code.resize(counter, base.type)), lanes)
            known[remainder] = code.add(first, llvm.constant_vector(base.type, range(lanes)))
        return Evaluator(
            self.frame, counters, self.nest.axis, lanes, known, starts, in_tile, self.uniform.recomputes
        )

    def _find_start(self, access: Op, point: Point) -> None:
        code, index = self.frame.code, beneath_views((access[OFFSETS], point))
        conditions: tuple[Affine, ...] = ()
        if index in self.starts_when_full:
            return
        if offsets := self.interior.offsets.get((access, point)):
            first = offsets.at_row(code, self.counters)
        elif (form := self._affine.form(access[OFFSETS], point)) and form.is_contiguous(self.nest.axis):
            first, conditions = self.uniform.scalar(form.base), form.conditions
        else:
            self._irregular.append(index)
            return
        self.starts_when_full[index] = code.resize(first, "i64")
        if not conditions:
            self._starts_always[index] = self.starts_when_full[index]
        for condition in conditions:
            self._require_when_full(condition)

    def _find_patterns(self, lanes: int) -> dict[Element, Pattern]:
        """Those that indices have in the full zone."""
        analysis = LaneAnalysis(lanes, self._affine.varies, self._true_when_full, self._remainders)
        varying = (index for index in self._irregular if lanes > 1 and self._affine.varies(*index))
        patterns = {index: pattern for index in varying if (pattern := analysis.pattern(index))}
        # The test that `i // 8` needs also makes `i % 8` a constant.
        tested = {each for pattern in patterns.values() for each in pattern.alignments}
        for element in self.nest.elements if tested else ():
            pattern = analysis.pattern(element) if element[0].made_by(*_REMAINDERS) else None
            if pattern and pattern.is_exact and tested.issuperset(pattern.alignments):
                patterns[element] = pattern
        return patterns

    def _find_zones(self, masks: list[Element]) -> None:
        code = self.frame.code
        stops: dict[Element, Scalar] = {}
        dead_start = llvm.i64(0)
        for mask in masks:
            terms = [term for term in conjuncts(mask) if term not in self.interior.true_masks]
            for term in terms:
                if term not in stops and (inequality := self._affine.inequality(*term)):
                    self._true_when_full[term] = llvm.TRUE
                    stops[term] = self._require_when_full(inequality)
            if all(term in stops for term in terms):  # Even if it has been computed, as a number for the row.
                self._true_when_full[mask] = llvm.TRUE
            if bounded := [term for term in terms if term in stops]:
                stop = self.stop
                for term in bounded:
                    stop = code.minimum(stop, self.uniform.scalar(stops[term]))
                dead_start = code.maximum(dead_start, stop)
                self._false_when_dead[mask] = llvm.FALSE
        if self.has_dead_zone:
            self.dead_start = dead_start

    def _require_when_full(self, inequality: Affine) -> Scalar:
        """Shrink the full zone to where `inequality` holds. Returns a count from which on it fails."""
        code, interval = self.frame.code, self._affine.interval(inequality)
        self.full_start = code.maximum(self.full_start, self.uniform.scalar(interval.start))
        self.full_stop = code.minimum(self.full_stop, self.uniform.scalar(interval.stop))
        return interval.fails_from


def _is_shallow(copy: Element) -> bool:
    """Whether a copy is made from no other stored tile, which might be gone by now."""
    value, point = copy
    assert value.op
    return not any(is_stored(each) for each, _ in reach(operand_elements(value.op, point)))


def _masks_behind(copies: list[Element]) -> Iterator[Element]:
    """The masks of the loads that filled stored tiles: beyond those, the tiles need not be read."""
    for copy, point in copies:
        if copy.op and COMPUTED not in point and _is_shallow((copy, point)):
            loads = loads_behind(operand_elements(copy.op, point))
            yield from filter(is_index_arithmetic, (beneath_views((load[MASK], at)) for load, at in loads))
