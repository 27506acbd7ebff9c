"""Cross entropy over a large vocabulary: a running log-sum-exp reads each logit once."""

import numpy as np
from support import check, contiguous, empty, normal

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def cross_entropy_kernel(logits: hipsr.In, labels: hipsr.In, losses: hipsr.Out, classes, BLOCK: tl.constexpr):
    row = logits + tl.program_id(0) * classes
    peak = -3.0e38  # Finite, so that a block of masked-out classes does not compute inf - inf.
    total = 0.0
    for start in range(0, classes, BLOCK):
        i = start + tl.arange(0, BLOCK)
        block = tl.load(row + i, mask=i < classes, other=float("-inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(block, axis=0))
        total = total * tl.exp(peak - new_peak) + tl.sum(tl.exp(block - new_peak), axis=0)
        peak = new_peak
    chosen = tl.load(row + tl.load(labels + tl.program_id(0))).to(tl.float32)
    tl.store(losses + tl.program_id(0), peak + tl.log(total) - chosen)


def cross_entropy(logits, labels, out=None, block=2048):
    rows, classes = logits.shape
    out = empty(logits, (rows,)) if out is None else out
    cross_entropy_kernel[(rows,)](contiguous(logits), contiguous(labels), out, classes, BLOCK=block)
    return out


def reference(logits, labels):
    return np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]


def inputs():
    return normal(5, 10_007), np.array([0, 17, 4096, 9999, 10_006])


if __name__ == "__main__":
    print(f"largest error: {check(cross_entropy, reference, inputs()):.1e}")
