"""The ops and attributes that the CPU's passes add to the tile IR."""

from __future__ import annotations

from typing import NamedTuple

from hipsr_dsl.tile.ir import Attribute, Op, Trait, Value
from hipsr_dsl.tile.ops import (
    ACCESS,
    ADDEND,
    DATA,
    DESCENDING,
    LEFT,
    RIGHT,
    SOURCE,
    VALUES,
    accesses_a_tile_of_offsets,
    allow,
    define,
    define_records,
    keeps_the_element,
    keeps_the_shape,
    keeps_the_size,
)


class Scratch(NamedTuple):
    """The buffer of a stored tile's type. `storage` says how the elements lie in it."""

    offset: int  # In bytes.


class Slots(NamedTuple):
    """A packed operand has room for several iterations: see `dot.packing_cache`."""

    ring: int = 1
    kept: int = 0


class RegisterBlock(NamedTuple):
    """The part of a dot's result that a micro-kernel holds in registers."""

    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


define_records(Scratch, Slots, RegisterBlock)

VECTOR_AXIS = Attribute[int]("vector_axis", int, -1)  # Vectors run along it, and a copy is contiguous on it.
SOURCE_AXIS = Attribute[int]("source_axis", int)
NEST = Attribute[int]("nest", int, -1)  # Ops with one number share their loops.
PANEL = Attribute[int]("panel", int, 0)  # The last axis is cut into strips this wide.
SLOTS = Attribute[Slots]("slots", Slots, Slots())
MAY_STAY_UNPACKED = Attribute[bool]("may_stay_unpacked", bool, False)
MICROKERNEL = Attribute[str]("microkernel", str)
BIASED = Attribute[bool]("biased", bool, False)  # The left operand's bytes have their top bits flipped.
BLOCK = Attribute[RegisterBlock]("block", RegisterBlock)
WANTED = Attribute[int]("wanted", int)
PRIVATE = Attribute[bool]("private", bool, False)  # An update that may go to the thread's own copy.
LOCKED = Attribute[bool]("locked", bool, False)  # It may reach its tensor by plain stores, under locks.
BATCH = Attribute[int]("batch", int, 1)  # It runs once for this many iterations of its loop.
TURN = Attribute[int]("turn", int, 0)  # After this many iterations, the next program may have its turn.


def fills_words_from_rows(op: Op) -> bool:
    return op.result.type.element == "i32" and op[SOURCE].shape == _unpacked_shape(op.result, op[SOURCE])


def multiplies_packed(op: Op) -> bool:
    (*batch, rows, columns), depth = op.result.shape, op[LEFT].shape[-1]
    shapes = op[LEFT].shape, _unpacked_shape(op[RIGHT], op[LEFT])
    return (
        shapes == ((*batch, rows, depth), (*batch, depth, columns))
        and op[ADDEND].type[:3] == op.result.type[:3]
    )


def _unpacked_shape(words: Value, narrow: Value) -> tuple[int, ...]:
    *batch, rows, columns = words.shape
    return *batch, rows * words.type.bits // narrow.type.bits, columns


_COPY, _SAME = [Trait.COPY], [keeps_the_element, keeps_the_shape]
# A lazy tile, computed into scratch.
define("cpu.materialise", [SOURCE], [], _COPY, _SAME)
# The same, for a micro-kernel to read.
define("cpu.pack", [SOURCE], [PANEL, SLOTS, MAY_STAY_UNPACKED], _COPY, _SAME)
# A stored tile, stored again with another axis contiguous.
define("cpu.transpose", [SOURCE], [VECTOR_AXIS, SOURCE_AXIS, PANEL, SLOTS], _COPY, _SAME)
# The scratch of a row-major tile, read with another shape.
define("cpu.reinterpret", [SOURCE], rules=[keeps_the_element, keeps_the_size])
# Stored rows, padded to a power of two. The first that are `wanted` of each are the least, in order.
define("cpu.sort_rows", [SOURCE], [DESCENDING, WANTED], rules=[keeps_the_element])
# A stored tile of narrow elements, with those of each column's neighbouring rows packed into 32-bit words.
define("cpu.pack_words", [SOURCE], [PANEL, SLOTS], rules=[fills_words_from_rows])
# A dot of stored tiles. The right one may be in words.
define(
    "cpu.microkernel", [LEFT, RIGHT, ADDEND], [MICROKERNEL, BLOCK, BIASED, BATCH], rules=[multiplies_packed]
)

# A store whose data goes to `offsets`, and whose further values go to `offsets + 1` and so on.
FIELD_STORE = "cpu.store_fields"
define(FIELD_STORE, [*ACCESS, VALUES], [], [Trait.WRITES], [accesses_a_tile_of_offsets], results=0)

COMPUTING_COPIES = ("cpu.materialise", "cpu.pack")
STORES = ("store", FIELD_STORE)
NESTED = (*COMPUTING_COPIES, *STORES, "reduce", "atomic_rmw", "atomic_cas")  # Those that loop nests hold.
allow(VECTOR_AXIS, *NESTED)
allow(NEST, *NESTED)
allow(TURN, "for")
allow(PRIVATE, "atomic_rmw")
allow(LOCKED, "atomic_rmw")


def fields_of(store: Op) -> tuple[Value, ...]:
    return store.operands[ACCESS.index(DATA) :]
