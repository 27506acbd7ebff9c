"""A kernel with its arguments, and the comparison of its two results."""

import contextlib
import ctypes
import errno
import functools
import math
import os
import tempfile
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

from . import reference
from .memory import Memory, require

MARGIN = 16  # Elements on both sides of every buffer, which must stay as they are.
DENSE_SIZE = 1 << 22  # Of a longer buffer, only the elements that the kernel points at are compared.
PERIOD = 65521  # Of a buffer's contents. It is prime, so an offset that wraps finds another value.
TOO_LARGE, NEEDS_CAST, UNMAPPED = REFUSALS = (
    "too large for the target",
    "refused for want of a cast",
    "too large to map",
)

# Ways to run a kernel, none of which may change its result.
VARIATIONS = {
    "unspecialised": "No code is specialised for an argument's value or alignment.",
    "folded": "The scalar arguments are constants in the kernel instead.",
    "checked": "In checked mode.",
    "large": "Every tensor goes on for another 2 GiB.",
    "mixed": "Some go on for 1 GiB, and some for 2.",
    "crowded": "More programs follow, and return at once. The CPU then uses threads and streams its stores.",
}


class Buffer(NamedTuple):
    dtype: str
    size: int
    contents: str = "small"  # Whole numbers. "wild" is any bits at all, and "flags" start at zero.


class Count(int):
    """An argument that goes only into offsets and their guards, so that what is made of it is exact."""

    def __repr__(self):
        return f"Count({int(self)})"


class View(NamedTuple):
    buffer: int
    start: int = 0
    reversed: bool = False


class Case(NamedTuple):
    body: str
    arguments: dict[str, int | float | np.generic | View]
    buffers: list[Buffer]
    grid: tuple[int, ...] = (1,)
    num_warps: int = 4
    variations: tuple[str, ...] = ()

    @property
    def source(self):
        lines = "".join(f"    {line}\n" for line in self.body.strip("\n").splitlines())
        return f"def fuzzed({', '.join(self.arguments)}):\n{lines}"

    def __str__(self):
        return (
            f'Case(\n    """\n{self.body}\n""",\n' + "".join(f"    {field!r},\n" for field in self[1:]) + ")"
        )


@functools.lru_cache(64)
def _pattern(buffer):
    dtype, size = getattr(reference, buffer.dtype), min(buffer.size + 2 * MARGIN, PERIOD)
    random = np.random.default_rng(buffer.size)
    if buffer.contents == "flags":
        return np.zeros(size, dtype)
    if dtype.kind == "b" or buffer.contents == "small":
        low, high = -4 * (dtype.kind not in "bu"), 2 if dtype.kind == "b" else 5
        return random.integers(low, high, size).astype(dtype)
    if dtype not in reference.FLOATS:
        return np.frombuffer(random.bytes(size * dtype.itemsize), dtype)
    special = random.choice([np.nan, np.inf, -np.inf, 0.0, 6e4, -6e4], size)
    return np.where(random.random(size) < 0.04, special, random.normal(0, 90, size)).astype(dtype)


def _initial(buffer, places):
    return _pattern(buffer).take(places % _pattern(buffer).size)


def expected(case):
    """For each buffer, the places to compare, and what they hold after NumPy has run the case."""
    results = _evaluate(case, backwards=False)
    if any(buffer.contents == "flags" for buffer in case.buffers):
        others = [values for _, values in _evaluate(case, backwards=True)]
        require(not _first_difference(others, results), "depends on the order of its programs")
    return results


def _evaluate(case, backwards):
    memories = []
    for buffer in case.buffers:
        ends = np.r_[-MARGIN:0, buffer.size : buffer.size + MARGIN]
        places = ends if buffer.size > DENSE_SIZE else np.arange(-MARGIN, buffer.size + MARGIN)
        memories.append(Memory(functools.partial(_initial, buffer), places, buffer.contents == "flags"))

    def argument(value):
        if not isinstance(value, View):
            return np.int64(value) if isinstance(value, Count) else value
        view = range(value.start, case.buffers[value.buffer].size)
        return reference.Pointer(
            memories[value.buffer], view, view.stop - 1 if value.reversed else view.start
        )

    reference.evaluate(case.source, case.grid, list(map(argument, case.arguments.values())), backwards)
    return [(memory.places, memory.values) for memory in memories]


def _folded(case):
    """A count that needs 64 bits stays an argument, since only that makes the kernel count so far."""
    lines, arguments = [], {}
    for name, value in case.arguments.items():
        if isinstance(value, View) or isinstance(value, Count) and value >= 1 << 31:
            arguments[name] = value
        elif isinstance(value, np.generic):
            lines.append(f"{name} = tl.full((), {value.item()}, tl.{value.dtype})")
        else:
            lines.append(f"{name} = {int(value) if isinstance(value, Count) else value}")
    return case._replace(body="\n".join([*lines, case.body]), arguments=arguments)


def _crowded(case):
    *plane, depth = (*case.grid, 1, 1)[:3]
    body = f"if tl.program_id(2) >= {depth}:\n    return\n{case.body}"
    return case._replace(body=body, grid=(*plane, (1 << 17) // math.prod(plane)))


def _make_sparse(file):
    """Windows would otherwise write gigabytes of zeros."""
    if os.name == "nt":
        import msvcrt

        handle, set_sparse = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno())), 0x900C4
        ctypes.windll.kernel32.DeviceIoControl(
            handle, set_sparse, None, 0, None, 0, ctypes.byref(ctypes.c_int()), None
        )


class _UnmappedError(Exception):
    """Wine and QEMU cannot map a file that is larger than the machine's memory."""


def _mapped(buffer, variations):
    """A sparse file's elements, and where the buffer starts in them. It has the same alignment every time."""
    dtype = getattr(reference, buffer.dtype)
    gibibytes = 2 if "large" in variations else buffer.size % 3 if "mixed" in variations else 0
    room = MARGIN + (gibibytes << 30) // dtype.itemsize
    with tempfile.TemporaryFile() as file:
        _make_sparse(file)
        try:
            return np.asarray(np.memmap(file, dtype, "w+", shape=buffer.size + 2 * room)), room
        except OSError as error:
            if error.errno == errno.ENOMEM:
                raise _UnmappedError from error
            raise


def actual(case, target, places):
    """What each buffer holds at its `places`, after the compiled kernel has run."""
    case = _folded(case) if "folded" in case.variations else case
    case = _crowded(case) if "crowded" in case.variations and not target.startswith(("gfx", "sm")) else case
    mappings = [_mapped(buffer, case.variations) for buffer in case.buffers]
    for buffer, (array, origin), each in zip(case.buffers, mappings, places, strict=True):
        array[origin + each] = _initial(buffer, each)

    def argument(value):
        if not isinstance(value, View):
            return int(value) if isinstance(value, Count) else value
        array, origin = mappings[value.buffer]
        if value.reversed:
            return array[MARGIN + value.start : -origin][::-1]
        return array[origin + value.start : -MARGIN]

    with contextlib.ExitStack() as stack:
        check = str(int("checked" in case.variations))
        stack.enter_context(mock.patch.dict(os.environ, HIPSR_TARGET=target, HIPSR_CHECK=check))
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".* only bounds are checked")
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), "case.py")
        path.write_text(case.source)
        os.utime(path, (0, 0))  # A recent file would be checked against the function's bytecode.
        names = {"tl": tl, "compose": hipsr.kernel(reference.compose), "inf": math.inf, "nan": math.nan}
        exec(compile(case.source, path, "exec"), names)
        plain = list(case.arguments) if "unspecialised" in case.variations else []
        kernel = hipsr.kernel(do_not_specialize=plain, do_not_specialize_on_alignment=plain)(names["fuzzed"])
        arguments = map(argument, case.arguments.values())
        kernel[case.grid](*arguments, num_warps=case.num_warps, enable_fp_fusion=False)
    return [array[origin + each] for (array, origin), each in zip(mappings, places, strict=True)]


def _first_difference(results, wanted):
    for number, (got, (places, want)) in enumerate(zip(results, wanted, strict=True)):
        wrong = np.flatnonzero((got != want) & ((got == got) | (want == want)))
        if wrong.size:
            first = wrong[0]
            where = f"buffer {number} has {got[first]} at {places[first]}"
            return f"wrong: {where}, not {want[first]}; {wrong.size} differ"
    return ""


def difference(case, target, wanted=None):
    """A description of the first wrong element, "" if there is none, or a refusal that the docs allow."""
    wanted = wanted or expected(case)
    try:
        return _first_difference(actual(case, target, [places for places, _ in wanted]), wanted)
    except _UnmappedError:
        return UNMAPPED
    except hipsr.OutOfResources:
        return TOO_LARGE
    except hipsr.CompileError as error:
        is_large = {"large", "mixed"} & {*case.variations} or any(b.size >= 1 << 27 for b in case.buffers)
        if is_large and ".to(tl.int64)" in str(error):
            return NEEDS_CAST
        raise
