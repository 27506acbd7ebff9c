"""Written as for a machine with an MI300X. `test_pretend.py` runs it under `hipsr run --pretend gfx942`."""

import concurrent.futures
import gc
import io
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
import triton
import triton.language as tl
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import hipsr_dsl as hipsr
from hipsr_dsl.integrations.inductor.backend import compile_graph


@triton.jit
def scale_kernel(x, y, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, i < n) * (3 if tl.target_info.is_hip_cdna3() else 0), i < n)


def triple(x: torch.Tensor) -> torch.Tensor:
    assert x.is_cuda
    y = torch.empty(x.shape, device="cuda")
    with torch.cuda.device(x.device):
        scale_kernel[(triton.cdiv(x.numel(), 64),)](x.contiguous(), y, x.numel(), 64)
    return y


class Triple(torch.autograd.Function):
    forward = backward = staticmethod(lambda context, x: triple(x))


def test_everyone_names_the_same_gpu():
    card, driver = torch.cuda.get_device_properties(0), triton.runtime.driver.active
    assert torch.cuda.is_available() and torch.version.hip and torch.cuda.get_device_capability() == (9, 4)
    assert (card.gcnArchName, card.warp_size) == driver.get_current_target()[1:] == ("gfx942", 64)
    assert driver.utils.get_device_properties(0)["multiprocessor_count"] == card.multi_processor_count == 304
    assert driver.get_active_torch_device() == torch.ones(1, device="cuda").device
    assert [name for name, each in triton.backends.backends.items() if each.driver.is_active()] == ["amd"]


def test_a_tensor_is_where_it_was_put():
    array = np.ones(4, np.float32)
    host = torch.from_numpy(array)
    moved = [host.cuda(), host.to("cuda:0"), host.to(0, torch.int8), torch.as_tensor(array, device="cuda")]
    x = moved[0]
    with torch.device("cuda"):
        made = [torch.zeros(2), torch.nn.Linear(2, 2).weight]
    made += [x[1:], x + 1, x.new_ones(2), host.to(x), x.max(0).indices, torch.cat([x, x]), x.half()]
    made += [torch.rand(2, device="cuda", generator=torch.Generator("cuda")), torch.nn.PReLU().cuda().weight]
    made += [concurrent.futures.ThreadPoolExecutor().submit(host.cuda).result()]
    torch.save(x, file := io.BytesIO())
    gc.collect()
    made += [torch.load(io.BytesIO(file.getvalue()), map_location="cuda")]
    on_host = [host, x.cpu(), host.copy_(x), torch.ones_like(x, device="cpu"), host.pin_memory(), host * 2]

    assert [each.device.type for each in moved + made + on_host] == ["cuda"] * 17 + ["cpu"] * 6
    with torch._subclasses.FakeTensorMode():  # As when Helion traces a kernel.
        assert x.device.type == "cuda" and host.device.type == "cpu"
    assert x.cuda() is x and x.to("meta").is_meta
    for each in (*moved, on_host[1]):
        each.zero_()
    assert array.tolist() == [1] * 4
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        host.to("cuda:1")


def test_only_a_device_puts_a_new_tensor_on_the_gpu_and_a_file_keeps_it_there():
    n, host = torch.tensor(3, device="cuda"), torch.ones(2)
    torch.save([n, host], file := io.BytesIO())
    loaded, on_host = torch.load(io.BytesIO(file.getvalue()))
    there = [
        loaded,
        pickle.loads(pickle.dumps(n)),
        torch.as_tensor(n),
        host.type(n.type()),
        n.type(torch.half),
    ]
    here = [on_host, torch.arange(n), torch.zeros(n, 2), torch.tensor([n, n]), n.type(torch.LongTensor), host]

    assert [each.is_cuda for each in there + here] == [True] * 5 + [False] * 6
    assert host.pin_memory().is_pinned() and not host.is_pinned()
    n.numpy(force=True).fill(0)
    assert n.item() == 3
    for convert in (torch.Tensor.numpy, np.asarray):
        with pytest.raises(TypeError, match="Use Tensor.cpu"):
            convert(n)


def test_each_device_has_its_own_autocast():
    x = torch.ones(2, 2, device="cuda")
    with torch.autocast("cuda"):
        assert (x @ x).dtype == torch.float16
        with torch.autocast("cuda", torch.bfloat16):
            assert (
                torch.is_autocast_enabled()
                and (x @ x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
            )
    with torch.autocast("cpu"):
        assert (x.cpu() @ x.cpu()).dtype == torch.bfloat16 and not torch.is_autocast_enabled()
    assert (x @ x).dtype == torch.float32


def test_a_checkpointed_attention_that_asks_for_a_gpus_kernel():
    def attend(q):
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(q, q, triple(q) * q)

    q = torch.randn(1, 1, 4, 8, device="cuda", requires_grad=True)
    results = (
        checkpoint(attend, q, use_reentrant=False),
        (q @ q.mT / 8**0.5).softmax(3) @ (3 * q.detach() * q),
    )
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), q) for each in results))


@pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no AMD assembler")
def test_a_kernel_with_the_gpus_assembly_takes_the_cpus_branch():
    @triton.jit
    def double(x):
        if tl.target_info.is_hip():
            y = tl.inline_asm_elementwise("v_add_f32 $0, $1, $1", "=v,v", [tl.load(x)], tl.float32, True, 1)
        else:
            y = 2 * tl.load(x)
        tl.store(x, y)

    double[(1,)](x := torch.ones(1, device="cuda"))
    assert x.item() == 2 and "v_add_f32 $0" in double.compile(x, target="gfx942").asm["llvm"]


def test_our_own_routines_are_not_told_of_the_gpu():
    @triton.jit
    def wait(x):
        while tl.load(x) > 0:
            tl.device_assert(tl.load(x) < 9)
            tl.store(x, tl.load(x) - 1)

    x = torch.ones(1, device="cuda")
    on_cpu, on_gpu = (wait.compile(x, target=each).stages["insert-reports"] for each in ("cpu", "gfx942"))
    assert on_cpu.count("atomic") < on_gpu.count("atomic")


def test_a_compiled_signature_keeps_the_options_that_the_gpu_would_have():
    signature = {"x": "*fp32", "y": "*fp32", "n": "i32", "BLOCK": "constexpr"}
    compiled = triton.compile(
        triton.compiler.ASTSource(scale_kernel, signature, {"BLOCK": 8}), None, {"num_warps": 2}
    )
    with hipsr.record_launches() as launches:
        compiled[(1,)](torch.ones(8, device="cuda"), torch.ones(8, device="cuda"), 8, 8)
    assert launches[0].compile("gfx942").metadata.num_warps == 2


def test_kernels_run_forward_backward_and_inside_ops():
    op = torch.library.custom_op("cases::triple", triple, mutates_args=(), device_types="cuda")
    op.register_kernel("cpu")(lambda x: -x)
    x = torch.randn(100, device="cuda", requires_grad=True)

    (Triple.apply(x) ** 2).sum().backward()

    torch.testing.assert_close(x.grad, 18 * x)
    torch.testing.assert_close((op(x), op(x.cpu())), (3 * x, -x.cpu()))
    torch.testing.assert_close(torch.compile(triple, fullgraph=True)(x), 3 * x)
    assert torch.histc(torch.tensor([0, 2, 2], device="cuda"), 3, 0, 3).tolist() == [1, 0, 2]


def test_our_own_back_end_still_compiles():
    if "hipsr" not in torch.compiler.list_backends():  # The package is not installed.
        torch._dynamo.register_backend(compile_graph, "hipsr")
    x = torch.randn(9, device="cuda", requires_grad=True)
    with hipsr.record_launches() as launches, torch.autocast("cuda"):
        y = torch.compile(lambda: x.sin(), backend="hipsr")()
    assert launches and y.is_cuda and torch.allclose(y, x.sin())
    y.sum().backward()
    assert x.grad.is_cuda and torch.allclose(x.grad, x.cos())


def test_streams_and_events():
    side, (start, end) = torch.cuda.Stream(), (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    with torch.cuda.stream(side):
        assert triton.runtime.driver.active.get_current_stream(0) == side.cuda_stream != 0
        y = triple(torch.ones(8, device="cuda"))
    torch.cuda.current_stream().wait_stream(side)
    end.record()
    torch.cuda.synchronize()
    assert start.elapsed_time(end) > 0 and y.sum().item() == 24
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    with pytest.raises(triton.TritonError, match="graph cannot be captured"):
        torch.cuda.CUDAGraph()


def test_the_other_ways_to_name_a_stream_or_a_device():
    side, selected = torch.Stream("cuda"), torch.cuda.device("cuda:0")
    for _ in range(2):
        with selected, torch.cuda.StreamContext(torch.cuda.ExternalStream(side.cuda_stream)):
            assert torch.accelerator.current_stream() == side != torch.cuda.default_stream()
    assert isinstance(side.record_event(torch.Event()), torch.Event)
    assert [torch.Generator(each).device.type for each in ("cuda", "cpu")] == ["cuda", "cpu"]
    for ask in (torch.cuda.get_device_properties, torch.cuda.Stream, torch.cuda.set_device):
        with pytest.raises(RuntimeError, match="invalid device ordinal"):
            ask(1)


def test_checked_mode_and_the_simulator_work(monkeypatch):
    x = torch.ones(8, device="cuda")
    monkeypatch.setenv("HIPSR_CHECK", "1")
    with pytest.raises(IndexError):
        scale_kernel[(1,)](x, x.clone(), 9, 16)
    monkeypatch.setenv("HIPSR_TARGET", "gfx1100")  # Code for another GPU is not told that it is this one's.
    scale_kernel[(1,)](x, y := x.clone(), 8, 16)
    assert not y.any()
    monkeypatch.setenv("HIPSR_TARGET", "gfx942")
    assert scale_kernel[(1,)](x, x, 8, 16).target == "gfx942" and x.tolist() == [3] * 8


def test_a_child_pretends_too():
    code = "import triton; print(triton.runtime.driver.active.get_current_target().arch)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "gfx942\n"


@pytest.mark.skipif(sys.platform == "win32", reason="they are shell scripts")
def test_rocms_programs_answer():
    assert {"gfx942", "304"} <= set(subprocess.check_output(["rocminfo"], text=True).split())
    assert subprocess.check_output(["hipconfig", "--version"], text=True).strip() == torch.version.hip
