"""Layer normalisation: two reductions over a row, then a scale and a shift."""

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def layer_norm_kernel(
    x: hipsr.In, weight: hipsr.In, bias: hipsr.In, out: hipsr.Out, columns, eps, BLOCK: tl.constexpr
):
    start = tl.program_id(0) * columns
    i = tl.arange(0, BLOCK)
    inside = i < columns
    row = tl.load(x + start + i, mask=inside, other=0).to(tl.float32)
    centred = tl.where(inside, row - tl.sum(row, axis=0) / columns, 0)
    scale = tl.rsqrt(tl.sum(centred * centred, axis=0) / columns + eps)
    result = centred * scale * tl.load(weight + i, mask=inside) + tl.load(bias + i, mask=inside)
    tl.store(out + start + i, result, mask=inside)


def layer_norm(x, weight, bias, out=None, eps=1e-5):
    out = empty(x) if out is None else out
    rows, columns = x.shape
    tensors = map(contiguous, (x, weight, bias))
    layer_norm_kernel[(rows,)](*tensors, out, columns, eps, BLOCK=hipsr.next_power_of_2(columns))
    return out


def reference(x, weight, bias, eps=1e-5):
    return (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + eps) * weight + bias


def inputs():
    return normal(19, 781), normal(781, seed=1), normal(781, seed=2)


if __name__ == "__main__":
    print(f"largest error: {check(layer_norm, reference, inputs()):.1e}")
