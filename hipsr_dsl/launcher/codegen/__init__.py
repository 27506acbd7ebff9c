"""The native half of a launch: a dispatcher and a thread pool, in one library for all kernels."""

from __future__ import annotations

from collections.abc import Sequence

from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.backends.llvm.notation import Library, Routine
from hipsr_dsl.host.platforms import TRIPLES, Platform
from hipsr_dsl.launcher.codegen.dispatcher import count_loads, dispatch, key
from hipsr_dsl.launcher.codegen.exclusion import forget_launches
from hipsr_dsl.launcher.codegen.job import initialise
from hipsr_dsl.launcher.codegen.pool import forget_threads
from hipsr_dsl.launcher.codegen.running import run
from hipsr_dsl.launcher.codegen.shortcuts import enter, take_shortcut


def build_launcher(platform: Platform, framework: Sequence[Routine]) -> bytes:
    """A shared object for any processor of `platform`, and any CPython that has a GIL.

    `framework` defines the routines that `arguments.py` lists, for the tensors that are not NumPy's.
    """
    own = initialise, forget_threads, forget_launches, run, key, dispatch, enter, take_shortcut, count_loads
    library = Library(platform, [*own, *framework])
    machine = toolchain.Machine(TRIPLES[platform], "generic", level=1)
    return toolchain.shared_object(toolchain.optimise(str(library), machine, level=1), machine)
