"""Trains a small network with our forward and backward kernels, under DistributedDataParallel.

HIPSR_NUM_THREADS=1 torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_ddp.py
"""

import copy
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

BLOCK = tl.constexpr(32)
SAMPLES, STEPS = 480, 60


@hipsr.kernel
def product_tile(a, b, M, N, K, a_strides, b_strides):
    """This program's tile of a @ b, with its rows and columns."""
    m = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    n = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, K, BLOCK):
        k = start + tl.arange(0, BLOCK)
        left = tl.load(a + m * a_strides[0] + k[None, :] * a_strides[1], (m < M) & (k[None, :] < K), 0)
        right = tl.load(b + k[:, None] * b_strides[0] + n * b_strides[1], (k[:, None] < K) & (n < N), 0)
        total = tl.dot(left, right, total)
    return total, m, n


@hipsr.kernel
def forward_kernel(x, weight, bias, out, rows, WIDTH: tl.constexpr, DEPTH: tl.constexpr):
    total, m, n = product_tile(x, weight, rows, WIDTH, DEPTH, (DEPTH, 1), (1, DEPTH))
    total += tl.load(bias + n, n < WIDTH)
    tl.store(out + m * WIDTH + n, 2 * tl.sigmoid(2 * total) - 1, (m < rows) & (n < WIDTH))


@hipsr.kernel
def tanh_backward_kernel(d_out, out, d_sum, d_bias, rows, WIDTH: tl.constexpr):
    n = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for row in range(rows):
        y = tl.load(out + row * WIDTH + n, n < WIDTH)
        gradient = tl.load(d_out + row * WIDTH + n, n < WIDTH) * (1 - y * y)
        tl.store(d_sum + row * WIDTH + n, gradient, n < WIDTH)
        total += gradient
    tl.store(d_bias + n, total, n < WIDTH)


@hipsr.kernel
def product_kernel(a, b, out, M, N, K, a_strides, b_strides):
    total, m, n = product_tile(a, b, M, N, K, a_strides, b_strides)
    tl.store(out + m * N + n, total, (m < M) & (n < N))


def tiles(*shape):
    return tuple(hipsr.cdiv(size, BLOCK.value) for size in shape)


def product(a, b):
    out = a.new_empty(len(a), b.shape[1])
    product_kernel[tiles(*out.shape)](a, b, out, *out.shape, len(b), a.stride(), b.stride())
    return out


class Dense(torch.autograd.Function):
    """tanh(x @ weight.T + bias)"""

    @staticmethod
    def forward(ctx, x, weight, bias):
        out = x.new_empty(len(x), len(weight))
        forward_kernel[tiles(*out.shape)](x.contiguous(), weight, bias, out, len(x), *weight.shape)
        ctx.save_for_backward(x, weight, out)
        return out

    @staticmethod
    def backward(ctx, d_out):
        x, weight, out = ctx.saved_tensors
        d_sum, d_bias = torch.empty_like(out), out.new_empty(len(weight))
        tanh_backward_kernel[tiles(len(weight))](d_out.contiguous(), out, d_sum, d_bias, *out.shape)
        return product(d_sum, weight), product(d_sum.T, x), d_bias


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(torch.nn.Linear(48, 48) for _ in range(2))

    def forward(self, x, dense=Dense.apply):
        for layer in self.layers:
            x = dense(x, layer.weight, layer.bias)
        return x


def compare_gradients(network, x, y):
    """The largest difference from plain PyTorch's gradients for the whole batch in one process."""
    alone = copy.deepcopy(network)
    loss = F.mse_loss(alone(x, dense=lambda *inputs: F.linear(*inputs).tanh()), y)
    expected = torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(alone.parameters()))])
    actual = torch.cat([each.grad.flatten() for each in network.parameters()])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-7)
    return float((actual - expected).abs().max())


def main():
    alone = {} if "RANK" in os.environ else {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    dist.init_process_group("gloo", **alone)
    rank, processes = dist.get_rank(), dist.get_world_size()
    if SAMPLES % processes:
        raise SystemExit(f"{processes} processes cannot share {SAMPLES} samples equally")
    torch.manual_seed(0)
    x = torch.randn(SAMPLES, 48)
    y = torch.sin(x @ torch.randn(48, 48) / 10)
    network = Network()
    parallel = torch.nn.parallel.DistributedDataParallel(network)
    optimiser = torch.optim.Adam(parallel.parameters(), lr=0.01)

    for step in range(STEPS + 1):
        optimiser.zero_grad()
        loss = F.mse_loss(parallel(x.chunk(processes)[rank]), y.chunk(processes)[rank])
        loss.backward()
        error = compare_gradients(network, x, y)
        optimiser.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step:2}: loss {loss.item():.4f}, gradients within {error:.0e} of one process's")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
