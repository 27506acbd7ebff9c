"""Runs all the programs of a launch, without the GIL.

Programs are timed as they run. The times decide whether other threads are worth waking, and how many programs
to run before next looking for Ctrl-C. A launch starts from the time that the kernel's last one took, and if
its sizes are not the same, it tests that guess on a few programs first. A kernel whose launches leave threads
idle has its work in a few programs, and is given short ranges. Ranges are shorter too where some cores are
slow, so that the fast ones are not left waiting for a range that a slow one has taken.
"""

from __future__ import annotations

from ctypes import Structure, c_int64, sizeof

from hipsr_dsl.backends.llvm.notation import Code, Ref, Word, exported, routine
from hipsr_dsl.launcher.abi import MAX_RESIDENT_PROGRAMS, Context, CpuLaunch
from hipsr_dsl.launcher.codegen.exclusion import running
from hipsr_dsl.launcher.codegen.job import (
    CACHE_LINE,
    LONGEST_RANGE,
    Job,
    Pace,
    Part,
    Stop,
    finish,
    new_pace,
    programs_in,
    run_range,
    work,
)
from hipsr_dsl.launcher.codegen.pool import SPIN_NANOSECONDS, share, try_to_take
from hipsr_dsl.launcher.codegen.waiting import poll

_LEAST_SHARE = 6_000  # Fewer nanoseconds than this are not worth a thread.
_LEAST_SHARE_AFTER_REST = 40_000  # Nor are fewer than this worth waking one.
_SKEW_STEP = 16  # One uneven launch may be chance. Two within this many are not.
_HALF, _EIGHTH, _SIXTEENTH = 1, 3, 4  # As shifts.
_TRIAL_FRACTION = 1024
_BYTES_PER_WORK = 1024  # A launch's work is its programs, plus its tensors' bytes over this.


class _History(Structure):
    _fields_ = [("last_end", c_int64)]


@exported
def run(code: Code, launch: Ref[CpuLaunch]) -> int:
    """Call it with the GIL. False if it has raised."""
    kernel, job, context = launch.kernel, code.new(Job), code.shared(Context)
    total = launch.grid.x * launch.grid.y * launch.grid.z
    amount = total + launch.tensor_bytes // _BYTES_PER_WORK
    job.launch, job.poll = launch, code.address_of(poll)
    pace = new_pace(code, job)
    pace.per_program = kernel.nanoseconds_per_work * amount / total
    trial = code.choose(kernel.last_sizes == launch.sizes, total, total // _TRIAL_FRACTION + 1)
    pace.limit = programs_in(LONGEST_RANGE, pace.per_program).min(trial)

    job.signals_checked, job.python_state = pace.clock, code.invoke("PyEval_SaveThread")
    with running(code, launch.may_lock):
        with code.when(kernel.waits) as otherwise:
            _run_in_order(code, job, pace, total)
            otherwise()
            _run_programs(code, job, pace, total)
        finish(code, pace)
    code.invoke("PyEval_RestoreThread", job.python_state)

    with code.when(job.stopped == Stop.OUT_OF_MEMORY):
        code.invoke("PyErr_NoMemory")
    with code.when(job.stopped == Stop.DEADLOCKED):
        code.invoke("PyErr_SetObject", context.hipsr_error, context.deadlock_message)
    with code.when(job.stopped == Stop.STRAYED):
        call = code.word(kernel.raise_stray), code.invoke("PyTuple_New", 2)
        for position, number in enumerate((job.stray_site, job.stray_parameter)):
            code.invoke("PyTuple_SetItem", call[1], position, code.invoke("PyLong_FromLongLong", number))
        code.invoke("PyObject_CallObject", *call)
        code.invoke("Py_DecRef", call[1])
    code.return_if(job.stopped, False)
    kernel.nanoseconds_per_work, kernel.last_sizes = (pace.busy + job.busy) / amount, launch.sizes
    code.shared(_History).last_end = pace.clock
    return True


@routine
def _run_in_order(code: Code, job: Ref[Job], pace: Ref[Pace], total: Word) -> None:
    """Programs that may wait start one at a time, so that none is stuck behind one that waits for it."""
    job.parts, job.part_count, job.limit = code.new(Part), 1, 1
    job.parts.end, job.per_program, job.last_progress = total, pace.per_program, pace.clock
    job.extra_threads = code.array(MAX_RESIDENT_PROGRAMS)
    helpers, is_shared = job.launch.threads.min(total) - 1, code.local(False)
    with code.when(helpers):
        is_shared.value = try_to_take(code)
    with code.when(is_shared.value) as otherwise:
        share(code, code.address_of(work), job, helpers, job.launch.prefers_openmp)
        otherwise()
        work(code, job, 0)
    with code.each(job.extra_count) as number:
        code.system.join(job.extra_threads[number])


@routine
def _run_programs(code: Code, job: Ref[Job], pace: Ref[Pace], total: Word) -> None:
    """Alone, until what is left is worth sharing and no other Python thread has the pool."""
    # In a run of launches, waking the threads pays off over those that follow. OpenMP keeps its own awake.
    is_busy = pace.clock - code.shared(_History).last_end < SPIN_NANOSECONDS
    is_busy |= (job.launch.prefers_openmp != 0) & (code.shared(Context).openmp_parallel != 0)
    least_share, done = code.choose(is_busy, _LEAST_SHARE, _LEAST_SHARE_AFTER_REST), code.local(0)
    with code.loop() as continue_while:
        first = done.value
        continue_while((first < total) & (job.stopped == 0))
        left = total - first
        count = job.launch.threads.min(left).min((pace.per_program * left / least_share).whole())
        with code.when(count > 1), code.when(try_to_take(code)):
            finish(code, pace)
            job.per_program, job.limit = pace.per_program, pace.limit
            _divide(code, job, first, total, count)
            pace.clock = code.system.now()
            code.ret()
        done.value += left.min(pace.limit)
        run_range(code, pace, first, done.value)


@routine
def _divide(code: Code, job: Ref[Job], first: Word, last: Word, count: Word) -> None:
    """Share programs [first, last) among `count` threads."""
    job.parts = code.emit("ptr", f"alloca [{sizeof(Part)} x i8], {count.value}, align {CACHE_LINE}")
    job.part_count, start, kernel = count, code.local(first), job.launch.kernel
    with code.each(count) as index:
        job.parts[index].next = start.value
        start.value += (last - start.value) // (count - index)
        job.parts[index].end = start.value
    usual = code.choose(code.shared(Context).has_unequal_cores, _EIGHTH, _HALF)
    job.range_shift, started = code.choose(kernel.skew > _SKEW_STEP, _SIXTEENTH, usual), code.system.now()
    share(code, code.address_of(work), job, count - 1, job.launch.prefers_openmp)
    was_uneven = job.busy * 3 < (code.system.now() - started) * count * 2
    kernel.skew = (kernel.skew + code.choose(was_uneven, _SKEW_STEP, -1)).max(0).min(3 * _SKEW_STEP)
