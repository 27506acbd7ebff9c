"""Atomic updates whose results are unused, gathered by each thread."""

import mmap
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.jit import launchers
from hipsr_dsl.launcher.plain import PlainLauncher
from hipsr_dsl.runtime.allocations import is_unshared


@hipsr.kernel
def tally(keys, bins, rows, count, n):
    i = tl.program_id(0) * 100 + tl.arange(0, 100)
    key = tl.load(keys + i, mask=i < n, other=0)
    tl.atomic_add(bins + key, 1, mask=(i < n) & (key % 5 != 0))
    tl.atomic_add(rows + tl.arange(0, 100), key % 2, mask=i < n)
    tl.atomic_add(count, 1)


def expected(keys, size):
    odd = np.pad(keys % 2, (0, -len(keys) % 100)).reshape(-1, 100)
    return [np.bincount(keys[keys % 5 != 0], minlength=size).tolist(), odd.sum(0).tolist(), [len(odd)]]


@pytest.mark.parametrize(
    "dtype", [np.int32, np.int64, np.float32, np.float64, np.float16, ml_dtypes.bfloat16]
)
def test_sums_agree_with_numpy_whether_or_not_gathering_pays(rng, dtype):
    for n, size in ((19_977, 301), (50, 301), (19_977, 3 << 20)):
        keys = rng.integers(size, size=n, dtype=np.int32)
        outs = [np.zeros(each + 1, dtype)[1:] for each in (size, 100, 1)]
        tally[(hipsr.cdiv(n, 100),)](keys, *outs, n)
        for out, wanted in zip(outs, expected(keys, size), strict=True):
            np.testing.assert_array_equal(out.astype(np.int64), wanted)
    assert "private=True" in tally.compile(keys, *outs, n).stages["privatise-sums"]


@pytest.mark.parametrize("has_native_launcher", [True, False])
def test_launches_from_several_threads_lose_nothing(rng, monkeypatch, has_native_launcher):
    if not has_native_launcher:
        monkeypatch.setattr(launchers, "current", PlainLauncher)
    kernel, keys = hipsr.kernel(tally.fn), rng.integers(64, size=200_000, dtype=np.int32)
    outs = [np.zeros(each, np.int32) for each in (64, 100, 1)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: kernel[(2000,)](keys, *outs, len(keys)), range(12)))

    assert [(out / 12).tolist() for out in outs] == expected(keys, 64)


def test_the_rest_of_the_allocation_keeps_its_bits():
    @hipsr.kernel
    def add_ones(x):
        tl.atomic_add(x + 2 * tl.arange(0, 8), 1.0)

    signalling_nan, negative_zero = 0x7F800001, 0x80000000
    memory = np.array([0, signalling_nan, 0, negative_zero] * 8, np.uint32)
    add_ones[(1000,)](memory.view(np.float32)[:16])

    assert memory[1::2].tolist() == [signalling_nan, negative_zero] * 8
    assert memory.view(np.float32)[::2].tolist() == [1000] * 8 + [0] * 8


def test_a_program_sees_its_own_additions():
    @hipsr.kernel
    def add_and_read(x, y, seen):
        tl.atomic_add(x + tl.arange(0, 64), 1)
        tl.store(seen + tl.program_id(0), tl.min(tl.load(y + tl.arange(0, 64))))

    add_and_read[(500,)](x := np.zeros(64, np.int32), x, seen := np.zeros(500, np.int32))
    assert seen.min() >= 1 and (x == 500).all()


@hipsr.kernel
def update_rows(table, rows, values, width, UPDATE: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i, j = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, COLUMNS)[None, :]
    getattr(tl, UPDATE)(
        table + tl.load(rows + i) * width + j, tl.load(values + i * width + j, j < width), j < width
    )


UPDATES = [
    *(("atomic_add", np.add, dtype) for dtype in (np.float32, np.int64, ml_dtypes.bfloat16)),
    *(("atomic_max", np.maximum, dtype) for dtype in (np.float32, np.int32, np.uint32)),
    *(("atomic_min", np.minimum, dtype) for dtype in (np.float16, np.int64, np.uint32)),
    ("atomic_and", np.bitwise_and, np.int32),
    ("atomic_xor", np.bitwise_xor, np.int32),
]


@pytest.mark.parametrize(("update", "ufunc", "dtype"), UPDATES)
def test_rows_agree_with_numpy_in_a_copy_and_through_the_queue(rng, update, ufunc, dtype):
    """Rows of 203 start at any address, cross stripes, and overfill the queue."""
    for height in (3, 701):
        rows, values = rng.integers(height, size=256), rng.integers(-2, 3, (256, 203)).astype(dtype)
        table = rng.integers(-2, 3, (height + 1, 203)).astype(dtype)
        ufunc.at(wanted := table.copy(), rows, values)
        compiled = update_rows[(8,)](table, rows, values, 203, update, 32, 256)
        np.testing.assert_array_equal(table, wanted)
    assert "locked=True" in compiled.stages["lock-rows"]


def test_updates_of_two_kinds_keep_their_order():
    @hipsr.kernel
    def add_then_cap(x):
        for _ in range(100):
            tl.atomic_add(x + tl.arange(0, 8), 5)
            tl.atomic_min(x + tl.arange(0, 8), 3)

    add_then_cap[(1,)](x := np.zeros(8, np.int32))
    assert x.tolist() == [3] * 8


def test_a_sum_of_zeros_has_the_sign_that_adding_gives():
    table, values = np.full((2, 64), -0.0, np.float32), np.zeros((512, 64), np.float32)
    values[1::2] = -0.0
    update_rows[(64,)](table, np.arange(512) % 2, values, 64, "atomic_add", 8, 64)
    assert np.signbit(table).tolist() == [[False] * 64, [True] * 64]


def add_to_rows(table, times):
    """Too few for a copy to pay, and most of them to the first row."""
    rows, ones = np.arange(256) % 8 // 7 * (len(table) - 1), np.ones((256, 256), np.float32)
    for _ in range(times):
        update_rows[(32,)](table, rows, ones, 256, "atomic_add", 8, 256)


def test_locked_rows_lose_nothing_beside_a_launch_that_takes_no_locks():
    @hipsr.kernel
    def count(row, seen):
        tl.store(seen, tl.sum(tl.atomic_add(row + tl.arange(0, 256), 1.0)))

    table, seen = np.zeros((4096, 256), np.float32), np.zeros(1, np.float32)
    add_to_rows(table, 1), count[(1,)](table, seen)
    with ThreadPoolExecutor(1) as pool:
        adding, launches = pool.submit(add_to_rows, table, 1000), 0
        while not adding.done():
            count[(8,)](table, seen)
            launches += 1
        adding.result()
    assert (table[0] == 1001 * 224 + 1 + 8 * launches).all()


def test_rows_take_no_locks_if_a_chosen_pointer_may_update_them_too():
    @hipsr.kernel
    def add_twice(x, y, which):
        tl.atomic_add(x + tl.arange(0, 256), 1, sem="relaxed")
        tl.atomic_add((x if which > 0 else y) + tl.arange(0, 256), 1, sem="relaxed")

    compiled = add_twice[(500,)](x := np.zeros(256, np.int32), np.zeros(256, np.int32), 2)
    assert (x == 1000).all()
    assert "private=True" in compiled.stages["lock-rows"] and "locked" not in compiled.stages["lock-rows"]


def test_rows_of_a_file_that_two_processes_share_lose_nothing(tmp_path):
    table = np.memmap(tmp_path / "table", np.float32, "w+", shape=(4096, 256))
    program = f"""if True:
        import runpy, sys, numpy
        add = runpy.run_path({__file__!r})["add_to_rows"]
        add(table := numpy.memmap(sys.argv[1], "f4", "r+", shape=(4096, 256)), 1)
        print(flush=True)
        add(table, 2000)
    """
    add_to_rows(table[:], 1)
    with subprocess.Popen([sys.executable, "-c", program, table.filename], stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        add_to_rows(np.asarray(table), 2000)
    assert (table[0] == 4002 * 224).all()


def test_only_memory_that_was_allocated_for_this_process_counts_as_unshared():
    torch = pytest.importorskip("torch")
    own, mapped = np.zeros(8), np.frombuffer(mmap.mmap(-1, 64))
    assert all(map(is_unshared, [own, own[2:].reshape(2, 3), torch.zeros(8)[2:]]))
    shared = torch.zeros(8).share_memory_()
    assert not any(map(is_unshared, [mapped, mapped[2:], torch.from_numpy(mapped), shared, shared.numpy()]))
