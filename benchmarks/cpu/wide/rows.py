"""Sorts, scans and reductions along rows."""

import numpy as np
import torch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def sort_kernel(x, out, ROWS: tl.constexpr, N: tl.constexpr):
    at = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None] * N + tl.arange(0, N)[None, :]
    tl.store(out + at, tl.sort(tl.load(x + at)))


def _sort(rows, n):
    x = torch.randn((1 << 21) // n, n)

    def ours():
        sort_kernel[(len(x) // rows,)](x, out := torch.empty_like(x), rows, n)
        return out

    return {"hipsr": ours, "np.sort": lambda: np.sort(x.numpy())}


@case(tolerance=0)
def sort_1024():
    return _sort(1, 1024)


@case(tolerance=0)
def sort_64():
    return _sort(16, 64)


@hipsr.kernel
def top_kernel(x, out, N: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0)
    tl.store(out + row * K + tl.arange(0, K), tl.topk(tl.load(x + row * N + tl.arange(0, N)), K))


@case(tolerance=0)
def top_8_of_1024():
    x = torch.randn(2048, 1024)

    def ours():
        top_kernel[(2048,)](x, out := torch.empty(2048, 8), 1024, 8)
        return out

    return {"hipsr": ours, "topk": lambda: x.topk(8).values}


@hipsr.kernel
def cumsum_kernel(x, out, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + j
    tl.store(out + at, tl.cumsum(tl.load(x + at, mask=j < n, other=0)), mask=j < n)


@case
def cumsum():
    x = torch.randn(4096, 2000)

    def ours():
        cumsum_kernel[(4096,)](x, out := torch.empty_like(x), 2000, 2048)
        return out

    return {"hipsr": ours, "eager": lambda: x.cumsum(1)}


@hipsr.kernel
def chunk_cumsum_kernel(x, out, width, CHUNK: tl.constexpr, COLUMNS: tl.constexpr):
    t, j = tl.program_id(1) * CHUNK + tl.arange(0, CHUNK), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    at = t[:, None] * width + j[None, :]
    tl.store(out + at, tl.cumsum(tl.load(x + at), 0))


@case
def chunk_cumsum():
    x = torch.randn(128, 64, 1024)

    def ours():
        chunk_cumsum_kernel[32, 128](x, out := torch.empty_like(x), 1024, 64, 32)
        return out

    return {"hipsr": ours, "eager": lambda: x.cumsum(1)}


@hipsr.kernel
def softmax_backward_kernel(dy, y, dx, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    at = tl.program_id(0) * n + j
    upstream, out = tl.load(dy + at, mask=j < n, other=0), tl.load(y + at, mask=j < n, other=0)
    tl.store(dx + at, out * (upstream - tl.sum(upstream * out)), mask=j < n)


@case
def softmax_backward():
    dy, y = torch.randn(4096, 1500), torch.randn(4096, 1500).softmax(1)

    def ours():
        softmax_backward_kernel[(4096,)](dy, y, dx := torch.empty_like(y), 1500, 2048)
        return dx

    return {"hipsr": ours, "eager": lambda: torch._softmax_backward_data(dy, y, 1, torch.float32)}


@hipsr.kernel
def quantise_kernel(x, codes, scales, GROUP: tl.constexpr):
    at = tl.program_id(0) * GROUP + tl.arange(0, GROUP)
    values = tl.load(x + at).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values)), 1e-10) / 127
    tl.store(codes + at, tl.clamp(values / scale, -127, 127).to(tl.int8))
    tl.store(scales + tl.program_id(0), scale)


@case(tolerance=0.01)
def quantise_groups():
    x = torch.randn(65536, 128).bfloat16()

    def ours():
        codes, scales = torch.empty_like(x, dtype=torch.int8), torch.empty(65536, 1)
        quantise_kernel[(65536,)](x, codes, scales, 128)
        return codes, scales

    def eager():
        scales = x.float().abs().amax(1, keepdim=True).clamp(min=1e-10) / 127
        return (x.float() / scales).clamp(-127, 127).to(torch.int8), scales

    return {"hipsr": ours, "eager": eager, "compile": torch.compile(eager)}


@hipsr.kernel
def argmax_kernel(x, out, n, BLOCK: tl.constexpr):
    j = tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + j, mask=j < n, other=-float("inf"))
    tl.store(out + tl.program_id(0), tl.argmax(row, 0))


@case(tolerance=0)
def argmax():
    x = torch.randn(2048, 4000)

    def ours():
        argmax_kernel[(2048,)](x, out := torch.empty(2048, dtype=torch.int64), 4000, 4096)
        return out

    return {"hipsr": ours, "eager": lambda: x.argmax(1), "NumPy": lambda: x.numpy().argmax(1)}


@hipsr.kernel
def outer_sum_kernel(x, out, n, rows, X: tl.constexpr, R: tl.constexpr):
    j, total = (tl.program_id(0) * X + tl.arange(0, X))[:, None], tl.zeros((X, R), tl.float32)
    for done in range(0, rows, R):
        r = done + tl.arange(0, R)[None, :]
        mask = (j < n) & (r < rows)
        total = tl.where(mask, total + tl.load(x + j + n * r, mask, other=0), total)
    tl.store(out + j, tl.sum(total, 1)[:, None], j < n)


@case
def outer_sum():
    x = torch.randn(2048, 3072)

    def ours():
        outer_sum_kernel[(48,)](x, out := torch.empty(3072), 3072, 2048, 64, 8)
        return out

    return {"hipsr": ours, "sum(0)": lambda: x.sum(0)}


@case
def outer_sum_narrow():
    x = torch.randn(8192, 2048)

    def ours():
        outer_sum_kernel[(128,)](x, out := torch.empty(2048), 2048, 8192, 16, 64)
        return out

    return {"hipsr": ours, "sum(0)": lambda: x.sum(0)}
