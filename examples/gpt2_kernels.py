"""The four kernels of GPT-2. Each serves both a whole prompt and a single new token."""

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def embed(tokens: hipsr.In, words: hipsr.In, positions: hipsr.In, out: hipsr.Out, WIDTH: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, WIDTH)
    word = tl.load(words + tl.load(tokens + row) * WIDTH + i)
    tl.store(out + row * WIDTH + i, word + tl.load(positions + row * WIDTH + i))


@hipsr.kernel
def normalise(x: hipsr.In, weight: hipsr.In, bias: hipsr.In, out: hipsr.Out, eps, WIDTH: tl.constexpr):
    start, i = tl.program_id(0) * WIDTH, tl.arange(0, WIDTH)
    row = tl.load(x + start + i)
    centred = row - tl.sum(row) / WIDTH
    scale = tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
    tl.store(out + start + i, centred * scale * tl.load(weight + i) + tl.load(bias + i))


@hipsr.kernel
def gelu(x):
    """The tanh approximation, as (1 + tanh(y)) / 2 is sigmoid(2y)."""
    return x * tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))


@hipsr.kernel
def linear(
    x: hipsr.In, panels: hipsr.In, bias: hipsr.In, out: hipsr.InOut, rows, row_stride, panel_stride,
    K: tl.constexpr, EPILOGUE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    """x @ weight + bias. The weight is cut into panels of BLOCK_N columns, so a program reads one run."""
    panel = tl.program_id(1)
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for start in range(0, K, BLOCK_K):
        k = start + tl.arange(0, BLOCK_K)
        left = tl.load(x + m * K + k[None, :], mask=m < rows, other=0)
        right = tl.load(panels + (panel * K + k[:, None]) * BLOCK_N + n)
        total = tl.dot(left, right, total)
    total += tl.load(bias + panel * BLOCK_N + n)
    out += panel * panel_stride + m * row_stride + n
    if EPILOGUE == "gelu":
        total = gelu(total)
    elif EPILOGUE == "add":
        total += tl.load(out, mask=m < rows)
    tl.store(out, total, mask=m < rows)


@hipsr.kernel(do_not_specialize=["past"])
def attend(
    q: hipsr.In, k: hipsr.In, v: hipsr.In, out: hipsr.Out, past, rows, head_stride,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    """Causal attention of the `rows` positions after the first `past`, over a cache that holds them all."""
    head, first = tl.program_id(0), tl.program_id(1) * BLOCK_M
    m, d = first + tl.arange(0, BLOCK_M)[:, None], tl.arange(0, DIM)[None, :]
    features = head * head_stride + d
    queries = tl.load(q + (past + m) * DIM + features, mask=m < rows, other=0) * DIM**-0.5
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, DIM), tl.float32)
    end = past + min(first + BLOCK_M, rows)
    for start in range(0, end, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        keys = tl.load(k + n[:, None] * DIM + features, mask=n[:, None] < end, other=0)
        scores = tl.where(n[None, :] <= past + m, tl.dot(queries, keys.T), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        values = tl.load(v + n[:, None] * DIM + features, mask=n[:, None] < end, other=0)
        result = tl.dot(weights, values, result * decay[:, None])
        total, peak = total * decay + tl.sum(weights, axis=1), new_peak
    tl.store(out + (m * tl.num_programs(0) + head) * DIM + d, result / total[:, None], mask=m < rows)
