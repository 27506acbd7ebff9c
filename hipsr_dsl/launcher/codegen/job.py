"""One thread's part in a launch: it takes ranges of programs, runs them and times them.

The grid is cut into one contiguous part a thread. A thread takes half of what is left of its part, again and
again, and then does the same to the other parts. So ranges are long, which lets a program reuse what the one
before it packed, and costs that rise or fall steadily even out.
"""

from __future__ import annotations

import enum
from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_void_p

from hipsr_dsl.backends.llvm.notation import Code, Ref, Word, exported, routine
from hipsr_dsl.launcher.abi import Context, CpuLaunch, Watch
from hipsr_dsl.launcher.codegen.exclusion import hold
from hipsr_dsl.launcher.codegen.pool import SPIN_NANOSECONDS

# In nanoseconds.
_SIGNAL_INTERVAL = 50_000_000
_SHORTEST_RANGE = 2_000
LONGEST_RANGE = 30_000_000

_RANGE_GROWTH = 64  # The first programs may be the cheap ones.
CACHE_LINE = 64


class Stop(enum.IntEnum):
    INTERRUPTED = 1
    OUT_OF_MEMORY = 2
    DEADLOCKED = 3
    STRAYED = 4


class Part(Structure):
    _fields_ = [("next", c_int64), ("end", c_int64), ("padding", c_int64 * 6)]


class Job(Structure):
    """What the threads of one launch share."""

    _fields_ = [
        ("launch", POINTER(CpuLaunch)),
        ("poll", c_void_p),
        ("parts", POINTER(Part)),
        ("part_count", c_int64),
        ("range_shift", c_int64),  # A range is what is left of a part, shifted right by this.
        ("per_program", c_double),
        *((name, c_int64) for name in ("limit", "stopped", "busy", "python_state", "signals_checked")),
        ("working", c_int32),  # Threads that may be running programs. The caller sleeps on it.
        ("caller_sleeps", c_int32),
        ("waiting", c_int64),  # Those of them whose program waits for another.
        *((name, c_int64) for name in ("last_progress", "is_adding", "extra_threads", "extra_count")),
        *((name, c_int64) for name in ("stray_count", "stray_site", "stray_parameter")),
    ]


class Pace(Structure):
    """One thread's knowledge of how fast programs run. A kernel is given it, as a `Watch`."""

    _fields_ = [
        *Watch._fields_,
        ("memory", c_void_p),  # The allocation that holds its scratch, which starts with its size.
        ("job", POINTER(Job)),
        ("per_program", c_double),
        ("limit", c_int64),  # The most programs in its next range.
        *((name, c_int64) for name in ("clock", "busy", "is_waiting")),
    ]


class _Scratch(Structure):
    _fields_ = [("key", c_int64)]


def new_pace(code: Code, job: Ref[Job]) -> Ref[Pace]:
    pace = code.new(Pace)
    pace.poll, pace.job, pace.clock = job.poll, job, code.system.now()
    pace.threads, pace.hold = job.launch.threads, code.choose(job.launch.may_lock, code.address_of(hold), 0)
    return pace


def programs_in(nanoseconds: int, per_program: Word) -> Word:
    return (per_program.code.word(nanoseconds) / per_program).whole() + 1


def check_signals(code: Code, pace: Ref[Pace], now: Word) -> None:
    """Python runs signal handlers on its main thread alone. That is never a worker, so it is the caller."""
    job = pace.job
    with (
        code.when(now - job.signals_checked > _SIGNAL_INTERVAL),
        code.when(code.system.this_thread() == code.shared(Context).main_thread),
        code.when(job.at("stopped").load() == 0),
    ):
        code.invoke("PyEval_RestoreThread", job.python_state)
        with code.when(code.invoke("PyErr_CheckSignals", returns="i32")):
            job.at("stopped").swap(Stop.INTERRUPTED)
        code.invoke("PyEval_SaveThread")
        job.signals_checked = code.system.now()
        pace.clock += job.signals_checked - now


@exported
def initialise(code: Code) -> Word:
    return code.system.new_local(code.shared(_Scratch).at("key"), code.address_of(_release))


@routine
def _release(code: Code, memory: Word) -> None:
    code.invoke("free", memory)


@routine
def _borrow_memory(code: Code, size: Word) -> Word:
    """This thread's, or null. A signal handler that launches meanwhile gets other memory."""
    key = code.shared(_Scratch).key
    held = code.system.get_local(key)
    code.system.set_local(key, code.word(0))
    with code.when(held):
        code.return_if(held[0] >= size, held)
    _release(code, held)
    with code.when(fresh := code.invoke("malloc", size + 2 * CACHE_LINE)):
        fresh[0] = size
    return fresh


def _call_kernel(code: Code, pace: Ref[Pace], first: Word | int, last: Word | int) -> None:
    launch, scratch = pace.job.launch, pace.memory + CACHE_LINE & -CACHE_LINE
    code.invoke(launch.kernel.function, launch.arguments, launch.grid, first, last, scratch, pace)


@routine
def finish(code: Code, pace: Ref[Pace]) -> None:
    """Add the thread's private sums to their tensors, and give its memory back."""
    code.return_if(pace.memory == 0)
    with code.when(pace.is_gathering):
        _call_kernel(code, pace, 0, 0)
    key = code.shared(_Scratch).key
    _release(code, code.system.get_local(key))
    code.system.set_local(key, pace.memory)
    pace.memory = pace.is_gathering = 0


@routine
def run_range(code: Code, pace: Ref[Pace], first: Word, last: Word) -> None:
    """Run programs [first, last), and update the pace."""
    job = pace.job
    kernel = job.launch.kernel
    with code.when(pace.memory == 0):
        pace.memory = _borrow_memory(code, kernel.scratch_bytes)
    with code.when(pace.memory == 0):
        job.at("stopped").swap(Stop.OUT_OF_MEMORY)
        code.ret()
    _call_kernel(code, pace, first, last)
    now, count = code.system.now(), last - first
    elapsed = now - pace.clock + 1
    pace.clock, pace.busy, pace.per_program = now, pace.busy + elapsed, elapsed / count
    with code.when(kernel.waits) as otherwise:
        job.at("last_progress").swap(now)
        otherwise()
        proven = pace.limit.max(count.min(1 << 50) * _RANGE_GROWTH)
        pace.limit = programs_in(LONGEST_RANGE, pace.per_program).min(proven)
    check_signals(code, pace, now)


@routine
def take_programs(code: Code, job: Ref[Job], home: Word) -> None:
    """For a thread that is counted as `working`."""
    pace = new_pace(code, job)
    pace.per_program, pace.limit = job.per_program, job.limit
    with code.each(home + job.part_count, home) as visit, code.loop() as continue_while:
        part = job.parts[visit % job.part_count]
        left = part.end - part.at("next").load()
        continue_while((left > 0) & (job.at("stopped").load() == 0))
        # The latest programs may have been the cheap ones, such as those that return early.
        least = programs_in(_SHORTEST_RANGE, pace.per_program.max(job.per_program))
        count = (left >> job.range_shift).max(least).min(left).min(pace.limit)
        first = part.at("next").fetch_add(count)
        continue_while(first < part.end)
        run_range(code, pace, first, (first + count).min(part.end))
    finish(code, pace)
    job.at("busy").fetch_add(pace.busy)
    with code.when(job.at("working").fetch_add(-1) == 1), code.when(job.at("caller_sleeps").load()):
        code.system.wake(job.at("working"), 1)


@routine
def work(code: Code, job: Ref[Job], home: Word) -> None:
    """The caller's home is 0. It stays until no thread is running a program, and looks out for Ctrl-C."""
    job.at("working").fetch_add(1)
    take_programs(code, job, home)
    code.return_if(home)
    pace = new_pace(code, job)
    with code.loop() as continue_while:
        continue_while(working := job.at("working").load())
        with code.when(code.system.now() - pace.clock > SPIN_NANOSECONDS):
            job.at("caller_sleeps").swap(True)
            code.system.sleep(job.at("working"), working, _SIGNAL_INTERVAL)
            check_signals(code, pace, code.system.now())
