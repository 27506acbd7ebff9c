"""Our own loader, which Windows and macOS depend on, and the paths that code passes through."""

import ctypes
import gc
from pathlib import Path

import pytest
from systems import UNDER_QEMU, needs_linux

import hipsr_dsl as hipsr
from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.core.targets import host_cpu
from hipsr_dsl.host.elf import Image
from hipsr_dsl.host.libraries import find_import

EVERY_RELOCATION = """
@zeros = global [100000 x i64] zeroinitializer
@digits = global [5 x i8] c"0042\\00"
@pointers = global {ptr, ptr} {ptr getelementptr (i8, ptr @digits, i64 3), ptr @atoi}
declare i32 @atoi(ptr)

define i32 @sum() {
  %all = call i32 @atoi(ptr @digits)
  %last_digit = load ptr, ptr @pointers
  %parse = load ptr, ptr getelementptr (ptr, ptr @pointers, i64 1)
  %last = call i32 %parse(ptr %last_digit)
  %zero = atomicrmw add ptr getelementptr (i64, ptr @zeros, i64 99999), i32 100 seq_cst
  %both = add i32 %all, %last
  %sum = add i32 %both, %zero
  ret i32 %sum
}
"""


def load(text):
    machine = toolchain.cpu_machine(host_cpu())
    return Image(toolchain.shared_object(toolchain.parse(text, machine), machine), find_import)


def test_each_image_is_relocated_and_has_its_own_globals():
    images = load(EVERY_RELOCATION), load(EVERY_RELOCATION)
    first, second = (ctypes.CFUNCTYPE(ctypes.c_int)(image["sum"]) for image in images)
    assert [first(), first(), second()] == [44, 144, 44]


def test_a_function_that_the_system_lacks_is_named():
    with pytest.raises(hipsr.HipsrError, match="no function named atoi_of_tomorrow; kernels run on"):
        load(EVERY_RELOCATION.replace("atoi", "atoi_of_tomorrow"))


@needs_linux
def test_only_code_is_executable_and_it_is_freed_with_its_image():
    def access_at(address):
        for line in Path("/proc/self/maps").read_bytes().splitlines():
            span, access = line.split()[:2]
            if address in range(*(int(end, 16) for end in span.split(b"-"))):
                return access[:3]
        return None

    image = load(EVERY_RELOCATION)
    code = image["sum"]
    assert (access_at(code), access_at(image["pointers"])) == (b"r-x", b"rw-")
    del image
    gc.collect()
    assert access_at(code) != b"r-x"


@pytest.mark.skipif(host_cpu().system == "macos", reason="it has no GPU's runtime to look for")
@pytest.mark.skipif(UNDER_QEMU, reason="/proc/self/status counts QEMU's own libraries, not the program's")
def test_a_library_is_noticed_once_it_is_loaded(python):
    script = """
import ctypes
from hipsr_dsl.host.libraries import loaded_libraries

stem, name = ("msacm32", "msacm32.dll") if sys.platform == "win32" else ("libresolv", "libresolv.so.2")
launcher = hipsr.jit.launchers.current()
loads, before = launcher.count_loads(), loaded_libraries(stem)
assert launcher.count_loads() == loads
library = ctypes.CDLL(name)
print(before, len(loaded_libraries(stem)), launcher.count_loads() != loads)
"""
    assert python(script) == "[] 1 True"


def test_paths_may_have_spaces_and_any_letters(python, tmp_path):
    (folder := tmp_path / "my größe & 核函数").mkdir()
    script = """
@hipsr.kernel
def größe(x):
    tl.store(x + tl.program_id(0), 5)

x = np.zeros(2)
for os.environ["HIPSR_TARGET"] in ("gfx942", "cpu"):
    compiled = größe[(1,)](x)
hipsr.export([compiled], bundle := os.path.join(os.path.dirname(__file__), "核 1.hipsr"))
hipsr.load(bundle).größe[(2,)](x)
os.environ["HIPSR_CHECK"] = "1"
try:
    größe[(3,)](x)
except IndexError as error:
    print(x, __file__ in str(error))
"""
    (path := folder / "模 块.py").write_text(python.prelude + script, "utf-8")
    variables = dict.fromkeys(["HIPSR_CACHE_DIR", "TMPDIR", "TEMP"], str(folder))
    assert python(None, "-W", "error::RuntimeWarning", path, **variables) == "[5. 5.] True"
    assert {each.suffix for each in folder.iterdir()} == {".py", ".hipsr", ".kernel", ".support"}
