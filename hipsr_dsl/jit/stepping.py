"""Records the values that a kernel's variables take."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator

from hipsr_dsl.jit.recording import watch_launches
from hipsr_dsl.runtime.records import Step
from hipsr_dsl.runtime.reporting import STEPPING, Stepping


@contextlib.contextmanager
def record_steps(program: int | tuple[int, ...] | None = 0) -> Iterator[list[Step]]:
    """Yield a list that gains a `Step` for each assignment in the kernels that this thread launches.

    `program` gives the ids of the one program to follow; `None` follows them all.
    """
    if program is not None:
        program = tuple(map(operator.index, program if isinstance(program, tuple) else (program,)))
    stepping = Stepping(program, [])
    token = STEPPING.set(stepping)
    try:
        with watch_launches(lambda launch: None):  # Launches leave the native path while there is a watcher.
            yield stepping.steps
    finally:
        STEPPING.reset(token)
