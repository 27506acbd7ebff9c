"""Has a CPU build of PyTorch say, in Python and through DLPack, that its tensors are on GPUs."""

import ctypes
import sys
from types import SimpleNamespace

from hipsr_dsl.launcher_abi import DLTensor
from hipsr_dsl.runtime import dlpack


class Disguise:
    """`streams` holds each device's current stream."""

    def __init__(self, vendor):
        self.streams, self._torch = [0, 0], (torch := sys.modules["torch"])
        torch.version.hip = "7.1" if vendor == "amd" else None
        torch.Tensor.is_cuda = True
        torch.Tensor.device = property(lambda tensor: torch.device("cuda", tensor.gpu))
        torch.cuda.current_stream = lambda device: SimpleNamespace(cuda_stream=self.streams[device.index])
        torch._C._cuda_getCurrentRawStream = self.streams.__getitem__

        signature = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.POINTER(DLTensor))
        describe_on_cpu = signature(dlpack.describing_function(torch.Tensor))

        @signature
        def describe(tensor, out):
            status = describe_on_cpu(tensor, out)
            out[0].device_type, out[0].device_id = dlpack.ROCM if vendor == "amd" else dlpack.CUDA, tensor.gpu
            return status

        dlpack.describing_function = lambda _: ctypes.cast(describe, ctypes.c_void_p).value

    def zeros(self, device):
        tensor = self._torch.zeros(1)
        tensor.gpu = device
        return tensor
