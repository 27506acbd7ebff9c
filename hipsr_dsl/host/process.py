"""This process: its forks and its files."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path

from hipsr_dsl.host.platforms import SYSTEM

_LONGEST_INPUT = 1 << 24
_RENAME_PAUSES = (0.001, 0.01, 0.05, 0.2) if SYSTEM == "windows" else ()
_FORKED_WITHOUT_EXEC = 0x40  # Linux's `PF_FORKNOEXEC`.

at_fork = (lambda **hooks: None) if SYSTEM == "windows" else os.register_at_fork


def may_be_forked() -> bool:
    """Also if the fork came before this package was imported. Only Linux can rule that out."""
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[6])
    except OSError:
        return True
    return flags == 0 or bool(flags & _FORKED_WITHOUT_EXEC)  # A sandbox may report no flags at all.


def has_open(file: str) -> bool:
    return SYSTEM == "linux" and any(path.resolve() == Path(file) for path in Path("/proc/self/fd").iterdir())


def others_could_write(descriptor: int) -> bool:
    """Windows has access lists in place of owners and modes, and keeps each user's profile private."""
    if SYSTEM == "windows":
        return False
    status = os.fstat(descriptor)
    return status.st_uid not in (os.geteuid(), 0) or bool(status.st_mode & stat.S_IWOTH)


def replace(source: Path, destination: Path) -> None:
    """Windows refuses while another process has either open, as a reader or a virus scanner briefly does."""
    for seconds in _RENAME_PAUSES:
        with contextlib.suppress(PermissionError):
            return os.replace(source, destination)
        time.sleep(seconds)
    return os.replace(source, destination)


def is_held_open(error: OSError) -> bool:
    """Whether that is why `replace` or `open` failed. Windows reports it as a denial of access."""
    is_denied = SYSTEM == "windows" and isinstance(error, PermissionError)
    return is_denied and (error.filename2 is not None or os.path.isfile(error.filename or ""))


def input_file() -> bytes:
    """All of standard input if it is a file, whatever has been read of it."""
    if not stat.S_ISREG(os.fstat(0).st_mode):
        return b""
    position = os.lseek(0, 0, os.SEEK_CUR)
    try:
        os.lseek(0, 0, os.SEEK_SET)
        return os.read(0, _LONGEST_INPUT)
    finally:
        os.lseek(0, position, os.SEEK_SET)
