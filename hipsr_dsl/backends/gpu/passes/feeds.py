"""Finds the tiles that a loop loads only to put them in LDS, and how each can get there."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from hipsr_dsl.backends.gpu.layout.linear import Layout, axis_mask, bits_in, log2, source_bits
from hipsr_dsl.backends.gpu.layout.swizzle import VECTOR_BYTES, Swizzle, choose_flips, lane_order
from hipsr_dsl.backends.gpu.ops import MATRICES, RUNS, buffer_of, layout_of
from hipsr_dsl.backends.gpu.passes.trips import is_cheap, sinks_of
from hipsr_dsl.backends.gpu.vendor import Vendor
from hipsr_dsl.backends.llvm.elementwise import is_all_zeros
from hipsr_dsl.tile.analysis.slices import backward_slice
from hipsr_dsl.tile.ir import Op, Value
from hipsr_dsl.tile.ops import DATA, SOURCE
from hipsr_dsl.tile.rewriter import Builder

_SMALLEST_COPY = 4  # Bytes.

Bits = dict[int, int]  # For each bit of a load's index, the bit of a view of it.


@dataclass
class Feed:
    """What one ring holds. Unless it is copied, it passes through registers."""

    writes: dict[Op, Swizzle]  # The `gpu.to_lds` ops that it stands for, and the swizzle that each sees.
    copied: Op | None = None  # The load.
    swizzle: Swizzle | None = None  # As the load sees it.
    flips: Sequence[int] = ()  # See `Layout.twisted`.

    @property
    def buffer(self) -> Value:
        return next(iter(self.writes)).result


def early_writes(loop: Op, loads: Sequence[Op]) -> list[Op]:
    """The writes to LDS that take nothing but `loads`, of which nothing else has need."""
    body = loop.blocks[0]

    def is_early(op: Op) -> bool:
        if op.name != "gpu.to_lds" or op.block is not body or buffer_of(op.result).fixed:
            return False
        return bool(backward_slice([op[SOURCE]], body, lambda each: is_cheap(each) or each in loads))

    found = {write for sinks in map(sinks_of, loads) if all(map(is_early, sinks)) for write in sinks}
    return [op for op in body.ops if op in found]


def through_registers(write: Op) -> Feed:
    return Feed({write: buffer_of(write.result).swizzle})


def find_feeds(writes: Sequence[Op], vendor: Vendor, may_copy: Callable[[Op], bool]) -> list[Feed]:
    views: dict[Op, dict[Op, Bits]] = {}
    for write in writes:
        source, bits = _behind_views(write)
        if source and source.name == "load" and source.block is write.block and may_copy(source):
            views.setdefault(source, {})[write] = bits
    copy = _copy_in_lane_order if vendor.copies_in_lane_order else _copy_anywhere
    copies = [
        feed for load, each in views.items() if _suits_copy(load, each) and (feed := copy(load, each, vendor))
    ]
    return copies + [through_registers(x) for x in writes if not any(x in feed.writes for feed in copies)]


def _behind_views(write: Op) -> tuple[Op | None, Bits]:
    value = write[SOURCE]
    bits = {bit: bit for bit in bits_in(value.type.size - 1)}
    while view := value.made_by("transpose", "reshape", "arith.bitcast"):
        if view.is_view:
            bits = {source: bits[bit] for bit, source in source_bits(view).items()}
        value = view[SOURCE]
    return value.op, dict(sorted(bits.items()))


def _suits_copy(load: Op, views: dict[Op, Bits]) -> bool:
    """A copy fills with zeros, and keeps the order of each vector."""
    vector, repeated, _ = load[RUNS]
    if not is_all_zeros(load[DATA]) or repeated or layout_of(load.result).replica_mask:
        return False
    return all(
        bits[bit] == wanted
        for write, bits in views.items()
        for bit, wanted in zip(vector, buffer_of(write.result).swizzle.vector, strict=False)
    )


def _copy_anywhere(load: Op, views: dict[Op, Bits], vendor: Vendor) -> Feed | None:
    """Several views share a ring if they want each element in the same place."""
    swizzles, vector = {write: buffer_of(write.result).swizzle for write in views}, load[RUNS].vector
    places, *others = {tuple(map(swizzles[write].place, bits.values())) for write, bits in views.items()}
    if (
        others
        or any(len(swizzle.vector) < len(vector) for swizzle in swizzles.values())
        or load.result.type.itemsize << len(vector) < _SMALLEST_COPY
    ):
        return None
    return Feed(swizzles, load, Swizzle(places, vector))


def _copy_in_lane_order(load: Op, views: dict[Op, Bits], vendor: Vendor) -> Feed | None:
    """The lanes of a wave write side by side, so they swizzle by trading what they fetch.

    They trade only within a row of the tile, so they fetch the same lines, and keep what belongs to the row.
    """
    layout, vector, itemsize = layout_of(load.result), load[RUNS].vector, load.result.type.itemsize
    if itemsize << len(vector) != VECTOR_BYTES:
        return None
    row = next(
        mask for axis in range(len(layout.shape)) if (mask := axis_mask(layout.shape, axis)) & vector[0]
    )
    traded = sum(bool(bit & row) for bit in layout.lanes[: log2(vendor.banks.row_bytes // VECTOR_BYTES)])
    readers = [
        _reader(read).mapped(layout.shape, {seen: bit for bit, seen in bits.items()})
        for write, bits in views.items()
        for read in write.result.users
        if read.name == "gpu.from_lds"
    ]
    flips = choose_flips(layout, vector, traded, readers, itemsize, vendor.banks)
    if _to_twist(load, flips) is None:
        return None
    swizzle = lane_order(layout, vector, flips)
    return Feed({write: _seen_through(swizzle, bits) for write, bits in views.items()}, load, swizzle, flips)


def _reader(read: Op) -> Layout:
    return matrices.rows if (matrices := read[MATRICES]) else layout_of(read.result)


def _seen_through(swizzle: Swizzle, bits: Bits) -> Swizzle:
    places = tuple(map(swizzle.place, sorted(bits, key=bits.__getitem__)))
    return Swizzle(places, tuple(bits[bit] for bit in swizzle.vector))


def _to_twist(load: Op, flips: Sequence[int]) -> set[Op] | None:
    """The ops behind a load that `flips` would change, if all are indices, which can be computed afresh."""
    found, waiting = set[Op](), list(load.operands)
    while waiting:
        value = waiting.pop()
        if (op := value.op) not in found and layout_of(value).twisted(flips).twist:
            if not op or not (op.is_elementwise or op.is_view or op.name in ("iota", "constant")):
                return None
            found.add(op)
            waiting += op.operands
    return found


def twisted_load(load: Op, flips: Sequence[int]) -> Op:
    """Adds the same load in the twisted layout, as a pattern for copies."""
    changed, twisted = {load, *(_to_twist(load, flips) or ())}, dict[Value, Value]()
    for op in filter(changed.__contains__, load.block.ancestors()[-1].block.walk()):
        type = op.result.type._replace(layout=layout_of(op.result).twisted(flips))
        twisted[op.result] = (
            Builder.after(op).clone(op, (twisted.get(x, x) for x in op.operands), [type]).result
        )
    return load.next
