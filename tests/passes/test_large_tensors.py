"""Offsets past 2**31. The arrays are mapped but hardly touched, so they take little memory."""

import numpy as np
import pytest
import systems

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

STRIDE = 1_200_000_000


def untouched(size, dtype=np.uint8):
    return np.frombuffer(systems.untouched(size * np.dtype(dtype).itemsize), dtype)


@hipsr.kernel
def fill(x, n, first_program, BLOCK: tl.constexpr):
    i = (first_program + tl.program_id(0)) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + i, 7, mask=i < n)


def test_offset_does_not_wrap_at_2_to_the_31(target):
    """The simulator runs only the programs around the wrap."""
    size, margin = 2**31 + 4099, 2**31
    memory = untouched(margin + size + 4096)
    first = 0 if target == "cpu" else 2**19 - 2

    fill[(hipsr.cdiv(size, 4096) - first,)](memory[margin : margin + size], size, first, 4096)

    filled = memory[margin + first * 4096 : margin + size]
    assert filled.min() == filled.max() == 7
    assert not memory[:8192].any()
    assert not memory[margin + size :].any()


def test_stride_product_does_not_wrap(target):
    @hipsr.kernel
    def read(p, y, row, stride):
        tl.store(y, tl.load(p + row * stride))

    x, y = untouched(2 * STRIDE + 1), np.zeros(1, np.uint8)
    x[2 * STRIDE] = 42
    read[(1,)](x, y, 2, STRIDE)

    assert y[0] == 42


def test_byte_offset_does_not_wrap(target):
    @hipsr.kernel
    def read(p, indices, y):
        i = tl.arange(0, 2)
        tl.store(y + i, tl.load(p + tl.load(indices + i)))
        tl.store(y + 2, tl.load(p + tl.load(indices + 1)))

    x, y = untouched(2**30 + 4, np.float32), np.zeros(3, np.float32)
    indices = np.array([2**29 + 3, 2**30 + 3], np.int32)
    x[3], x[indices] = -1, [5, 6]
    read[(1,)](x, indices, y)

    assert y.tolist() == [5, 6, 6]


@hipsr.kernel
def carried_tile(x, rows, stride, n):
    i = tl.arange(0, 4)
    for _ in range(rows):
        tl.store(x + i, 1, mask=i < n)
        i += stride


@hipsr.kernel
def carried_by_while(x, rows, stride, n):
    start = 0
    while start < n:
        tl.store(x + start + tl.arange(0, 4), 1, mask=start + 1 + tl.arange(0, 4) <= n)
        start += stride


@hipsr.kernel
def loop_bounds(x, rows, stride, n):
    for row in range(rows):
        for start in range(row * stride, row * stride + 4, 2):
            for i in range(start, start + 2):
                if i >= n:
                    break
                tl.store(x + i, 1)


@hipsr.kernel
def chosen_and_divided(x, rows, stride, n):
    for row in range(rows):
        flat = tl.arange(0, 4)
        if row > 0:
            flat = row * stride + flat
        tl.store(x + flat // stride * stride + flat % stride, 1, mask=flat < n)


@hipsr.kernel
def cast_pointer(x, rows, stride, n):
    for row in range(rows):
        i = tl.arange(0, 4)
        tl.store((x + row * stride).to(tl.pointer_type(tl.int8)) + i, 1, mask=row * stride + i < n)


@hipsr.kernel
def two_axes(x, rows, stride, n):
    i = tl.arange(0, 4)[:, None] * stride + tl.arange(0, 4)[None, :]
    tl.store(x + i, 1, mask=i < n)


@pytest.mark.parametrize(
    "kernel", [carried_tile, carried_by_while, loop_bounds, chosen_and_divided, cast_pointer, two_axes]
)
@pytest.mark.parametrize("target", ["cpu", "gfx942"], indirect=True)
def test_arithmetic_is_widened_through_control_flow_and_masks(target, kernel):
    memory = untouched(2 * STRIDE + 8)

    kernel[(1,)](memory[:-5], 3, STRIDE, 2 * STRIDE + 3)

    rows = [memory[row * STRIDE :][:5].tolist() for row in range(3)]
    assert rows == [[1, 1, 1, 1, 0], [1, 1, 1, 1, 0], [1, 1, 1, 0, 0]]


def test_values_and_unsigned_hashes_still_wrap():
    @hipsr.kernel
    def probe(x, y, a, b):
        tl.store(y, tl.load(x + a * b))
        tl.store(y + 1, a * b)
        tl.store(y + 2, tl.load(x + (a * b * 2).to(tl.uint32) % 1000))

    x, y = untouched(2 * STRIDE + 1), np.zeros(3, np.int32)
    x[2 * STRIDE], x[4 * STRIDE % 2**32 % 1000] = 5, 6
    probe[(1,)](x, y, 2, STRIDE)

    assert y.tolist() == [5, 2 * STRIDE - 2**32, 6]
