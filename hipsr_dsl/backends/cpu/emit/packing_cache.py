"""Picks, at run time, the slot that each iteration packs an operand into. See `dot.packing_cache`."""

from __future__ import annotations

from hipsr_dsl.backends.cpu.dot.packing_cache import deciding_scalars
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.replay import replay, replay_next
from hipsr_dsl.backends.cpu.storage import slots_of
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.slices import arithmetic_slice
from hipsr_dsl.tile.ir import Value


class PackingCache:
    """Made before the first program, and told of each program, and of each step of the operand's loop."""

    def __init__(self, frame: Frame, tile: Value) -> None:
        self._frame, self._tile, self._slots = frame, tile, slots_of(tile)
        self._left_for_next = frame.code.variable(llvm.i64(0))  # Iterations that the next program will find.
        self._found = self._is_wanted_next = self._uses_kept = self.needs_packing = llvm.TRUE

    def start_program(self, follows: llvm.Value) -> None:
        """What was left is for the program after the one that ran last, which this is if it `follows`."""
        self._found = self._frame.code.select(follows, self._left_for_next.get(), llvm.i64(0))
        self._left_for_next.set(llvm.i64(0))

    def start_loop(self) -> None:
        code = self._frame.code
        self._is_wanted_next = self._next_program_packs_the_same() if self._slots.kept else llvm.FALSE
        self._uses_kept = code.binary("or", self._is_wanted_next, code.compare("sgt", self._found, 0))

    def _next_program_packs_the_same(self) -> llvm.Value:
        assert self._tile.op
        code, deciding, is_same = self._frame.code, deciding_scalars(self._tile.op) or [], llvm.TRUE
        scalars = arithmetic_slice(deciding, self._frame.body) or []
        now, then = (when(self._frame, scalars, self._frame.body).scalars for when in (replay, replay_next))
        for scalar in (each for each in deciding if now[each] != then[each]):
            bits = (code.bitcast(each[scalar], f"i{scalar.type.bits}") for each in (now, then))
            is_same = code.binary("and", is_same, code.compare("eq", *bits))
        return is_same

    def start_iteration(self, number: llvm.Value) -> None:
        code, (ring, kept) = self._frame.code, self._slots
        is_kept = code.binary("and", self._uses_kept, code.compare("slt", number, kept))
        in_ring = code.add(code.binary("urem", number, ring), kept)
        self._frame.slots[self._tile] = code.select(is_kept, number, in_ring)
        self.needs_packing = code.compare("sge", number, self._found) if kept else llvm.TRUE

    def finish_loop(self, iterations: llvm.Value) -> None:
        code = self._frame.code
        del self._frame.slots[self._tile]
        filled = code.maximum(self._found, code.minimum(iterations, llvm.i64(self._slots.kept)))
        self._left_for_next.set(code.select(self._is_wanted_next, filled, llvm.i64(0)))
