"""Kernels beyond the gallery, in the styles of kernel libraries. They are only compiled."""

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def grouped_matmul(
    a, b, c, M, N, K, a_m, a_k, b_k, b_n, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr
):
    """Programs are ordered in groups of rows, and indices wrap instead of being masked."""
    per_group = 8 * tl.cdiv(N, BN)
    first = tl.program_id(0) // per_group * 8
    height = min(tl.cdiv(M, BM) - first, 8)
    within = tl.program_id(0) % per_group
    m = (first + within % height) * BM + tl.arange(0, BM)
    n = within // height * BN + tl.arange(0, BN)
    k = tl.arange(0, BK)
    left = a + (m[:, None] % M * a_m + k[None, :] * a_k)
    right = b + (k[:, None] * b_k + (n % N)[None, :] * b_n)
    total = tl.zeros((BM, BN), tl.float32)
    for step in range(0, tl.cdiv(K, BK)):
        x = tl.load(left, mask=k[None, :] < K - step * BK, other=0.0)
        y = tl.load(right, mask=k[:, None] < K - step * BK, other=0.0)
        total = tl.dot(x, y, total)
        left += BK * a_k
        right += BK * b_k
    tl.store(c + m[:, None] * N + n[None, :], total, mask=(m[:, None] < M) & (n[None, :] < N))


@hipsr.kernel
def scaled_linear(x, w, scales, out, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr):
    """x @ w.T, with int8 weights and no masks."""
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    n = tl.program_id(1) * BN + tl.arange(0, BN)
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        k = start + tl.arange(0, BK)
        weights = tl.load(w + n[:, None] * K + k[None, :]).to(x.dtype.element_ty)
        total += tl.dot(tl.load(x + m[:, None] * K + k[None, :]), tl.trans(weights))
    tl.store(out + m[:, None] * N + n[None, :], total * tl.load(scales + n)[None, :])


@hipsr.kernel
def attention_gradients(q, k, v, d_out, peaks, deltas, d_k, d_v, length, D: tl.constexpr, B: tl.constexpr):
    columns = tl.program_id(0) * B + tl.arange(0, B)
    own = columns[:, None] * D + tl.arange(0, D)[None, :]
    keys, values = tl.load(k + own), tl.load(v + own)
    key_sum, value_sum = tl.zeros((B, D), tl.float32), tl.zeros((B, D), tl.float32)
    for start in range(0, length, 32):
        rows = start + tl.arange(0, 32)
        at = rows[:, None] * D + tl.arange(0, D)[None, :]
        queries, gradients = tl.load(q + at), tl.load(d_out + at)
        weights = tl.exp2(tl.dot(keys, tl.trans(queries)) - tl.load(peaks + rows)[None, :])
        value_sum += tl.dot(weights.to(keys.dtype), gradients)
        d_scores = weights * (tl.dot(values, tl.trans(gradients)) - tl.load(deltas + rows)[None, :])
        key_sum += tl.dot(d_scores.to(keys.dtype), queries)
    tl.store(d_k + own, key_sum)
    tl.store(d_v + own, value_sum)


@hipsr.kernel
def looped_norm(x, weight, out, stride, n, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * stride
    squares = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        part = tl.load(x + row + i, mask=i < n, other=0.0).to(tl.float32)
        squares += part * part
    scale = 1 / tl.sqrt(tl.sum(squares, 0) / n + 1e-6)
    for start in range(0, n, BLOCK):
        i = start + tl.arange(0, BLOCK)
        part = tl.load(x + row + i, mask=i < n).to(tl.float32)
        tl.store(out + row + i, part * scale * tl.load(weight + i, mask=i < n), mask=i < n)


@hipsr.kernel
def tiled_softmax(x, out, rows, columns, M: tl.constexpr, N: tl.constexpr):
    i, j = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    inside = (i < rows) & (j < columns)
    tile = tl.load(x + i * columns + j, mask=inside, other=float("-inf")).to(tl.float32)
    weights = tl.exp(tile - tl.max(tile, 1)[:, None])
    tl.store(out + i * columns + j, weights / tl.sum(weights, 1)[:, None], mask=inside)


@hipsr.kernel
def column_sums(x, sums, rows, columns, M: tl.constexpr, N: tl.constexpr):
    i, j = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    tile = tl.load(x + i[:, None] * columns + j[None, :], mask=inside, other=0.0).to(tl.float32)
    tl.atomic_add(sums + j, tl.sum(tile, 0), mask=j < columns, sem="relaxed")


@hipsr.kernel
def rotary(x, cosines, sines, stride, HEADS: tl.constexpr, HALF: tl.constexpr):
    i = tl.arange(0, HALF)
    cosine, sine = (
        tl.load(cosines + tl.program_id(0) * HALF + i),
        tl.load(sines + tl.program_id(0) * HALF + i),
    )
    at = x + tl.program_id(0) * stride + tl.arange(0, HEADS)[:, None] * 2 * HALF + i[None, :]
    low, high = tl.load(at), tl.load(at + HALF)
    tl.store(at, low * cosine[None, :] - high * sine[None, :])
    tl.store(at + HALF, high * cosine[None, :] + low * sine[None, :])


@hipsr.kernel
def embedding(table, tokens, out, count, width, M: tl.constexpr, N: tl.constexpr):
    i, j = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    inside = (i[:, None] < count) & (j[None, :] < width)
    rows = tl.load(tokens + i, mask=i < count, other=0)
    tile = tl.load(table + rows[:, None] * width + j[None, :], mask=inside)
    tl.store(out + i[:, None] * width + j[None, :], tile, mask=inside)


@hipsr.kernel
def quantise(x, out, scales, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=0.0).to(tl.float32)
    scale = tl.max(tl.abs(row), 0) / 127
    tl.store(scales + tl.program_id(0), scale)
    tl.store(out + tl.program_id(0) * n + i, (row * (1 / scale)).to(tl.int8), mask=i < n)


@hipsr.kernel
def prefix_sums(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=0.0).to(tl.float32)
    tl.store(out + tl.program_id(0) * n + i, tl.cumsum(row, 0), mask=i < n)


@hipsr.kernel
def best_index(x, out, n, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + i, mask=i < n, other=float("-inf")).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.argmax(row, 0))


@hipsr.kernel
def matrix_vector(a, x, out, columns, M: tl.constexpr, N: tl.constexpr):
    i = tl.program_id(0) * M + tl.arange(0, M)
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, columns, N):
        j = start + tl.arange(0, N)
        vector = tl.load(x + j, mask=j < columns, other=0.0).to(tl.float32)
        total += tl.load(a + i[:, None] * columns + j[None, :], mask=j[None, :] < columns, other=0.0) * vector
    tl.store(out + i, tl.sum(total, 1))
