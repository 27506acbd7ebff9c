"""Neighbouring programs that take turns in a loop."""

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


def takes_turns(compiled):
    return "turn=" in compiled.stages["take-turns"]


@hipsr.kernel
def decay_columns(x, heights, out, counts, stride, n):
    j, total, count = tl.program_id(1) * 32 + tl.arange(0, 32), tl.full((32,), 7, tl.int32), 0
    height = tl.load(heights + tl.program_id(0) * tl.num_programs(1) + tl.program_id(1))
    if height == 5:
        return
    for done in range(0, height, 16):
        i = (done + tl.arange(0, 16))[:, None]
        total = 3 * total + tl.sum(tl.load(x + i * stride + j[None, :], (i < height) & (j < n), 0), 0)
        count += done
    tl.atomic_add(counts, 1)
    tl.store(out + tl.program_id(0) * n + j, total + count, j < n)


@pytest.mark.parametrize("threads", ["1", "2"])
def test_programs_whose_loops_end_at_different_times_each_finish_once(rng, monkeypatch, threads):
    monkeypatch.setenv("HIPSR_NUM_THREADS", threads)
    n, heights = 45 * 32 - 3, rng.choice([0, 5, 16, 32, 33, 64, 200], (2, 45)).astype(np.int32)
    x, wanted = rng.integers(100, size=(200, n), dtype=np.int32), np.full((2, n), -1, np.int32)
    for (row, block), height in np.ndenumerate(heights):
        columns, total = slice(32 * block, 32 * block + 32), np.int32(7)
        for done in range(0, height, 16):
            total = 3 * total + x[done : min(done + 16, height), columns].sum(0, dtype=np.int32)
        wanted[row, columns] = -1 if height == 5 else total + sum(range(0, height, 16))
    for _ in range(2):  # The second launch has long ranges.
        out, counts = np.full_like(wanted, -1), np.zeros(1, np.int32)
        compiled = decay_columns[2, 45](x, heights, out, counts, n, n)
        np.testing.assert_array_equal(out, wanted)
        assert counts[0] == (heights != 5).sum()
    assert takes_turns(compiled)


def test_a_dot_after_the_loop_never_takes_another_programs_packed_operand(rng):
    """All but the last of each 32 share their weights with the next."""

    @hipsr.kernel
    def sum_then_project(x, w, out, n, height):
        i, total = tl.arange(0, 32), tl.zeros((32,), tl.float32)
        j = tl.program_id(0) * 32 + i
        for done in range(0, height, 32):
            total += tl.sum(tl.load(x + (done + i)[:, None] * n + j[None, :]), 0)
        product = tl.zeros((32, 32), tl.float32)
        for step in range(2):
            weights = tl.load(
                w + ((tl.program_id(0) + 1) // 32 * 2 + step) * 1024 + i[:, None] * 32 + i[None, :]
            )
            product += tl.dot(total[None, :].broadcast_to(32, 32), weights)
        tl.store(out + j, tl.max(product, 0))

    x, w = rng.integers(3, size=(96, 70 * 32)).astype("f4"), rng.integers(3, size=(3, 2, 32, 32)).astype("f4")
    wanted = np.einsum("pk,pskj->pj", x.sum(0).reshape(70, 32), w[np.arange(1, 71) // 32])
    for _ in range(2):
        compiled = sum_then_project[(70,)](x, w, out := np.zeros((70, 32), "f4"), 70 * 32, 96)
        np.testing.assert_array_equal(out, wanted)
    assert takes_turns(compiled) and "kept=" in compiled.stages["take-turns"]


@pytest.mark.parametrize("writes_first", [True, False])
def test_a_program_that_could_not_run_again_keeps_its_turn(writes_first):
    @hipsr.kernel
    def sum_columns(x, out, n, height, WRITES_FIRST: tl.constexpr):
        i, j = tl.arange(0, 32)[:, None], tl.program_id(0) * 32 + tl.arange(0, 32)
        total = tl.load(out + j)
        if WRITES_FIRST:
            tl.store(out + j, total + 1)
        for done in range(0, height, 32):
            total += tl.sum(tl.load(x + (done + i) * n + j[None, :]), 0)
        tl.store(out + j, total + tl.load(out + j))

    compiled = sum_columns[(8,)](np.ones((96, 256), "i4"), out := np.ones(256, "i4"), 256, 96, writes_first)
    assert (out == 98 + writes_first).all() and not takes_turns(compiled)


def test_a_loop_that_only_stores(rng):
    @hipsr.kernel
    def copy_again_and_again(x, out, times):
        at = tl.arange(0, 32)[:, None] * 64 + tl.program_id(0) * 32 + tl.arange(0, 32)[None, :]
        tile = tl.load(x + at)
        for _ in range(times):
            tl.store(out + at, tile)

    copy_again_and_again[(2,)](x := rng.random((32, 64), "f4"), out := np.zeros_like(x), 3)
    np.testing.assert_array_equal(out, x)
