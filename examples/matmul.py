"""A matrix product with a fused epilogue: relu(a @ b + bias)."""

import numpy as np
from support import check, contiguous, empty, normal, strides

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def matmul_kernel(
    a: hipsr.In, b: hipsr.In, bias: hipsr.In, out: hipsr.Out,
    M, N, K, a_stride_m, a_stride_k, b_stride_k, b_stride_n,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    m = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    k = tl.arange(0, BLOCK_K)
    a_tile = a + m * a_stride_m + k[None, :] * a_stride_k
    b_tile = b + k[:, None] * b_stride_k + n * b_stride_n
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for done in range(0, K, BLOCK_K):
        left = tl.load(a_tile, mask=(m < M) & (k[None, :] < K - done), other=0)
        right = tl.load(b_tile, mask=(k[:, None] < K - done) & (n < N), other=0)
        total = tl.dot(left, right, total)
        a_tile += BLOCK_K * a_stride_k
        b_tile += BLOCK_K * b_stride_k
    total += tl.load(bias + n, mask=n < N)
    tl.store(out + m * N + n, tl.maximum(total, 0), mask=(m < M) & (n < N))


def matmul(a, b, bias, out=None, tile=(128, 128, 32)):
    (M, K), N = a.shape, b.shape[1]
    out = empty(a, (M, N)) if out is None else out
    grid = (hipsr.cdiv(M, tile[0]), hipsr.cdiv(N, tile[1]))
    matmul_kernel[grid](a, b, contiguous(bias), out, M, N, K, *strides(a), *strides(b), *tile, num_warps=8)
    return out


def reference(a, b, bias):
    return np.maximum(a @ b + bias, 0)


def inputs():
    return normal(150, 100), normal(100, 203, seed=1), normal(203, seed=2)


if __name__ == "__main__":
    print(f"largest error: {check(matmul, reference, inputs()):.1e}")
