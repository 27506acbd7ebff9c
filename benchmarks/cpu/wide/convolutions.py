"""Convolutions of images."""

import torch
import torch.nn.functional as F

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from wide.registry import case


@hipsr.kernel
def convolution_kernel(x, w, out, pixels, side, ins, outs, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    """3 × 3, padded, with channels last."""
    i, j = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    image, y, z = i // (side * side), i // side % side, i % side
    total, steps = tl.zeros((M, N), tl.float32), tl.cdiv(ins, K)
    for step in range(9 * steps):
        tap, channels = step // steps, step % steps * K + tl.arange(0, K)
        row, column = y + tap // 3 - 1, z + tap % 3 - 1
        inside = (i < pixels) & (row >= 0) & (row < side) & (column >= 0) & (column < side)
        sources = ((image * side + row) * side + column)[:, None] * ins + channels[None, :]
        left = tl.load(x + sources, mask=inside[:, None] & (channels < ins)[None, :], other=0)
        weights = w + (j[None, :] * 9 + tap) * ins + channels[:, None]
        total += tl.dot(left, tl.load(weights, mask=(channels < ins)[:, None] & (j < outs)[None, :], other=0))
    tl.store(out + i[:, None] * outs + j[None, :], total, mask=(i < pixels)[:, None] & (j < outs)[None, :])


@case
def convolution():
    x, w = (
        torch.randn(shape).to(memory_format=torch.channels_last)
        for shape in [(8, 128, 28, 28), (128, 128, 3, 3)]
    )

    def ours():
        out = torch.empty_like(x)
        convolution_kernel[98, 2](x, w, out, 8 * 28 * 28, 28, 128, 128, 64, 64, 32)
        return out

    return {"hipsr": ours, "oneDNN": lambda: F.conv2d(x, w, padding=1)}


@hipsr.kernel
def channels_first_kernel(
    x, w, out, images, side, channels, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr
):
    i, j = tl.program_id(0) * M + tl.arange(0, M), tl.program_id(1) * N + tl.arange(0, N)
    image, y, z = i // (side * side), i // side % side, i % side
    plane, total = side * side, tl.zeros((M, N), tl.float32)
    for r in range(3):
        for s in range(3):
            row, column = y + r - 1, z + s - 1
            inside = (image < images) & (row >= 0) & (row < side) & (column >= 0) & (column < side)
            sources = x + image * channels * plane + row * side + column
            for done in range(0, channels, K):
                c = done + tl.arange(0, K)
                left = tl.load(sources[:, None] + c[None, :] * plane, mask=inside[:, None], other=0)
                total += tl.dot(left, tl.load(w + (j[None, :] * channels + c[:, None]) * 9 + r * 3 + s))
    pixels = out + image * channels * plane + y * side + z
    tl.store(pixels[:, None] + j[None, :] * plane, total, mask=(image < images)[:, None])


@case
def convolution_channels_first():
    x, w = torch.randn(8, 128, 28, 28), torch.randn(128, 128, 3, 3)

    def ours():
        channels_first_kernel[98, 2](x, w, out := torch.empty_like(x), 8, 28, 128, 64, 64, 32)
        return out

    return {"hipsr": ours, "oneDNN": lambda: F.conv2d(x, w, padding=1)}


@hipsr.kernel
def depthwise_kernel(x, w, out, side, channels, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    plane, y = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    z, total = tl.arange(0, COLUMNS)[None, :], tl.zeros((ROWS, COLUMNS), tl.float32)
    for tap in tl.static_range(9):
        row, column = y + tap // 3 - 1, z + tap % 3 - 1
        inside = (row >= 0) & (row < side) & (column >= 0) & (column < side)
        pixels = tl.load(x + (plane * side + row) * side + column, mask=inside, other=0)
        total += pixels * tl.load(w + plane % channels * 9 + tap)
    tl.store(out + (plane * side + y) * side + z, total, mask=(y < side) & (z < side))


@case
def depthwise():
    x, w = torch.randn(8, 128, 56, 56), torch.randn(128, 1, 3, 3)

    def ours():
        depthwise_kernel[1024, 4](x, w, out := torch.empty_like(x), 56, 128, 16, 64)
        return out

    return {"hipsr": ours, "oneDNN": lambda: F.conv2d(x, w, padding=1, groups=128)}
