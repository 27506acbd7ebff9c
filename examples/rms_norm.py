"""A residual addition fused with RMS normalisation."""

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def rms_norm_kernel(
    x: hipsr.In, residual: hipsr.In, weight: hipsr.In, out: hipsr.Out, columns, eps, BLOCK: tl.constexpr
):
    start = tl.program_id(0) * columns
    i = tl.arange(0, BLOCK)
    inside = i < columns
    row = tl.load(x + start + i, mask=inside, other=0).to(tl.float32)
    row += tl.load(residual + start + i, mask=inside, other=0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(row * row, axis=0) / columns + eps)
    tl.store(out + start + i, row * scale * tl.load(weight + i, mask=inside), mask=inside)


def rms_norm(x, residual, weight, out=None, eps=1e-5):
    out = empty(x) if out is None else out
    rows, columns = x.shape
    tensors = map(contiguous, (x, residual, weight))
    rms_norm_kernel[(rows,)](*tensors, out, columns, eps, BLOCK=hipsr.next_power_of_2(columns))
    return out


def reference(x, residual, weight, eps=1e-5):
    total = x + residual
    return total / np.sqrt((total * total).mean(1, keepdims=True) + eps) * weight


def inputs():
    return normal(19, 781), normal(19, 781, seed=1), normal(781, seed=2)


if __name__ == "__main__":
    print(f"largest error: {check(rms_norm, reference, inputs()):.1e}")
