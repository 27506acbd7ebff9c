"""Whatever happens to the cache, a launch gives the right result, and at most a warning."""

import contextlib
import errno
import os
import shutil
import subprocess
import sys
import warnings

import numpy as np
import pytest
from systems import needs_fork, needs_linux, needs_modes

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.cache.store import KERNEL, Store


def put(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)


def launch(value=7):
    """A new kernel object remembers nothing, so it goes to the disk. Returns the warnings' texts."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        hipsr.kernel(put)[(1,)](out := np.zeros(1), value)
    assert out[0] == value and all(each.category is hipsr.CacheWarning for each in caught)
    return [str(each.message) for each in caught]


def flip_a_bit(path, position):
    data = bytearray(path.read_bytes())
    data[position(data)] ^= 4
    path.write_bytes(data)


DAMAGE = {
    "emptied": lambda path: path.write_bytes(b""),
    "halved": lambda path: os.truncate(path, path.stat().st_size // 2),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "flipped in the heading": lambda path: flip_a_bit(path, lambda data: 48),
    "flipped in the middle": lambda path: flip_a_bit(path, lambda data: len(data) // 2),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_compiled_again(damage, cache_directory, command):
    launch()
    DAMAGE[damage](next(cache_directory.glob("*.kernel")))
    assert "1 damaged" in command("cache", "verify", status=1)
    assert len(launch()) == 1
    assert "none damaged" in command("cache", "verify")


@needs_modes
def test_no_other_user_can_supply_an_entry(cache_directory):
    launch()
    assert cache_directory.stat().st_mode & 0o777 == 0o700
    next(cache_directory.glob("*.kernel")).chmod(0o666)
    (warning,) = launch()
    assert "another user" in warning and launch() == []


@contextlib.contextmanager
def held_open_elsewhere(path):
    """Windows can then neither replace the file nor remove it."""
    script = "import sys; file = open(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, path], **pipes) as holder:
        assert holder.stdout.readline()
        yield


def test_an_entry_that_another_process_holds_open_harms_nothing(cache_directory, command):
    launch()
    path = next(cache_directory.glob("*.kernel"))
    with held_open_elsewhere(path):
        assert launch() == []
        DAMAGE["flipped in the middle"](path)
        (warning,) = set(launch())
        is_stuck = sys.platform == "win32"
        assert ("1 file could not be removed" in command("cache", "clear", status=is_stuck)) == is_stuck
    assert "checksum" in warning and not any(file.is_partial for file in Store().files())
    assert len(launch()) <= 1 and launch() == []


@pytest.mark.skipif(sys.platform != "win32", reason="only Windows can keep readers out of an open file")
def test_an_entry_that_is_held_exclusively_is_not_called_damaged(cache_directory, command):
    import _winapi

    launch()
    path = next(cache_directory.glob("*.kernel"))
    handle = _winapi.CreateFile(str(path), _winapi.GENERIC_READ, 0, 0, _winapi.OPEN_EXISTING, 0, 0)
    try:
        assert launch() == []
        report = command("cache", "verify", "--repair")
    finally:
        _winapi.CloseHandle(handle)
    assert "Checked 0 files: none damaged" in report and "1 file: none" in command("cache", "verify")


def test_an_entry_under_another_s_name_is_not_used(cache_directory):
    launch(1), launch(2)
    shutil.copy(*cache_directory.glob("*.kernel"))
    assert len(launch(1) + launch(2)) == 1


def test_the_whole_cache_can_vanish(cache_directory):
    launch()
    shutil.rmtree(cache_directory)
    assert launch() == [] and any(cache_directory.glob("*.kernel"))


def test_damage_to_the_launcher_and_to_tuning_results_is_repaired(python, cache_directory):
    script = """
@hipsr.autotune([hipsr.Config({"N": 2}), hipsr.Config({"N": 4})], [])
@hipsr.kernel
def add_one(x, N: tl.constexpr):
    tl.store(x, tl.load(x) + 1)

add_one[(1,)](x := np.zeros(1))
print(x)
"""
    python(script)
    assert {file.kind for file in Store().files()} == {"kernel", "support", "tuning"}
    for file in Store().files():
        DAMAGE["flipped in the middle"](file.path)
    assert python(script) == "[1.]"


@needs_linux
@pytest.mark.parametrize("code", [errno.ESTALE, errno.EBUSY, errno.ENOENT, errno.EROFS, errno.ENOSPC])
@pytest.mark.parametrize("calls", ["mkdir open", "replace unlink", "fstat utime scandir"])
def test_a_failing_file_system_stops_no_launch(code, calls, cache_directory, monkeypatch):
    def failing(original):
        def call(path, *args, **kwargs):
            named = os.readlink(f"/proc/self/fd/{path}") if isinstance(path, int) else os.fspath(path)
            if named.startswith(str(cache_directory)):
                raise OSError(code, os.strerror(code))
            return original(path, *args, **kwargs)

        return call

    with monkeypatch.context() as faults:
        for name in calls.split():
            faults.setattr(os, name, failing(getattr(os, name)))
        assert len(launch() + launch()) == (0 if "fstat" in calls else 1)
    assert launch() == []


@needs_linux
def test_a_disk_that_fills_during_a_write_keeps_no_partial_file(cache_directory, monkeypatch):
    cache_directory.mkdir()
    real_open = os.open

    def open_on_a_full_disk(path, *args, **kwargs):
        descriptor = real_open(path, *args, **kwargs)
        if str(path).endswith(".partial"):
            os.dup2(full.fileno(), descriptor)
        return descriptor

    with open("/dev/full", "wb") as full:
        monkeypatch.setattr(os, "open", open_on_a_full_disk)
        (warning,) = launch()
    assert "No space left" in warning and Store().files() == []


def test_a_plain_file_for_a_directory_warns_once(cache_directory):
    cache_directory.write_text("mine")
    (warning,) = launch(1) + launch(2)
    assert "HIPSR_CACHE_DIR" in warning and cache_directory.read_text() == "mine"


@needs_linux
@pytest.mark.parametrize("name", ["cpu", "gfx942"])
def test_a_launch_needs_no_disk_and_no_memfd_create_in_os(python, name):
    script = """
import tempfile
vars(os).pop("memfd_create", None)
tempfile.tempdir = os.devnull
os.close(0)  # So a file in memory is given the number of a standard stream.

@hipsr.kernel
def größe(x):
    tl.store(x, 5)

größe[(1,)](x := np.zeros(1))
print(x)
"""
    assert python(script, HIPSR_CACHE_DIR=os.devnull, TMPDIR=os.devnull, HIPSR_TARGET=name) == "[5.]"


def test_the_least_recently_used_entries_are_evicted(cache_directory, monkeypatch):
    launch(1), launch(2), launch(3)
    first, second, third = files = [file for file in Store().files() if file.kind == KERNEL]
    for file in {*Store().files()} - {*files}:
        file.path.unlink()
    for age, file in enumerate(files):
        os.utime(file.path, (age, age))
    (cache_directory / "notes.txt").write_text("mine")
    monkeypatch.setenv("HIPSR_CACHE_SIZE", str(int(3.5 * first.size)))
    launch(1), launch(4)
    assert [file.path.exists() for file in (first, second, third)] == [True, False, True]
    assert (cache_directory / "notes.txt").exists()


# Forked children start with the compiler imported, which keeps these quick.
WITH_CHILDREN = """
import signal, time
from hipsr_dsl import compiler
from hipsr_dsl.cache.store import Store

def put(out, VALUE: tl.constexpr):
    tl.store(out, VALUE)

def is_right(value):
    hipsr.kernel(put)[(1,)](out := np.zeros(1), value)
    return out[0] == value

def start(work):
    if (child := os.fork()) == 0:
        try:
            os._exit(0 if work() else 1)
        finally:
            os._exit(2)
    return child

def status_of(child):
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

is_right(0)
"""


@needs_fork
def test_a_process_killed_at_each_step_of_a_write_harms_no_other(python, cache_directory):
    script = """
def killed_at(step, value):
    def count_down(frame, event, _):
        nonlocal step
        if frame.f_code.co_name in ("building", "save", "write_atomically"):
            if (step := step - (event == "line")) < 0:
                die()
            return count_down

    sys.settrace(count_down)
    return is_right(value)

statuses = []
while 0 not in statuses:
    value = len(statuses) + 1
    statuses.append(status_of(start(lambda: killed_at(value - 1, value))))
    assert is_right(value)
print(len(statuses) > 12, set(statuses[:-1]), any(file.is_partial for file in Store().files()))
"""
    assert python(WITH_CHILDREN + script, PYTHONWARNINGS="error::RuntimeWarning") == "True {-9} True"


@needs_fork
def test_twelve_processes_compile_once_though_the_first_is_killed(python, cache_directory, tmp_path):
    script = """
def logged(*arguments, compile_function=compiler.compile_function):
    with open("compilations", "a") as log:
        is_first = log.tell() == 0
        log.write("x")
    time.sleep(0.2)
    return die() if is_first else compile_function(*arguments)

compiler.compile_function = logged
print(sorted(map(status_of, [start(lambda: is_right(5)) for _ in range(12)])))
"""
    assert python(WITH_CHILDREN + script) == str([-9] + [0] * 11)
    assert (tmp_path / "compilations").read_text() == "xx"


@needs_fork
def test_eviction_is_safe_while_others_run(python, cache_directory):
    script = """
os.environ["HIPSR_CACHE_SIZE"] = str(2 * min(file.size for file in Store().files()))
children = [start(lambda: all(is_right((n + turn) % 4) for turn in range(8))) for n in range(3)]
print(list(map(status_of, children)), len(Store().files()) <= 2)
"""
    assert python(WITH_CHILDREN + script, PYTHONWARNINGS="error::RuntimeWarning") == "[0, 0, 0] True"
