"""Where each system keeps AMD's HIP runtime."""

from __future__ import annotations

import contextlib
import os
import sys
from pathlib import Path

if sys.platform == "win32":  # The display driver puts it in System32. The name with no number is HIP 5.
    STEM, FOLDER, FILES = "amdhip64", "bin", ("amdhip64_7.dll", "amdhip64_6.dll")
    _DEFAULT_ROOT = None
    INSTALL = "Install AMD's driver, or set ROCM_PATH"
    ACCESS = "that AMD's driver supports this GPU"
else:
    STEM, FOLDER, FILES = "libamdhip64", "lib", ("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6")
    _DEFAULT_ROOT = "/opt/rocm"
    INSTALL = "Install ROCm, or set ROCM_PATH" if sys.platform == "linux" else "AMD has none for this system"
    ACCESS = "that this user can open /dev/kfd"


def is_absent(candidate: str, error: OSError) -> bool:
    """Whether it failed to open only because the loader found no such file."""
    return isinstance(error, FileNotFoundError) or str(error).startswith(f"{candidate}: cannot open")


def candidates() -> list[str]:
    """What to open, best first: the copy in AMD's wheels or in ROCm's tree, or else names for the loader."""
    with contextlib.suppress(ImportError, FileNotFoundError):
        from rocm_sdk import find_libraries

        if packaged := find_libraries("amdhip64"):
            return [os.fspath(packaged[0])]
    root = os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or _DEFAULT_ROOT
    paths = [Path(root, FOLDER, name).absolute() for name in FILES] if root else []
    return [os.fspath(path) for path in paths if os.path.exists(path)] or list(FILES)
