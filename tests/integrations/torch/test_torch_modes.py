"""Under PyTorch's tracers, transforms and modes, a launch is right or raises. Each test starts warm."""

import sys

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.utils import checkpoint  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no tracer")
X, OTHER = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([4.0, 5.0, 6.0])


@hipsr.kernel
def add_triple(x, y, BLOCK: tl.constexpr = 4):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(y + i, mask=i < 3) + 3 * tl.load(x + i, mask=i < 3), mask=i < 3)


def triple(x: torch.Tensor) -> torch.Tensor:
    add_triple[(1,)](x.contiguous(), y := torch.zeros_like(x, memory_format=torch.contiguous_format))
    return y


def tuned():
    return hipsr.autotune([hipsr.Config({"BLOCK": block}) for block in (4, 8)], [])(add_triple)


class Triple(torch.autograd.Function):
    forward = staticmethod(triple)
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(lambda ctx, other: Triple.apply(other))


@pytest.fixture(scope="module")
def op():
    return hipsr.torch_op("hipsr_tests::triple", triple, lambda dy: triple(dy))


@pytest.fixture(autouse=True)
def warm():
    torch.compiler.reset()
    assert triple(X).tolist() == [3, 6, 9]


@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake"}, {"tracing_mode": "symbolic"}], ids=str
)
@pytest.mark.parametrize("route", ["kernel", "tuned", "run"])
def test_make_fx_records_a_launch_once(route, options):
    kernel = add_triple if route == "kernel" else tuned()

    def function(x):
        y = torch.ones_like(x)
        kernel.run(x, y, grid=(1,)) if route == "run" else kernel[(1,)](x, y)
        return y * 2

    if route == "run" and "tracing_mode" in options:
        with pytest.raises(ValueError, match="no memory of its own|'meta'"):  # Trials need real tensors.
            make_fx(function, **options)(X)
        return
    graph = make_fx(function, **options)(X)
    graph.graph.eliminate_dead_code()
    graph.recompile()
    assert graph(OTHER).tolist() == [26, 32, 38]


def test_make_fx_refuses_a_tensor_that_it_cannot_follow():
    with pytest.raises(hipsr.HipsrError, match="given a ndarray while PyTorch builds a graph"):
        make_fx(lambda x: add_triple[(1,)](x, np.zeros(3, np.float32)))(X)


@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_launch_on_numpy_arrays_runs_while_pytorch_traces(mode):
    def function(x):
        tuned()[(1,)](np.ones(3, np.float32), table := np.zeros(3, np.float32))
        return x * float(table[0])

    assert make_fx(function, tracing_mode=mode)(X)(OTHER).tolist() == [12, 15, 18]


@pytest.mark.parametrize("context", [torch.enable_grad, torch.inference_mode])
@needs_jit_trace
def test_jit_trace_refuses_a_bare_launch(context):
    with context(), pytest.raises(hipsr.HipsrError, match=r"jit.trace cannot record .* add_triple\(\)"):
        torch.jit.trace(triple, X)


def test_symbolic_trace_refuses_a_bare_launch_and_records_an_op(op):
    with pytest.raises(hipsr.HipsrError, match="symbolic_trace cannot record"):
        torch.fx.symbolic_trace(triple)
    assert torch.fx.symbolic_trace(lambda x: op(x))(OTHER).tolist() == [12, 15, 18]


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@needs_jit_trace
def test_jit_trace_records_an_op_and_an_autograd_function(op):
    assert torch.jit.trace(lambda x: op(x) + Triple.apply(x), X)(OTHER).tolist() == [24, 30, 36]


def with_dual_tensors(function, primals, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(*primals, *tangents)))


def compiled_jvp(function, primals, tangents):
    return torch.compile(lambda: torch.func.jvp(function, primals, tangents), backend="aot_eager")()


@pytest.mark.parametrize("jvp", [with_dual_tensors, torch.func.jvp, compiled_jvp])
def test_a_tangent_is_never_dropped(jvp, op):
    for function in (triple, op):
        with pytest.raises(
            (hipsr.HipsrError, RuntimeError), match="given a tensor (with a tangent|that a torch.func)"
        ):
            jvp(function, (X,), (OTHER,))


@pytest.mark.parametrize("jvp", [with_dual_tensors, torch.func.jvp])
def test_forward_mode_works_around_a_launch(jvp, op):
    constant = X.clone()
    primal, tangent = jvp(lambda x: Triple.apply(x) * op(constant), (X,), (OTHER,))
    assert (primal.tolist(), tangent.tolist()) == ([9, 36, 81], [36, 90, 162])


def test_a_tangent_is_not_dropped_by_an_op_s_backward(op):
    y = op(x := X.clone().requires_grad_())
    with pytest.raises(hipsr.HipsrError, match="with a tangent"):
        with_dual_tensors(lambda dy: torch.autograd.grad(y, x, dy)[0], (X,), (OTHER,))


@pytest.mark.parametrize("transform", ["grad", "vmap", "functionalize", "jacfwd"])
def test_other_transforms_refuse_a_bare_launch(transform):
    function = getattr(torch.func, transform)(lambda x: (triple(x) + x).sum())
    with pytest.raises(hipsr.HipsrError, match="torch.func transform"):
        function(torch.ones(2, 3) if transform == "vmap" else X)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_transforms_take_what_has_a_rule(op):
    assert torch.func.vmap(op)(torch.stack([X, OTHER])).tolist() == [[3, 6, 9], [12, 15, 18]]
    assert torch.func.grad(lambda x: Triple.apply(x).sum())(X).tolist() == [3, 3, 3]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "hipsr":
            self.launches.append((function, args))
        return function(*args, **(kwargs or {}))


def test_a_dispatch_mode_sees_each_launch_and_can_repeat_it():
    y = torch.zeros(3)
    with Recorder() as outer, Recorder() as inner:
        assert tuned()[(1,)](X, y).outs == ["y"]
    assert len(outer.launches) == len(inner.launches) == 1 and y.tolist() == [3, 6, 9]
    function, args = inner.launches[0]
    function(*args)
    assert y.tolist() == [6, 12, 18]


def test_a_mode_that_is_switched_off_does_not_stop_a_launch():
    with Recorder() as recorder, torch.utils._mode_utils.no_dispatch():
        assert triple(X).tolist() == [3, 6, 9] and not recorder.launches


def test_launches_under_a_mode_leave_a_bounded_record(monkeypatch):
    from hipsr_dsl.integrations.torch import graphs as torch_graphs

    @hipsr.kernel
    def put(out, value):
        tl.store(out, value)

    monkeypatch.setattr(torch_graphs, "_MAX_PASSING_SITES", len(torch_graphs._passing_sites) + 3)
    before, out = len(torch_graphs._sites), torch.zeros(1)
    with Recorder():
        for step in range(20):
            put[(1,)](out, step / 2)
    assert out.item() == 9.5 and len(torch_graphs._sites) == before + 3


def test_selective_checkpointing_recomputes_a_launch():
    def contexts():
        return checkpoint.create_selective_checkpoint_contexts([torch.ops.aten.sin.default])

    x = X.clone().requires_grad_()
    y = checkpoint.checkpoint(
        lambda x: Triple.apply(x.sin()) ** 2, x, use_reentrant=False, context_fn=contexts
    )
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 18 * X.sin() * X.cos())


def test_a_function_mode_neither_slows_a_launch_nor_is_lost():
    called, y = set(), torch.zeros(3)
    with torch.device("meta"):
        sys.setprofile(lambda frame, event, function: called.add(frame.f_code.co_name))
        try:
            add_triple[(1,)](X, y)
        finally:
            sys.setprofile(None)
        assert torch.ones(1).is_meta
    assert y.tolist() == [3, 6, 9] and called.isdisjoint({"__torch_function__", "_launch"})


@hipsr.kernel
def put_at(address):
    tl.store((tl.load(address) if address.dtype.is_ptr() else address).to(tl.pointer_type(tl.float32)), 5)


def test_a_kernel_that_takes_addresses_stays_out_of_graphs():
    def through(table, y):
        put_at[(1,)](table)
        return y + 1

    y = torch.zeros(1)
    assert torch.compile(through, backend="aot_eager")(torch.tensor([y.data_ptr()]), y) == 6
    for address in (torch.tensor([y.data_ptr()]), np.int64(y.data_ptr())) * 2:
        put_at[(1,)](address)
        with pytest.raises(hipsr.HipsrError, match="reaches memory through addresses"):
            make_fx(lambda y: through(address, y))(y)  # noqa: B023


def test_a_cast_pointer_breaks_no_graph():
    @hipsr.kernel
    def put_byte(x):
        tl.store(x.to(tl.pointer_type(tl.int8)), 7)

    def changed(x):
        put_byte[(1,)](x := x + 256)
        return x

    assert torch.compile(changed, backend="aot_eager", fullgraph=True)(torch.zeros(1, dtype=int)) == 263


def test_a_graph_keeps_a_kernel_that_only_asserts():
    @hipsr.kernel
    def check(x):
        tl.device_assert(tl.load(x) > 0, "not positive")

    with pytest.raises(AssertionError, match="not positive"):
        torch.compile(lambda x: (check[(1,)](x), x + 1)[1], backend="aot_eager")(torch.zeros(1))
