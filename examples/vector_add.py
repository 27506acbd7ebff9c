"""The smallest kernel: each program adds one block of two vectors."""

from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def vector_add_kernel(x: hipsr.In, y: hipsr.In, out: hipsr.Out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    tl.store(out + i, tl.load(x + i, mask=inside) + tl.load(y + i, mask=inside), mask=inside)


def vector_add(x, y, out=None, block=1024):
    out = empty(x) if out is None else out
    vector_add_kernel[(hipsr.cdiv(len(x), block),)](contiguous(x), contiguous(y), out, len(x), BLOCK=block)
    return out


def reference(x, y):
    return x + y


def inputs():
    return normal(10_007), normal(10_007, seed=1)


if __name__ == "__main__":
    print(f"largest error: {check(vector_add, reference, inputs()):.1e}")
