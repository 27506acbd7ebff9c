"""Plain NumPy, traced: a layer norm, a matrix product, GELU and a softmax become three launches."""

import numpy as np
from support import check, normal

import hipsr_dsl as hipsr


def layer_norm(x, gain, shift):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * gain + shift


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def softmax(x):
    weights = np.exp(x - x.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@hipsr.trace
def block(x, gain, shift, w, bias):
    return softmax(gelu(layer_norm(x, gain, shift) @ w + bias))


def inputs():
    return (
        normal(150, 96),
        normal(96, seed=1),
        normal(96, seed=2),
        normal(96, 200, seed=3) / 10,
        normal(200, seed=4),
    )


if __name__ == "__main__":
    print(f"largest error: {check(block, block.fn, inputs()):.1e}")
    for kernel in block.compile(*inputs(), target="gfx942").kernels:
        print(f"{kernel.name} compiles for gfx942 with {kernel.resources['vgprs']} VGPRs")
