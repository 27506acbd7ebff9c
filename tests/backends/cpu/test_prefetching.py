"""Fetching ahead makes the loads behind an address early. It must make none that the kernel would not."""

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

WILD = 1 << 50  # As an index, it leads nowhere.


@pytest.mark.parametrize("rows", [4, 24])
@pytest.mark.parametrize("is_atomic", [False, True])
def test_rows_that_two_tables_lead_to(rng, rows, is_atomic):
    @hipsr.kernel
    def move(x, out, first, second, n, ROWS: tl.constexpr, IS_ATOMIC: tl.constexpr):
        i, j = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, 64)[None, :]
        chosen = tl.load(second + tl.load(first + i, mask=i < n, other=WILD), mask=i < n, other=WILD)
        if IS_ATOMIC:  # With its result used, so that it is not gathered privately.
            old = tl.atomic_add(out + chosen * 64 + j, tl.load(x + i * 64 + j, mask=i < n), mask=i < n)
            tl.store(x + i * 64 + j, old, mask=i < n)
        else:
            tl.store(out + i * 64 + j, tl.load(x + chosen * 64 + j, mask=i < n), mask=i < n)

    n = 3001
    first, second = np.append(rng.permutation(n), [WILD] * 64), rng.permutation(n)
    x, out = rng.integers(1, 99, (n, 64)).astype(np.float32), np.zeros((n, 64), np.float32)
    before, chosen = x.copy(), second[first[:n]]
    move[(hipsr.cdiv(n, rows),)](x, out, first, second, n, rows, is_atomic)
    np.testing.assert_array_equal(*((out[chosen], before) if is_atomic else (out, before[chosen])))


def test_a_batched_dot_of_gathered_rows_that_are_turned(rng):
    @hipsr.kernel
    def product(a, rows, b, c, depth):
        i, k, total = tl.arange(0, 32), tl.arange(0, 16), tl.zeros((32, 32), tl.float32)
        for start in range(0, depth, 16):
            chosen = tl.load(rows + start + k)[:, None] * 32 + i[None, :]
            total += tl.dot(tl.load(a + chosen).T, tl.load(b + chosen))
        tl.store(c + i[:, None] * 32 + i[None, :], total)

    a, b = rng.integers(-4, 5, (2, 100, 32)).astype(np.float32)
    rows, c = rng.integers(100, size=8000), np.zeros((32, 32), np.float32)
    product[(1,)](a, rows, b, c, len(rows))
    np.testing.assert_array_equal(c, a[rows].T @ b[rows])


def test_programs_that_take_turns_load_no_indices_past_their_last_iteration(rng):
    @hipsr.kernel
    def weigh_columns(x, weights, first, second, out, n, height):
        i, j = tl.arange(0, 32)[:, None], tl.program_id(0) * 64 + tl.arange(0, 64)
        total = tl.zeros((64,), tl.float32)
        for done in range(0, height, 32):
            chosen = tl.load(weights + tl.load(second + tl.load(first + done + i)) * n + j[None, :])
            total += tl.sum(tl.load(x + (done + i) * n + j[None, :]) * chosen, 0)
        tl.store(out + j, total)

    height, n = 256, 40 * 64
    x, weights = (rng.integers(5, size=(height, n)).astype(dtype) for dtype in ("f4", "f2"))
    first, second = np.append(rng.permutation(height), [WILD] * 32), rng.permutation(height)
    for _ in range(2):  # The second launch has long ranges.
        compiled = weigh_columns[(40,)](x, weights, first, second, out := np.zeros(n, "f4"), n, height)
        np.testing.assert_array_equal(out, (x * weights[second[first[:height]]]).sum(0))
    assert "turn=" in compiled.stages["take-turns"]
