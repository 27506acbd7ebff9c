import itertools

import numpy as np
import pytest
from language.tile_checks import check, f32, i32, integers, normal
from ml_dtypes import bfloat16, float8_e4m3fn, float8_e5m2

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

NAN = float("nan")


def test_reshaping(target):
    @hipsr.kernel
    def move(x):
        return (
            *(x.reshape(6, -1), x.ravel(), x.permute(2, 0, 1), x.T, tl.expand_dims(x, (0, -1))),
            *(tl.broadcast_to(x[:, :1], (2, 3, 4)), x.unsqueeze(1).squeeze(1), x[1, 2, 3:].item()),
        )

    x = integers(2, 3, 4)
    moved = [x.reshape(6, 4), x.ravel(), x.transpose(2, 0, 1), x.swapaxes(1, 2), x[None, ..., None]]
    check(move, [x], [*moved, np.broadcast_to(x[:, :1], x.shape), x, x[1, 2, 3]])


def test_subscripts_are_numpys(target):
    @hipsr.kernel
    def pick(x):
        return tl.arange(0, 12)[3:8], x[1], x[-2:, 1:4], x[..., 2], x[::2, ::-3], x[None, 0, :, None], x[2, 5]

    check(
        pick,
        [x := integers(5, 7)],
        [i32([3, 4, 5, 6, 7]), x[1], x[-2:, 1:4], x[..., 2], x[::2, ::-3], x[None, 0, :, None], x[2, 5]],
    )


def test_joining_and_splitting(target):
    @hipsr.kernel
    def combine(a, b, index):
        return (
            *(
                tl.join(a, b),
                *tl.split(tl.join(b, a)),
                tl.interleave(a, b),
                tl.cat(a, b),
                tl.cat(a, b, dim=1),
            ),
            *(tl.cat(a, b[:, :2], dim=1), tl.flip(a), tl.flip(a, 0), tl.gather(a, index, 1), tl.join(1, 2)),
        )

    a, b, index = integers(4, 6), integers(4, 6, seed=1), integers(4, 9, low=-1, high=8, dtype=np.int64)
    pairs = np.stack([a, b], -1)
    joined = [
        pairs,
        b,
        a,
        pairs.reshape(4, 12),
        np.vstack([a, b]),
        np.hstack([a, b]),
        np.hstack([a, b[:, :2]]),
    ]
    gathered = np.take_along_axis(a, index.clip(0, 5), 1)
    check(combine, [a, b, index], [*joined, a[:, ::-1], a[::-1], gathered, i32([1, 2])])


@pytest.mark.parametrize("shape", [(13, 5), (4, 128)])
def test_reductions(target, shape):
    @hipsr.kernel
    def reduce(x):
        return (
            *(x.sum(0), x.sum(-1, keep_dims=True), x.sum(), tl.max(-100 - x, 1), tl.min(x, keep_dims=True)),
            *(x.argmax(1), x.argmin(None), *tl.min(x, 0, return_indices=True), x.xor_sum(0), x.reduce_or(1)),
        )

    x = integers(*shape, low=-5, high=5)
    sums = [x.sum(0), x.sum(-1, keepdims=True), x.sum(), (-100 - x).max(1), x.min(keepdims=True)]
    found = [
        x.argmax(1),
        x.argmin(),
        x.min(0),
        x.argmin(0),
        np.bitwise_xor.reduce(x),
        np.bitwise_or.reduce(x, 1),
    ]
    check(reduce, [x], map(i32, sums + found))


def test_narrow_types_accumulate_in_32_bits(target):
    @hipsr.kernel
    def accumulate(h, b, n):
        return (
            h.sum(1),
            b.sum(1),
            b.cumsum(1)[:, 2],
            b.max(),
            n.sum(),
            n.cumsum(),
            (n > 0).sum(),
            n.sum(dtype=tl.int8),
            (n[:2] > 0).sum(dtype=tl.int1),
            tl.xor_sum(n[:2] > 0),
        )

    h, b = (np.array(list(itertools.permutations([n, 1, -n]))) for n in (4096, 512))
    ones, n = np.ones(6), np.int8([100, 100, 100])
    floats = [ones.astype(np.float16), ones.astype(bfloat16), ones.astype(bfloat16), f32(512)]
    whole = [i32(300), i32([100, 200, 300]), np.uint32(3), np.int8(44), False, False]
    check(accumulate, [h.astype(np.float16), b.astype(bfloat16), n], floats + whole)


def test_extremes_skip_nan(target):
    @hipsr.kernel
    def extremes(x):
        return x.max(1), x.min(1), x.argmax(1), x.argmin(1)

    x = f32([[NAN, -3, -8], [NAN, NAN, NAN]])
    check(extremes, [x], [f32([-3, NAN]), f32([-8, NAN]), i32([1, 0]), i32([2, 0])])


@hipsr.kernel
def larger_magnitude(a, a_index, b, b_index):
    if abs(a) > abs(b):
        return a, a_index
    return b, b_index


@hipsr.kernel
def compose(scale, shift, next_scale, next_shift):
    return scale * next_scale, shift * next_scale + next_shift


def recurrence(scales, shifts):
    states = itertools.accumulate(
        zip(scales.T, shifts.T, strict=True), lambda h, ab: h * ab[0] + ab[1], initial=0
    )
    return f32(list(states)[1:]).T


def test_combiners_and_scans(target):
    @hipsr.kernel
    def combine(a, b):
        return (
            *tl.reduce((a, tl.arange(0, 37)), 1, larger_magnitude),
            tl.associative_scan((a, b), 1, compose)[1],
            tl.associative_scan((a, b), -1, compose, reverse=True)[1],
            *(a.cumsum(0), tl.cumsum(a, 1, reverse=True), a.cumprod(0)),
        )

    a, b = normal(3, 37), normal(3, 37, seed=1)
    at = abs(a).argmax(1)
    scans = [recurrence(a, b), recurrence(a[:, ::-1], b[:, ::-1])[:, ::-1]]
    running = [a.cumsum(0), a[:, ::-1].cumsum(1)[:, ::-1], a.cumprod(0)]
    check(combine, [a, b], [a[range(3), at], i32(at), *scans, *running], tolerance=1e-5)


def test_sorting(target):
    @hipsr.kernel
    def order(x, peak):
        return tl.sort(x), tl.sort(x, 0, descending=True), tl.topk(peak, 3), tl.bitonic_merge(peak)

    x, peak = normal(3, 11), i32([1, 4, 6, 9, 8, 5, 3, 0])
    x[1, 2] = NAN
    check(order, [x, peak], [np.sort(x), np.sort(x, 0)[::-1], i32([9, 8, 6]), np.sort(peak)])


def test_histograms_and_swizzling(target):
    @hipsr.kernel
    def count(x):
        i = tl.arange(0, 12)
        return (
            tl.histogram(x[:50], 7),
            tl.histogram(x, 40, mask=x % 2 == 0),
            *tl.swizzle2d(i // 4, i % 4, 3, 4, 2),
        )

    x = integers(500, low=-3, high=45)
    few, even = (
        i32([(x[:50] == n).sum() for n in range(7)]),
        i32([(x == n).sum() * (1 - n % 2) for n in range(40)]),
    )
    check(count, [x], [few, even, i32([0, 1] * 4 + [2] * 4), i32([0, 0, 1, 1, 2, 2, 3, 3, 0, 1, 2, 3])])


@pytest.mark.parametrize(
    ("operand", "result"),
    [
        *[(dtype, np.float32) for dtype in (np.float32, np.float16, bfloat16, float8_e4m3fn)],
        *[(np.float64, np.float64), (np.int8, np.int32), (np.uint8, np.int32)],
    ],
)
def test_dot(target, operand, result):
    @hipsr.kernel
    def multiply(a, b, c):
        product = tl.dot(a, b)
        return tl.dot(a, b, c), c + a @ b, product + c, product

    low, high = (100, 255) if operand is np.uint8 else (-8, 8)
    a, b = (integers(*shape, low=low, high=high, dtype=operand) for shape in [(17, 32), (32, 12)])
    c, product = integers(17, 12, dtype=result), a.astype(result) @ b.astype(result)
    check(multiply, [a, b, c], [product + c] * 3 + [product])


def test_dot_with_batches_and_a_narrow_result(target):
    @hipsr.kernel
    def multiply(a, b):
        mixed = tl.dot(a[0, 0].to(tl.float8e5), b[0, 0].to(tl.float8e4nv))
        return tl.dot(a, b), tl.dot(a[0], b[0], out_dtype=tl.float16), mixed

    a, b = (integers(2, 2, *shape, low=-4, high=4, dtype=np.float16) for shape in [(5, 16), (16, 3)])
    check(multiply, [a, b], [f32(a @ b), a[0] @ b[0], f32(a[0, 0] @ b[0, 0])])


def test_dot_scaled(target):
    @hipsr.kernel
    def multiply(packed, a_scales, b, b_scales):
        return (
            tl.dot_scaled(packed, a_scales, "e2m1", b, b_scales, "e5m2"),
            tl.dot_scaled(b.T.to(tl.float16), None, "fp16", packed.T, a_scales, "e2m1"),
        )

    packed, b = integers(16, 32, low=0, high=256, dtype=np.uint8), integers(64, 8, dtype=float8_e5m2)
    a_scales, b_scales = (integers(rows, 2, low=125, high=129, dtype=np.uint8) for rows in (16, 8))
    magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    a = np.append(magnitudes, -magnitudes)[np.stack([packed & 15, packed >> 4], -1).reshape(16, 64)]
    a, wide = a * 2.0 ** (a_scales.repeat(32, 1) - 127.0), b.astype(float)
    expected = [f32(a @ (wide * 2.0 ** (b_scales.repeat(32, 1).T - 127.0))), f32(wide.T @ a.T)]
    check(multiply, [packed, a_scales, b, b_scales], expected)
