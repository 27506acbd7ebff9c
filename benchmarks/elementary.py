"""Times math functions and conversions beside PyTorch, on one thread and on data that stays in cache.

HIPSR_TARGET=x86-64-v3 with ATEN_CPU_CAPABILITY=avx2 and MKL_ENABLE_INSTRUCTIONS=AVX2 compares the AVX2 code.
"""

import argparse
import functools
import os
import timeit

import torch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.language.extra import libdevice

SIZE, BLOCK = 1 << 16, 1024


@hipsr.kernel
def apply(function: tl.constexpr, x, y, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, function(tl.load(x + i), i))


def of_values(function):
    @hipsr.kernel
    def applied(x, i):
        return function(x)

    return applied


@hipsr.kernel
def unchanged(x, i):
    return x


@hipsr.kernel
def uniform(x, i):
    return tl.rand(7, i)


@hipsr.kernel
def normal(x, i):
    return tl.randn(7, i)


def cases():
    """Each is a name, a function for `apply`, an input, an output, and PyTorch's way to fill that."""
    x, y = torch.rand(SIZE) * 6 + 0.01, torch.empty(SIZE)
    for name in ("exp", "exp2", "log", "log2", "rsqrt", "sigmoid", "tanh", "erf", "sin", "cos"):
        ours, theirs = getattr(tl, name, None) or getattr(libdevice, name), getattr(torch, name)
        yield name, of_values(ours), x, y, lambda theirs=theirs: theirs(x, out=y)
    wide, wide_y = x.double(), y.double()
    for name in ("exp", "log", "sin"):
        theirs = functools.partial(getattr(torch, name), wide, out=wide_y)
        yield f"{name}, float64", of_values(getattr(tl, name)), wide, wide_y, theirs
    masked = torch.where(torch.rand(SIZE) < 0.5, -x, -torch.inf)
    yield "exp, half of -inf", of_values(tl.exp), masked, y, lambda: torch.exp(masked, out=y)
    yield "rand", uniform, x, y, y.uniform_
    yield "randn", normal, x, y, y.normal_
    for dtype in (torch.float16, torch.bfloat16, torch.float8_e4m3fn):
        narrow, name = x.to(dtype), str(dtype).removeprefix("torch.")
        yield f"to {name}", unchanged, x, narrow, lambda narrow=narrow: narrow.copy_(x)
        yield f"from {name}", unchanged, narrow, y, lambda narrow=narrow: y.copy_(narrow)


def nanoseconds_an_element(*runs):
    """They take turns, so that noise falls on both alike."""
    rounds = [[min(timeit.repeat(run, number=2, repeat=3)) for run in runs] for _ in range(40)]
    return [min(times) / 2 / SIZE * 1e9 for times in zip(*rounds, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="time only the cases that start with one of these")
    names = tuple(parser.parse_args().names) or ""
    os.environ["HIPSR_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print(f"{'ns an element':20} {'hipsr':>7} {'PyTorch':>8} {'speed-up':>9}")
    for name, function, x, y, peer in cases():
        if not name.startswith(names):
            continue

        def launch(function=function, x=x, y=y):
            return apply[(SIZE // BLOCK,)](function, x, y, BLOCK)

        launch()
        result = y.float().clone()
        peer()
        if not name.startswith("rand"):
            torch.testing.assert_close(result, y.float())
        ours, theirs = nanoseconds_an_element(launch, peer)
        print(f"{name:20} {ours:7.3f} {theirs:8.3f} {theirs / ours:8.2f}x", flush=True)


if __name__ == "__main__":
    main()
