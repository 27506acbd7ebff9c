"""Decides which tiles are stored in scratch, by inserting `cpu.materialise`. Every other tile stays lazy."""

from __future__ import annotations

from collections import defaultdict

from hipsr_dsl.backends.cpu.ops import PRIVATE
from hipsr_dsl.backends.cpu.passes.private_sums import QUEUED_UPDATES
from hipsr_dsl.backends.cpu.storage import materialise_row_major
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import (
    all_inputs,
    is_deferred,
    is_lazy,
    is_stored,
    last_readers,
    long_axes,
    reach,
    reorders,
    whole,
)
from hipsr_dsl.tile.analysis.indices.affine import contiguous_axis, divides_into_runs, form_along
from hipsr_dsl.tile.analysis.memory import MemoryModel, effects_in, is_atomic, is_volatile
from hipsr_dsl.tile.edges import edges_of, next_values
from hipsr_dsl.tile.ir import Block, Op, Program, Value
from hipsr_dsl.tile.ops import BASE, DIVISIONS, LEFT, OFFSETS, RIGHT, SOURCE
from hipsr_dsl.tile.rewriter import Builder, replace, replace_uses

_MAX_LAZY_DEPTH = 48  # Bounds the recursion of everything that follows lazy operands.
_WORTH_STORING = 4  # Vector instructions. Anything cheaper is computed again by each of its users.
_MANY_ROWS = 16
_INDEX_ARITHMETIC = {
    f"arith.{name}"
    for name in [
        "addi",
        "subi",
        "muli",
        "minsi",
        "maxsi",
        "extsi",
        "extui",
        "trunci",
        "cmpi",
        "andi",
        "select",
    ]
}
_COSTS = {"constant": 0, "iota": 0, "arith.divf": 6, "arith.remf": 50, "math.sqrt": 8, "gather": 8}
_COSTS |= dict.fromkeys((*DIVISIONS, "math.exp", "math.exp2", "math.log", "math.log2", "math.rsqrt"), 12)


def _materialise_for_all_users(tile: Value) -> None:
    replace_uses(tile, Builder.where_defined(tile).value("cpu.materialise", [tile], tile.type))


def materialise_required(program: Program, target: CpuTarget) -> None:
    """Stores what an op can only take whole, and what passes between blocks."""
    for op in program.body.walk("reshape"):
        if reorders(op):
            source = materialise_row_major(op[SOURCE])
            replace(op, Builder.before(op).value("cpu.reinterpret", [source], op.result.type))
    for op in program.body.walk():
        for position in range(len(op.results)) if op.name in ("gather", "scan", "histogram") else ():
            if is_lazy(op[position]):
                op[position] = materialise_row_major(op[position])
        for edge in edges_of(op):
            for user, position in edge.passed_at[op.name == "for" :] if edge.targets[0].shape else ():
                user[position] = materialise_row_major(user[position], Builder.before(user))
        if op.name == "for":
            _materialise_next_values(op)


def _materialise_next_values(loop: Op) -> None:
    """Gives each yielded tile scratch of its own. `update_in_place` lets most of them share the loop's."""
    body = loop.blocks[0]
    for index, (carried, tile) in enumerate(next_values(loop).items()):
        is_local = tile.op is not None and tile.block is body
        is_stored_anyway = is_local and tile.made_by("dot") and tile.users[body.end] == 1
        if tile.shape and tile is not carried and not is_stored_anyway:
            body.end[index] = materialise_row_major(tile, None if is_local else Builder.before(body.end))


def bound_lazy_depth(program: Program, target: CpuTarget) -> None:
    depths: dict[Value, int] = {}
    for op in filter(is_deferred, program.body.walk()):
        depths[op.result] = 1 + max((depths.get(operand, 0) for operand in op.operands), default=0)
        if depths[op.result] > _MAX_LAZY_DEPTH:
            _materialise_for_all_users(op.result)


def materialise_expensive(program: Program, target: CpuTarget) -> None:
    """Stores a tile when that is cheaper than computing each element several times."""
    ops = program.body.walk()
    own_costs = {op: _own_cost(op) for op in ops if is_deferred(op)}
    costs = _total_costs(own_costs, set())
    depths = {block: sum(op.is_loop for op in block.ancestors()) for block in program.blocks()}
    nests: dict[Value, set[Op]] = defaultdict(set)  # Up to two of those that would each compute it.
    repeated: set[Value] = set()  # By a broadcast or a loop, even if it has one user.
    chosen: set[Value] = set()
    for op in reversed(ops):
        users, repeats = {op}, is_atomic(op) and not op[PRIVATE]  # Atomics go one lane at a time.
        if op in own_costs:
            tile = op.result
            if own_costs[op] and costs[tile] >= _WORTH_STORING and (len(nests[tile]) > 1 or tile in repeated):
                chosen.add(tile)
            else:
                users = nests[tile]
                repeats = tile in repeated or op.name == "broadcast" and tile.type.size > op[SOURCE].type.size
        for operand in op.operands if users else ():
            if len(nests[operand]) < 2:
                nests[operand] |= users
            if repeats or operand.op and depths[operand.block] < depths[op.block]:
                repeated.add(operand)
    _total_costs(own_costs, chosen)
    for op in own_costs:
        if op.result in chosen:
            _materialise_for_all_users(op.result)


def _total_costs(own_costs: dict[Op, int], candidates: set[Value]) -> dict[Value, int]:
    """Also drops the candidates that are cheap once those before them are stored."""
    costs: dict[Value, int] = {}
    for op, own in own_costs.items():
        operands = (1 if is_stored(x) or x in candidates else costs.get(x, 0) for x in set(op.operands))
        costs[op.result] = min(own + sum(operands), _WORTH_STORING)
        if costs[op.result] < _WORTH_STORING:
            candidates.discard(op.result)
    return costs


def _own_cost(op: Op) -> int:
    """Index arithmetic counts as free: it mostly turns into addresses and trip counts."""
    shape = op.result.shape
    if op.is_view or op.name in _INDEX_ARITHMETIC and not op.result.type.is_float:
        return 0
    if op.name in DIVISIONS and int(op[RIGHT].constant or 0).bit_count() == 1:
        return 0
    if op.name in DIVISIONS and any(_has_runs(op, axis) for axis in long_axes(shape)):
        return 0
    if op.name == "load":
        return 8 if contiguous_axis(op[OFFSETS]) is None else 1
    return _WORTH_STORING if _is_widened_for_many(op) else _COSTS.get(op.name, 1)


def _has_runs(division: Op, axis: int) -> bool:
    """It cuts a row into segments, or stands still in each, as the `%` of `i // n % m` does."""
    if divides_into_runs(division, whole(division.result.shape), axis):
        return True
    form = form_along(division[LEFT], axis)
    return bool(form and form.conditions and not form.steps and form_along(division.result, axis))


def _is_widened_for_many(op: Op) -> bool:
    """As with the scales of quantised weights. Once stored, such a tile costs its users no instruction."""
    user = op.result.only_user if op.name == "arith.extf" else None
    while user and user.is_view and user.name != "broadcast":
        user = user.result.only_user
    size = op.result.type.size
    return bool(user and user.name == "broadcast" and user.result.type.size >= _MANY_ROWS * size > _MANY_ROWS)


def materialise_overwritten_loads(program: Program, target: CpuTarget) -> None:
    """A lazy load happens when it is used. Stores it at once if memory may have changed by then."""
    memory = MemoryModel(program)
    loads = filter(is_deferred, program.body.walk("load"))
    at_risk = {load for load in loads if memory.has_release or memory.may_be_written(load[BASE])}
    for block in program.blocks() if at_risk else ():
        _materialise_stale_loads(block, at_risk, memory)


def _materialise_stale_loads(block: Block, at_risk: set[Op], memory: MemoryModel) -> None:
    pending: dict[Op, bool] = {}  # The loads of this block so far, and whether each is now stale.
    last_uses = last_readers(block)
    for position, op in enumerate(block.ops):
        if op in at_risk and is_volatile(op):
            _materialise_for_all_users(op.result)
        elif op in at_risk:
            pending[op] = False
        if not pending or is_deferred(op):
            continue
        pending = {
            load: stale for load, stale in pending.items() if last_uses.get(load.result, 0) >= position
        }
        reads, effects = [each for each in reach(all_inputs(op)) if each[0].op in pending], effects_in(op)
        for load, is_stale in list(pending.items()):
            is_hit = any(memory.conflict(load, effect) for effect in effects)
            points = [point for value, point in reads if value.op is load]
            is_safe_hit = points == [whole(load.result.shape)] and _updates_in_place(load, op)
            # A private sum that fits in its queue releases nothing until it has read all its operands.
            is_safe_hit |= op[PRIVATE] and op.result.type.size <= QUEUED_UPDATES
            pending[load] = is_stale or is_hit
            if points and (is_stale or is_hit and not is_safe_hit):
                del pending[load]
                _materialise_for_all_users(load.result)


def _updates_in_place(load: Op, store: Op) -> bool:
    """Whether `store` writes each element just where `load` read it, and no two in the same place."""
    axes = long_axes(load.result.shape)
    if (
        store.name != "store"
        or (store[BASE], store[OFFSETS]) != (load[BASE], load[OFFSETS])
        or len(axes) != 1
    ):
        return False
    form = form_along(load[OFFSETS], axes[0])
    return form is not None and form.is_contiguous(axes[0]) and not form.conditions
