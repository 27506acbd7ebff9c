"""Causal flash attention: an online softmax between two dots, with no score matrix in memory."""

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def attention_kernel(
    q: hipsr.In, k: hipsr.In, v: hipsr.In, out: hipsr.Out, length, scale,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    first_row = tl.program_id(0) * BLOCK_M
    rows = first_row + tl.arange(0, BLOCK_M)[:, None]
    features = tl.program_id(1) * length * DIM + tl.arange(0, DIM)[None, :]
    queries = tl.load(q + rows * DIM + features, mask=rows < length, other=0)
    scale *= 1.4426950408889634  # log2(e), as exp2 is cheaper than exp.
    peak = tl.full((BLOCK_M,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_M,), tl.float32)
    result = tl.zeros((BLOCK_M, DIM), tl.float32)
    for start in range(0, min(first_row + BLOCK_M, length), BLOCK_N):
        columns = start + tl.arange(0, BLOCK_N)
        offsets = columns[:, None] * DIM + features
        keys = tl.load(k + offsets, mask=columns[:, None] < length, other=0)
        scores = tl.where(columns[None, :] <= rows, tl.dot(queries, keys.T) * scale, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights = tl.exp2(scores - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        total = total * decay + tl.sum(weights, axis=1)
        values = tl.load(v + offsets, mask=columns[:, None] < length, other=0)
        result = tl.dot(weights.to(values.dtype), values, result * decay[:, None])
        peak = new_peak
    tl.store(out + rows * DIM + features, result / total[:, None], mask=rows < length)


def attention(q, k, v, out=None, tile=(128, 64)):
    out = empty(q) if out is None else out
    heads, length, dim = q.shape
    grid = (hipsr.cdiv(length, tile[0]), heads)
    attention_kernel[grid](*map(contiguous, (q, k, v)), out, length, dim**-0.5, dim, *tile, num_warps=8)
    return out


def reference(q, k, v):
    length, dim = q.shape[1:]
    scores = np.where(np.tri(length, dtype=bool), q @ k.mT / np.sqrt(dim), -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def inputs():
    return tuple(normal(2, 150, 64, seed=seed) for seed in range(3))


if __name__ == "__main__":
    print(f"largest error: {check(attention, reference, inputs()):.1e}")
