import ctypes
import re
from pathlib import Path

import llvmlite.binding as llvm
import numpy as np
import psutil
import pytest
from systems import needs_linux

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.core.targets import TARGETS, CpuTarget, find_target, host_cpu
from hipsr_dsl.host import cpu, cpuid
from hipsr_dsl.jit import launchers
from hipsr_dsl.launcher.abi import CpuCode, CpuLaunch

on_x86 = pytest.mark.skipif(host_cpu().architecture != "x86_64", reason="it is about CPUID")


def test_the_features_are_those_that_numpy_finds():
    theirs = np._core._multiarray_umath.__cpu_features__
    shared = ["avx", "avx2", "f16c", "avx512f", "avx512bw", "avx512_vnni", "asimd", "asimdhp", "asimddp"]
    found = {name for name in shared if theirs[name.replace("_", "").upper()]}
    assert found and found == host_cpu().features.intersection(shared)


@on_x86
def test_the_vector_features_are_those_that_llvm_finds():
    theirs = {name.replace("-", "") for name, is_there in llvm.get_host_cpu_features().items() if is_there}
    ours = {name.replace("_", "") for name in host_cpu().features if name.startswith(("avx", "amx"))}
    assert ours - {"avx10"} <= theirs


@on_x86
@needs_linux
def test_a_bundle_for_this_cpu_from_the_first_release_finds_its_features():
    """That release took them from Linux."""
    starts = "sse ssse3 pni avx amx apx fma f16c bmi abm adx tbm popcnt movbe gfni xop"
    flags = re.search("^flags.*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)[0].split()
    assert (
        {"sse2"} < {flag for flag in flags if flag.startswith(tuple(starts.split()))} <= host_cpu().features
    )


@pytest.mark.parametrize(
    ("saved", "usable"),
    [(0x3, ""), (0x7, "avx2 fma"), (0xE7, "avx2 fma avx512f"), (0x600E7, "avx2 fma avx512f amx_tile")],
)
def test_registers_that_the_system_does_not_save_are_not_used(saved, usable, monkeypatch):
    monkeypatch.setattr(cpuid, "_leaf", lambda leaf, subleaf: [0xFFFFFFFF] * 4)
    monkeypatch.setattr(cpuid, "_run", lambda *_: [saved])
    asked = {"bmi2", "avx2", "fma", "avx512f", "amx_tile"}
    assert cpuid.features() & asked == {"bmi2", *usable.split()}


@on_x86
def test_halves_convert_on_a_cpu_that_has_no_instructions_for_them(monkeypatch):
    @hipsr.kernel
    def convert(x, y):
        i = tl.program_id(0) * 64 + tl.arange(0, 64)
        tl.store(y + i, tl.load(x + i))

    monkeypatch.setitem(
        TARGETS, "x86-64-v2", CpuTarget("x86-64-v2", "x86_64", frozenset(), "", host_cpu().system)
    )
    monkeypatch.setenv("HIPSR_TARGET", "x86-64-v2")
    halves = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    # Each exponent and sign, at and beside each tie.
    floats = (np.arange(1 << 20, dtype=np.uint32)[:, None] << 12 | np.uint32([0, 1, 0xFFF])).view(np.float32)
    for x, dtype in [(halves, np.float32), (floats.ravel(), np.float16)]:
        compiled = convert[(x.size // 64,)](x, y := np.empty(x.size, dtype))
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(y, x.astype(dtype))
        assert (np.signbit(y) == np.signbit(x)).all() and "vcvtp" not in compiled.asm["isa"]


@pytest.mark.parametrize(("are_unequal", "longest"), [(False, 256), (True, 64)])
def test_a_slow_core_is_not_left_with_a_long_range(are_unequal, longest, monkeypatch):
    launcher, ranges = launchers.current(), []
    monkeypatch.setattr(launcher._context, "has_unequal_cores", are_unequal)

    @ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 6)
    def kernel(arguments, grid, first, last, scratch, watch):
        ranges.append(range(first, last))

    code = CpuCode(ctypes.cast(kernel, ctypes.c_void_p), nanoseconds_per_work=1e4)
    launcher.run(CpuLaunch(ctypes.pointer(code), None, (1024, 1, 1), threads=2))
    assert sorted(program for each in ranges for program in each) == list(range(1024))
    assert len(min(ranges, key=lambda each: each.start)) == longest


@pytest.mark.parametrize("name", ["x86-64-v3-linux", "x86-64-v4-windows"])
def test_inline_assembly_compiles_on_a_machine_of_another_architecture(name, monkeypatch, cache_directory):
    @hipsr.kernel
    def fill(out):
        tl.store(out + tl.program_id(0) * 1024 + tl.arange(0, 1024), 1)

    monkeypatch.setattr("hipsr_dsl.backends.cpu.backend.host_cpu", lambda: find_target("aarch64"))
    compiled = fill.compile(np.zeros(1024, np.float32), target=name)
    first_argument = "%rcx" if name.endswith("windows") else "%rdi"
    assert "vmovntdq" in compiled.asm["isa"] and f"({first_argument})" in compiled.asm["isa"]
    assert compiled.binary.startswith(b"\x7fELF")


@pytest.mark.skipif(host_cpu().system == "macos", reason="it has no affinity masks")
def test_threads_are_as_many_as_the_cores_that_the_process_may_use():
    process = psutil.Process()
    cores = process.cpu_affinity()
    process.cpu_affinity(cores[-1:])
    try:
        assert cpu.usable_cores() == 1
    finally:
        process.cpu_affinity(cores)
