"""A few tokens times quantised weights."""

import torch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def int4_kernel(x, packed, scales, out, m, n, k, GROUP: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    i, j, depth = tl.arange(0, 16), tl.program_id(0) * N + tl.arange(0, N), tl.arange(0, K)
    total = tl.zeros((16, N), tl.float32)
    for done in range(0, k, K):
        rows = done + depth
        left = tl.load(x + i[:, None] * k + rows[None, :], mask=i[:, None] < m, other=0)
        words = tl.load(packed + rows[:, None] // 8 * n + j[None, :])
        codes = (words >> (depth % 8 * 4)[:, None]) & 15
        scale = tl.load(scales + done // GROUP * n + j)
        total += tl.dot(left, ((codes - 8) * scale[None, :].to(tl.float32)).to(left.dtype))
    tl.store(out + i[:, None] * n + j[None, :], total, mask=i[:, None] < m)


def _pytorchs_int4(x, codes, scales):
    theirs = torch._convert_weight_to_int4pack_for_cpu(codes.T.contiguous(), 1)
    x, with_zeros = x.bfloat16(), torch.stack([scales, torch.zeros_like(scales)], 2).bfloat16()
    return lambda: torch._weight_int4pack_mm_for_cpu(x, theirs, 128, with_zeros)


@case(tolerance=3e-2)
def one_token_int4():
    x, codes = torch.randn(1, 4096).bfloat16(), torch.randint(16, (4096, 4096), dtype=torch.int32)
    scales = torch.rand(32, 4096).bfloat16()
    packed = (codes.view(512, 8, 4096) << torch.arange(0, 32, 4)[:, None]).sum(1).int()

    def ours():
        out = torch.empty_like(x)
        int4_kernel[(64,)](x, packed, scales, out, 1, 4096, 4096, 128, 64, 64)
        return out

    return {"hipsr": ours, "int4pack_mm": _pytorchs_int4(x, codes, scales)}


@hipsr.kernel
def packed_columns_kernel(x, packed, scales, out, m, n, k, N: tl.constexpr, K: tl.constexpr):
    """A word holds eight columns, as in AWQ."""
    i, j = tl.arange(0, 16)[:, None], tl.program_id(0) * N + tl.arange(0, N)
    word = tl.program_id(0) * (N // 8) + tl.arange(0, N // 8)
    shifts = (4 * tl.arange(0, 8))[None, :].broadcast_to(K * N // 8, 8).reshape(K, N)
    total = tl.zeros((16, N), tl.float32)
    for done in range(0, k, K):
        d = done + tl.arange(0, K)
        words = tl.load(packed + d[:, None] * (n // 8) + word[None, :])
        for _ in tl.static_range(3):
            words = tl.interleave(words, words)
        weights = (((words >> shifts) & 15) - 8) * tl.load(scales + done // 128 * n + j)[None, :]
        total += tl.dot(tl.load(x + i * k + d[None, :], mask=i < m, other=0), weights)
    tl.store(out + i * n + j[None, :], total, mask=i < m)


@case(tolerance=3e-2)
def one_token_int4_by_columns():
    x, codes = torch.randn(1, 4096).half(), torch.randint(16, (4096, 4096), dtype=torch.int32)
    scales = torch.rand(32, 4096).half()
    packed = (codes.view(4096, 512, 8) << torch.arange(0, 32, 4)).sum(2).int()

    def ours():
        packed_columns_kernel[(128,)](x, packed, scales, out := torch.empty_like(x), 1, 4096, 4096, 32, 32)
        return out

    return {"hipsr": ours, "int4pack_mm": _pytorchs_int4(x, codes, scales)}


@hipsr.kernel
def int8_kernel(x, w, scales, out, m, n, k, N: tl.constexpr, K: tl.constexpr):
    i, j, total = (
        tl.arange(0, 16)[:, None],
        tl.program_id(0) * N + tl.arange(0, N),
        tl.zeros((16, N), tl.float32),
    )
    for done in range(0, k, K):
        d = done + tl.arange(0, K)
        left = tl.load(x + i * k + d[None, :], mask=i < m, other=0)
        total += tl.dot(left, tl.load(w + j[None, :] * k + d[:, None]).to(left.dtype))
    tl.store(out + i * n + j[None, :], total * tl.load(scales + j)[None, :], mask=i < m)


def _int8(tokens):
    x, scales = torch.randn(tokens, 4096).bfloat16(), torch.rand(4096).bfloat16()
    w = torch.randint(-128, 128, (4096, 4096), dtype=torch.int8)

    def ours():
        int8_kernel[(64,)](x, w, scales, out := torch.empty_like(x), tokens, 4096, 4096, 64, 128)
        return out

    return {"hipsr": ours, "int8pack_mm": lambda: torch._weight_int8pack_mm(x, w, scales)}


@case(tolerance=2e-2)
def one_token_int8():
    return _int8(1)


@case(tolerance=2e-2)
def four_tokens_int8():
    return _int8(4)
