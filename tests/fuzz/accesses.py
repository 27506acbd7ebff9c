"""Writes a kernel's lines, and invents its pointers and masks."""

import contextlib
import math
import random
from typing import NamedTuple

from .cases import Buffer, View

SHARED_SIZE = 6000  # What each program owns of a buffer that is accessed in several ways.


class Value(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    tame: bool = True  # Probably small and whole, so that sums of it are exact.


class Counter(NamedTuple):
    """An int32 scalar from 0 to `highest`: a program id, or a loop's index."""

    name: str
    highest: int


class Coordinate(NamedTuple):
    name: str
    extent: int
    mask: str | None
    distinct: bool  # No two lanes have the same.
    program: str | None  # The program id that it tells apart.


class Access(NamedTuple):
    pointer: str
    mask: str | None
    dtype: str
    shape: tuple[int, ...]
    writable: bool
    tame: bool

    @property
    def keywords(self):
        return f", mask={self.mask}" if self.mask else ""


def along(name, axis, rank):
    return name if rank == 1 else f"{name}[{', '.join(':' if i == axis else 'None' for i in range(rank))}]"


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.depth, self.names = [], 0, 0
        self.arguments, self.buffers, self.shared = {}, [], {}
        self.values, self.accesses = [], []
        self.grid = self.pick((1,), (1,), (2,), (3,), (2, 2), (3, 2), (2, 1, 2))
        self.programs = [
            Counter(self.let(f"tl.program_id({axis})"), size - 1) for axis, size in enumerate(self.grid)
        ]
        self.counters = list(self.programs)

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability):
        return self.random.random() < probability

    def write(self, line):
        self.lines.append("    " * self.depth + line)

    def new_name(self, prefix="v"):
        self.names += 1
        return f"{prefix}{self.names}"

    def let(self, expression):
        self.write(f"{(name := self.new_name())} = {expression}")
        return name

    @contextlib.contextmanager
    def block(self, heading):
        self.write(f"{heading}:")
        outer = list(self.values), list(self.accesses), list(self.counters)
        self.depth += 1
        yield
        self.depth -= 1
        self.values, self.accesses, self.counters = outer

    def parameter(self, value):
        self.arguments[name := self.new_name("p" if isinstance(value, View) else "n")] = value
        return name

    def number(self, value):
        """Known at compile time, or not."""
        return self.parameter(value) if self.chance(0.5) and value != 1 else str(value)

    def coordinate(self, size, distinct):
        steps, low, high, program = f"tl.arange(0, {size})", 0, size - 1, None
        if self.chance(0.1):
            steps = f"({size - 1} - {steps})"
        elif self.chance(0.08):
            steps, high = f"{steps} * 2", 2 * high
        if self.chance(0.6):
            counter = self.pick(*self.counters, self.counters[-1])
            steps, high = f"{counter.name} * {high + 1} + {steps}", counter.highest * (high + 1) + high
            program = counter.name
        if self.chance(0.2):
            shift = self.pick(-17, -3, -1, 1, 2, 5, 16)
            steps, low, high = f"{steps} + {self.number(shift)}", shift, high + shift
        if self.chance(0.1):
            steps = f"({steps}).to(tl.int64)"
        extent = max(
            1, self.pick(high + 1, high, high + 1 - self.random.randint(0, size), high // 16 * 16, high + 4)
        )
        limit = self.number(extent)
        if not distinct and low >= 0 and self.chance(0.25):
            folded = self.pick(
                f"({steps}) % {limit}", f"tl.minimum({steps}, {limit} - 1)", f"({steps}) // 2 % {limit}"
            )
            return Coordinate(self.let(folded), extent, None, False, None)
        name = self.let(steps)
        return Coordinate(name, extent, self.bounds(name, low < 0, high >= extent, limit), True, program)

    def bounds(self, name, needs_lower, needs_upper, limit):
        tests = []
        if needs_upper or self.chance(0.4):
            usual = [f"({name} < {limit})"] * 5
            others = (
                f"({limit} > {name})",
                f"({name} <= {limit} - 1)",
                f"~({name} >= {limit})",
                f"({name} - {limit} < 0)",
            )
            tests.append(self.pick(*usual, *others))
        if needs_lower or self.chance(0.1):
            tests.append(
                self.pick(
                    f"({name} >= 0)", f"({name} > -1)", f"({name} >= {self.number(self.pick(1, 3, 9))})"
                )
            )
        return " & ".join(tests) or None

    def odd_mask(self, coordinates, shape):
        """A mask that has nothing to do with bounds."""
        first, last = (along(coordinates[axis].name, axis % len(shape), len(shape)) for axis in (0, -1))
        computed = [
            value.name for value in self.values if value.dtype == "int1" and value.shape in (shape, ())
        ]
        return self.pick(
            f"({last} % {self.pick(2, 3, 8)} != 0)",
            f"({first} {self.pick('>=', '<', '==', '!=')} {last} + {self.number(self.pick(0, 0, -2, 5))})",
            f"({first} + {last} < {self.number(self.random.randint(0, 2 * shape[-1]))})",
            f"({last} * {self.number(self.pick(-2, 3))} > {self.number(self.pick(-9, 4))})",
            f"(({first} < {self.number(2)}) | ({last} > {self.number(shape[-1] // 2)}))",
            f"({self.pick(*self.counters).name} != {self.number(self.pick(0, 1, 2))})",
            *computed,
        )

    def layout(self, coordinates, writable):
        """The terms of the offsets, and how many elements they span."""
        rank, terms, span = len(coordinates), [], 1
        order = list(reversed(range(rank))) if self.chance(0.7) else self.random.sample(range(rank), rank)
        for axis in order:
            stride = span + self.pick(0, 0, 0, 1, -span % 16) if span > 1 else self.pick(*[1] * 9, 2, 3)
            stride = 0 if not writable and self.chance(0.04) else stride
            name = along(coordinates[axis].name, axis, rank)
            if self.chance(
                0.15 if rank == 1 else 0.03
            ):  # A flat index into rows that have gaps between them.
                columns, gap = self.pick(2, 3, 7, 16, 24, 64, 100), self.pick(0, 1, 16)
                width, pitch = self.number(columns), self.number(columns + gap)
                column = self.pick(f"{name} % {width}", f"({name} - {name} // {width} * {width})")
                name = f"({name} // {width} * {pitch} + {column})"
                span += (coordinates[axis].extent - 1) // columns * gap * stride
            terms.insert(0, name if stride == 1 else f"{name} * {self.number(stride)}")
            span += (coordinates[axis].extent - 1) * stride
        return terms, span

    def new_buffer(self, dtype, size, wild):
        self.buffers.append(Buffer(dtype, size, wild))
        return len(self.buffers) - 1

    def shared_base(self, dtype):
        """A pointer into this program's part of a buffer that other arguments overlap."""
        if dtype not in self.shared:
            buffer = self.new_buffer(dtype, (SHARED_SIZE + 32) * math.prod(self.grid), False)
            self.shared[dtype] = [
                self.parameter(View(buffer, self.pick(0, 0, 1, 16))) for _ in range(self.pick(1, 2))
            ]
        slabs = self.slabs(self.programs, SHARED_SIZE + 32)[0]
        return " + ".join([self.pick(*self.shared[dtype]), *slabs, *self.pick([], [], ["1"], ["16"])])

    def slabs(self, programs, span):
        """Terms that keep programs apart, and the span of them all."""
        terms = []
        for program in programs:
            if program.highest:
                terms.append(f"{program.name} * {self.number(span)}")
                span *= program.highest + 1
        return terms, span

    def access(self, dtype, shape, writable, tame=True, slack=0):
        """With `slack`, the pointer may move on by that many elements."""
        writable = writable or self.chance(0.4)
        coordinates = [self.coordinate(size, writable) for size in shape]
        terms, span = self.layout(coordinates, writable)
        span += slack
        masks = [
            along(f"({each.mask})", axis, len(shape)) for axis, each in enumerate(coordinates) if each.mask
        ]
        if shape and self.chance(0.15):
            masks.append(self.odd_mask(coordinates, shape))
        elif not shape and self.chance(0.3):
            masks.append(f"{self.pick(*self.counters).name} < {self.number(self.pick(0, 1, 2))}")
        if span <= SHARED_SIZE and writable and self.chance(0.3):
            pointer = " + ".join([self.shared_base(dtype), *terms])
        else:
            told_apart = {each.program for each in coordinates}
            slabs, span = self.slabs(
                [p for p in self.programs if writable and p.name not in told_apart], span
            )
            start, backward = self.pick(0, 0, 0, 1, 3), not slack and self.chance(0.06)
            base = self.parameter(View(self.new_buffer(dtype, span + start, not tame), start, backward))
            parts = [*slabs, *terms]
            grouped = [f"({' + '.join(parts)})"] if parts and self.chance(0.3) else parts
            pointer = (" - " if backward else " + ").join([base, *grouped])
        mask = self.let(" & ".join(masks)) if masks else None
        self.accesses.append(Access(self.let(pointer), mask, dtype, shape, writable, tame))
        return self.accesses[-1]
