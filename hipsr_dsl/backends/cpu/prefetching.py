"""Fetches the tiles of the next iteration, or the next program, while this one computes.

A GPU hides the wait for memory behind other waves. A core that loads a tile and then works on it for a
while has nothing in flight meanwhile, unless it is told what comes next.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hipsr_dsl.backends.cpu.evaluating import Evaluator
from hipsr_dsl.backends.cpu.frame import Frame
from hipsr_dsl.backends.cpu.fusing import Nest, Schedule, Step
from hipsr_dsl.backends.cpu.linear import Linearizer, contiguous_axis
from hipsr_dsl.backends.cpu.points import inputs, is_stored, long_axes, reach, whole
from hipsr_dsl.backends.cpu.scratch import CACHE_LINE
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import element_constant, llvm_element
from hipsr_dsl.ir.program import Block, Op, Program, Value

_LARGEST_TILE_BYTES = 1 << 17  # A larger one would push the tiles in use out of the second-level cache.
_LONGEST_RECIPE = 200  # Scalar ops that are run again to find the next addresses.
_STORE_WEIGHT = 8  # How many arithmetic ops take as long as a store to memory.


class NextTile(NamedTuple):
    """Where a load will read next time."""

    load: Op
    start: llvm.Value
    steps: Mapping[int, llvm.Value]  # In elements, for the axes that its address depends on.
    axis: int  # The contiguous one.

    @property
    def lines_per_row(self) -> int:
        return -(-self.load.result.shape[self.axis] * self.load.result.type.itemsize // CACHE_LINE)

    @property
    def row_axes(self) -> list[int]:
        return [axis for axis in self.steps if axis != self.axis]

    @property
    def lines(self) -> int:
        return self.lines_per_row * math.prod(self.load.result.shape[axis] for axis in self.row_axes)

    def fetch_vector(self, code: llvm.Function, counters: Mapping[int, llvm.Value], lanes: int) -> None:
        itemsize = self.load.result.type.itemsize
        address = self._address(code, counters)
        for distance in range(0, lanes * itemsize, CACHE_LINE):
            _prefetch(code, code.offset(address, "i8", distance))

    def fetch_line(self, code: llvm.Function, line: llvm.Value) -> None:
        """Lines are numbered row by row. Those past the last stand for earlier ones."""
        shape, per_line = self.load.result.shape, CACHE_LINE // self.load.result.type.itemsize
        # Aim at the end of each line's worth: if the row is not aligned, its start came with the last tile.
        counters = {
            self.axis: code.add(
                code.mul(code.binary("urem", line, self.lines_per_row), per_line), per_line - 1
            )
        }
        line = code.binary("udiv", line, self.lines_per_row)
        for axis in reversed(self.row_axes):
            counters[axis], line = (
                code.binary("urem", line, shape[axis]),
                code.binary("udiv", line, shape[axis]),
            )
        _prefetch(code, self._address(code, counters))

    def _address(self, code: llvm.Function, counters: Mapping[int, llvm.Value]) -> llvm.Value:
        position = llvm.i64(0)
        for axis, step in self.steps.items():
            position = code.add(position, code.mul(counters[axis], step))
        return code.offset(self.start, llvm_element(self.load.result.type.element), position)


def _prefetch(code: llvm.Function, address: llvm.Value) -> None:
    for_reading, second_level, data = llvm.i32(0), llvm.i32(2), llvm.i32(1)
    code.call("llvm.prefetch.p0", "void", address, for_reading, second_level, data)


class Prefetcher:
    """Gives each load whose next address can be worked out to a long step, which fetches as it goes."""

    def __init__(self, program: Program, schedule: Schedule) -> None:
        self._schedule = schedule
        self._duties: dict[Step, list[tuple[Op, Op | None]]] = defaultdict(list)  # Loads, each with its loop.
        self._scopes: dict[Op | None, set[Op]] = {None: set(program.body.walk())}
        self._assign(program.body, None)

    def next_tiles(self, frame: Frame, step: Step, next_ids: Sequence[llvm.Value]) -> list[NextTile]:
        tiles = []
        for load, loop in self._duties.get(step, ()):
            future = dataclasses.replace(frame, scalars=self._next_scalars(frame, load, loop, next_ids))
            base, offsets = load.operands[:2]
            extents = {axis: offsets.shape[axis] for axis in long_axes(offsets.shape)}
            form = Linearizer(frame.code, extents, Evaluator(future, {})).form(offsets, whole(offsets.shape))
            if form and (axis := contiguous_axis(offsets)) is not None:
                start = frame.code.offset(
                    future.scalars[base], llvm_element(load.result.type.element), form.base
                )
                steps = {each: frame.code.resize(size, "i64") for each, size in sorted(form.steps.items())}
                tiles.append(NextTile(load, start, steps, axis))
        return tiles

    def _assign(self, block: Block, loop: Op | None) -> None:
        steps = self._schedule.steps[block]
        first_readers: dict[Op, Nest] = {}
        for step in steps:
            if isinstance(step, Nest):
                first_readers = {
                    access: step for access in step.accesses if access.name == "load"
                } | first_readers
            elif step.name == "for":
                self._scopes[step] = set(step.blocks[0].walk())
                self._assign(step.blocks[0], step)
            elif step.name == "if":
                for branch in step.blocks:
                    self._assign(branch, loop)
        dots = [step for step in steps if isinstance(step, Op) and step.name == "dot"]
        moving = [load for load in first_readers if self._moves_predictably(load, loop)]
        waiting = {first_readers[load] for load in moving}
        for number, load in enumerate(moving):
            nests = [
                step
                for step in steps
                if isinstance(step, Nest) and step not in waiting and not step.is_atomic
                if (step.shape, step.axis) == (load.result.shape, contiguous_axis(load.operands[1]))
            ]
            if dots or nests:
                self._duties[dots[number % len(dots)] if dots else max(nests, key=_weight)].append(
                    (load, loop)
                )

    def _moves_predictably(self, load: Op, loop: Op | None) -> bool:
        tile = load.result.type
        if not CACHE_LINE <= tile.size * tile.itemsize <= _LARGEST_TILE_BYTES:
            return False
        sources = [value for value, _ in reach(inputs(load)[:2])]
        if any(is_stored(value) or value.shape and value.op and value.op.name == "load" for value in sources):
            return False
        recipe = self._recipe(_address_scalars(load), loop)
        if recipe is None:
            return False
        if loop is None:
            return any(value.op and value.op.name == "program_id" for value in recipe)
        carried = [each for argument, each in _updates(loop).items() if argument in recipe]
        return (
            any(each in recipe for each in loop.blocks[0].arguments)
            and self._recipe(carried, loop) is not None
        )

    def _recipe(self, scalars: list[Value], loop: Op | None) -> list[Value] | None:
        """What `scalars` are computed from within a loop, in order, unless that is more than arithmetic."""
        recipe: dict[Value, None] = {}
        visits = 0

        def add(value: Value) -> bool:
            nonlocal visits
            if value in recipe:
                return True
            visits += 1
            op = value.op if value.op in self._scopes[loop] else None
            if op and not (op.is_elementwise or op.name in ("constant", "program_id", "num_programs")):
                return False
            if visits > _LONGEST_RECIPE or op and not all(map(add, op.operands)):
                return False
            recipe[value] = None
            return True

        return list(recipe) if all(map(add, scalars)) else None

    def _next_scalars(
        self, frame: Frame, load: Op, loop: Op | None, next_ids: Sequence[llvm.Value]
    ) -> dict[Value, llvm.Value]:
        def replay(scalars: list[Value], changed: dict[Value, llvm.Value]) -> dict[Value, llvm.Value]:
            values = frame.scalars | changed
            for value in self._recipe(scalars, loop) or ():
                if not (op := value.op) or op not in self._scopes[loop]:
                    continue
                if op.is_elementwise:
                    values[value] = frame.elementwise(op, [values[operand] for operand in op.operands])
                elif op.name == "constant":
                    values[value] = element_constant(value.type.element, op.attributes["value"])
                else:
                    ids = frame.program_ids if loop else next_ids
                    values[value] = (ids if op.name == "program_id" else frame.grid)[op.attributes["axis"]]
            return values

        scalars = _address_scalars(load)
        if loop is None:
            return replay(scalars, {})
        recipe, index = self._recipe(scalars, loop) or (), loop.blocks[0].arguments[0]
        updates = {argument: each for argument, each in _updates(loop).items() if argument in recipe}
        now = replay(list(updates.values()), {})
        changed = {argument: now[each] for argument, each in updates.items()}
        return replay(scalars, changed | {index: frame.code.add(now[index], now[loop.operands[2]])})


def _address_scalars(load: Op) -> list[Value]:
    return [value for value, _ in reach(inputs(load)[:2]) if not value.shape]


def _updates(loop: Op) -> dict[Value, Value]:
    return dict(zip(loop.blocks[0].arguments[1:], loop.blocks[0].yields, strict=True))


def _weight(nest: Nest) -> int:
    return nest.arithmetic + _STORE_WEIGHT * sum(op.name == "store" for op in nest.ops)
