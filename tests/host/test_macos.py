"""The binaries for macOS, against Apple's "Writing ARM64 code for Apple platforms" and its SDK's headers."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.core.targets import find_target, host_cpu
from hipsr_dsl.host import fibers
from hipsr_dsl.host.elf import SharedObject
from hipsr_dsl.launcher.codegen import build_launcher
from hipsr_dsl.runtime import framework
from hipsr_dsl.simulator.codegen import build

MACOS = find_target("aarch64-macos")
PAGE = 16 << 10
# Each is exported by libSystem and declared in a public header. None is variadic, or has over eight
# arguments, which are the two cases in which Apple passes them differently.
LIBSYSTEM = set(
    """
    bzero clock_gettime exp2f fmod fmodf free log2f malloc memcpy memmove memset sched_yield
    os_sync_wait_on_address os_sync_wait_on_address_with_timeout os_sync_wake_by_address_any
    pthread_attr_destroy pthread_attr_init pthread_attr_setstacksize pthread_create pthread_getspecific
    pthread_join pthread_key_create pthread_self pthread_setspecific
    """.split()  # noqa: SIM905
)


@hipsr.kernel
def crowded(tables, out, n):
    """It wants more integer registers than there are, and calls the C library."""
    totals = tuple(tl.load(tables + k) for k in range(32))
    for step in range(n):
        totals = tuple(totals[k] * totals[k - 1] + step for k in range(32))
    for k in tl.static_range(32):
        tl.store(tables + k, totals[k])
    tl.store(out, tl.load(out) % 0.3)
    tl.device_assert(n > 0)


def compiled_for(target):
    return crowded.compile(np.zeros(32, np.int64), np.zeros(1), 9, target=target)


@pytest.fixture(scope="module", params=["kernel", "launcher"])
def built(request):
    """A binary, and the LLVM text that it was made from."""
    if request.param == "kernel":
        return (compiled := compiled_for(MACOS.name)).binary, compiled.asm["llvm"]
    texts, generate = [], toolchain.shared_object

    def keeping_text(module, machine):
        texts.append(str(module))
        return generate(module, machine)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "shared_object", keeping_text)
        return build_launcher(MACOS.platform, framework.routines()), texts[0]


def test_no_page_is_both_written_and_executed(built):
    shared = SharedObject(built[0])
    pages = {is_code: set() for is_code in (False, True)}
    for each in shared.segments:
        pages[each.is_code] |= {*range(each.address // PAGE, -(-(each.address + each.size) // PAGE))}
    assert pages[True] and not pages[True] & pages[False]
    assert {place // PAGE for place, _, _ in shared.relocations} <= pages[False]


def imports_of(binary):
    return {name for name, address in SharedObject(binary).symbols if address is None}


def test_every_import_is_python_s_or_public(built):
    imports = imports_of(built[0])
    pythons = {name for name in imports if name.startswith("Py") and hasattr(ctypes.pythonapi, name)}
    assert imports & LIBSYSTEM and imports - pythons <= LIBSYSTEM


@pytest.mark.parametrize("gpu", ["gfx942", "sm_90"])
def test_every_import_of_a_simulation_is_public(gpu, monkeypatch):
    @hipsr.kernel
    def mixed(x, y):
        i = tl.arange(0, 64)
        v = tl.load(x + i)
        tl.store(y + i, tl.exp2(v) + tl.log2(v) + tl.sin(v) + tl.sqrt(v) + v % tl.sum(v))

    # LLVM assembles only for the machine that it runs on, so the switch of stacks stays an import.
    monkeypatch.setattr(fibers.Switch, "module_assembly", [])
    monkeypatch.setattr(build, "_core", build._core.__wrapped__)
    compiled = mixed.compile(np.zeros(64, np.float32), np.zeros(64, np.float16), target=gpu)
    imports = imports_of(build.build_simulation(compiled._artifact, MACOS).binary) - {fibers.SWITCH}
    assert imports and imports <= LIBSYSTEM


def test_x18_is_never_used_and_x29_holds_only_frames(built):
    assembly = toolchain.assembly(built[1], toolchain.cpu_machine(MACOS))
    assert not re.search(r"^\t\w.*\b([xw]18|w29)\b", assembly, re.MULTILINE)
    for line in re.findall(r"^\t\w+\t(?:\w+, )?x29,.*", assembly, re.MULTILINE):
        assert re.match(r"\t((ld|st)[rp]\t.*\[sp|(add|mov)\tx29, sp|sub\t\w+, x29)", line)


def test_on_linux_the_same_kernel_uses_both():
    assert {"x18", "x29"} <= set(re.findall(r"\bmadd\t(x\d+)", compiled_for("aarch64-linux").asm["isa"]))


@pytest.mark.skipif(
    host_cpu().system != "linux" or not MACOS.features <= host_cpu().features,
    reason="it needs Linux, and an M1's instructions",
)
def test_the_code_for_macos_runs_on_a_stand_in_for_its_c_library(python):
    script = """
import os, sys, threading
sys.path.append(sys.argv[1])
import as_macos
import numpy as np
import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

@hipsr.kernel
def relay(turns, x):
    me = tl.program_id(0)
    while tl.atomic_add(turns + me + 1, 0) == 0:
        pass
    tl.store(x + me, tl.sum(tl.arange(0, 64)) % (me + 2.5))
    tl.atomic_xchg(turns + me, 1)

for os.environ["HIPSR_TARGET"] in ("cpu", "cpu", "gfx942"):
    turns, x = np.zeros(9, np.int32), np.zeros(8, np.float32)
    threading.Timer(0.3, turns.put, (8, 1)).start()  # Until then, threads sleep.
    compiled = relay[(8,)](turns, x)
    assert x.tolist() == [2016 % (me + 2.5) for me in range(8)]
    print(compiled.asm["llvm"].split('target triple = "')[1].split('"')[0])
"""
    printed = python(None, "-c", script, Path(__file__).parent, HIPSR_NUM_THREADS="3")
    assert printed.split() == ["arm64-apple-macosx14.4-elf"] * 2 + ["amdgcn-amd-amdhsa"]
