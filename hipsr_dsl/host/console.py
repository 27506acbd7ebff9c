"""What a command meets on each system: its output's encoding, closed pipes, and handing over to another."""

from __future__ import annotations

import errno
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn, TextIO


def printable(text: str, file: TextIO | None = None) -> str:
    """With escapes for what the encoding of `file`, or else of standard output, lacks."""
    encoding = getattr(file or sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def is_broken_pipe(error: OSError) -> bool:
    """Windows calls a write to a closed pipe an invalid argument."""
    is_disguised = sys.platform == "win32" and error.errno == errno.EINVAL and error.filename is None
    return is_disguised or isinstance(error, BrokenPipeError)


def become(command: Sequence[str]) -> NoReturn:
    """Run `command` in place of this process."""
    if sys.platform != "win32":
        os.execv(command[0], list(command))
    else:  # Its `execv` quotes no argument, and ends this process at once, with status 0.
        import subprocess

        signal.signal(signal.SIGINT, lambda *_: None)  # The child gets Ctrl-C too, and decides.
        status = subprocess.call(command)
        sys.exit(status - (status >> 31 << 32))  # A crash's status has its top bit set, and `exit` is signed.
