"""The structures that Python shares with the native launcher."""

from ctypes import POINTER, Structure, c_double, c_int32, c_int64, c_void_p, py_object

import numpy as np

from hipsr_dsl.core.artifact import WATCH_FIELDS
from hipsr_dsl.errors import HipsrError

MAX_RESIDENT_PROGRAMS = 1024  # That many can wait for each other, on the CPU and on the simulator.
LEAST_LOCKED_BYTES = 1 << 16  # For less, asking whose memory it is takes longer than locks save.
DEADLOCK_MESSAGE = (
    f"all the programs that can run at once, up to {MAX_RESIDENT_PROGRAMS:,}, are waiting, and others have "
    "yet to start. Launch fewer programs, or let each wait only for earlier ones"
)


# The Python objects that native code needs.
OBJECTS = {
    **{"none": None, "true": True, "bool": bool, "int": int, "float": float, "tuple": tuple},
    **{"list": list, "str": str},
    **{"ndarray": np.ndarray, "numpy_integer": np.integer, "numpy_floating": np.floating},
    **{"hipsr_error": HipsrError, "deadlock_message": DEADLOCK_MESSAGE},
}


class Context(Structure):
    """What the launcher knows of this process."""

    _fields_ = [
        *((name, py_object) for name in OBJECTS),
        *((name, c_void_p) for name in ("openmp_thread_number", "openmp_team_size", "openmp_parallel")),
        ("main_thread", c_void_p),
        ("has_unequal_cores", c_int64),
    ]


class Axes(Structure):
    _fields_ = [(name, c_int32) for name in "xyz"]


class CpuCode(Structure):
    """A loaded kernel, and what its last launch showed."""

    _fields_ = [
        ("function", c_void_p),
        ("scratch_bytes", c_int64),
        ("waits", c_int64),  # Whether its programs may wait for each other.
        ("memory_behind", py_object),  # Gives the bounds of the allocation that an array is a view of.
        ("raise_stray", py_object),  # Takes a site and the number of a parameter.
        ("nanoseconds_per_work", c_double),
        ("locks", c_int64),  # Whether it can update rows under locks.
        ("is_unshared", py_object),  # Tells whether no other process can reach a tensor's memory.
        ("last_sizes", c_int64),
        ("skew", c_int64),  # Rises with each launch that leaves threads idle, and falls slowly otherwise.
    ]


class AlarmWords(Structure):
    """While any of these is not zero, launches on a GPU go through Python."""

    _fields_ = [("words", c_void_p), ("count", c_int64)]


class GpuCode(Structure):
    """A kernel that is loaded on a GPU. HIP's functions and CUDA's take the same arguments."""

    _fields_ = [
        ("launch", c_void_p),
        ("get_current", c_void_p),  # Writes the thread's device or context, which must be `current`.
        ("current", c_int64),
        ("current_stream", py_object),  # A function of no arguments.
        ("alarms", POINTER(AlarmWords)),
        ("function", c_void_p),
        ("threads", c_int64),
        ("dynamic_lds", c_int64),
        ("largest_grid", Axes),
    ]


class Watch(Structure):
    _fields_ = [(name, c_int64) for name in WATCH_FIELDS]


class CpuLaunch(Structure):
    _fields_ = [
        ("kernel", POINTER(CpuCode)),
        ("arguments", c_void_p),  # A word for each parameter. Then two for each: where it may be written.
        ("grid", Axes),
        ("threads", c_int64),
        ("prefers_openmp", c_int64),
        ("tensor_bytes", c_int64),
        ("sizes", c_int64),  # A hash of the grid, the integer arguments and the tensors' extents.
        ("may_lock", c_int64),  # The kernel can, and no other process can reach what it writes.
    ]


class DictGuard(Structure):
    """`table[key]` must be `expected`, or be missing where that is null."""

    _fields_ = [("table", py_object), ("key", py_object), ("expected", py_object)]


class GuardSet(Structure):
    _fields_ = [
        ("entries", POINTER(DictGuard)),
        ("count", c_int64),
        ("check", py_object),  # Null, or a function that must return True.
    ]


class Binding(Structure):
    """Where one parameter of the compiled code comes from."""

    _fields_ = [
        ("argument", c_int64),  # Counting the run-time arguments, with tuples flattened.
        ("is_float32", c_int64),
        ("is_bounded", c_int64),  # It is written by CPU code, which needs its allocation.
        ("is_marked", c_int64),  # It is written, and the framework must be told.
    ]


class LaunchPlan(Structure):
    """How the dispatcher serves the calls that have one key."""

    _fields_ = [
        ("cpu_code", POINTER(CpuCode)),
        ("gpu_code", POINTER(GpuCode)),  # One of the two is null.
        ("threads", c_int64),
        ("prefers_openmp", c_int64),
        ("result", py_object),
        ("guards", GuardSet),
        ("run", py_object),  # Null, or a function that takes the address of the `CpuLaunch`, and runs it.
        ("bindings", POINTER(Binding)),
        ("binding_count", c_int64),
        ("marked_count", c_int64),
    ]


class Attribute(Structure):
    """Where `owner` is null, it is the value at `position`."""

    _fields_ = [("owner", py_object), ("name", py_object), ("value", py_object), ("position", c_int64)]


class Shortcut(Structure):
    """How a decorator serves the calls of one kind."""

    _fields_ = [
        ("types", POINTER(Attribute)),  # Of the run-time arguments. They have no name.
        ("type_count", c_int64),
        ("tests", POINTER(Attribute)),  # Each must equal its value.
        ("test_count", c_int64),
        ("guards", GuardSet),
        ("assignments", POINTER(Attribute)),
        ("assignment_count", c_int64),
        ("arguments", py_object),  # The dict for a grid function, with None for the caller's values.
        ("plans", py_object),
        ("follow", py_object),  # The trampoline for a call that has no plan.
    ]


class CallSite(Structure):
    """One form of call to a decorator that has shortcuts."""

    _fields_ = [
        ("shortcuts", py_object),  # A dict of tuples of bytes that each hold a `Shortcut`.
        ("learn", py_object),  # Takes the key too, for a call that has no shortcut.
        ("key_part", py_object),  # Gives what stands in a key for a value that is no int, bool or str.
        ("keys", POINTER(c_int64)),  # Positions among the values that a trampoline is given.
        ("key_count", c_int64),
        ("names", py_object),  # A tuple, of the values' names.
        ("order", POINTER(c_int64)),  # All the values, with the run-time arguments first.
        ("value_count", c_int64),
        ("run_time_count", py_object),
        ("no_options", py_object),  # An empty dict. Options count as constexprs here.
    ]
