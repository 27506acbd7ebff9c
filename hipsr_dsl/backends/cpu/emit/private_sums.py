"""Where a thread's private sums wait. See `passes.private_sums`.

If the tensors are small beside the work, they go to the thread's own *copies*, which it applies at its end.
Otherwise they go to a *queue*, while their lines are fetched, and each nest applies that before it ends.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

from hipsr_dsl.backends.cpu.emit import memory
from hipsr_dsl.backends.cpu.emit.atomics import atomic, combine
from hipsr_dsl.backends.cpu.emit.evaluator import Evaluator
from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.cpu.emit.polling import Poller
from hipsr_dsl.backends.cpu.emit.runs import RUN, define_applying, held_as, identity, run_fields, widened
from hipsr_dsl.backends.cpu.ops import LOCKED
from hipsr_dsl.backends.cpu.passes.private_sums import (
    PRIVATE_BYTES,
    QUEUE_BYTES,
    QUEUE_ROOM,
    QUEUED_UPDATES,
    private_sums_of,
)
from hipsr_dsl.backends.cpu.passes.scratch import sums_start
from hipsr_dsl.backends.cpu.storage import CACHE_LINE
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm.elementwise import llvm_element
from hipsr_dsl.tile.analysis.elements import whole
from hipsr_dsl.tile.ir import Op, Program, Value
from hipsr_dsl.tile.ops import BASE, DATA, MASK, OFFSETS, UPDATE

_NO_SHIFT = llvm.i64(-1 << 63)
# How many updates a thread must make for each element of its copies, in halves. Locks make the queue cheap.
_PAYING_HALVES, _PAYING_HALVES_WITH_LOCKS = 1, 8


class PrivateSums:
    """A thread starts to gather once that pays. It does for all the tensors, so they keep their order."""

    def __init__(self, frame: Frame, program: Program, poller: Poller) -> None:
        code = frame.code
        self._frame, self._code, self._poller = frame, code, poller
        self.ops = private_sums_of(program)
        self._functions = {base: define_applying(frame, op) for base, op in self.ops.items()}
        self._queue = code.offset(frame.scratch, "i8", sums_start(program))
        self._copies: dict[Value, llvm.Value] = {}  # Each stands for its tensor's base.
        self._bytes = self._elements = llvm.i64(0)
        for base, op in self.ops.items():
            first, stop, _ = frame.bounds.of_argument(base)
            element, count = held_as(op), code.minimum(code.sub(stop, first), llvm.i64(PRIVATE_BYTES + 1))
            copy = code.offset(self._queue, "i8", code.add(self._bytes, QUEUE_BYTES))
            self._copies[base] = code.offset(copy, element, code.sub(llvm.i64(0), first))
            end = code.add(self._bytes, code.mul(count, llvm.bits_of(element) // 8))
            self._bytes = code.binary("and", code.add(end, CACHE_LINE - 1), -CACHE_LINE)
            self._elements = code.add(self._elements, count)

    @contextlib.contextmanager
    def taking_vectors(self, op: Op) -> Iterator[None]:
        """Around the op's nest."""
        queue = _Queue(self._frame, op, self._queue, functools.partial(self._apply, op, llvm.FALSE))
        self._frame.sinks[op] = functools.partial(self._take, op, self._is_gathering(op), queue)
        yield
        queue.drain()

    def take_scalar(self, op: Op) -> None:
        frame, code = self._frame, self._code
        with code.when(self._is_gathering(op)) as otherwise:
            _, offset, mask, value = (frame.scalars[each] for each in op.operands)
            with code.when(mask):
                frame.bounds.check_span(op, code.resize(offset, "i64"), (0,), llvm.TRUE)
                self._gather(op, offset, llvm.TRUE, widened(code, op, value))
            otherwise()
            atomic(frame, op, [frame.scalars[each] for each in op.operands])

    def merge(self) -> None:
        code = self._code
        for base, op in self.ops.items():
            (first, stop, _), run = self._frame.bounds.of_argument(base), code.allocate(RUN)
            for field, word in zip(run_fields(code, run, 0), (first, code.sub(stop, first)), strict=True):
                code.store(word, field)
            self._apply(op, llvm.TRUE, code.offset(self._copies[base], held_as(op), first), run, llvm.i64(1))

    def _apply(self, op: Op, is_sparse: llvm.Value, *values_and_runs: llvm.Value) -> None:
        function, base = self._functions[op[BASE]], self._frame.scalars[op[BASE]]
        self._code.call(function, "void", self._poller.watch, base, *values_and_runs, is_sparse)

    def _is_gathering(self, op: Op) -> llvm.Value:
        """Starts to, if this thread's share of the op's updates is large beside the copies."""
        code, field = self._code, self._poller.field
        flag, halves = field("is_gathering"), llvm.i64(_PAYING_HALVES)
        if op[LOCKED]:
            locks = code.compare("ne", code.load("i64", field("hold")), 0)
            halves = code.select(locks, llvm.i64(_PAYING_HALVES_WITH_LOCKS), halves)
        cost = code.mul(code.mul(self._elements, code.load("i64", field("threads"))), halves)
        pays = code.compare("uge", code.mul(self._frame.repeats, 2 * op.result.type.size), cost)
        may_start = code.binary("and", pays, code.compare("ule", self._bytes, PRIVATE_BYTES))
        with self._poller.rarely(
            code.binary("and", may_start, code.compare("eq", code.load("i64", flag), 0))
        ):
            self._clear_copies()
            code.store(llvm.i64(1), flag)
        return code.compare("ne", code.load("i64", flag), 0)

    def _clear_copies(self) -> None:
        """Each has room up to the end of its last line."""
        code = self._code
        for base, op in self.ops.items():
            first, stop, _ = self._frame.bounds.of_argument(base)
            lanes = CACHE_LINE * 8 // llvm.bits_of(held_as(op))
            with code.count(first, stop, lanes) as at:
                code.store(identity(op, lanes), code.offset(self._copies[base], held_as(op), at))

    def _take(self, op: Op, is_gathering: llvm.Value, queue: _Queue, evaluate: Evaluator) -> None:
        """One vector of updates."""
        code, bounds, point = self._code, self._frame.bounds, whole(op.result.shape)
        if (mask := evaluate(op[MASK], point)).known == 0:
            return
        with self._poller.rarely(queue.is_full()):
            queue.drain()
        mask, values = evaluate.active(mask), widened(code, op, evaluate.vector(op[DATA], point))
        run = evaluate.run((op[OFFSETS], point))
        if run := run if run and run.is_contiguous else None:
            bounds.check_span(op, run.first, run.distances, mask)
            offsets = run.offsets(code)
        else:
            bounds.check_lanes(op, offsets := evaluate.vector(op[OFFSETS], point), mask)
        with code.when(is_gathering) as otherwise:
            if run:
                self._gather(op, run.first, mask, values)
            else:  # Two lanes may have one offset.
                with memory.each_true_lane(code, mask, offsets, values) as (offset, value):
                    self._gather(op, offset, llvm.TRUE, value)
            otherwise()
            if run and mask.known:
                queue.append(run.first, values)
            else:
                with memory.each_true_lane(code, mask, offsets, values) as (offset, value):
                    queue.append(code.resize(offset, "i64"), value)

    def _gather(self, op: Op, offset: llvm.Value, mask: llvm.Value, values: llvm.Value) -> None:
        frame, address = self._frame, self._code.offset(self._copies[op[BASE]], values.element, offset)
        old = memory.load(frame, address, mask, llvm.constant(values.type, 0))
        memory.store(frame, address, mask, combine(self._code, op[UPDATE], old, values))


class _Queue:
    """Values in the order that they came, and the runs that they form."""

    def __init__(self, frame: Frame, op: Op, start: llvm.Value, apply: Callable[..., None]) -> None:
        self._code, self._apply = frame.code, apply
        self._base, self._tile = frame.scalars[op[BASE]], op.result.type
        self._values, self._runs = start, frame.code.offset(start, "i64", QUEUE_ROOM)
        self._length, self._run_count, self._shift = (frame.code.variable(llvm.i64(0)) for _ in range(3))
        self._shift.set(_NO_SHIFT)

    def is_full(self) -> llvm.Value:
        return self._code.compare("sgt", self._length.get(), QUEUED_UPDATES)

    def append(self, offset: llvm.Value, values: llvm.Value) -> None:
        """Neighbours, from `offset` on."""
        code, length = self._code, self._length.get()
        target = code.offset(self._base, llvm_element(self._tile.element), offset)
        for distance in range(0, values.lanes * self._tile.itemsize, CACHE_LINE):
            memory.prefetch(code, code.offset(target, "i8", distance), is_exclusive=True)
        code.store(values, code.offset(self._values, values.element, length))
        shift, stop = code.sub(offset, length), code.add(length, values.lanes)
        starts_run = code.cast("zext", code.compare("ne", shift, self._shift.get()), "i64")
        count = code.add(self._run_count.get(), starts_run)
        for field, word in zip(run_fields(code, self._runs, code.sub(count, 1)), (shift, stop), strict=True):
            code.store(word, field)
        for variable, word in ((self._length, stop), (self._run_count, count), (self._shift, shift)):
            variable.set(word)

    def drain(self) -> None:
        with self._code.when(self._code.compare("ne", self._length.get(), 0)):
            self._apply(self._values, self._runs, self._run_count.get())
        self._length.set(llvm.i64(0))
        self._run_count.set(llvm.i64(0))
        self._shift.set(_NO_SHIFT)
