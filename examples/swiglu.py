"""A fused activation: silu(gate) * up, in one pass over memory."""

import math

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def swiglu_kernel(gate: hipsr.In, up: hipsr.In, out: hipsr.Out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = i < n
    g = tl.load(gate + i, mask=inside).to(tl.float32)
    u = tl.load(up + i, mask=inside).to(tl.float32)
    tl.store(out + i, g * tl.sigmoid(g) * u, mask=inside)


def swiglu(gate, up, out=None, block=1024):
    out = empty(gate) if out is None else out
    n = math.prod(gate.shape)
    swiglu_kernel[(hipsr.cdiv(n, block),)](contiguous(gate), contiguous(up), out, n, BLOCK=block)
    return out


def reference(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def inputs():
    return normal(37, 300), normal(37, 300, seed=1)


if __name__ == "__main__":
    print(f"largest error: {check(swiglu, reference, inputs()):.1e}")
