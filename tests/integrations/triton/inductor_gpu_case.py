"""A kernel in the form that Inductor gives it for a GPU, launched as Inductor does, on a stand-in runtime."""

import contextlib
import sys
from types import SimpleNamespace

import torch
import triton
import triton.language as tl
from runtime import scenarios, stand_in_pytorch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers, triton_heuristics
from torch._inductor.runtime.hints import DeviceProperties

vendor = sys.argv[1]
gpu = scenarios.start(vendor)
pytorch = stand_in_pytorch.Disguise(vendor, gpu)
torch.cuda.is_available, torch.cuda.ExternalStream = lambda: True, int
torch.cuda.current_stream = lambda device=None: SimpleNamespace(cuda_stream=pytorch.streams[0])
torch.cuda.get_device_properties = lambda device: SimpleNamespace(gcnArchName="gfx942", major=9, minor=0)
CudaInterface.exchange_device = CudaInterface.maybe_exchange_device = CudaInterface.synchronize = int
CudaInterface.current_device = int
kind, arch, warp_size = ("hip", "gfx942", 64) if vendor == "amd" else ("cuda", 90, 32)


@contextlib.contextmanager
def on_stream(stream):
    before, pytorch.streams[0] = pytorch.streams[0], stream
    yield
    pytorch.streams[0] = before


torch.cuda.stream = on_stream
triton_helpers.set_driver_to_gpu()


@triton_heuristics.fixed_config(
    config={"XBLOCK": 2, "num_warps": 2},
    filename=__file__,
    triton_meta={
        "signature": {"in_ptr0": "*fp32", "out_ptr0": "*fp32", "xnumel": "i32", "XBLOCK": "constexpr"},
        "device": DeviceProperties(kind, 0, 304, arch, 9, 65536, 2048, warp_size=warp_size),
        "constants": {},
        "configs": [{(0,): [["tt.divisibility", 16]], (1,): [["tt.divisibility", 16]]}],
    },
    inductor_meta={"grid_type": "Grid1D", "kernel_name": "row_max"},
)
@triton.jit
def row_max(in_ptr0, out_ptr0, xnumel, XBLOCK: tl.constexpr):
    x = tl.program_id(0) * XBLOCK + tl.arange(0, XBLOCK)[:, None]
    rows = tl.load(in_ptr0 + 64 * x + tl.arange(0, 64)[None, :], x < xnumel)
    tl.store(out_ptr0 + x, triton_helpers.max2(rows, 1)[:, None], x < xnumel)


row_max.precompile()
x, y = pytorch.zeros(0, (5, 64)).normal_(), pytorch.zeros(0, 5)
pytorch.streams[0], other = gpu.new_stream(), gpu.new_stream()
for stream in (pytorch.streams[0], other):
    row_max.run(x, y, 5, stream=stream)
gpu.finish()

assert [(each.stream, each.grid) for each in gpu.launches] == [
    (pytorch.streams[0], (3, 1, 1)),
    (other, (3, 1, 1)),
]
assert y.tolist() == x.amax(1).tolist()
print(
    row_max.compile_results[0].kernel.metadata.num_warps, *triton.runtime.driver.active.get_current_target()
)
