"""Strided, repeated and gathered accesses."""

import torch
import torch.nn.functional as F

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def rotary_kernel(x, cos, sin, out, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, j = tl.program_id(0), tl.arange(0, HALF)
    c, s = tl.load(cos + token * HALF + j)[None, :], tl.load(sin + token * HALF + j)[None, :]
    even = (token * HEADS + tl.arange(0, HEADS))[:, None] * 2 * HALF + 2 * j[None, :]
    real, imaginary = tl.load(x + even), tl.load(x + even + 1)
    tl.store(out + even, real * c - imaginary * s)
    tl.store(out + even + 1, real * s + imaginary * c)


@hipsr.kernel
def split_rotary_kernel(x, cos, sin, out, HEADS: tl.constexpr, HALF: tl.constexpr):
    token, j = tl.program_id(0), tl.arange(0, HALF)
    c, s = tl.load(cos + token * HALF + j)[None, :], tl.load(sin + token * HALF + j)[None, :]
    at = (token * HEADS + tl.arange(0, HEADS))[:, None] * 2 * HALF + tl.arange(0, 2 * HALF)[None, :]
    real, imaginary = tl.split(tl.reshape(tl.load(x + at), (HEADS, HALF, 2)))
    tl.store(out + at, tl.interleave(real * c - imaginary * s, real * s + imaginary * c))


def _rotary(kernel):
    x, angles = torch.randn(2048, 32, 128), torch.randn(2048, 64)
    cos, sin, turns = angles.cos(), angles.sin(), torch.polar(torch.ones(()), angles)[:, None]

    def ours():
        out = torch.empty_like(x)
        kernel[(2048,)](x, cos, sin, out, 32, 64)
        return out

    def multiply():
        return torch.view_as_real(torch.view_as_complex(x.view(2048, 32, 64, 2)) * turns).flatten(2)

    return {"hipsr": ours, "complex multiply": multiply}


@case
def rotary_strided():
    return _rotary(rotary_kernel)


@case
def rotary_split():
    return _rotary(split_rotary_kernel)


@hipsr.kernel
def dequantise_kernel(packed, scales, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    codes = (tl.load(packed + i // 8, mask=i < n) >> i % 8 * 4) & 15
    tl.store(out + i, (codes - 8) * tl.load(scales + i // 64, mask=i < n), mask=i < n)


@case
def dequantise_int4():
    packed, scales = torch.randint(1 << 31, (1 << 20,), dtype=torch.int32), torch.rand(1 << 17)

    def ours():
        out = torch.empty(1 << 23)
        dequantise_kernel[(1 << 13,)](packed, scales, out, 1 << 23, 1024)
        return out

    def eager():
        codes = (packed[:, None] >> torch.arange(0, 32, 4, dtype=torch.int32)) & 15
        return ((codes.view(-1, 64) - 8) * scales[:, None]).flatten()

    return {"hipsr": ours, "eager": eager, "compile": torch.compile(eager)}


@hipsr.kernel
def embedding_kernel(table, tokens, out, n, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (i < n)[:, None] & (j < width)[None, :]
    rows = tl.load(tokens + i, mask=i < n, other=0)
    values = tl.load(table + rows[:, None] * width + j[None, :], mask=mask)
    tl.store(out + i[:, None] * width + j[None, :], values, mask=mask)


@hipsr.kernel
def flat_embedding_kernel(table, tokens, out, n, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    rows = tl.load(tokens + i // WIDTH, mask=i < n)
    tl.store(out + i, tl.load(table + i % WIDTH + WIDTH * rows, mask=i < n), mask=i < n)


def _embedding(launch):
    table, tokens = torch.randn(32000, 768), torch.randint(32000, (8192,))

    def ours():
        launch(table, tokens, out := torch.empty(8192, 768))
        return out

    return {"hipsr": ours, "eager": lambda: F.embedding(tokens, table)}


@case
def embedding():
    return _embedding(lambda *tensors: embedding_kernel[64, 6](*tensors, 8192, 768, 128, 128))


@case
def embedding_flat():
    return _embedding(lambda *tensors: flat_embedding_kernel[(6144,)](*tensors, 8192 * 768, 768, 1024))


@hipsr.kernel
def bag_kernel(table, tokens, out, length, WIDTH: tl.constexpr):
    j, total = tl.arange(0, WIDTH), tl.zeros((WIDTH,), tl.float32)
    for position in range(length):
        total += tl.load(table + tl.load(tokens + tl.program_id(0) * length + position) * WIDTH + j)
    tl.store(out + tl.program_id(0) * WIDTH + j, total)


@case
def embedding_bag():
    table, tokens = torch.randn(200_000, 128), torch.randint(200_000, (4096, 20))

    def ours():
        bag_kernel[(4096,)](table, tokens, out := torch.empty(4096, 128), 20, 128)
        return out

    return {"hipsr": ours, "eager": lambda: F.embedding_bag(tokens, table, mode="sum")}


@hipsr.kernel
def stencil_kernel(x, out, n, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    j = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    mask, at = (i < n - 2) & (j < n - 2), x + (i + 1) * n + j + 1
    around = tl.load(at - n, mask) + tl.load(at + n, mask) + tl.load(at - 1, mask) + tl.load(at + 1, mask)
    tl.store(out + i * (n - 2) + j, around - 4 * tl.load(at, mask), mask)


@case
def stencil():
    x = torch.randn(3000, 3000)

    def ours():
        stencil_kernel[94, 47](x, out := torch.empty(2998, 2998), 3000, 32, 64)
        return out

    def eager():
        return x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:] - 4 * x[1:-1, 1:-1]

    return {"hipsr": ours, "eager": eager, "compile": torch.compile(eager)}


@hipsr.kernel
def max_pool_kernel(x, out, n, HALF: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    at, mask = x + 2 * (i % HALF) + 4 * HALF * (i // HALF), i < n
    upper = tl.maximum(tl.load(at, mask), tl.load(at + 1, mask))
    lower = tl.maximum(tl.load(at + 2 * HALF, mask), tl.load(at + 2 * HALF + 1, mask))
    tl.store(out + i, tl.maximum(upper, lower), mask)


@case
def max_pool():
    x = torch.randn(8, 64, 112, 112)

    def ours():
        max_pool_kernel[(1568,)](x, out := torch.empty(8, 64, 56, 56), out.numel(), 56, 1024)
        return out

    def eager():
        return F.max_pool2d(x, 2)

    return {"hipsr": ours, "eager": eager, "compile": torch.compile(eager)}


@hipsr.kernel
def causal_convolution_kernel(x, w, out, length, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    t = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    j = (tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(4):
        earlier = tl.load(x + (t + tap - 3) * width + j, mask=(t + tap >= 3) & (t < length), other=0)
        total += earlier * tl.load(w + j * 4 + tap)
    tl.store(out + t * width + j, total * tl.sigmoid(total), mask=t < length)


@case
def causal_convolution():
    x, w = torch.randn(4096, 2048), torch.randn(2048, 4)

    def ours():
        causal_convolution_kernel[32, 64](x, w, out := torch.empty_like(x), 4096, 2048, 64, 64)
        return out

    def eager():
        padded = F.pad(x, (0, 0, 3, 0))
        return F.silu(sum(padded[tap : tap + 4096] * w[:, tap] for tap in range(4)))

    return {"hipsr": ours, "eager": eager, "compile": torch.compile(eager)}
