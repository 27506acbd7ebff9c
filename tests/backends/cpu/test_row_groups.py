"""Reductions along rows, whose vectors are folded for a group of rows at once."""

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def summarise(x, sums, peaks, places, n, fill, PLANES: tl.constexpr, ROWS: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, PLANES)[:, None] * ROWS + tl.arange(0, ROWS)[None, :]
    j = tl.arange(0, N)[None, None, :]
    tile = tl.load(x + rows[:, :, None] * N + j, mask=j < n, other=fill)
    tl.store(sums + rows, tl.sum(tile, 2))
    tl.store(peaks + rows, tl.max(tile, 2))
    tl.store(places + rows, tl.argmin(tile, 2))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1, 32, 128), "f4"), ((2, 4, 64), "f8"), ((4, 16, 4), "i1"), ((8, 1, 32), "i8"), ((1, 24, 40), "f2")],
)
def test_each_row_gets_its_own_totals(rng, shape, dtype):
    x = rng.integers(-9, 10, shape).astype(dtype)
    for n in (shape[2], shape[2] - 1, 1, 0):
        sums, peaks, places = np.full((3, *shape[:2]), 99.0)
        summarise[(1,)](x, sums, peaks, places, n, 3, *shape)
        tile = np.where(np.arange(shape[2]) < n, x, 3)
        np.testing.assert_array_equal([sums, peaks, places], [tile.sum(2), tile.max(2), tile.argmin(2)])


@hipsr.kernel
def extremes(x, lows, highs, ROWS: tl.constexpr, N: tl.constexpr):
    rows = tl.arange(0, ROWS)
    tile = tl.load(x + rows[:, None] * N + tl.arange(0, N)[None, :])
    low, high = tl.reduce((tile, tile.to(tl.int64)), 1, widen)
    tl.store(lows + rows, low)
    tl.store(highs + rows, high)


@hipsr.kernel
def widen(low, high, other_low, other_high):
    return tl.minimum(low, other_low), tl.maximum(high, other_high)


@pytest.mark.parametrize("shape", [(32, 64), (4, 8)])
def test_a_reduction_of_two_tiles_of_different_widths(rng, shape):
    x, (lows, highs) = rng.integers(-999, 999, shape).astype("f4"), np.zeros((2, shape[0]))
    extremes[(1,)](x, lows, highs, *shape)
    np.testing.assert_array_equal([lows, highs], [x.min(1), x.max(1)])


def test_a_sum_does_not_depend_on_the_rows_beside_it(rng):
    x = rng.standard_normal((16, 128), np.float32)
    together, alone = np.zeros((2, 3, 16))
    summarise[(1,)](x, *together, 128, 0, 1, 16, 128)
    for row in range(0, 16, 2):
        summarise[(1,)](x[row:], *alone[:, row:], 128, 0, 1, 2, 128)
    np.testing.assert_array_equal(together, alone)
