"""Times each micro-kernel that this CPU has, on one thread, so that the table can list the fastest first.

python benchmarks/cpu/microkernels.py
"""

import os
import sys
import tempfile

import torch
from timing import best_times, recycle_freed_memory
from wide import products

import hipsr_dsl as hipsr
from hipsr_dsl.backends.cpu.dot import lowering
from hipsr_dsl.backends.cpu.dot.microkernels import MICROKERNELS
from hipsr_dsl.core.targets import host_cpu

SIDE = 1024
# With those that the table keeps for another vendor, to show whether it is right to.
AVAILABLE = [each for kernel in MICROKERNELS if (each := kernel._replace(vendor="")).is_for(host_cpu())]
CONTESTS = [  # The operands, the result, and the micro-kernels that can multiply them.
    (torch.bfloat16, torch.bfloat16, ["vdpbf16ps", "fma"]),
    (torch.int8, torch.int32, ["vpdpbusd", "sdot", "pairs", "multiply-add"]),
]


def speeds(name, a, w, dtype):
    """Operations a second, for `a @ w` and `a @ w.T`."""
    lowering.MICROKERNELS = [each for each in AVAILABLE if each.name == name]
    products.matmul_kernel = hipsr.kernel(products.matmul_kernel.__wrapped__)
    with tempfile.TemporaryDirectory() as os.environ["HIPSR_CACHE_DIR"]:
        for b in (w, w.T):
            expected = (a.float() @ b.float()).to(dtype)
            if not torch.equal(products.matmul(a, b, (128, 128, 64), dtype), expected):
                sys.exit(f"{name} is wrong")
            times = best_times({name: lambda b=b: products.matmul(a, b, (128, 128, 64), dtype)}, rounds=2)
            yield 2 * SIDE**3 / times[name]


def main():
    os.environ["HIPSR_NUM_THREADS"] = "1"
    recycle_freed_memory()
    available = {each.name for each in AVAILABLE}
    print(
        f"{host_cpu().model}\n\n| Operands | Micro-kernel | `a @ w`, Gop/s | `a @ w.T` |\n|---|---|---|---|"
    )
    for operand, result, names in CONTESTS:
        a, w = torch.randint(-128, 128, (2, SIDE, SIDE)).to(operand)
        for name in filter(available.__contains__, names):
            cells = (f"{each / 1e9:.0f}" for each in speeds(name, a, w, result))
            print(f"| {str(operand).removeprefix('torch.')} | {name} | {' | '.join(cells)} |", flush=True)


main()
