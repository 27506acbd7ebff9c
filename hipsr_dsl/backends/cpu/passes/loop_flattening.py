"""Makes one loop of two that carry the same tiles, as a convolution's do over its taps and its channels.

The tiles then stay where they are, and a dot can take batches of iterations and keep its packed operands.
"""

from __future__ import annotations

from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.memory import MemoryModel, is_volatile
from hipsr_dsl.tile.edges import BOUNDS, first_values, next_values
from hipsr_dsl.tile.ir import Block, Op, Program, Type, Value
from hipsr_dsl.tile.ops import BASE
from hipsr_dsl.tile.rewriter import Builder, replace, replace_uses

_COUNT = Type("i64")
_SMALLEST_TILE = 256
_MOST_REPEATED = 32


def flatten_loops(program: Program, target: CpuTarget) -> None:
    memory = MemoryModel(program)
    for outer in reversed(program.body.walk("for")):
        inner = outer.blocks[0].end.previous
        if inner.name == "for" and _gains(inner):
            _hoist_invariant_scalars(outer)
            if _nests_perfectly(outer, inner, memory):
                _flatten(outer, inner)


def _gains(inner: Op) -> bool:
    """Each iteration will take a division. Without a dot, all that is saved is a copy before and after."""
    is_large = any(each.type.size >= _SMALLEST_TILE for each in inner.results)
    is_short = all(bound.constant is not None for bound in inner.operands[:BOUNDS])
    # What lies between the two loops will be repeated, which costs little only for a few offsets and masks.
    repeated = [op.result for op in inner.block.ops if op.is_elementwise and op.result.shape]
    is_cheap = len(repeated) <= _MOST_REPEATED and not any(each.type.is_float for each in repeated)
    return is_large and is_cheap and (is_short or bool(inner.blocks[0].walk("dot")))


def _hoist_invariant_scalars(loop: Op) -> None:
    """Such as the bounds of a loop within it that has just been flattened."""
    body = loop.blocks[0]
    for op in body.ops:
        is_scalar = (op.is_elementwise or op.name == "constant") and not op.result.shape
        if is_scalar and not any(operand.block is body for operand in op.operands):
            Builder.before(loop).move(op)


def _nests_perfectly(outer: Op, inner: Op, memory: MemoryModel) -> bool:
    """What comes before the inner loop must be safe to repeat in each of its iterations."""
    body, leaving = outer.blocks[0], dict(zip(inner.operands[BOUNDS:], inner.results, strict=True))
    passed = next_values(outer)
    passes_through = all(each.only_user is inner and leaving.get(each) is passed[each] for each in passed)
    has_own_tiles = any(each.shape and each not in passed for each in inner.operands[BOUNDS:])
    has_own_bounds = any(bound.block is body for bound in inner.operands[:BOUNDS])
    is_simple = passes_through and not has_own_tiles and not has_own_bounds
    return is_simple and all(_can_repeat(op, memory) for op in body.ops[:-1])


def _can_repeat(op: Op, memory: MemoryModel) -> bool:
    if op.name == "load":
        return not (is_volatile(op) or memory.has_release or memory.may_be_written(op[BASE]))
    return op.is_elementwise or op.is_view or op.name in ("constant", "iota")


def _flatten(outer: Op, inner: Op) -> None:
    build, entering, firsts = Builder.before(outer), inner.operands[BOUNDS:], first_values(outer)
    passed, types = next_values(outer), [each.type for each in entering]
    outer_trips, inner_trips = (_trips(build, loop) for loop in (outer, inner))
    trips, body = build.binary("muli", outer_trips, inner_trips), Block([_COUNT, *types])
    operands = [build.constant(_COUNT, 0), trips, build.constant(_COUNT, 1)]
    operands += (firsts[each] if each in passed else build.constant(each.type, 0) for each in entering)
    flat = build.op("for", operands, types, blocks=[body])

    build, (number, *carried) = Builder(body.end, inner.location), body.arguments
    position = build.binary("remui", number, inner_trips)
    _count_with(build, outer, build.binary("divui", number, inner_trips))
    _count_with(build, inner, position)
    for op in outer.blocks[0].ops[:-1]:
        build.move(op)
    for old, new, first in zip(inner.blocks[0].arguments[1:], carried, inner.operands[BOUNDS:], strict=True):
        if first not in passed:  # The inner loop's own scalars start afresh in each of its first iterations.
            new = build.select(build.compare("eq", position, 0), first, new)
        replace_uses(old, new)
    for op in inner.blocks[0].ops:
        build.move(op)
    body.end.operands = inner.blocks[0].yields
    replace(outer, *(flat.results[entering.index(each)] for each in passed))


def _trips(build: Builder, loop: Op) -> Value:
    start, stop, step = (_resized(build, bound, _COUNT) for bound in loop.operands[:BOUNDS])
    last = build.binary("divui", build.binary("subi", build.binary("subi", stop, start), 1), step)
    runs = build.compare("slt", start, stop)
    return build.select(runs, build.binary("addi", last, 1), build.constant(_COUNT, 0))


def _count_with(build: Builder, loop: Op, number: Value) -> None:
    """Gives the loop's index the value that it has in the iteration of that number."""
    index, (start, _, step) = loop.blocks[0].arguments[0], loop.operands[:BOUNDS]
    distance = build.binary("muli", _resized(build, number, index.type), step)
    replace_uses(index, build.binary("addi", start, distance))


def _resized(build: Builder, number: Value, type: Type) -> Value:
    if number.type == type:
        return number
    return build.value("arith.extsi" if type.bits > number.type.bits else "arith.trunci", [number], type)
