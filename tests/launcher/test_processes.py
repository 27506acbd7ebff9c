"""Threads, child processes, signals and memory."""

import gc
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from systems import needs_linux

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.host.process import may_be_forked

needs_fork_flag = pytest.mark.skipif(may_be_forked(), reason="/proc cannot tell whether a process was forked")
FILL = """
import multiprocessing, signal, threading, time

@hipsr.kernel
def fill(x, VALUE: tl.constexpr):
    tl.store(x + tl.program_id(0) * 64 + tl.arange(0, 64), VALUE)

def is_right(value, zeros=np.zeros):
    x = zeros(1 << 20)
    for _ in range(3):
        fill[(len(x) // 64,)](x, value)
    return bool((np.asarray(x) == value).all())

def threads():
    return len(os.listdir("/proc/self/task"))

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(120)
        os._exit(0 if work() else 1)
    return os.waitpid(child, 0)[1] == 0
"""


@hipsr.kernel
def row_sums(x, out, SCALE: tl.constexpr):
    row = tl.load(x + tl.program_id(0) * 256 + tl.arange(0, 256)) * SCALE
    tl.store(out + tl.program_id(0), tl.sum(row - tl.max(row)))


def test_many_threads_compile_and_launch_at_once(monkeypatch):
    monkeypatch.setenv("HIPSR_NUM_THREADS", "3")
    start = threading.Barrier(8)

    def work(seed):
        x, scale = np.random.default_rng(seed).integers(0, 99, (300, 256)), 1 + seed % 3
        expected = scale * (x - x.max(1, keepdims=True)).sum(1)
        start.wait()
        for _ in range(100):
            row_sums[(300,)](x, out := np.zeros(300, np.int64), scale)
            np.testing.assert_array_equal(out, expected)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))


@needs_linux
def test_workers_are_left_free_to_use_every_core(monkeypatch):
    monkeypatch.setenv("HIPSR_NUM_THREADS", "2")
    x, out = np.ones((2000, 256), np.int64), np.ones(2000, np.int64)
    for _ in range(50):
        row_sums[(2000,)](x, out, 1)
    threads, deadline = list(map(int, os.listdir("/proc/self/task"))), time.monotonic() + 60
    while any(os.sched_getaffinity(thread) != os.sched_getaffinity(0) for thread in threads):
        assert time.monotonic() < deadline  # One may be in the middle of a move, on a busy machine.
        time.sleep(0.01)
    assert not out.any() and len(threads) > 1


def test_python_runs_while_a_kernel_does():
    @hipsr.kernel
    def handshake(flags):
        tl.atomic_xchg(flags, 1)
        while tl.atomic_add(flags + 1, 0) == 0:
            pass

    flags = np.zeros(2, np.int32)
    thread = threading.Thread(target=handshake[(1,)], args=(flags,), daemon=True)
    thread.start()
    while not flags[0] and thread.is_alive():
        thread.join(0.01)
    flags[1] = 1
    thread.join()
    assert flags[0] == 1


@needs_linux
def test_a_fork_launches_even_while_another_thread_compiles_and_launches(python):
    script = """
def keep_busy():
    for value in range(100, 106):
        results.append(is_right(value))

results = [is_right(1)]
thread = threading.Thread(target=keep_busy)
thread.start()
for value in range(2, 5):
    results.append(in_a_child(lambda: is_right(1) and is_right(value) and threads() > 1))
thread.join()
print(len(results), all(results), is_right(1))
"""
    assert python(FILL + script, HIPSR_NUM_THREADS="2") == "10 True True"


@needs_fork_flag
def test_a_fork_launches_after_pytorch_s_threads_were_borrowed(python):
    pytest.importorskip("torch")
    script = """
import torch

torch.set_num_threads(2)
torch.ones(1 << 20).sum()
fill.compile(torch.zeros(1), 1)
before = threads()
print(is_right(1, torch.zeros), threads() - before, in_a_child(lambda: is_right(1, torch.zeros)))
print(is_right(1, torch.zeros))
"""
    assert python(FILL + script, HIPSR_NUM_THREADS="2") == "True 0 True\nTrue"


@needs_fork_flag
@pytest.mark.parametrize("work", ["launch", "tune"])
def test_a_fork_launches_after_only_pytorch_has_used_its_threads(python, work):
    pytest.importorskip("torch")
    script = """
import torch

def launch():
    return is_right(1, lambda size: x)

def tune():
    configs = [hipsr.Config({"VALUE": 3}, num_warps=warps) for warps in (1, 2)]
    hipsr.autotune(configs, [], reset_to_zero=["x"])(fill)[(len(x) // 64,)](x)
    return bool((x == 3).all())

torch.set_num_threads(2)
x = torch.ones(1 << 20) * 2
print(in_a_child(globals()[sys.argv[1]]))
"""
    assert python(FILL + script, work, HIPSR_NUM_THREADS="2") == "True"


@needs_linux
def test_a_child_that_imports_the_package_after_the_fork_launches(python, tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "late.py").write_text(python.prelude + FILL)
    parent = """
import os, signal, torch

torch.set_num_threads(2)
x = torch.ones(1 << 20) * 2
if (child := os.fork()) == 0:
    signal.alarm(120)
    import late
    os._exit(0 if late.is_right(1, lambda size: x) else 1)
print(os.waitpid(child, 0)[1])
"""
    assert python(None, "-c", parent, HIPSR_NUM_THREADS="2") == "0"


def test_a_spawned_process_launches_a_pickled_kernel(python):
    script = """
def launch(kernel):
    kernel[(1,)](x := np.zeros(64), 3)
    return x.sum()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(launch(fill), pool.apply(launch, (fill,)))
"""
    assert python(FILL + script) == "192.0 192.0"


def test_ctrl_c_ends_a_long_launch_and_the_next_one_runs(python):
    script = """
@hipsr.kernel
def churn(x):
    value = tl.load(x)
    for _ in range(100_000):
        value = value * 0.5 + 1
    tl.store(x + 1, value)

def interrupt(x):
    while not x[1]:
        time.sleep(0.01)
    signal.raise_signal(signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
for _ in range(2):
    threading.Thread(target=interrupt, args=(x := np.zeros(2),)).start()
    try:
        churn[(1 << 30,)](x)  # It would take days.
    except KeyboardInterrupt:
        x[1] = 0
        time.sleep(0.05)
        print(x[1], is_right(1))
    churn[(1,)](x)
"""
    assert python(FILL + script, HIPSR_NUM_THREADS="2") == "0.0 True\n0.0 True"


def test_a_million_launches_leak_nothing():
    @hipsr.kernel
    def add(x, amount):
        tl.store(x, tl.load(x) + amount)

    x = np.zeros(1, np.int64)
    compiled = add[(1,)](x, 3)
    references, before = list(map(sys.getrefcount, (x, compiled))), psutil.Process().memory_info().rss
    for _ in range(1_000_000):
        add[(1,)](x[:], 3)
    assert x[0] == 3_000_003 and psutil.Process().memory_info().rss - before < 1 << 20
    assert list(map(sys.getrefcount, (x, compiled))) == references


@needs_linux
def test_a_dropped_kernel_s_code_is_unloaded():
    def is_loaded():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return "short_lived" in maps.read()

    @hipsr.kernel
    def short_lived(x):
        tl.store(x, 1)

    short_lived[(1,)](np.zeros(1))
    assert is_loaded()
    del short_lived
    assert not is_loaded()
