"""Runs lld, which makes an ELF shared object for every target."""

from __future__ import annotations

import contextlib
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hipsr_dsl.errors import CompileError
from hipsr_dsl.host.memory import memory_file
from hipsr_dsl.host.platforms import SYSTEM

HAS_AMD_ASSEMBLER = SYSTEM != "macos"  # IREE builds its LLVM for macOS without that back end.
_FLAGS = ("-flavor", "gnu", "-shared", "-Bsymbolic", "--threads=1")
_DETACHED_PROCESS = 8  # Under a program with no console, Windows would flash one up for each link.


def link(lld: str | Path, objects: Sequence[bytes], flags: Sequence[str] = ()) -> bytes:
    options: dict[str, Any] = {"creationflags": _DETACHED_PROCESS} if SYSTEM == "windows" else {}
    with contextlib.ExitStack() as files:
        if SYSTEM == "linux":  # A container may have no room on any disk.
            options["pass_fds"] = [files.enter_context(memory_file("object", code)) for code in objects]
            paths = [Path(f"/proc/self/fd/{each}") for each in options["pass_fds"]]
        else:  # A virus scanner may hold a new file open.
            folder = files.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            paths = [Path(folder, f"{number}.o") for number in range(len(objects))]
            for path, code in zip(paths, objects, strict=True):
                path.write_bytes(code)
        linked = subprocess.run([lld, *_FLAGS, "-o", "-", *flags, *paths], capture_output=True, **options)
    if linked.returncode:
        cause = (
            linked.stderr.decode(errors="replace").strip() or f"lld ended with status {linked.returncode:#x}"
        )
        raise CompileError(f"linking failed: {cause}")
    return linked.stdout
