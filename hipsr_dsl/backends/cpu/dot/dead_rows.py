"""Shrinks the tiles of dots to the rows that are stored.

A GPU's dots have at least 16 rows, so one token is a row of 16, with a mask such as `pid * 16 + i < 1` on its
store. All that flows from the dot to that store needs just one. Unless that mask is sure to end there, the
kernel tests that it does, and keeps its whole tiles for when it does not. A kernel that is one dot of 16 rows
is made for a few tokens, so it gets such a version even if their number is an argument.
"""

from __future__ import annotations

import functools

from hipsr_dsl.backends.cpu.dot.vectors import FEW_ROWS, streams_matrix
from hipsr_dsl.backends.cpu.sections import bound_along, flow_from, is_summed_over
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import Element, conjuncts, whole
from hipsr_dsl.tile.analysis.indices.affine import AffineAnalysis, terms_of
from hipsr_dsl.tile.analysis.slices import backward_slice
from hipsr_dsl.tile.edges import edges_of
from hipsr_dsl.tile.ir import Block, Op, Program, Type, Value
from hipsr_dsl.tile.ops import AXIS, CORNER, MASK
from hipsr_dsl.tile.rewriter import Builder, clone_ops

_LEAST_GPU_ROWS = 16


def drop_dead_rows(program: Program, target: CpuTarget) -> None:
    axes: dict[Value, int] = {}
    doubts: dict[Element, int] = {}  # Masks, each with the axis of the rows.
    rows = 0
    for dot in program.body.walk("dot"):
        height, axis = dot.result.shape[-2], len(dot.result.shape) - 2
        if dot.result in axes or not (flow := flow_from((dot.result, axis))) or not flow.stores:
            continue
        limits = [_limit(program, store, along, _guess(program, dot)) for store, along in flow.stores]
        needed = max(count for count, _ in limits)
        joined = {*axes.items(), *flow.sections}
        if 2 * needed <= height and rows in (0, needed) and len(joined) == len(dict(joined)):
            rows, axes = needed, axes | dict(flow.sections)
            doubts |= {term: along for (_, term), (_, along) in zip(limits, flow.stores, strict=True) if term}
    if doubts:
        clones = _make_two_versions(program, doubts, rows)
        axes = {clones[tile]: axis for tile, axis in axes.items()}
    if axes:
        _shrink(program, axes, rows)


def _guess(program: Program, dot: Op) -> int:
    """How many rows to be ready for when the mask does not tell, or 0."""
    is_alone = program.body.walk("dot") == [dot] and any(op.is_loop for op in dot.block.ancestors())
    return FEW_ROWS if is_alone and dot.result.shape[:-1] == (_LEAST_GPU_ROWS,) and streams_matrix(dot) else 0


def _limit(program: Program, store: Op, axis: int, guess: int) -> tuple[int, Element | None]:
    """How many rows a store is likely to write, and the mask that says so, unless that is certain."""
    height = store[MASK].shape[axis]
    best: tuple[int, Element | None] = height, None
    for term in conjuncts((store[MASK], whole(store[MASK].shape))):
        analysis = AffineAnalysis({axis: height})
        if (
            not (bound := bound_along(term, analysis))
            or axis not in bound.steps
            or bound.steps[axis].known != -1
        ):
            continue
        if certain := analysis.interval(bound).fails_from.known:
            best = min(best, (certain, None), key=lambda limit: limit[0])
            continue
        factors = terms_of(bound.base)
        likely = factors.pop(None, 0) + 1
        likely = guess if any(factor > 0 for factor in factors.values()) else likely
        if 0 < likely < best[0] and _sources(program, term):
            best = likely, term
    return best


def _sources(program: Program, term: Element) -> list[Value] | None:
    """What it takes to compute a mask at the start of the program."""
    return backward_slice([term[0]], program.body, lambda op: op.definition.is_pure and not op.blocks)


def _make_two_versions(program: Program, masks: dict[Element, int], rows: int) -> dict[Value, Value]:
    """Returns the values of the version that runs if the masks are false from `rows` on."""
    body, short, tall, ops = program.body, Block(), Block(), program.body.ops
    build, seen = Builder.before(body.end), []
    for term, axis in masks.items():
        early: dict[Value, Value] = {}
        clone_ops((each.op for each in _sources(program, term) or () if each.op), build, early)
        mask, along = early[term[0]], [each.axis for each in term[1]].index(axis)
        corner = tuple(rows if each.axis == axis else each.offset for each in term[1])
        shape = tuple(extent - rows if each == along else 1 for each, extent in enumerate(mask.shape))
        rest = build.value("slice", [mask], Type("i1", shape), CORNER(corner))
        seen.append(build.reduce("or", build.value("reshape", [rest], Type("i1", (shape[along],))), 0))
    build.op("if", [functools.reduce(functools.partial(build.binary, "ori"), seen)], blocks=[tall, short])
    clones: dict[Value, Value] = {}
    clone_ops(ops, Builder.before(short.end), clones)
    for op in ops:
        Builder.before(tall.end).move(op)
    return clones


def _shrink(program: Program, axes: dict[Value, int], rows: int) -> None:
    """Gives the tiles `rows` on their axes, and slices what flows into them from others."""

    def shortened(type: Type, axis: int) -> Type:
        return type._replace(shape=(*type.shape[:axis], rows, *type.shape[axis + 1 :]))

    @functools.cache
    def sliced(tile: Value, axis: int) -> Value:
        build, type = Builder.where_defined(tile), shortened(tile.type, axis)
        if tile.constant is not None:
            return build.constant(type, tile.constant)
        return build.value("slice", [tile], type, CORNER((0,) * len(tile.shape)))

    for op in program.body.walk():
        for user, position, axis in _feeding(op, axes):
            if user[position].shape and user[position] not in axes:
                user[position] = sliced(user[position], axis)
    for tile, axis in axes.items():
        tile.type = shortened(tile.type, axis)


def _feeding(op: Op, axes: dict[Value, int]) -> list[tuple[Op, int, int]]:
    """The operands that have to be as short as what the op makes or stores, each with its axis."""
    if op.is_control_flow:
        edges = (edge for edge in edges_of(op) if edge.targets[0] in axes)
        return [
            (user, position, axes[edge.targets[0]]) for edge in edges for user, position in edge.passed_at
        ]
    if (axis := axes.get(op.results[0] if op.results else op[-1]) if op.operands else None) is None:
        return []
    if op.name == "reduce":
        axis += axis >= op[AXIS]
    positions = (
        each for each in range(len(op.operands)) if not (op.name == "dot" and is_summed_over(op, each, axis))
    )
    return [(op, position, axis) for position in positions]
