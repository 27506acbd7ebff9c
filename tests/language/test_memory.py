import numpy as np
import pytest
from language.tile_checks import f32, i32, integers, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

NAN = float("nan")


def test_masked_lanes_read_as_other_or_zero(target):
    @hipsr.kernel
    def read(x, out, n):
        i = tl.arange(0, 8)
        tl.store(out, tl.sum(tl.load(x + i, mask=i < n)))
        tl.store(out + 1, tl.sum(tl.load(x + i, i < n, i)))
        tl.store(out + 2, tl.load(x + 5, mask=n > 5, other=-1))
        tl.store(out + 3, tl.load(x + 1, mask=n < 5, other=-1), mask=n == 3)
        tl.store(out + 4, 0, mask=n != 3)
        tl.store(out + 4 + i, 0, mask=False)

    out = f32([99] * 5)
    read[(1,)](f32([4, 5, 6] + [NAN] * 5), out, 3)

    assert out.tolist() == [15, 40, -1, 5, 99]


def test_a_bool_is_stored_as_zero_or_one(target):
    @hipsr.kernel
    def to_bools(n, x, flags, out):
        i = tl.arange(0, 4)
        tl.store(flags + i, tl.load(n + i))
        tl.store(flags + 4 + i, tl.load(x + i))
        tl.store(out + i, tl.load(flags + i).to(tl.int32) + tl.load(flags + 4 + i))

    flags, out = np.full(8, 9, np.uint8), i32([9] * 4)
    to_bools[(1,)](i32([0, 3, -1, 768]), f32([0.0, -0.0, 0.125, NAN]), flags.view(bool), out)

    assert (flags.tolist(), out.tolist()) == ([0, 1, 1, 1, 0, 0, 1, 1], [0, 1, 2, 2])


def test_offsets_keep_their_sign_and_width(target):
    @hipsr.kernel
    def offset(x, out, n):
        i = tl.arange(0, 2)
        tl.store(out + i, tl.load(x + (i + 200).to(tl.uint8) + (i + 100).to(tl.int8) + (i + 100).to(tl.int8)))
        tl.store(out + 2 + i, tl.load(9 + x - i.to(tl.uint32) + (i > 0)))
        moving = x + i
        for step in range(n):
            moving += step.to(tl.int64)
        tl.store(out + 4 + i, tl.load(moving))

    out = i32([0] * 6)
    offset[(1,)](np.arange(500, dtype=np.int32), out, 4)

    assert out.tolist() == [400, 403, 9, 9, 6, 7]


def test_pointers_chosen_at_run_time(target):
    @hipsr.kernel
    def choose(a, b, out, n):
        i = tl.arange(0, 4)
        tl.store(out + i, tl.load((a if n > 5 else b) + i))
        tl.store(out + 4 + i, tl.load(tl.where(i % 2 == 0, a + i, b + 3 - i)))
        source, destination = a, b
        for _ in range(n):
            tl.store(destination + i, tl.load(source + i) + 100)
            source, destination = destination, source

    a, b, out = i32([0, 1, 2, 3]), i32([10, 11, 12, 13]), i32([0] * 8)
    choose[(1,)](a, b, out, 3)

    assert out.tolist() == [10, 11, 12, 13, 0, 12, 2, 10]
    assert (a.tolist(), b.tolist()) == ([200, 201, 202, 203], [300, 301, 302, 303])


def test_pointers_convert_to_and_from_integers(target):
    @hipsr.kernel
    def convert(table, words, out):
        i = tl.arange(0, 2)
        floats = tl.pointer_type(tl.float32)
        tl.store(out + i, tl.load(tl.load(table + 1).to(floats) + i))
        tl.store(out + 2 + i, tl.load(tl.load(table + i).to(floats) + 1))
        tl.store(out + 4 + i, tl.load((words + i).to(tl.pointer_type(tl.uint8)) + 1))
        tl.store(out + 6, (words + 1).to(tl.int64) - words.to(tl.int64) + (words + 1 > words))
        tl.store((out.to(tl.uint64) + 28).to(floats), 7)

    first, second, out = f32([1, 2]), f32([3, 4]), f32([0] * 8)
    convert[(1,)](np.array([first.ctypes.data, second.ctypes.data]), i32([0x500, 0x600]), out)

    assert out.tolist() == [3, 4, 2, 4, 5, 6, 5, 7]


def test_atomics_combine_every_program(target):
    @hipsr.kernel
    def update(x, whole, floats, tickets):
        i = tl.arange(0, 8)
        values = tl.load(x + 8 * tl.program_id(0) + i)
        tl.atomic_add(whole + i % 2, values, mask=i < 7, sem="relaxed")
        tl.atomic_max(whole + 2 + 0 * i, values)
        tl.atomic_min(whole + 3, tl.min(values), scope="sys")
        tl.atomic_or(whole + 4, 1 << tl.program_id(0))
        tl.atomic_xor(whole + 5, tl.sum(values))
        tl.atomic_and(whole + 6, ~(1 << tl.program_id(0)))
        tl.atomic_add(floats + 0 * i, values)
        tl.atomic_max(floats + 1 + 0 * i, values - 100)
        tl.store(tickets + tl.atomic_add(whole + 7, 1), 1)

    x, whole, floats, tickets = integers(5, 8), i32([0, 0, 0, 0, 0, 0, -1, 0]), f32([0, -1000]), i32([0] * 5)
    update[(5,)](x, whole, floats, tickets)

    sums = [x[:, 0:7:2].sum(), x[:, 1:7:2].sum()]
    assert whole.tolist() == [*sums, x.max(), x.min(), 31, np.bitwise_xor.reduce(x.sum(1)), -32, 5]
    assert (floats.tolist(), tickets.tolist()) == ([x.sum(), x.max() - 100], [1] * 5)


def test_a_spin_lock_guards_plain_accesses(target):
    @hipsr.kernel
    def count(lock, totals):
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        at = totals + tl.arange(0, 70)
        tl.store(at, tl.load(at) + 1)
        tl.debug_barrier()
        tl.atomic_xchg(lock, 0)

    lock, totals = i32([0]), i32([0] * 70)
    count[(9,)](lock, totals)

    assert (lock[0], set(totals.tolist())) == (0, {9})


def test_block_pointers_mask_the_axes_that_they_are_told_to(target):
    @hipsr.kernel
    def sum_blocks(x, out, padded, rows, columns):
        block = tl.make_block_ptr(x, (rows, columns), (columns, 1), (0, 0), (8, 4), order=(1, 0))
        total = tl.zeros([8, 4], tl.float32)
        for _ in range(0, columns, 4):
            total += tl.load(block, boundary_check=(0, 1))
            block = tl.advance(block, (0, 4))
        tl.store(
            tl.make_block_ptr(out, (rows, 4), (1, rows), (0, 0), (8, 4), (0, 1)), total, boundary_check=(0,)
        )
        before = tl.make_block_ptr(x, (2,), (1,), (-1,), (4,), (0,))
        tl.store(padded + tl.arange(0, 4), before.load(boundary_check=(0,), padding_option="nan"))

    x, out, padded = integers(5, 10, dtype=np.float32), f32([99] * 24), f32([0] * 4)
    sum_blocks[(1,)](x, out, padded, 5, 10)

    assert out.tolist() == np.pad(x, [(0, 0), (0, 2)]).reshape(5, 3, 4).sum(1).T.ravel().tolist() + [99] * 4
    np.testing.assert_array_equal(padded, [NAN, *x[0, :2], NAN])


def test_descriptors_from_the_host_and_from_the_kernel(target):
    @hipsr.kernel
    def transpose(source, y, picked):
        rows, columns = source.shape
        block: tl.constexpr = source.block_shape
        destination = tl.make_tensor_descriptor(y, [columns, rows], [rows, 1], [block[1], block[0]])
        for i in range(0, rows, block[0]):
            for j in range(0, columns, block[1]):
                destination.store([j, i], source.load([i, j]).T)
        destination.atomic_add([columns - 1, rows - 1], tl.full([block[1], block[0]], 1, source.dtype))
        picked.scatter(source.gather(2 * tl.arange(0, 2) + 5, 1), 1 - tl.arange(0, 2), 0)

    x = normal(7, 10)
    source = hipsr.TensorDescriptor.from_tensor(x, [4, 4], padding="nan")
    for source.block_shape in ([4, 4], [2, 8]):
        y, picked = np.zeros((10, 7), np.float32), np.zeros((2, 3), np.float32)
        transpose[(1,)](source, y, hipsr.TensorDescriptor.from_tensor(picked, [1, source.block_shape[1]]))
        y[-1, -1] -= 1

        assert y == pytest.approx(x.T, abs=1e-6)
        np.testing.assert_array_equal(picked, [[NAN] * 3, x[5, 1:4]])


def test_atomic_loads_and_stores_keep_every_bit(target):
    @hipsr.kernel
    def copy(x, y):
        i = tl.arange(0, 4)
        tl.atomic_store(y + i, tl.atomic_load(x + i, i < 3), i < 3)

    x, y = np.array([-0.0, 1.5, np.inf, 7], np.float32), np.full(4, 9, np.float32)
    copy[(1,)](x, y)

    assert y.tobytes() == np.array([-0.0, 1.5, np.inf, 9], np.float32).tobytes()
