"""Nests that run in strips, and the passes that serve convolutions and quantised weights."""

import ml_dtypes
import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


def changes(compiled, name):
    names = list(compiled.stages)
    return compiled.stages[name] != compiled.stages[names[names.index(name) - 1]]


@hipsr.kernel
def convolve(x, w, out, images, ins, side, out_side, pad, STRIDE: tl.constexpr, CHANNELS_LAST: tl.constexpr):
    pixel, j = tl.program_id(0) * 64 + tl.arange(0, 64), tl.arange(0, 16)
    image, y, z = pixel // (out_side * out_side), pixel // out_side % out_side, pixel % out_side
    total = tl.zeros((64, 16), tl.float32)
    for r in range(3):
        for s in range(3):
            row, column = y * STRIDE + r - pad, z * STRIDE + s - pad
            inside = (image < images) & (row >= 0) & (row < side) & (column >= 0) & (column < side)
            c = tl.arange(0, 16)
            for _ in range(0, ins, 16):
                if CHANNELS_LAST:
                    at = ((image * side + row) * side + column)[:, None] * ins + c[None, :]
                else:
                    at = ((image[:, None] * ins + c[None, :]) * side + row[:, None]) * side + column[:, None]
                left = tl.load(x + at, inside[:, None] & (c < ins)[None, :], 0)
                right = tl.load(w + ((j[None, :] * ins + c[:, None]) * 3 + r) * 3 + s, (c < ins)[:, None], 0)
                total += tl.dot(left, right)
                c += 16
    tl.store(out + pixel[:, None] * 16 + j[None, :], total, (image < images)[:, None])


@pytest.mark.parametrize(
    ("stride", "is_last", "dtype"), [(1, False, "f4"), (1, False, "f2"), (2, False, "f4"), (1, True, "f4")]
)
def test_convolutions_whose_rows_of_pixels_end_anywhere(rng, stride, is_last, dtype):
    for side, pad in ((2, 1), (3, 0), (7, 1), (11, 0), (70, 1)):
        x, w = (rng.integers(-3, 4, shape).astype(dtype) for shape in [(3, 21, side, side), (16, 21, 3, 3)])
        padded = np.pad(x.astype("f4"), [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
        wanted = np.einsum("ncyxrs,ocrs->nyxo", windows, w.astype("f4"), optimize=True)
        out, laid_out = (
            np.full(wanted.shape, np.nan, "f4"),
            (x.transpose(0, 2, 3, 1) if is_last else x).copy(),
        )
        compiled = convolve[(hipsr.cdiv(out.size, 1024),)](
            laid_out, w, out, 3, 21, side, out.shape[1], pad, stride, is_last
        )
        np.testing.assert_array_equal(out, wanted)
    assert compiled.stages["flatten-loops"].count("= for") == 1
    assert changes(compiled, "materialise-row-quotients") == (is_last or stride > 1)


def test_flattened_loops_count_as_they_were_written():
    @hipsr.kernel
    def walk(out, first, last, step, depth):
        i, total = tl.arange(0, 16), tl.zeros((16, 16), tl.float32)
        identity = (i[:, None] == i[None, :]).to(tl.float32)
        for a in range(first, last, step):
            seen = a
            for b in range(2, depth, 3):
                total = total * 0.5 + tl.dot(identity, identity * seen)
                seen += b
        tl.store(out + i[:, None] * 16 + i[None, :], total)

    for *bounds, depth in [(-3, 4, 2, 9), (5, -2, -3, 6), (0, 3, 2, 2), (3, 3, 2, 9), (4, 0, 2, -9)]:
        wanted = 0
        for a in range(*bounds):
            for number, _ in enumerate(steps := range(2, depth, 3)):
                wanted = wanted * 0.5 + a + sum(steps[:number])
        compiled = walk[(1,)](out := np.full((16, 16), np.nan, np.float32), *bounds, depth)
        np.testing.assert_array_equal(out, wanted * np.eye(16))
    assert changes(compiled, "flatten-loops")


def test_arithmetic_on_tiles_between_two_loops_is_not_repeated():
    @hipsr.kernel
    def add_roots(x, out):
        i, total = tl.arange(0, 256), tl.zeros((256,), tl.float32)
        for row in range(2):
            root = tl.sqrt(tl.load(x + row * 256 + i))
            for step in range(64):
                total += root * step
        tl.store(out + i, total)

    compiled = add_roots[(1,)](np.full(512, 9, "f4"), out := np.zeros(256, "f4"))
    assert (out == 2 * 3 * sum(range(64))).all() and not changes(compiled, "flatten-loops")


def test_a_load_between_two_loops_is_not_repeated_past_a_store():
    @hipsr.kernel
    def count(cell, out):
        total = tl.zeros((256,), tl.int32)
        for _ in range(2):
            seen = tl.load(cell)
            for step in range(3):
                tl.store(cell, seen + step)
                total += seen
        tl.store(out + tl.arange(0, 256), total)

    count[(1,)](np.ones(1, np.int32), out := np.zeros(256, np.int32))
    assert (out == 3 * 1 + 3 * 3).all()


@hipsr.kernel
def dequantise_and_multiply(x, packed, scales, out, n, k, ROWS: tl.constexpr, N: tl.constexpr):
    i, j, total = (
        tl.arange(0, 16),
        (tl.program_id(0) * N + tl.arange(0, N)) % n,
        tl.zeros((16, N), tl.float32),
    )
    for done in range(0, k, 32):
        d = done + tl.arange(0, 32)
        words = tl.load(packed + d[:, None] // 8 * n + j[None, :], d[:, None] < k, 0)
        weights = (((words >> (d % 8 * 4)[:, None]) & 15) - 8) * tl.load(scales + j)[None, :]
        weights = weights.to(x.dtype.element_ty)
        total += tl.dot(tl.load(x + i[:, None] * k + d[None, :], (i[:, None] < ROWS) & (d < k), 0), weights)
    j = tl.program_id(0) * N + tl.arange(0, N)
    tl.store(out + i[:, None] * n + j[None, :], total, (i[:, None] < ROWS) & (j < n))


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(1, 64, ml_dtypes.bfloat16), (1, 512, np.float32), (3, 32, np.float16)]
)
def test_a_few_rows_times_packed_weights(rng, rows, columns, dtype):
    n, k = 2 * columns + 13, 88
    x, codes = rng.integers(-4, 5, (rows, k)).astype(dtype), rng.integers(16, size=(k, n), dtype=np.int32)
    scales = rng.uniform(0.5, 2, n).astype(dtype)
    packed = np.bitwise_or.reduce(codes.reshape(-1, 8, n) << np.arange(0, 32, 4, np.int32)[:, None], 1)
    out = np.full((rows, n), np.nan, np.float32)
    compiled = dequantise_and_multiply[(3,)](x, packed, scales, out, n, k, rows, columns)
    wanted = x.astype("f8") @ ((codes - 8).astype(dtype) * scales).astype("f8")
    np.testing.assert_allclose(out, wanted, atol=1e-3)
    assert "cpu.microkernel" not in compiled.stages["allocate-scratch"]


@pytest.mark.parametrize(
    ("dtype", "mask", "narrow", "is_exact"),
    [
        *(
            (np.int8, -1, "bfloat16", True),
            (np.uint8, 255, "bfloat16", True),
            (np.uint16, 65535, "float16", False),
        ),
        *(
            (np.int32, 255, "bfloat16", True),
            (np.int32, 511, "bfloat16", False),
            (np.int32, 2047, "float16", True),
        ),
    ],
)
def test_only_roundings_that_change_nothing_are_skipped(dtype, mask, narrow, is_exact):
    @hipsr.kernel
    def round_trip(x, y, MASK: tl.constexpr, NARROW: tl.constexpr):
        i = tl.program_id(0) * 256 + tl.arange(0, 256)
        tl.store(y + i[None, :], (tl.load(x + i) & MASK).to(NARROW)[None, :].to(tl.float32))

    x, y = np.arange(-2048, 2048).astype(dtype), np.zeros(4096, np.float32)
    compiled = round_trip[(16,)](x, y, mask, getattr(tl, narrow))
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(y, (x & mask).astype("f4").astype(narrow).astype("f4"))
    assert changes(compiled, "skip-exact-roundings") == is_exact


def test_any_number_of_rows_times_weights_that_are_packed_by_columns(rng):
    @hipsr.kernel
    def multiply(x, packed, out, m, k):
        i, j, total = (
            tl.program_id(0) * 16 + tl.arange(0, 16)[:, None],
            tl.arange(0, 64),
            tl.zeros((16, 64), tl.float32),
        )
        for done in range(0, k, 16):
            d = done + tl.arange(0, 16)
            words = tl.load(packed + d[:, None] * 8 + tl.arange(0, 8)[None, :])
            for _ in tl.static_range(3):
                words = tl.interleave(words, words)
            total += tl.dot(
                tl.load(x + i * k + d[None, :], i < m, 0), ((words >> j % 8 * 4) & 15).to(tl.float32)
            )
        tl.store(out + i * 64 + j[None, :], total, i < m)

    x, codes = rng.integers(-4, 5, (21, 48)).astype("f4"), rng.integers(16, size=(48, 64), dtype=np.int32)
    packed = np.bitwise_or.reduce(codes.reshape(48, 8, 8) << np.arange(0, 32, 4, np.int32), 2)
    for m in (2, 4, 5, 19, 21):
        compiled = multiply[(2,)](x, packed, out := np.full((21, 64), -1, np.float32), m, 48)
        np.testing.assert_array_equal(out, np.where(np.arange(21)[:, None] < m, x @ codes, -1))
    assert "f32[4, 64]" in compiled.stages["drop-dead-rows"]


def test_a_batch_of_dots_of_depth_one_keeps_its_members_apart(rng):
    @hipsr.kernel
    def scale_rows(factors, x, out):
        batch = tl.arange(0, 8)[:, None, None]
        at = batch * 32 + tl.arange(0, 32)[None, None, :]
        tl.store(out + at, tl.dot(tl.load(factors + batch), tl.load(x + at)))

    factors, x = rng.random((8, 1), "f4"), rng.random((8, 32), "f4")
    scale_rows[(1,)](factors, x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, factors * x)


def test_columns_that_wrap_are_packed_and_summed_in_strips_wider_than_a_panel(rng):
    @hipsr.kernel
    def multiply_and_sum(a, b, rows, product, sums, n):
        i, j = tl.arange(0, 16), tl.arange(0, 64)
        left = tl.load(a + i[:, None] * 16 + i[None, :])
        right = tl.load(b + (tl.load(rows + i) * n)[:, None] + (j % n)[None, :])
        total = tl.sum(right, 0)
        tl.store(product + i[:, None] * 64 + j[None, :], tl.dot(left, right))
        tl.store(sums + j, total)

    for n in (5, 21, 55):
        a, b = (rng.integers(9, size=(16, width)).astype("f4") for width in (16, n))
        rows, product, sums = rng.permutation(16).astype("i4"), np.zeros((16, 64), "f4"), np.zeros(64, "f4")
        multiply_and_sum[(1,)](a, b, rows, product, sums, n)
        np.testing.assert_array_equal(product, a @ (right := b[rows][:, np.arange(64) % n]))
        np.testing.assert_array_equal(sums, right.sum(0))
