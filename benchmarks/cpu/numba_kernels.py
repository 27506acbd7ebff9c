"""The gallery as a Numba user would write it: parallel loops, with fast math."""

import numba
import numpy as np
from numba import prange

jit = numba.njit(parallel=True, fastmath=True)
ZERO, ONE, EPS = np.float32(0), np.float32(1), np.float32(1e-5)


@jit
def vector_add(x, y):
    return x + y


@jit
def swiglu(gate, up):
    return gate / (ONE + np.exp(-gate)) * up


@jit
def softmax(x):
    out = np.empty_like(x)
    for i in prange(len(x)):
        peak, total = x[i].max(), ZERO
        for j in range(x.shape[1]):
            out[i, j] = np.exp(x[i, j] - peak)
            total += out[i, j]
        for j in range(x.shape[1]):
            out[i, j] *= ONE / total
    return out


@jit
def layer_norm(x, weight, bias):
    out, n = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        total, squares = ZERO, ZERO
        for j in range(n):
            total += x[i, j]
        mean = total / np.float32(n)
        for j in range(n):
            squares += (x[i, j] - mean) * (x[i, j] - mean)
        scale = ONE / np.sqrt(squares / np.float32(n) + EPS)
        for j in range(n):
            out[i, j] = (x[i, j] - mean) * scale * weight[j] + bias[j]
    return out


@jit
def rms_norm(x, residual, weight):
    out, n = np.empty_like(x), x.shape[1]
    for i in prange(len(x)):
        squares = ZERO
        for j in range(n):
            squares += (x[i, j] + residual[i, j]) * (x[i, j] + residual[i, j])
        scale = ONE / np.sqrt(squares / np.float32(n) + EPS)
        for j in range(n):
            out[i, j] = (x[i, j] + residual[i, j]) * scale * weight[j]
    return out


@jit
def cross_entropy(logits, labels):
    out = np.empty(len(logits), logits.dtype)
    for i in prange(len(logits)):
        peak, total = logits[i].max(), ZERO
        for j in range(logits.shape[1]):
            total += np.exp(logits[i, j] - peak)
        out[i] = peak + np.log(total) - logits[i, labels[i]]
    return out


@jit
def transpose(x):
    (rows, columns), side = x.shape, 32
    out = np.empty((columns, rows), x.dtype)
    for block in prange((columns + side - 1) // side):
        for top in range(0, rows, side):
            for j in range(block * side, min(block * side + side, columns)):
                for i in range(top, min(top + side, rows)):
                    out[j, i] = x[i, j]
    return out


@jit
def matmul(a, b, bias):
    out = np.empty((len(a), b.shape[1]), a.dtype)
    for i in prange(len(a)):
        row = bias.copy()
        for k in range(len(b)):
            for j in range(len(row)):
                row[j] += a[i, k] * b[k, j]
        for j in range(len(row)):
            out[i, j] = max(row[j], ZERO)
    return out


@jit
def attention(q, k, v):
    heads, length, dim = q.shape
    out = np.zeros_like(q)
    for h in prange(heads):
        scores = np.empty(length, q.dtype)
        for i in range(length):
            for j in range(i + 1):
                score = ZERO
                for d in range(dim):
                    score += q[h, i, d] * k[h, j, d]
                scores[j] = score / np.sqrt(np.float32(dim))
            peak, total = scores[: i + 1].max(), ZERO
            for j in range(i + 1):
                weight = np.exp(scores[j] - peak)
                total += weight
                for d in range(dim):
                    out[h, i, d] += weight * v[h, j, d]
            for d in range(dim):
                out[h, i, d] /= total
    return out
