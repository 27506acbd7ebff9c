import collections
import dataclasses

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()


@hipsr.kernel
def axpy(x, y, n, factor, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + i, mask=i < n) * factor + tl.load(y + i, mask=i < n), mask=i < n)


def blocks(n):
    return lambda arguments: (hipsr.cdiv(n, arguments["BLOCK"]),)


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


def test_a_write_bumps_the_version_of_outs_alone():
    x, y = torch.ones(4), torch.ones(4)
    for launches in (1, 2, 3):  # Native code makes all but the first.
        axpy[(1,)](x, y[:], 4, 2.0)
        assert (x._version, y._version) == (0, launches)


def test_autograd_notices_that_a_saved_tensor_was_overwritten():
    result = torch.ones(4, requires_grad=True).exp()
    axpy[(1,)](torch.ones(4), result, 4, 2.0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_inference_tensors_are_written():
    with torch.inference_mode():
        y = torch.ones(4)
        for _ in range(2):
            axpy[(1,)](torch.ones(4), y, 4, 2.0)
    assert y.tolist() == [5] * 4


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize("name", ["int1", "int4", "uint2", "uint4", "float4_e2m1fn_x2", "bits8"])
def test_sub_byte_types_are_refused_after_launches_on_bytes(name):
    for dtype in (torch.int8, torch.uint8, torch.bool):
        axpy[(1,)](x := torch.ones(4, dtype=dtype), y := torch.ones(4), 4, 2.0)
    with pytest.raises(TypeError, match=f"`x` holds {name}"):
        axpy[(1,)](x.view(getattr(torch, name)), y, 4, 2.0)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.ones(4, device="meta"), "`x` is on the device 'meta'"),
        (lambda: torch.ones(4).to_sparse(), "`x` is a sparse"),
        (lambda: torch.ones(4, dtype=torch.complex64), "`x` holds complex64"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj().imag, "`x` is a lazily negated"),
        (lambda: torch.ones(4, dtype=torch.complex64).conj().imag.as_strided([4], [1], 0), "lazily negated"),
        (lambda: freed(torch.ones(8)[4:]), "no memory of its own"),
    ],
)
def test_tensors_that_kernels_cannot_read_are_refused(make, message):
    for offset in (0, 1):
        axpy[(1,)](torch.ones(5)[offset:], y := torch.ones(4), 4, 2.0)
    with pytest.raises((TypeError, ValueError), match=message):
        axpy[(1,)](make(), y, 4, 2.0)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_launch_compiles_into_one_graph(backend):
    def model(x, total):
        y = x.cos()
        before = y + 1
        axpy[blocks(x.numel())](x.sin(), y, x.numel(), 2.0, BLOCK=32)
        axpy[(3,)](y, total[1], 40, factor=1.0)
        return before, y * 3

    x, total = torch.randn(40), torch.ones(2, 40)
    before, after = compiled(model, backend)(x, total)
    expected = 2 * x.sin() + x.cos()
    torch.testing.assert_close((before, after), (x.cos() + 1, 3 * expected))
    torch.testing.assert_close(total, torch.stack([torch.ones(40), expected + 1]))


def test_inductor_keeps_the_launch_and_its_strides():
    @hipsr.kernel
    def column(x, y, stride):
        i = tl.arange(0, 3)
        tl.store(y + i, tl.load(x + i * stride))

    def model(x):
        column[(1,)](view := x.t()[1], y := x.new_empty(3), view.stride(0))
        return y

    run = compiled(model, "inductor", options={"cpp.vec_isa_ok": False})  # Probing needs a C++ compiler.
    assert run(torch.arange(6.0).view(3, 2)).tolist() == [1, 3, 5]


def test_the_graph_names_what_is_mutated():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            axpy[(1,)](x, y, 4, 2.0)
            return x + 1

    program = torch.export.export(Model(), (torch.ones(4), torch.ones(4))).run_decompositions()
    assert list(program.graph_signature.user_inputs_to_mutate.values()) == ["y"]


@pytest.mark.parametrize("strict", [False, True])
def test_a_saved_program_never_runs_another_process_s_kernel(python, strict):
    script = f"""
import torch

@hipsr.kernel
def put(y, WORD: tl.constexpr):
    tl.store(y, len(WORD))

WORD = sys.argv[1]

class Model(torch.nn.Module):
    def forward(self, x):
        put[(1,)](y := x.clone(), WORD)
        return y

program = torch.export.export(Model(), (x := torch.zeros(1),), strict={strict})
if not os.path.exists("saved.pt2"):
    torch.export.save(program, "saved.pt2")
try:
    print(torch.export.load("saved.pt2").module()(x).item())
except hipsr.HipsrError as error:
    print(error)
"""
    assert python(script, "one") == "3.0"
    assert "only in the process that traced it" in python(script, "three")


def test_sizes_stay_symbolic():
    graphs = []

    def model(x):
        y = torch.ones_like(x)
        axpy[blocks(len(x))](x, y, len(x), 2.0, BLOCK=hipsr.next_power_of_2(len(x)))
        return y

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    run = compiled(model, counting, dynamic=True)
    for n in (33, 48, 61):
        torch.testing.assert_close(run(x := torch.randn(n)), 2 * x + 1)
    assert len(graphs) == 1


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_changing_float_is_followed_past_the_limit_on_recompiling(backend):
    def model(x, factor):
        axpy[(1,)](x, y := torch.zeros(4), 4, factor)
        return y

    run, factors = compiled(model, backend), [step / 4 for step in range(-6, 6)]
    assert [run(torch.ones(4), factor)[0].item() for factor in factors] == factors


def test_a_changing_float_keeps_its_precision_and_may_be_a_constexpr():
    @hipsr.kernel
    def both(out, wide: tl.float64, CONSTANT: tl.constexpr):
        tl.store(out, wide)
        tl.store(out + 1, 1 if CONSTANT > 0.25 else 0)

    @compiled
    def model(out, value):
        both[(1,)](out, value, value)
        return out

    for value in (0.1, 0.2, 0.3):
        assert model(torch.zeros(2, dtype=torch.float64), value).tolist() == [value, value > 0.25]


def test_autotuning_and_heuristics_compile_into_the_graph():
    configs = [hipsr.Config({"BLOCK": block}) for block in (16, 32)]
    tuned = hipsr.autotune(configs, ["n"])(hipsr.heuristics({"factor": lambda a: a["n"] / 8})(axpy))

    def model(x):
        tuned[blocks(len(x))](x, y := torch.ones_like(x), len(x))
        return y

    run = compiled(model)
    for n in (40, 100):
        torch.testing.assert_close(run(x := torch.randn(n)), x * n / 8 + 1)


Pair = collections.namedtuple("Pair", "source offset")


@hipsr.kernel
def negate(x):
    return -x


def test_every_kind_of_argument_reaches_the_kernel():
    @hipsr.kernel
    def mixed(
        pair, out, missing, MODE: tl.constexpr, DTYPE: tl.constexpr, FUNCTION: tl.constexpr, N: tl.constexpr
    ):
        tl.static_assert(missing is None and MODE == "0")
        out.store(
            [0], FUNCTION(tl.load(pair.source + tl.arange(0, N)).to(DTYPE) + pair.offset).to(tl.float32)
        )

    def model(x):
        out = hipsr.TensorDescriptor.from_tensor(y := torch.empty(4), [4])
        mixed[(1,)](Pair(x, 10), out, None, "0", tl.int32, negate, tl.constexpr(4), num_warps=2)
        return y

    assert compiled(model)(torch.tensor([0.5, 1.5, 2.5, 3.5])).tolist() == [-10, -11, -12, -13]


@pytest.mark.parametrize("frozen", [False, True])
def test_a_constexpr_object_made_in_a_compiled_function_keeps_its_attributes(frozen):
    @dataclasses.dataclass(frozen=frozen)
    class Settings:
        value: int = 1

    @hipsr.kernel
    def put(out, SETTINGS: tl.constexpr):
        tl.store(out, SETTINGS.value)

    def model(out):
        put[(1,)](out, Settings(5))

    torch.compile(model, backend="aot_eager")(out := torch.zeros(1))
    assert out.item() == 5


def test_a_compiled_function_follows_the_kernel_that_it_is_given():
    @hipsr.kernel
    def clear(x, y, n, factor):
        tl.store(y + tl.arange(0, 4), 0.0)

    @compiled
    def model(kernel, x):
        kernel[(1,)](x, y := torch.ones(4), 4, 2.0)
        return y

    assert [model(kernel, torch.ones(4))[0].item() for kernel in (axpy, clear, axpy)] == [3, 0, 3]


def test_numpy_arrays_in_a_compiled_function():
    def model(x):
        axpy[(1,)](x, y := np.ones(4, np.float32), 4, 2.0)
        return y

    assert compiled(model)(np.arange(4, dtype=np.float32)).tolist() == [1, 3, 5, 7]


@hipsr.kernel
def gate_forward(x, w, y, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + i, tl.exp(scale * tl.load(x + i, mask=i < n) * tl.load(w + i, mask=i < n)), mask=i < n)


@hipsr.kernel
def gate_backward(dy, x, w, y, dx, dw, n, scale, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    common = scale * tl.load(dy + i, mask=i < n) * tl.load(y + i, mask=i < n)
    tl.store(dx + i, common * tl.load(w + i, mask=i < n), mask=i < n)
    tl.store(dw + i, common * tl.load(x + i, mask=i < n), mask=i < n)


def forward(x: torch.Tensor, w: torch.Tensor, scale: float = 0.5) -> torch.Tensor:
    y = x.new_empty(x.shape)
    gate_forward[blocks(x.numel())](x.contiguous(), w.contiguous(), y, x.numel(), scale, BLOCK=16)
    return y


def backward(dy, x, w, scale, output):
    dx, dw = x.new_empty(x.shape), w.new_empty(w.shape)
    tensors = dy, x.contiguous(), w.contiguous(), output, dx, dw
    gate_backward[blocks(x.numel())](*tensors, x.numel(), scale, BLOCK=16)
    return dx, dw


@pytest.fixture(scope="module")
def gate():
    return hipsr.torch_op("hipsr_tests::gate", forward, backward)


def gate_inputs():
    return [torch.randn(3, 7, dtype=torch.float64, requires_grad=True) for _ in range(2)]


def test_an_op_passes_opcheck(gate):
    assert set(torch.library.opcheck(gate, gate_inputs()).values()) == {"SUCCESS"}


@pytest.mark.parametrize("prepare", [lambda function: function, compiled])
def test_an_op_has_the_right_gradients(gate, prepare):
    x, w = gate_inputs()
    loss = prepare(lambda x, w: gate(x, w).sum() + gate(w, x, 0.25).sum())(x, w)
    expected = (0.5 * x * w).exp().sum() + (0.25 * x * w).exp().sum()
    torch.testing.assert_close(torch.autograd.grad(loss, (x, w)), torch.autograd.grad(expected, (x, w)))


def test_an_op_gives_shapes_on_the_meta_device(gate):
    x = torch.ones(2, 5, device="meta")
    assert gate(x, x).shape == (2, 5)


def test_a_second_derivative_is_an_error(gate):
    x, w = gate_inputs()
    (dx,) = torch.autograd.grad(gate(x, w).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        dx.sum().backward()


@pytest.mark.parametrize("method", ["hessian", "hvp", "jvp"])
def test_a_second_derivative_is_never_taken_for_zero(gate, method):
    x, w = gate_inputs()
    vector = () if method == "hessian" else (torch.ones_like(x),)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        getattr(torch.autograd.functional, method)(lambda x: (gate(x, w) + x * x).sum(), x, *vector)


def test_a_backward_that_names_something_unknown_is_refused():
    with pytest.raises(TypeError, match="only names from: x, w, scale, output"):
        hipsr.torch_op("hipsr_tests::wrong", forward, lambda dy, bias: None)


def test_an_autograd_function_compiles():
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w, y := forward(x, w))
            return y

        @staticmethod
        def backward(ctx, dy):
            x, w, y = ctx.saved_tensors
            return backward(dy.contiguous(), x, w, 0.5, y)

    x, w = gate_inputs()
    gradients = torch.autograd.grad(compiled(lambda x, w: Gate.apply(x, w).sum())(x, w), (x, w))
    torch.testing.assert_close(gradients, torch.autograd.grad((0.5 * x * w).exp().sum(), (x, w)))


def test_a_tuned_kernel_from_a_bundle_compiles(tmp_path):
    tuned = hipsr.autotune([hipsr.Config({"BLOCK": 32})], ["n"])(hipsr.kernel(axpy.fn))
    hipsr.export([tuned.compile(torch.ones(64), torch.ones(64), 64, 2.0)], tmp_path / "bundle")
    bundle = hipsr.load(tmp_path / "bundle")

    def model(x):
        bundle.axpy[blocks(len(x))](x, y := torch.ones_like(x), len(x), 2.0)
        return y

    torch.testing.assert_close(compiled(model)(x := torch.randn(50)), 2 * x + 1)


@hipsr.kernel
def count_up(source, destination, n):
    for i in range(n):
        tl.store(destination + i, tl.load(source + i).to(tl.int32) + 1)


@pytest.mark.parametrize(
    "alias",
    [lambda y: y[:-1], lambda y: y.detach(), lambda y: y.view(torch.uint32)],
    ids=["view", "detached", "cast"],
)
@pytest.mark.parametrize("stop", [None, 2], ids=["within views", "past views"])
def test_a_graph_keeps_arguments_that_share_memory_together(alias, stop):
    def model(x):
        y = x + 1
        count_up[(1,)](alias(y)[:stop], y[1:stop], 7)
        return y

    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert compiled(torch.zeros(8, dtype=torch.int32)).tolist() == list(range(1, 9))
