"""A traced function in a bundle, in the commands, in PyTorch's graphs, and on Dask's workers."""

import json
import pathlib
import pickle
import subprocess
import sys

import numpy as np
import pytest
from tracing.likeness import assert_alike

import hipsr_dsl as hipsr
from hipsr_dsl.cli import main

X = np.arange(24, dtype=np.float32).reshape(6, 4) % 5
WEIGHTS = np.ones(4, np.float32)


def centre(x, w, scale=1):
    return {"rows": (x - x.mean(0)) @ w * scale, "total": x.sum()}


def shift(x, order):
    x[1:] += x[order[0]] * np.linspace(0, 1, 4, dtype=x.dtype)
    return x[::2].T


@pytest.fixture
def exported(tmp_path):
    def export(*programs):
        hipsr.export(programs, tmp_path / "f.hipsr", general=False)
        return pickle.loads(pickle.dumps(hipsr.load(tmp_path / "f.hipsr")))

    return export


def test_a_bundled_function_takes_the_sizes_that_it_never_looked_at(exported, monkeypatch):
    w = np.eye(4, 3, dtype=np.float32)
    bundle = exported(hipsr.trace(centre).compile(X, w, scale=2))
    monkeypatch.setattr("hipsr_dsl.compiler.compile_text", None)

    for x in (X, X[:2], X[:1]):
        assert_alike(bundle.centre(x, w, 2), centre(x, w, 2), 1e-6)
    for arguments in [(X, w, 3), (X, w), (X, w[:3], 2), (X.astype(float), w, 2), (X[::2], w, 2)]:
        with pytest.raises(hipsr.BundleError, match="must be"):
            bundle.centre(*arguments)


def test_a_bundled_function_writes_returns_views_and_raises(exported, target):
    order = np.array([2, 0])
    bundle, ours, theirs = exported(hipsr.trace(shift).compile(X, order)), X.copy(), X.copy()

    assert_alike((bundle.shift(ours, order), ours), (shift(theirs, order), theirs))
    with pytest.raises(IndexError):
        bundle.shift(ours, order + 9)
    with pytest.raises(hipsr.BundleError, match=r"`x` must be float32\[6, 4\]"):
        bundle.shift(ours[:5], order)


def test_a_size_that_the_function_reads_is_fixed(exported):
    def scaled(x):
        return x * len(x)

    with pytest.raises(hipsr.BundleError, match="must be"):
        exported(hipsr.trace(scaled).compile(X)).scaled(X[:3])
    with pytest.raises(hipsr.HipsrError, match="reads more than its arguments"):
        exported(hipsr.trace(lambda x: x * WEIGHTS).compile(X))


@pytest.mark.parametrize("window", [(None, 8), (-8, None)])
def test_a_size_that_cuts_a_slice_short_is_fixed(exported, window):
    def total(x, start, stop):
        return x[start:stop].sum()

    bundle = exported(hipsr.trace(total).compile(X, *window))
    with pytest.raises(hipsr.BundleError, match="must be"):
        bundle.total(np.tile(X, (2, 1)), *window)


def test_the_commands_know_a_function_by_its_name(tmp_path, cache_directory, capfd):
    script = tmp_path / "model.py"
    script.write_text(
        "import numpy as np, hipsr_dsl as hipsr\n"
        "@hipsr.trace\n"
        "def spread(x): return x * 2, x.sum(0)\n"
        "for width in (3, 5): spread(np.ones((8, width), np.float32))\n"
    )
    assert main(["export", str(script), "-o", str(tmp_path / "m.hipsr"), "--exact"]) == 0
    assert hipsr.load(tmp_path / "m.hipsr").spread(np.ones((2, 5), np.float32))[1].tolist() == [2] * 5

    capfd.readouterr()
    assert main(["cache", "why", "spread", "--json"]) == 0
    assert "x: float32[?, 5]" in capfd.readouterr().out
    assert main(["cache", "show", "spread", "--json"]) == 0
    assert [each["name"] for each in json.loads(capfd.readouterr().out)] == ["spread_0", "spread_1"]


def test_show_leaves_out_the_kernels_that_an_edit_has_removed(cache_directory, command):
    def shown_after(function):
        function.__name__ = "edited"
        hipsr.trace(function)(np.ones((8, 3)))
        return [each["name"] for each in json.loads(command("cache", "show", "edited", "--json"))]

    assert shown_after(lambda x: (x * 2, x.sum(0))) == ["edited_0", "edited_1"]
    assert shown_after(lambda x: x * 3) == ["edited"]


def test_it_is_one_op_of_a_pytorch_graph():
    torch = pytest.importorskip("torch")

    @hipsr.trace
    def step(x, totals):
        totals += x.sum(0)
        return np.tanh(x) * 2

    class Layer(torch.nn.Module):
        def forward(self, x, totals):
            return step(x + 1, totals) * 3

    rows = {"x": {0: torch.export.Dim("rows", min=2)}, "totals": None}
    program = torch.export.export(Layer(), (torch.ones(5, 4), torch.zeros(4)), dynamic_shapes=rows)
    for run in (program.module(), torch.compile(Layer(), fullgraph=True, backend="aot_eager")):
        x, totals = torch.from_numpy(X), torch.zeros(4)
        torch.testing.assert_close(run(x, totals), torch.tanh(x + 1) * 6)
        torch.testing.assert_close(totals, (x + 1).sum(0))


def test_dask_maps_it_over_blocks(request):
    pytest.importorskip("distributed")
    if not request.config.getoption("--everything"):
        pytest.skip("left to --everything")
    script = pathlib.Path(__file__).parents[2] / "examples/dask_blocks.py"

    assert float(subprocess.check_output([sys.executable, script], text=True).split()[-1]) < 1e-12
