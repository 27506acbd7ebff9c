"""Each runs in a process of its own, so that no other test sees the stand-in."""

import os
import tomllib
from pathlib import Path

import pytest
from runtime import scenarios, stand_in
from systems import needs_linux

torch = pytest.importorskip("torch")

HERE = Path(__file__).parent
ROOT = HERE.parents[2]


def test_inductors_kernels_run_with_no_cpp_compiler(python, tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    (metadata := tmp_path / "as_if_installed-0.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: as-if-installed\n")
    (metadata / "entry_points.txt").write_text(
        f"[torch_dynamo_backends]\nhipsr = {project['entry-points']['torch_dynamo_backends']['hipsr']}"
    )
    command = "-m", "hipsr_dsl.cli", "run", "-m", "pytest", "-q", "-p", "no:cacheprovider"
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}

    python(None, *command, HERE / "inductor_cases.py", CXX=str(tmp_path / "absent"), **inductor)


@pytest.mark.parametrize("shares", ["forward", "backward"])
def test_a_triton_op_that_becomes_our_op_runs_in_a_second_process(python, tmp_path, shares):
    script = """
    hipsr.use_as_triton()
    import torch, triton
    from hipsr_dsl.integrations.inductor.backend import compile_graph

    @triton.jit
    def accumulate(source, destination):
        for i in range(3):
            tl.store(destination + i, tl.load(source + i) + tl.load(destination + i))

    @torch.library.triton_op("cases::sums", mutates_args=())
    def sums(x: torch.Tensor, shares: bool) -> torch.Tensor:
        if not shares:
            return x.cumsum(0)
        torch.library.wrap_triton(accumulate)[(1,)]((y := x.clone())[:-1], y[1:])
        return y

    shares = sys.argv[1] == "forward"
    sums.register_autograd(lambda context, dy: (sums(dy.flip(0), not shares).flip(0), None))
    x = torch.ones(4, requires_grad=True)
    (y := torch.compile(sums, backend=compile_graph, fullgraph=True)(x, shares)).sum().backward()
    print(y.tolist(), x.grad.tolist())
    """
    inductor = {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    for _ in range(2):
        assert python(script, shares, **inductor) == "[1.0, 2.0, 3.0, 4.0] [4.0, 3.0, 2.0, 1.0]"


@needs_linux
@pytest.mark.parametrize(("vendor", "target"), [("amd", "hip gfx942 64"), ("nvidia", "cuda 90 32")])
def test_inductor_launches_on_a_gpu(python, tmp_path, request, vendor, target):
    if vendor == "nvidia":
        pytest.importorskip("cuda.bindings")
    if vendor == "nvidia" and not request.config.getoption("--everything"):
        pytest.skip("sampled out; --everything runs it")
    runtime = scenarios.VENDORS[vendor][0]
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / runtime.FILE).write_bytes(stand_in.library_for(runtime))
    paths = {"ROCM_PATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "lib")}
    paths["PYTHONPATH"] = os.pathsep.join([str(ROOT), str(ROOT / "tests")])

    output = python(None, "-m", "hipsr_dsl.cli", "run", HERE / "inductor_gpu_case.py", vendor, **paths)

    assert output == f"2 {target}"


def test_without_the_stand_in_the_back_end_says_how_to_get_it():
    from hipsr_dsl.integrations.inductor.backend import compile_graph

    with pytest.raises(Exception, match="Start the program with `hipsr run`"):
        torch.compile(lambda x: x + 1, backend=compile_graph)(torch.ones(2))
