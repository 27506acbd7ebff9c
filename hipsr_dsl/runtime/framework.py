"""What a launch needs of the framework whose tensors, streams, threads and tracers it must respect.

`integrations/torch` fills these in when the package is imported. None of them imports the framework.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hipsr_dsl.launcher.native import Launcher
from hipsr_dsl.runtime.tensors import Gpu, Tensor

Action = Callable[[], object]

# Tensors
owns: Callable[[object], bool]
describe: Callable[[str, Any], Tensor]  # Takes the parameter's name too, for its errors.
peek: Callable[[str, Any], Tensor]  # The same with no side effect, for one that is not to be written.
storage_bounds: Callable[[Any], tuple[int, int]]  # The address of its first byte, and that after its last.
is_unshared: Callable[[Any], bool]  # Whether no other process can reach its memory.
mark_written: Callable[[list[Any]], None]
snapshot: Callable[[Any], Action]  # Gives what restores it.
clear: Callable[[Any], object]

# GPUs
owns_device: Callable[[object], bool]
gpu_of: Callable[[str, Any], Gpu | None]  # From such a device.
vendor_in_use: Callable[[], str | None]
loads_hip_early: Callable[[], bool]  # Whether the runtime may be loaded with no GPU in use.
current_gpu: Callable[[int | None], Gpu]  # That one or the current one, with its current stream.
stream_getter: Callable[[int], Callable[[], int]]
is_capturing: Callable[[], bool]
capture: Callable[[Action], Action]  # Gives what replays it.
synchronize: Action

# The native launcher
routines: Callable[[], Sequence[Any]]  # Those that `launcher/codegen/arguments.py` lists.
attach: Callable[[Launcher], None]  # Make them work, and lend it threads.

# Tracers
COMPILER: str  # A module. Until it is imported, `is_compiling` is false.
is_compiling: Callable[[], bool]  # Whether the caller's bytecode is being interpreted, rather than run.
is_building_graph: Callable[[], bool]
must_be_op: Callable[[str, Iterable[Any]], bool]  # Raises if the framework would miss the launch either way.
launch_as_op: Callable[[Any, Any], Callable[..., Any]]  # In place of `kernel[grid]`.
