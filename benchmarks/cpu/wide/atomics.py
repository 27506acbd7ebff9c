"""Sums that programs make together."""

import torch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def column_sum_kernel(x, total, n, BLOCK: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    row = tl.load(x + tl.program_id(0) * n + columns, mask=columns < n)
    tl.atomic_add(total + columns, row, mask=columns < n)


@case
def atomic_column_sum():
    x = torch.randn(4096, 2000)

    def ours():
        total = torch.zeros(2000)
        column_sum_kernel[4096, 2](x, total, 2000, 1024)
        return total

    return {"hipsr": ours, "sum(0)": lambda: x.sum(0)}


@hipsr.kernel
def histogram_kernel(x, bins, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(bins + tl.load(x + i, mask=i < n, other=0), 1, mask=i < n)


@case(tolerance=0)
def atomic_histogram():
    x = torch.randint(256, (4_000_000,), dtype=torch.int32)

    def ours():
        bins = torch.zeros(256, dtype=torch.int32)
        histogram_kernel[(hipsr.cdiv(len(x), 1024),)](x, bins, len(x), 1024)
        return bins

    return {"hipsr": ours, "bincount": lambda: torch.bincount(x, minlength=256)}


@hipsr.kernel
def tile_histogram_kernel(x, bins, BLOCK: tl.constexpr):
    keys = tl.load(x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))
    tl.atomic_add(bins + tl.arange(0, 256), tl.histogram(keys, 256))


@case(tolerance=0)
def tile_histogram():
    x = torch.randint(256, (1 << 22,), dtype=torch.int32)

    def ours():
        tile_histogram_kernel[(1024,)](x, bins := torch.zeros(256, dtype=torch.int32), 4096)
        return bins

    return {"hipsr": ours, "bincount": lambda: torch.bincount(x, minlength=256)}


@hipsr.kernel
def scatter_kernel(x, places, out, n, UPDATE: tl.constexpr, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    getattr(tl, UPDATE)(out + tl.load(places + i, mask=i < n), tl.load(x + i, mask=i < n), mask=i < n)


def _scatter(size, update, reduction):
    x, places = torch.randn(1_000_000), torch.randint(size, (1_000_000,))

    def ours():
        scatter_kernel[(hipsr.cdiv(len(x), 1024),)](x, places, out := torch.zeros(size), len(x), update, 1024)
        return out

    return {
        "hipsr": ours,
        "scatter_reduce_": lambda: torch.zeros(size).scatter_reduce_(0, places, x, reduction),
    }


@case
def atomic_scatter():
    return _scatter(3_000_000, "atomic_add", "sum")


@case
def atomic_maximum():
    return _scatter(10_000, "atomic_max", "amax")


@hipsr.kernel
def embedding_backward_kernel(grad, tokens, table, n, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    i = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    j = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    mask = (i < n)[:, None] & (j < width)[None, :]
    rows = tl.load(tokens + i, mask=i < n, other=0)
    values = tl.load(grad + i[:, None] * width + j[None, :], mask=mask)
    tl.atomic_add(table + rows[:, None] * width + j[None, :], values, mask=mask)


def _embedding_backward(vocabulary):
    grad, tokens = torch.randn(8192, 768), torch.randint(vocabulary, (8192,))

    def ours():
        table = torch.zeros(vocabulary, 768)
        embedding_backward_kernel[64, 6](grad, tokens, table, 8192, 768, 128, 128)
        return table

    return {"hipsr": ours, "index_add_": lambda: torch.zeros(vocabulary, 768).index_add_(0, tokens, grad)}


@case
def atomic_embedding_small():
    return _embedding_backward(1000)


@case
def atomic_embedding_large():
    return _embedding_backward(32000)


@hipsr.kernel
def layer_norm_backward_kernel(dy, x, weight, mean, rstd, dx, dw, n, BLOCK: tl.constexpr):
    row, j = tl.program_id(0), tl.arange(0, BLOCK)
    mask, scale = j < n, tl.load(rstd + row)
    normal = tl.where(mask, (tl.load(x + row * n + j, mask=mask) - tl.load(mean + row)) * scale, 0)
    upstream = tl.load(dy + row * n + j, mask=mask, other=0)
    weighted = upstream * tl.load(weight + j, mask=mask, other=0)
    correction = (normal * tl.sum(normal * weighted) + tl.sum(weighted)) / n
    tl.store(dx + row * n + j, (weighted - correction) * scale, mask=mask)
    tl.atomic_add(dw + j, upstream * normal, mask=mask)


@case
def layer_norm_backward():
    dy, x, weight = torch.randn(4096, 1536), torch.randn(4096, 1536), torch.randn(1536)
    _, mean, rstd = torch.native_layer_norm(x, (1536,), weight, None, 1e-5)

    def ours():
        dx, dw = torch.empty_like(x), torch.zeros(1536)
        layer_norm_backward_kernel[(4096,)](dy, x, weight, mean, rstd, dx, dw, 1536, 2048)
        return dx, dw

    def eager():
        backward = torch.ops.aten.native_layer_norm_backward
        return backward(dy, x, (1536,), mean, rstd, weight, None, (True, True, False))[:2]

    return {"hipsr": ours, "eager": eager}
