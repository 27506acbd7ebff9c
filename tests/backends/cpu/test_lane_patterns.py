"""Strided, repeated and permuted indices become plain accesses and shuffles, where their tests pass."""

import mmap

import numpy as np
import pytest
from systems import forbid_page

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

INDICES = {  # As a kernel writes it, and for NumPy, where `d` divides toward zero.
    "2 * i": lambda i, d: 2 * i,
    "3 * i + 1": lambda i, d: 3 * i + 1,
    "-i": lambda i, d: -i,
    "i ^ 1": lambda i, d: i ^ 1,
    "i ^ 21": lambda i, d: i ^ 21,
    "i & -4": lambda i, d: i & -4,
    "i | 2": lambda i, d: i | 2,
    "i >> 1": lambda i, d: i >> 1,
    "i // 8": lambda i, d: d(i, 8),
    "(i + 3) // 32": lambda i, d: d(i + 3, 32),
    "i // 3": lambda i, d: d(i, 3),
    "i % 4 + 8 * (i // 4)": lambda i, d: i - 4 * d(i, 4) + 8 * d(i, 4),
    "2 * (i % 24) + 96 * (i // 24)": lambda i, d: 2 * (i - 24 * d(i, 24)) + 96 * d(i, 24),
}


def truncating(dividend, divisor):
    return np.trunc(dividend / divisor).astype(int)


def kernel_of(tmp_path, body, parameters="x, y, z, start, n"):
    (path := tmp_path / "made.py").write_text(source := f"def made({parameters}):\n{body}\n")
    exec(compile(source, path, "exec"), names := {"tl": tl})
    return hipsr.kernel(do_not_specialize=["start", "n"])(names["made"])


@pytest.mark.parametrize(
    ("text", "dtype"), list(zip(INDICES, [np.float32, np.int8, np.float64, np.float16] * 4, strict=False))
)
def test_an_index_from_any_start(tmp_path, text, dtype):
    kernel = kernel_of(
        tmp_path,
        "    j = tl.arange(0, 128); i = start + j\n"
        f"    tl.store(y + j, tl.load(x + ({text}), mask=j < n, other=1))\n"
        f"    tl.store(z + ({text}), tl.load(x + ({text}), mask=j < n), mask=j < n)",
    )
    x, j = (np.arange(4000) % 101 + 2).astype(dtype), np.arange(128)
    for start in (0, 1, 4, 8, 29, 32, 64, -1, -8, -64, -200):
        for n in (128, 0, 7, 33, 100):
            y, z, at = np.zeros(128, dtype), np.zeros_like(x), 2000 + INDICES[text](start + j, truncating)
            kernel[(1,)](x[2000:], y, z[2000:], start, n)
            assert y.tolist() == np.where(j < n, x[at], 1).tolist(), (start, n)
            assert z.tolist() == np.where(np.isin(np.arange(4000), at[:n]), x, 0).tolist(), (start, n)


def test_a_strided_load_reads_nothing_past_its_last_element():
    @hipsr.kernel
    def thirds(x, y):
        tl.store(y + tl.arange(0, 64), tl.load(x + 3 * tl.arange(0, 64)))

    pages = np.frombuffer(mmap.mmap(-1, 2 * mmap.PAGESIZE), np.int32)
    forbid_page(pages.ctypes.data + mmap.PAGESIZE)
    x, y = pages[: pages.size // 2][-190:], np.zeros(64, np.int32)
    x[:] = np.arange(190)
    thirds[(1,)](x, y)
    assert y.tolist() == x[::3].tolist()
    assert "gather" not in thirds.compile(x, y).asm["llvm"]


@pytest.mark.parametrize("row_stride", [64, 128, 63, 1])
def test_stores_of_alternate_elements_keep_their_order_where_rows_overlap(row_stride):
    @hipsr.kernel
    def pairs(y, row_stride, n):
        j = tl.arange(0, 32)[None, :]
        at = y + tl.arange(0, 4)[:, None] * row_stride + 2 * j
        tl.store(at + 1, 2, mask=j < n)
        tl.store(at, 1, mask=j < n)

    for n in (32, 21):
        y, expected, at = (
            np.zeros(512, np.int32),
            np.zeros(512, int),
            np.arange(4)[:, None] * row_stride + 2 * np.arange(n),
        )
        pairs[(1,)](y, row_stride, n)
        expected[at + 1] = 2
        expected[at] = 1
        assert y.tolist() == expected.tolist()


def test_a_load_between_two_such_stores_sees_the_first():
    @hipsr.kernel
    def spread(y):
        i = tl.arange(0, 64)
        tl.store(y + 2 * i, i)
        tl.store(y + 2 * i + 1, -tl.load(y + 2 * i))

    spread[(1,)](y := np.full(128, 99, np.int32))
    assert y.tolist() == [each for i in range(64) for each in (i, -i)]


@pytest.mark.parametrize(
    ("rows", "columns", "dtype"), [(1, 64, np.float32), (3, 20, np.int8), (4, 8, np.bool_)]
)
def test_splitting_and_joining(rng, rows, columns, dtype):
    @hipsr.kernel
    def swap(x, y, z, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
        at = tl.arange(0, ROWS)[:, None] * 2 * COLUMNS + tl.arange(0, 2 * COLUMNS)[None, :]
        even, odd = tl.split(tl.load(x + at).reshape(ROWS, COLUMNS, 2))
        tl.store(y + at, tl.interleave(odd, even))
        four = tl.join(tl.join(even, odd), tl.join(odd, odd)).reshape(ROWS, COLUMNS, 4)
        tl.store(
            z + tl.arange(0, ROWS * COLUMNS * 4),
            tl.where(tl.arange(0, 4) < 3, four, even[:, :, None]).ravel(),
        )

    x = rng.integers(0, 2 if dtype is np.bool_ else 100, (rows, columns, 2)).astype(dtype)
    swap[(1,)](x, y := np.zeros_like(x), z := np.zeros((rows, columns, 4), dtype), rows, columns)
    assert (y.tolist(), z.tolist()) == (x[..., ::-1].tolist(), x[..., [0, 1, 1, 0]].tolist())


@pytest.mark.parametrize("width", [16, 48, 256])
def test_rows_that_are_gathered_by_a_flat_index(rng, width):
    @hipsr.kernel
    def embed(table, tokens, out, n, WIDTH: tl.constexpr):
        i = tl.program_id(0) * 512 + tl.arange(0, 512)
        rows = tl.load(tokens + i // WIDTH, mask=i < n)
        tl.store(out + i, tl.load(table + i % WIDTH + WIDTH * rows, mask=i < n), mask=i < n)

    table, tokens, out = rng.random((50, width)), rng.integers(50, size=37), np.zeros((37, width))
    embed[(hipsr.cdiv(out.size, 512),)](table, tokens, out, out.size, width)
    np.testing.assert_array_equal(out, table[tokens])


def test_stores_that_only_seem_to_be_neighbours():
    @hipsr.kernel
    def fill(y, z, byte, starts):
        j, small = 2 * tl.arange(0, 16), tl.load(byte)
        tl.store(y + (j + small), 1)
        tl.store(y + (j + (small + 1)), 2)  # It wraps.
        first, second = tl.split((2 * tl.load(starts + tl.arange(0, 8))).reshape(4, 2))
        tl.store(z + ((first + 2)[:, None] + j), 1)
        tl.store(z + ((second + 3)[:, None] + j), 2)

    y, z, starts = np.zeros(512, np.int32), np.zeros(512, np.int32), 32 * np.arange(8, dtype=np.int32)
    fill[(1,)](y[128:], z, np.array([127], np.int8), starts)
    j = 2 * np.arange(16)
    for value, in_y, in_z in ((1, 255, 2 * starts[::2] + 2), (2, 0, 2 * starts[1::2] + 3)):
        assert np.flatnonzero(y == value).tolist() == (in_y + j).tolist()
        assert np.flatnonzero(z == value).tolist() == (in_z[:, None] + j).ravel().tolist()


def test_a_masked_gather_in_a_sum_of_long_rows(rng):
    """With AVX-512, such a row would be one vector whose mask is longer than a word."""

    @hipsr.kernel
    def total(keys, table, out):
        key = tl.load(keys + tl.arange(0, 8)[:, None] * 128 + tl.arange(0, 128)[None, :])
        tl.store(out + tl.arange(0, 128), tl.sum(tl.load(table + key, mask=key >= 0, other=0), 0))

    keys, table = rng.integers(-9, 9, (8, 128), np.int32), np.arange(9, dtype=np.int8)
    total[(1,)](keys, table, out := np.zeros(128, np.int32))
    assert out.tolist() == keys.clip(0).sum(0).tolist()
    assert "zmm" in total.compile(keys, table, out, target="x86-64-v4").asm["isa"]


@pytest.mark.parametrize(("period", "shift"), [(8, 0), (8, 3), (2, 0), (32, 0)])
def test_remainders_beside_an_aligned_quotient(period, shift):
    @hipsr.kernel(do_not_specialize=["first"])
    def label(x, out, first, PERIOD: tl.constexpr, SHIFT: tl.constexpr):
        j = tl.arange(0, 200)
        i = first + j
        low = (i + SHIFT) % PERIOD + 100 * (i & (PERIOD - 1)) + 10_000 * (i % (2 * PERIOD))
        tl.store(out + j, tl.load(x + i // PERIOD) + low)

    x, out = np.arange(400, dtype=np.int32) * 1_000_000, np.zeros(200, np.int32)
    for first in (0, 32, 5, -64, -203):
        label[(1,)](x[200:], out, first, period, shift)
        i = first + np.arange(200)
        low = np.fmod(i + shift, period) + 100 * (i & period - 1) + 10_000 * np.fmod(i, 2 * period)
        np.testing.assert_array_equal(out, x[200 + truncating(i, period)] + low)


@pytest.mark.parametrize(("step", "index"), [(256, "i // 64"), (96, "i // 64"), (256, "i // 128 + i")])
def test_a_quotient_that_changes_between_vectors(tmp_path, step, index):
    kernel = kernel_of(
        tmp_path,
        f"    j = tl.arange(0, 256); i = start * {step} + j\n"
        f"    tl.store(y + j, tl.load(x + ({index}), mask=j < n, other=-1))",
        "x, y, start, n",
    )
    x, y, j = np.arange(4000, dtype=np.int32), np.zeros(256, np.int32), np.arange(256)
    for start, n in [(0, 256), (3, 131), (-1, 256), (-3, 70)]:
        kernel[(1,)](x[2000:], y, start, n)
        i = start * step + j
        at = truncating(i, 64) if index == "i // 64" else truncating(i, 128) + i
        assert y.tolist() == np.where(j < n, 2000 + at, -1).tolist(), (start, n)


@pytest.mark.parametrize(("rows", "words", "times"), [(8, 4, 3), (3, 5, 1), (1, 16, 2), (4, 1, 3)])
def test_reshapes_that_repeat_elements_or_rows(rng, rows, words, times):
    @hipsr.kernel
    def spread(x, each, all, ROWS: tl.constexpr, WORDS: tl.constexpr, TIMES: tl.constexpr):
        tile = tl.load(x + tl.arange(0, ROWS * WORDS).reshape(ROWS, WORDS))
        for _ in tl.static_range(TIMES):
            tile = tl.interleave(tile, tile)
        places = tl.arange(0, tile.numel).reshape(tile.shape)
        tl.store(each + places, tile)
        row = tl.load(x + tl.arange(0, 2**TIMES))
        tl.store(all + places, row[None, :].broadcast_to(ROWS * WORDS, 2**TIMES).reshape(tile.shape))

    x = rng.integers(1000, size=64, dtype=np.int32)
    each, all = np.full((2, rows * words << times), -1, np.int32)
    spread[(1,)](x, each, all, rows, words, times)
    np.testing.assert_array_equal(each, x[: rows * words].repeat(2**times))
    np.testing.assert_array_equal(all, np.tile(x[: 2**times], rows * words))


@pytest.mark.parametrize("bias", [0, 8, -(2**31) + 7])
def test_four_bit_codes_as_floats(rng, bias):
    @hipsr.kernel
    def unpack(words, out, BIAS: tl.constexpr):
        i = tl.arange(0, 128)
        tl.store(out + i, (((tl.load(words + i // 8) >> i % 8 * 4) & 15) - BIAS).to(tl.float32))

    words, out = rng.integers(-(2**31), 2**31, 16, dtype=np.int32), np.zeros(128, np.float32)
    unpack[(1,)](words, out, bias)
    codes = (words[:, None] >> np.arange(0, 32, 4, np.int32)).ravel() & 15
    np.testing.assert_array_equal(out, (codes - np.int32(bias)).astype(np.float32))
    assert "permvar" in unpack.compile(words, out, bias, target="x86-64-v4").stages["emit-llvm"]
