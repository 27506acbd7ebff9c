"""Keeps vectors long where elements alternate, as the parts of complex numbers do."""

from __future__ import annotations

from hipsr_dsl.backends.cpu.ops import FIELD_STORE
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import (
    COMPUTED,
    Element,
    beneath_views,
    long_axes,
    operand_elements,
    reorders,
    whole,
)
from hipsr_dsl.tile.analysis.indices.affine import form_along
from hipsr_dsl.tile.analysis.indices.facts import Facts, find_facts
from hipsr_dsl.tile.analysis.indices.ranges import Range
from hipsr_dsl.tile.analysis.memory import MemoryModel, effects_in, releases
from hipsr_dsl.tile.ir import Op, Program, Shape, Type, Value
from hipsr_dsl.tile.ops import AXIS, BASE, CORNER, DATA, IF_FALSE, IF_TRUE, MASK, OFFSETS, SOURCE
from hipsr_dsl.tile.rewriter import Builder, erase, replace

_MOST_FIELDS = 4
_SHORTEST_ROW = 8
_FARTHEST_APART = 1000  # Ops between the stores of a record.
_DEEPEST_SUM = 6
_FAR_FROM_WRAPPING = Range(-(1 << 30), 1 << 30)


def interleave_joins(program: Program, target: CpuTarget) -> None:
    """A reshape of `[..., n, 2]` to `[..., 2 * n]` picks from its columns, with their lanes doubled."""
    for op in program.body.walk("reshape"):
        source, type = op[SOURCE], op.result.type
        if len(source.shape) < 2 or not source.made_by("arith.select"):
            continue
        *outer, rows, count = source.shape
        if count not in (2, _MOST_FIELDS) or rows < _SHORTEST_ROW or type.shape[-1] < rows * count:
            continue
        build, flat = Builder.before(op), Type("i32", (*outer, rows * count))
        position = _positions(build, flat.shape)
        row, joined = build.binary("shrui", position, count.bit_length() - 1), None
        for field in range(count):
            corner = CORNER((*(0 for _ in outer), 0, field))
            column = build.value("slice", [source], type._replace(shape=(*outer, rows, 1)), corner)
            column = build.value("reshape", [column], type._replace(shape=(*outer, rows)))
            picked = build.value("gather", [column, row], type._replace(shape=flat.shape), AXIS(len(outer)))
            if joined:
                is_field = build.compare("eq", build.binary("andi", position, count - 1), field)
                picked = build.select(is_field, picked, joined)
            joined = picked
        assert joined
        replace(op, joined if joined.shape == type.shape else build.value("reshape", [joined], type))


def gather_repeats(program: Program, target: CpuTarget) -> None:
    """A reshape that only repeats each element of a row, or all of it, is a gather from the row.

    Packed weights are spread so, by `interleave(w, w)`, and so are the shifts that unpack them.
    """
    repeats: dict[Element, tuple[Value, int]] = {}  # What each such gather repeats, and how often.
    for op in filter(reorders, program.body.walk("reshape")):
        source, type, build = op[SOURCE], op.result.type, Builder.before(op)
        if (select := source.made_by("arith.select")) and select[IF_TRUE] is select[IF_FALSE]:
            source = select[IF_TRUE]
        (*outer, count), (_, point) = source.shape, beneath_views((source, whole(source.shape)))
        axes = {each.axis for each in point} - {None}
        if not axes or COMPUTED in point or count == 1 or count.bit_count() > 1 or type.shape[-1] % count:
            continue
        if axes == {len(outer)}:
            row, flat = _corner(build, source, (*[1] * len(outer), count), (count,)), type.shape[-1:]
            places = build.binary("andi", _positions(build, flat), count - 1)
            tiled = build.value("gather", [row, places], type._replace(shape=flat), AXIS(0))
            replace(op, build.value("broadcast", [tiled], type))
        elif len(outer) not in axes and type.shape == (*outer[:-1], outer[-1] * count):
            rows = _corner(build, source, (*outer, 1), tuple(outer))
            earlier = beneath_views((rows, whole(rows.shape)))
            rows, before = repeats.get(earlier, (rows, 1)) if earlier[0].shape == rows.shape else (rows, 1)
            places = build.binary("shrui", _positions(build, type.shape), (count * before).bit_length() - 1)
            replace(op, spread := build.value("gather", [rows, places], type, AXIS(len(outer) - 1)))
            repeats[spread, whole(type.shape)] = rows, count * before


def _corner(build: Builder, tile: Value, shape: Shape, reshaped: Shape) -> Value:
    corner = build.value("slice", [tile], tile.type._replace(shape=shape), CORNER((0,) * len(shape)))
    return build.value("reshape", [corner], tile.type._replace(shape=reshaped))


def _positions(build: Builder, shape: Shape) -> Value:
    """Along the last axis."""
    positions = build.value("iota", [], Type("i32", shape[-1:]))
    return build.value("broadcast", [positions], Type("i32", shape)) if shape[1:] else positions


def merge_strided_stores(program: Program, target: CpuTarget) -> None:
    """Stores to `2 * i` and to `2 * i + 1` become one, which has a field for each."""
    strides = {op: stride for op in program.body.walk("store") if (stride := _stride_of(op))}
    if not strides:
        return
    memory, facts = MemoryModel(program), find_facts(program)
    for store in list(strides):
        if store in strides and (record := _record_from(store, strides, memory, facts)):
            *_, last = record.values()
            fields = [record[distance] for distance in sorted(record)]
            access = [fields[0][role] for role in (BASE, OFFSETS, MASK)]
            Builder.before(last).op(FIELD_STORE, [*access, *(each[DATA] for each in fields)])
            for each in fields:
                erase(each)
                del strides[each]


def _stride_of(store: Op) -> int | None:
    axes = long_axes(store[OFFSETS].shape)
    form = form_along(store[OFFSETS], axes[-1]) if axes and not releases(store) else None
    stride = form.steps[axes[-1]].known if form and form.steps else None
    return stride if stride and 1 < stride <= _MOST_FIELDS else None


def _record_from(
    first: Op, strides: dict[Op, int], memory: MemoryModel, facts: dict[Value, Facts]
) -> dict[int, Op] | None:
    """The first and the stores that fill its gaps, in program order, by their distance from it."""
    record, op, count, point = {0: first}, first, strides[first], whole(first[OFFSETS].shape)
    for _ in range(_FARTHEST_APART):
        if (op := op.next) is first.block.end or op.is_control_flow:
            return None
        if op in strides and (op[BASE], op[MASK]) == (first[BASE], first[MASK]):
            distance = _distance((first[OFFSETS], point), (op[OFFSETS], point), facts, _DEEPEST_SUM)
            if distance is None or distance in record:
                return None
            record[distance] = op
            if len(record) == count:
                break
        elif any(memory.conflict(first, each) for each in effects_in(op)):
            return None
    fills = len(record) == count == max(record) - min(record) + 1
    return record if fills and _records_are_apart(record[min(record)][OFFSETS], count, facts) else None


def _records_are_apart(offsets: Value, count: int, facts: dict[Value, Facts]) -> bool:
    """Were one row's first field another's second, the order of the stores would show."""
    *others, axis = long_axes(offsets.shape)
    form = form_along(offsets, axis)
    return facts[offsets].divisor % count == 0 or bool(form and not form.conditions and not others)


def _distance(first: Element, second: Element, facts: dict[Value, Facts], depth: int) -> int | None:
    """`second - first`, if the two are sums that differ only in constants."""
    (a, at_a), (b, at_b) = first, second = beneath_views(first), beneath_views(second)
    if a.constant is not None and b.constant is not None:
        return int(b.constant - a.constant)
    if any(each.axis == COMPUTED.axis for each in (*at_a, *at_b)):  # Which element is meant has been lost.
        return None
    if first == second:
        return 0
    lefts, rights = (operand_elements(x.op, at) if x.op and depth else [] for x, at in (first, second))
    for sign, sum_, terms, other in ((1, b, rights, first), (-1, a, lefts, second)):
        if terms and sum_.made_by("arith.addi") and (addend := terms[1][0].constant) is not None:
            rest = _distance(other, terms[0], facts, depth - 1)
            return None if rest is None else sign * (rest + int(addend))
    if not (lefts and rights):
        return None
    are_sums = a.made_by("arith.addi") and b.made_by("arith.addi")
    if not (are_sums or _extends_exactly(a, facts) and _extends_exactly(b, facts)):
        return None
    parts = [_distance(left, right, facts, depth - 1) for left, right in zip(lefts, rights, strict=True)]
    return None if None in parts else sum(part or 0 for part in parts)


def _extends_exactly(value: Value, facts: dict[Value, Facts]) -> bool:
    """Whether it widens an int32 whose distance from another such cannot have wrapped."""
    op = value.made_by("arith.extsi")
    return op is not None and op[0].type.bits == 32 and facts[op[0]].range.within(_FAR_FROM_WRAPPING)
