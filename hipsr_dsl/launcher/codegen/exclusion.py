"""Locks on stripes of memory, under which a launch that runs alone updates rows with plain vectors.

An atomic instruction covers 16 bytes, and a lock a whole stripe. Other launches take no locks, so the holder
of one may use plain instructions only if it then finds that no other is running. A launch that starts beside
one that locks waits until it has seen each lock free. Whoever takes a lock after that sees the newcomer.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from ctypes import Structure, c_int64, sizeof

from hipsr_dsl.backends.llvm.notation import Cell, Code, Ref, Word, exported, routine
from hipsr_dsl.core.artifact import STRIPE_BYTES
from hipsr_dsl.launcher.abi import Watch

_LOCKS = 509  # A prime, so that rows at any stride spread over all.
_SPINS = 200  # After these, the holder has probably lost its core.


class _Lock(Structure):
    _fields_ = [("is_held", c_int64), ("padding", c_int64 * 7)]


class _Exclusion(Structure):
    _fields_ = [
        *(("launches", c_int64), ("locking_launches", c_int64), ("padding", c_int64 * 14)),
        ("locks", _Lock * _LOCKS),
    ]


@contextlib.contextmanager
def running(code: Code, may_lock: Word) -> Iterator[None]:
    """Around all the programs of a launch."""
    state = code.shared(_Exclusion)
    state.at("launches").fetch_add(1)
    with code.when(state.at("locking_launches").load()), code.each(_LOCKS) as number:
        _wait_until_free(code, state.locks[number].at("is_held"))
    with code.when(may_lock):
        state.at("locking_launches").fetch_add(1)
    yield
    with code.when(may_lock):
        state.at("locking_launches").fetch_add(-1)
    state.at("launches").fetch_add(-1)


@routine
def hold(code: Code, watch: Ref[Watch], address: Word) -> Word:
    """Hold the lock of this address alone, or none for null. Returns whether plain updates are safe there."""
    state = code.shared(_Exclusion)
    wanted = Ref(_Lock, code.choose(address, state.locks[address // STRIPE_BYTES % _LOCKS].address, 0))
    with code.when(wanted.address != watch.held_lock):
        with code.when(watch.held_lock):
            Ref(_Lock, watch.held_lock).at("is_held").swap(False)
        watch.held_lock = wanted.address
        with code.when(address), code.loop() as continue_while:
            continue_while(wanted.at("is_held").swap(True))
            _wait_until_free(code, wanted.at("is_held"))
    return state.at("launches").load() == 1


def _wait_until_free(code: Code, is_held: Cell) -> None:
    spins = code.local(0)
    with code.loop() as continue_while:
        continue_while(is_held.load())
        spins.value += 1
        with code.when(spins.value > _SPINS):
            code.system.give_way()


@exported
def forget_launches(code: Code) -> None:
    """For the child of a fork, in which none is running."""
    code.fill(code.shared(_Exclusion).address, 0, sizeof(_Exclusion))
