"""A matrix transpose, in square tiles so that both sides move whole cache lines."""

from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def transpose_kernel(x: hipsr.In, out: hipsr.Out, rows, columns, BLOCK: tl.constexpr):
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    j = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (i[:, None] < rows) & (j[None, :] < columns)
    tile = tl.load(x + i[:, None] * columns + j[None, :], mask=inside)
    tl.store(out + j[:, None] * rows + i[None, :], tl.trans(tile), mask=tl.trans(inside))


def transpose(x, out=None, block=64):
    rows, columns = x.shape
    out = empty(x, (columns, rows)) if out is None else out
    grid = (hipsr.cdiv(columns, block), hipsr.cdiv(rows, block))
    transpose_kernel[grid](contiguous(x), out, rows, columns, BLOCK=block)
    return out


def reference(x):
    return x.T


def inputs():
    return (normal(150, 203),)


if __name__ == "__main__":
    print(f"largest error: {check(transpose, reference, inputs()):.1e}")
