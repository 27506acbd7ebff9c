"""Run by `test_inductor.py`, under `hipsr run`, with no C++ compiler."""

import copy
import pickle
import re
import subprocess
import sys
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._dynamo.utils import counters
from torch._higher_order_ops import triton_kernel_wrap
from torch._inductor.utils import run_and_get_code
from triton.compiler import ASTSource
from triton.language import constexpr
from triton.language.extra.libdevice import tanh

import hipsr_dsl as hipsr

GAIN = 1.5


@triton.jit
def shifted(x, BY: tl.constexpr):
    return x + BY


@triton.jit
def squash(x, y, total, n, KIND: tl.constexpr, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = shifted(tanh(tl.load(x + i, i < n)).to(KIND) * GAIN, 2)
    tl.store(y + i, value, i < n)
    if total is not None:
        tl.atomic_add(total, tl.sum(tl.where(i < n, value, 0)))


def test_a_kernel_describes_itself_as_tritons_do():
    @triton.jit(do_not_specialize=["n"], do_not_specialize_on_alignment=[0])
    def fill(out, n: tl.int64, BLOCK: tl.constexpr = 8):
        tl.store(out + tl.arange(0, BLOCK), n)

    assert [each.annotation for each in fill.params] == ["", "i64", "constexpr"]
    assert [each.do_not_specialize for each in fill.params] == [False, True, False]
    assert [each.do_not_specialize_on_alignment for each in fill.params] == [True, False, False]
    assert fill.constexprs == [2] and fill.params[2].default == 8
    assert fill.src.splitlines()[1] == "    tl.store(out + tl.arange(0, BLOCK), n)"
    with pytest.raises(AttributeError):
        fill.src = "def fill(): pass"


def test_patching_tritons_classes_leaves_ours_alone():
    ours = hipsr.Kernel, hipsr.CompiledKernel, hipsr.Config, type(hipsr.autotune([], [])(squash))
    theirs = triton.JITFunction, triton.compiler.CompiledKernel, triton.Config, triton.runtime.Autotuner
    assert not any(kind in own.__mro__ for own in ours for kind in theirs)


def test_a_signature_is_compiled_once_and_is_not_trusted():
    @triton.jit
    def shift(x, step, y, N: tl.constexpr):
        i = tl.arange(0, N)
        tl.store(y + i, tl.load(x + i) + step)

    signature = {"x": "*i32", "step": "i64", "y": "*i32", "N": "constexpr"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in (0, 2)}
    compiled = triton.compile(ASTSource(shift, signature, {"N": 64}, aligned))
    x, y = torch.arange(80, dtype=torch.int32), torch.zeros(64, dtype=torch.int32)

    with hipsr.record_launches() as launches:
        compiled[(1,)](x, 1, y, 64)
    assert launches[0].compile().id == compiled.hash and torch.equal(y, x[:64] + 1)
    compiled[(1,)](x, 0, x[1:], 64)  # Neither aligned nor apart.
    assert x[:65].tolist() == [0, *range(64)]
    with pytest.raises(TypeError, match="compiled to take a tensor for `x`"):
        compiled[(1,)](x.data_ptr(), 1, y, 64)
    with pytest.raises(TypeError, match="takes x, step, y, N, and is given 3"):
        compiled[(1,)](x, 1, y)
    with pytest.raises(TypeError, match="neither a type nor a constant"):
        triton.compile(ASTSource(shift, signature))


@pytest.mark.parametrize(("total", "written"), [(None, ["y"]), (torch.zeros(1), ["y", "total"])])
def test_pytorch_is_told_what_a_kernel_writes(total, written):
    arguments = {"x": torch.ones(4), "y": torch.ones(4), "total": total, "n": 4}
    table = triton_kernel_wrap.kernel_side_table
    constants = table.add_constant_args({"KIND": tl.float32, "BLOCK": 4})
    assert (
        triton_kernel_wrap.get_mutated_tensors(table.add_kernel(squash), constants, arguments, {}) == written
    )


def test_inductor_copies_a_users_kernel_with_all_that_it_reads():
    tuned = triton.autotune([triton.Config({"BLOCK": 32})], [])(squash)
    guessed = triton.heuristics({"BLOCK": lambda arguments: 8})(squash)

    @torch.library.triton_op("cases::squash", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(x)
        grid = lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)  # noqa: E731
        torch.library.wrap_triton(tuned)[grid](x, y, None, x.numel(), tl.float32)
        return y

    def model(x, total):
        y, z = torch.empty_like(x), torch.empty_like(x)
        squash[(3,)](op(x), y, total, 40, tl.float32, 16)
        guessed[(5,)](y, z, None, 40, tl.float32)
        return z

    x, total = torch.randn(40), torch.zeros(1)
    result = torch.compile(model, backend="hipsr", fullgraph=True)(x, total)

    once, twice = x.tanh() * GAIN + 2, (x.tanh() * GAIN + 2).tanh() * GAIN + 2
    torch.testing.assert_close((result, total[0], op(x)), (twice.tanh() * GAIN + 2, twice.sum(), once))


@pytest.mark.parametrize("tail", [lambda y: y[1:], lambda y: y.split([1, 7])[1], lambda y: y[None, 1:][0]])
def test_a_detached_view_of_an_intermediate_keeps_its_elements(tail):
    @hipsr.kernel
    def accumulate(source, destination):
        for i in range(7):
            tl.store(destination + i, tl.load(source + i) + tl.load(destination + i))

    def model(x):
        accumulate[(1,)](y := x * 2, tail(y).detach())
        return y

    x = torch.arange(8.0)
    torch.testing.assert_close(torch.compile(model, backend="hipsr", fullgraph=True)(x), 2 * x.cumsum(0))


@pytest.mark.parametrize("decorator", [hipsr.kernel, triton.jit])
def test_a_kernel_updates_a_slice_or_its_clone(decorator):
    @decorator
    def negate(x):
        tl.store(x + tl.arange(0, 4), -tl.load(x + tl.arange(0, 4)))

    def model(x):
        y, z = x * 2, x * 3
        for each in (clones := [x[1:].clone(), y[2:].clone(), torch.cat([y[1:]])]) + [z[3:]]:
            negate[(1,)](each)
        return y, z, clones

    x = torch.arange(8.0)
    torch.testing.assert_close(torch.compile(model, backend="hipsr", fullgraph=True)(x), model(x))


@pytest.mark.parametrize(("start", "dynamic"), [(0, True), (6, True), (6, False)])
@pytest.mark.parametrize("decorator", [hipsr.kernel, triton.jit])
def test_a_kernel_updates_rows_of_an_input_that_is_itself_a_slice(decorator, start, dynamic):
    @decorator
    def negate(x):
        tl.store(x + tl.arange(0, 4), -tl.load(x + tl.arange(0, 4)))

    def model(x):
        negate[(1,)](x[1:, 2:])
        negate[(1,)](x[3:5])
        negate[(1,)]((y := x.clone())[2:])
        return y

    torch.compiler.reset()
    expected, storage = torch.arange(64.0), torch.arange(64.0)
    compiled = torch.compile(model, backend="hipsr", fullgraph=True, dynamic=dynamic)
    result = compiled(storage[start : start + 42].view(7, 6))
    torch.testing.assert_close((result, storage), (model(expected[start : start + 42].view(7, 6)), expected))


@pytest.mark.parametrize(("dtype", "start"), [(torch.float32, 1), (torch.int16, 2)])
@pytest.mark.parametrize("decorator", [hipsr.kernel, triton.jit])
def test_a_kernel_updates_the_tail_of_an_input_as_any_type(decorator, dtype, start):
    @decorator
    def clear(x, n: tl.constexpr):
        tl.store(x + tl.arange(0, n), 0)

    def model(x):
        clear[(1,)]((x if dtype == x.dtype else x.view(dtype))[start:], 2 * start)

    torch.compiler.reset()
    torch.compile(model, backend="hipsr", fullgraph=True)((storage := torch.arange(8.0))[2:])
    assert storage.tolist() == [0, 1, 2, 0, 0, 5, 6, 7]


def test_a_users_kernel_sees_through_one_argument_what_it_wrote_through_another():
    @triton.autotune([triton.Config({"STEP": 1.0})], [])
    @triton.jit
    def count_up(source, destination, n, STEP: tl.constexpr):
        for i in range(n):
            tl.store(destination + i, tl.load(source + i) + tl.load(destination + i) * STEP)

    @torch.library.triton_op("cases::count_up", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        y = x * 3
        torch.library.wrap_triton(count_up)[(1,)](y[:-1], y[1:], 7)
        return y

    def model(x):
        y = x * 2
        count_up[lambda meta: (1,)](y[:-1], y[1:], n=7)
        return y, op(x)

    result = torch.compile(model, backend="hipsr", fullgraph=True)(x := torch.arange(8.0))
    torch.testing.assert_close(result, (2 * x.cumsum(0), 3 * x.cumsum(0)))


def test_a_users_kernel_means_what_it_does_in_an_eager_launch(monkeypatch):
    size = 4

    # fmt: off
    @triton.jit
    def mix(x, keep, y, big, one, scale, wide: tl.int64, turns=2, SIZE: constexpr = size):
    # A comment in the margin.
        i, total = tl.arange(0, SIZE), tl.zeros([SIZE], tl.float32)
        for _ in range(turns):
            total += tl.load(x + i, tl.load(keep + i), 0.0) * scale
        tl.store(y + i, total + -one // 2)
        tl.store(big, wide * wide)
    # fmt: on

    def model(x):
        y, big = torch.empty_like(x), x.new_empty(1, dtype=torch.int64)
        mix[(1,)](x, x > 0, y, big, 1, 0.25, 100_000, kpack=2)
        return y, big

    monkeypatch.setattr(
        triton_kernel_wrap.log, "warning", pytest.fail
    )  # It would assume that all is written.
    y, big = torch.compile(model, backend="hipsr", fullgraph=True)(torch.tensor([2.0, -2, 4, 8]))
    assert y.tolist() == [1, 0, 2, 4] and big.item() == 10**10


@triton.jit
def increment(STEP: tl.constexpr, x, marks, MARKS: tl.constexpr):
    tl.store(x + tl.arange(0, 4), tl.load(x + tl.arange(0, 4)) + STEP)
    if MARKS:
        tl.store(marks, 1)


def test_inductors_trials_leave_no_trace():
    tuned = triton.autotune([triton.Config({"MARKS": each}) for each in (False, True)], [])(increment)

    def model(x):
        tuned[(1,)](2, x, torch.zeros(1))
        return x * 2

    x = torch.arange(4.0)
    assert torch.compile(model, backend="hipsr", fullgraph=True)(x).tolist() == [4, 6, 8, 10]
    assert x.tolist() == [2, 3, 4, 5]


def test_a_write_by_any_configuration_is_seen():
    tuned = triton.autotune([triton.Config({"MARKS": each}) for each in (False, True)], [])(increment)

    def model(x):
        before = x[:1] * 0
        marks = before.clone()
        tuned[(1,)](2, x, marks)
        return before, marks

    model(torch.ones(4))
    tuned.cache.update(dict.fromkeys(tuned.cache, tuned.configs[1]))
    graphs = []
    backend = torch._dynamo.backends.common.aot_autograd(
        fw_compiler=lambda graph, _: graphs.append(graph) or graph
    )
    results = torch.compile(model, backend=backend, fullgraph=True)(torch.ones(4))

    assert [each.item() for each in results] == [0, 1] and "['x', 'marks']" in graphs[0].code


def test_inductors_cache_is_used_until_a_helper_in_another_module_changes(monkeypatch):
    @triton.jit
    def ignore(y):
        pass

    @triton.jit
    def overwrite(y):
        tl.store(y, 7.0)

    monkeypatch.setitem(sys.modules, "helpers", helpers := types.ModuleType("helpers"))

    @triton.jit
    def apply(x, y):
        tl.store(x, 1.0)
        helpers.act(y)

    def model(x):
        y = x * 3
        doubled = y * 2
        apply[(1,)](x, y)
        return doubled + y

    def run(helper):
        helpers.act = helper
        torch._dynamo.reset()
        counters.clear()
        result = torch.compile(model, backend="hipsr", fullgraph=True)(torch.ones(1))
        return result.item(), counters["inductor"]["fxgraph_cache_hit"]

    assert [run(each) for each in (ignore, ignore, overwrite)] == [(9, 0), (9, 1), (13, 0)]


def test_a_block_trains_at_any_size_and_its_kernels_compile_for_gpus():
    torch.manual_seed(0)
    block = torch.nn.Sequential(torch.nn.LayerNorm(24), torch.nn.Linear(24, 40), torch.nn.GELU())
    twin = copy.deepcopy(block)

    def loss(block, x, labels):
        return F.cross_entropy(block(x), labels)

    compiled = torch.compile(loss, backend="hipsr", dynamic=True, fullgraph=True)
    with hipsr.record_launches() as launches:
        for rows in (5, 301):
            x, labels = torch.randn(rows, 24), torch.randint(40, (rows,))
            results = compiled(block, x, labels), loss(twin, x, labels)
            sum(results).backward()
            torch.testing.assert_close(*results)
            torch.testing.assert_close(*([each.grad for each in one.parameters()] for one in (block, twin)))

    assert len({launch.kernel for launch in launches}) > 3
    assert launches[0].compile("gfx942").resources["vgprs"] and launches[-1].compile("gfx1201").binary


def test_bfloat16_transposes_scans_a_convolution_and_a_bad_index():
    def model(x, index):
        return (
            x.t().contiguous().softmax(1),
            x.float().cumsum(1),
            x.argmax(0),
            x[index],
            F.conv2d(x[None], x[None, None]),
        )

    x, compiled = torch.randn(70, 33).bfloat16(), torch.compile(model, backend="hipsr")
    torch.testing.assert_close(compiled(x, torch.tensor([-1, 3])), model(x, torch.tensor([-1, 3])))
    with pytest.raises(AssertionError, match="index out of bounds"):
        compiled(x, torch.tensor([70, 3]))


def test_a_worker_finds_the_stand_in_before_another_triton(tmp_path, monkeypatch):
    from torch._inductor.compile_worker import subproc_pool

    (tmp_path / "triton.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    command = [sys.executable, "-c", "import triton; print(triton.__version__)"]
    shown = subprocess.check_output(command, env=subproc_pool.python_subprocess_env(), text=True)
    assert shown.strip() == triton.__version__


def test_a_kernel_comes_back_from_a_worker():
    _, (code,) = run_and_get_code(torch.compile(lambda x: x.cumprod(0), backend="hipsr"), torch.ones(9))
    name = re.search(r"def (triton_\w+)", code)[1]  # Older releases put its source in a string.
    source = re.search(r"(?ms)^#   return [^\n]*\n(?:[^\n]*'''\n)?(.*?)^('''|async_compile.wait)", code)[1]
    worker = (
        "import pickle, sys; from torch._inductor.codecache import _load_triton_kernel_from_source as load;"
        "kernel = load(*sys.argv[1:]); kernel.precompile(warm_cache_only=True); kernel.prepare_for_pickle();"
        "sys.stdout.buffer.write(pickle.dumps(kernel))"
    )
    kernel = pickle.loads(subprocess.check_output([sys.executable, "-c", worker, name, source]))
    kernel.restore_after_unpickle(None)
    kernel.precompile()

    x = torch.full((9,), 2.0)
    kernel.run(x, x, 1, 9, stream=0)  # In place, which is not the variant that the worker compiled.
    assert x.tolist() == (2 ** np.arange(1, 10)).tolist()
