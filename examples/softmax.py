"""Softmax over the rows of a matrix: one program holds one row."""

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def softmax_kernel(x: hipsr.In, out: hipsr.Out, columns, BLOCK: tl.constexpr):
    start = tl.program_id(0) * columns
    i = tl.arange(0, BLOCK)
    row = tl.load(x + start + i, mask=i < columns, other=float("-inf")).to(tl.float32)
    weights = tl.exp(row - tl.max(row, axis=0))
    tl.store(out + start + i, weights * (1 / tl.sum(weights, axis=0)), mask=i < columns)


def softmax(x, out=None):
    out = empty(x) if out is None else out
    rows, columns = x.shape
    softmax_kernel[(rows,)](contiguous(x), out, columns, BLOCK=hipsr.next_power_of_2(columns))
    return out


def reference(x):
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def inputs():
    return (normal(19, 781),)


if __name__ == "__main__":
    print(f"largest error: {check(softmax, reference, inputs()):.1e}")
