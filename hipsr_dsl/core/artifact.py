"""What the compiler produces, the cache stores and the runtime loads. It is all plain data."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


class Poll(enum.IntEnum):
    """Why a loop in a kernel's CPU code calls the launcher."""

    RUNNING = 0
    RESUMED = 1  # It has stopped waiting.
    WAITING = 2  # It may be waiting for another program.
    IDLE = 3  # The same, and it does no work meanwhile.
    STRAY = 4  # A write was about to leave its allocation. The kernel returns.


# The words that a thread shares with a kernel's CPU code for the length of a launch. `poll` and `hold`
# are functions, and `hold` is null unless the launch may lock stripes of its tensors.
WATCH_FIELDS = ("poll", "threads", "is_gathering", "stray_site", "stray_parameter", "hold", "held_lock")
STRIPE_BYTES = 4096  # One lock covers an aligned stripe of memory.


@dataclass(frozen=True)
class Parameter:
    """A run-time argument of compiled code."""

    name: str
    dtype: str  # A key of `dtypes.BY_NAME`.
    is_tensor: bool
    role: Literal["in", "out", "inout"]


@dataclass(frozen=True)
class Artifact:
    name: str
    symbol: str
    target: str
    parameters: tuple[Parameter, ...]  # In the order that the code takes them.
    binary: bytes  # A linked ELF shared object.
    stages: Mapping[str, str]  # The "hipsr" and "llvm" texts. The assembly is derived from the latter.
    resources: Mapping[str, int]  # A CPU has "scratch_bytes"; a GPU has "threads", "vgprs", "lds_bytes"...
    reports: tuple[Mapping[str, Any], ...] = field(default=())  # The places that write to the kernel's log.
