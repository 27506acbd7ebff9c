"""Launches a kernel that prints, asserts or has checks, and acts on what it leaves in its log."""

from __future__ import annotations

import contextlib
import contextvars
import ctypes
import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from hipsr_dsl import log_format, settings
from hipsr_dsl.artifact import Artifact
from hipsr_dsl.errors import CheckError
from hipsr_dsl.runtime import records
from hipsr_dsl.runtime.checks import Tags, table_of
from hipsr_dsl.runtime.tensors import Tensor

HOST_RECORD_WORDS = 1 << 24
# Two threads that write an element at the same instant can miss each other. Small launches need not risk it.
_ONE_THREAD_ELEMENTS = 1 << 18


class Log(Protocol):
    @property
    def address(self) -> int: ...

    @property
    def on_host(self) -> bool: ...

    def write(self, words: np.ndarray) -> None: ...

    def read(self, count: int) -> np.ndarray:
        """The first words, once the launch has finished."""


class HostLog:
    on_host = True

    def __init__(self, library: ctypes.CDLL) -> None:
        self._words = np.ctypeslib.as_array(
            (ctypes.c_int64 * log_format.LOG_WORDS).in_dll(library, "hipsr_log")
        )
        self.address = self._words.ctypes.data

    def write(self, words: np.ndarray) -> None:
        self._words[: words.size] = words

    def read(self, count: int) -> np.ndarray:
        return self._words[:count].copy()


class Stepping(NamedTuple):
    program: tuple[int, ...] | None
    steps: list[records.Step]


STEPPING: contextvars.ContextVar[Stepping | None] = contextvars.ContextVar("stepping", default=None)
_lock, _tags = threading.RLock(), Tags()  # A kernel has one log, and all kernels share the tags.


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def launch_and_report(
    artifact: Artifact,
    log: Log,
    launch: Callable[[bool], None],
    grid: Sequence[int],
    given: Mapping[str, Tensor],
) -> None:
    """`launch` is told whether to keep to one thread."""
    sites = artifact.reports
    tensors = {each.name: given[each.name] for each in artifact.parameters if each.is_tensor}
    is_checked = sites[0]["kind"] == "checks"
    is_tagged = is_checked and log.on_host and settings.check_level() != "bounds"
    outs = {each.name: given[each.name] for each in artifact.parameters if is_tagged and each.role != "in"}
    with _lock:
        words = [0] * log_format.TABLES
        if is_checked:
            addresses = _tags.begin(outs, math.prod(grid))
            words[log_format.FIRST_TAG] = _tags.first
            for name, tensor in [*tensors.items(), ("", None)]:
                words += table_of(tensor, addresses.get(name, 0))
        words[log_format.WATCHED_PROGRAM] = _watched_program(grid)
        with _printing(sites, log, words):
            launch(
                is_tagged and sum(math.prod(each.shape) for each in given.values()) <= _ONE_THREAD_ELEMENTS
            )
        heading = log.read(log_format.TABLES)
        for faults in (log_format.STOPPING_FAULTS, log_format.OTHER_FAULTS):
            if heading[faults]:
                raise records.error_of(records.record_at(heading[faults + 1 :], sites), tensors, grid)
        if is_tagged and settings.check_level() == "all" and sites[0]["sees_every_write"]:
            _require_written(artifact, outs)


@contextlib.contextmanager
def _printing(sites: Sequence[records.Site], log: Log, heading: list[int]) -> Iterator[None]:
    """Start the log with `heading`, and afterwards pass on the records that the kernel has added."""
    if not any("values" in site for site in sites):
        log.write(np.array(heading))
        yield
        return
    start = len(heading)
    words = np.zeros(start + HOST_RECORD_WORDS if log.on_host else log_format.LOG_WORDS, np.int64)
    words[:start] = heading
    words[log_format.RECORDS_ADDRESS] = (words.ctypes.data if log.on_host else log.address) + 8 * start
    words[log_format.RECORDS_CAPACITY] = capacity = words.size - start
    log.write(words[:start] if log.on_host else words)
    yield
    for record in records.records_in((words if log.on_host else log.read(words.size))[start:], sites):
        if record.site["kind"] == "print":
            print("\n".join(records.lines_of(record)))
        elif stepping := STEPPING.get():
            stepping.steps.append(records.step_of(record))
    if (wanted := log.read(log_format.TABLES)[log_format.RECORDS_RESERVED]) > capacity:
        message = f"a launch printed or recorded {wanted:,} numbers, and those past {capacity:,} were dropped"
        warnings.warn(message, stacklevel=2)


def _watched_program(grid: Sequence[int]) -> int:
    stepping = STEPPING.get()
    if stepping is None or stepping.program is None:
        return -1
    ids = (*stepping.program, 0, 0)[:3]
    if not all(0 <= each < size for each, size in zip(ids, grid, strict=True)):
        return math.prod(grid)  # No program of this launch.
    return int(np.ravel_multi_index(ids, grid, order="F"))


def _require_written(artifact: Artifact, outs: Mapping[str, Tensor]) -> None:
    for name in (parameter.name for parameter in artifact.parameters if parameter.role == "out"):
        unwritten = _tags.unwritten(name, outs[name])
        if count := np.count_nonzero(unwritten):
            first = ", ".join(map(str, np.unravel_index(unwritten.argmax(), unwritten.shape)))
            raise CheckError(
                f"{artifact.name}() never writes {count} of the {unwritten.size} elements of `{name}`; "
                f"the first is {name}[{first}]\n"
                "Check the grid and the masks, or annotate it InOut if it is to keep what it held."
            )
