"""The loop over a range of programs, which may take turns. See `passes.lockstep`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.replay import replay, replay_first, replay_next
from hipsr_dsl.backends.cpu.grid_order import grid_order
from hipsr_dsl.backends.cpu.ops import TURN
from hipsr_dsl.backends.cpu.passes.lockstep import GROUP, columns_of, state_bytes
from hipsr_dsl.backends.cpu.passes.scratch import states_start
from hipsr_dsl.backends.cpu.storage import CACHE_LINE, slot_bytes
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.analysis.elements import whole
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import OFFSETS


class Programs:
    """Runs them in `grid_order`, and gives the frame the ids of each and of the next."""

    def __init__(self, frame: Frame, first: llvm.Value, last: llvm.Value) -> None:
        self._frame, self._code, self._first, self._last = frame, frame.code, first, last
        self._order = grid_order(frame.program)
        self._ids = [frame.code.variable(llvm.i64(0)) for _ in range(3)]

    @contextlib.contextmanager
    def each(self) -> Iterator[llvm.Value]:
        """Yields whether the program that ran last was the one before."""
        self._go_to(self._first)
        with self._code.count(self._first, self._last), self._step():
            yield llvm.TRUE

    def _go_to(self, number: llvm.Value) -> None:
        for axis in self._order:
            self._ids[axis].set(self._code.binary("urem", number, self._frame.grid[axis]))
            number = self._code.binary("udiv", number, self._frame.grid[axis])

    @contextlib.contextmanager
    def _step(self) -> Iterator[None]:
        frame, code, carry = self._frame, self._code, llvm.TRUE
        frame.program_ids = [each.get() for each in self._ids]
        frame.next_program_ids = list(frame.program_ids)
        for axis in self._order:
            advanced = code.add(frame.program_ids[axis], code.cast("zext", carry, "i64"))
            carry = code.compare("eq", advanced, frame.grid[axis])
            frame.next_program_ids[axis] = code.select(carry, llvm.i64(0), advanced)
        yield
        for variable, id in zip(self._ids, frame.next_program_ids, strict=True):
            variable.set(id)


class _Turn(NamedTuple):
    member: llvm.Value  # The program's place in its group.
    has_company: llvm.Value
    is_resumed: llvm.Value


class ProgramsInLockstep(Programs):
    """Goes through each group again and again, for as long as any of its members is suspended."""

    def __init__(self, frame: Frame, first: llvm.Value, last: llvm.Value) -> None:
        super().__init__(frame, first, last)
        self._suspended = frame.code.variable(llvm.i64(0))  # A bit for each member.
        self._turn, self._end_of_turn = _Turn(first, llvm.FALSE, llvm.FALSE), frame.code.fresh_name()

    @contextlib.contextmanager
    def each(self) -> Iterator[llvm.Value]:
        code, latest = self._code, self._code.variable(llvm.i64(-1))
        with code.count(self._first, self._last, GROUP) as group, code.loop() as continue_while:
            due, size = self._suspended.get(), code.minimum(code.sub(self._last, group), llvm.i64(GROUP))
            self._suspended.set(llvm.i64(0))
            self._go_to(group)
            with code.count(0, size) as member, self._step():
                self._turn = _Turn(member, code.compare("sgt", size, 1), code.compare("ne", due, 0))
                is_due = code.cast("trunc", code.binary("lshr", due, member), "i1")
                with code.when(code.select(self._turn.is_resumed, is_due, llvm.TRUE)):
                    follows = code.compare("eq", code.add(latest.get(), 1), code.add(group, member))
                    latest.set(code.add(group, member))
                    yield follows
                    code.jump(self._end_of_turn)
                    code.label(self._end_of_turn)
            continue_while(code.compare("ne", self._suspended.get(), 0))

    def resume(self, loop: Op, scalars: Sequence[llvm.Variable]) -> None:
        """At the loop's start. `scalars` are its index and those that it carries."""
        code = self._code
        self._frame.takes_turns[loop] = code.binary("and", self._turn.has_company, self._is_continued(loop))
        with code.when(self._turn.is_resumed):
            self._copy_state(loop, scalars, saves=False)

    def end_iteration(self, loop: Op, scalars: Sequence[llvm.Variable], is_due: llvm.Value) -> None:
        code = self._code
        with code.when(code.binary("and", self._frame.takes_turns[loop], is_due)):
            self._copy_state(loop, scalars, saves=True)
            bit = code.binary("shl", llvm.i64(1), self._turn.member)
            self._suspended.set(code.binary("or", self._suspended.get(), bit))
            code.jump(self._end_of_turn)
            code.label(code.fresh_name())

    def _is_continued(self, loop: Op) -> llvm.Value:
        """Whether the next program's tile starts where this one's first row ends."""
        frame, columns = self._frame, columns_of(loop, self._frame.program)
        assert columns
        offsets = columns.load[OFFSETS]
        origin = dict.fromkeys(range(len(offsets.shape)), llvm.i64(0))
        programs = (when(frame, columns.in_program, frame.body) for when in (replay, replay_next))
        now, then = (
            Evaluator(replay_first(each, columns.in_loop, loop), origin)(offsets, whole(offsets.shape))
            for each in programs
        )
        return self._code.compare("eq", self._code.sub(then, now), offsets.shape[columns.axis])

    def _copy_state(self, loop: Op, scalars: Sequence[llvm.Variable], saves: bool) -> None:
        frame, code, size = self._frame, self._code, state_bytes(loop)
        start = code.add(code.mul(self._turn.member, size), states_start(frame.program))
        state = code.offset(frame.scratch, "i8", start)
        for slot, variable in enumerate(scalars):
            word = code.offset(state, "i64", slot)
            if saves:
                code.store(variable.get(), word)
            else:
                variable.set(code.load(variable.type, word))
        for tile in (each for each in loop.results if each.shape):
            size -= slot_bytes(tile)
            places = [code.offset(state, "i8", size), frame.address(tile, [llvm.i64(0)] * len(tile.shape))]
            with code.count(0, slot_bytes(tile), CACHE_LINE) as at:
                target, source = (code.offset(each, "i8", at) for each in (places if saves else places[::-1]))
                code.store(code.load(llvm.vector_of("i64", CACHE_LINE // 8), source), target)


def programs_of(frame: Frame, first: llvm.Value, last: llvm.Value) -> Programs:
    takes_turns = any(op[TURN] for op in frame.body.walk("for"))
    return (ProgramsInLockstep if takes_turns else Programs)(frame, first, last)
