"""What a kernel costs apart from its work, beside Numba: a launch, a cold process and a warm one.

python benchmarks/overhead.py [launch] [process]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import numba
import numpy as np
import torch

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

ROUNDS = 5
OURS = """
import numpy as np
import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

@hipsr.kernel
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)

x, out = np.ones(10_000, np.float32), np.empty(10_000, np.float32)
add[(10,)](x, x + 1, out, x.size, BLOCK=1024)
assert out.sum() == 30_000
"""
NUMBA = """
import numpy as np
import numba

@numba.njit(cache=True)
def add(x, y, out, n):
    for i in range(n):
        out[i] = x[i] + y[i]

x, out = np.ones(10_000, np.float32), np.empty(10_000, np.float32)
add(x, x + 1, out, x.size)
assert out.sum() == 30_000
"""


@hipsr.kernel
def add(x, y, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, mask=i < n) + tl.load(y + i, mask=i < n), mask=i < n)


tuned_add = hipsr.autotune([hipsr.Config({"BLOCK": block}) for block in (16, 32)], ["n"])(add)
guessed_add = hipsr.heuristics({"BLOCK": lambda arguments: arguments["n"]})(add)


@numba.njit
def numba_add(x, y, out, n):
    for i in range(n):
        out[i] = x[i] + y[i]


def launches():
    x, y, out = (np.ones(16, np.float32) for _ in range(3))
    a, b, result = (torch.ones(16) for _ in range(3))

    def grid(arguments):
        return (hipsr.cdiv(16, arguments["BLOCK"]),)

    statements = {
        "Numba": "numba_add(x, y, out, 16)",
        "NumPy arrays": "add[(1,)](x, y, out, 16, BLOCK=16)",
        "PyTorch tensors": "add[(1,)](a, b, result, 16, BLOCK=16)",
        "with num_warps": "add[(1,)](x, y, out, 16, BLOCK=16, num_warps=4)",
        "with a grid function": "add[grid](x, y, out, 16, BLOCK=16)",
        "autotuned, with a grid function": "tuned_add[grid](x, y, out, 16)",
        "with heuristics": "guessed_add[(1,)](x, y, out, 16)",
        "torch.add": "torch.add(a, b, out=result)",
    }
    names = globals() | locals()
    timers = {name: timeit.Timer(text, globals=names) for name, text in statements.items()}
    rounds = [{name: timer.timeit(5000) / 5000 for name, timer in timers.items()} for _ in range(20)]
    assert out.sum() == result.sum() == 32
    best = {name: min(times[name] for times in rounds) for name in timers}
    for name, seconds in best.items():
        print(f"{name:32} {seconds * 1e6:6.2f} µs {seconds / best['Numba']:5.1f}× Numba")


def seconds_of(script, cache):
    environment = os.environ | {"HIPSR_CACHE_DIR": str(cache), "NUMBA_CACHE_DIR": str(cache)}
    started = time.perf_counter()
    subprocess.run([sys.executable, script], env=environment, check=True)
    return time.perf_counter() - started


def processes():
    times = {(state, side): [] for state in ("cold", "warm") for side in ("ours", "peer")}
    with tempfile.TemporaryDirectory() as folder:
        for side, text in (("ours", OURS), ("peer", NUMBA)):
            Path(folder, f"{side}.py").write_text(text)
        for round in range(ROUNDS):
            for (_, side), samples in times.items():
                samples.append(seconds_of(Path(folder, f"{side}.py"), Path(folder, f"{side}{round}")))
    for state in ("cold", "warm"):
        ours, peer = (statistics.median(times[state, side]) for side in ("ours", "peer"))
        print(f"a process with a {state} cache      {ours:6.2f} s  {ours / peer:5.2f}× Numba's {peer:.2f} s")


if __name__ == "__main__":
    for name, measure in {"launch": launches, "process": processes}.items():
        if name in sys.argv or len(sys.argv) == 1:
            measure()
