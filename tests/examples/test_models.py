import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hipsr_dsl as hipsr

torch = pytest.importorskip("torch")
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def gpt2():
    pytest.importorskip("transformers")
    import gpt2

    return gpt2


@pytest.fixture(scope="module")
def reference(gpt2):
    """Every parameter is random, as the usual zeros and ones would hide a dropped bias."""
    from transformers import GPT2Config

    sizes = {"n_layer": 2, "n_head": 3, "n_embd": 96, "n_positions": 150, "vocab_size": 301}
    model = gpt2.GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=None, eos_token_id=None)).eval()
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * (0.02 if "bias" in name else 0.2)
    return model


def test_gpt2_gives_the_logits_and_text_of_transformers(gpt2, reference):
    tokens, error = gpt2.compare(reference, list(range(100, 220)), 30)
    assert len(tokens) == 30 and len(set(tokens)) > 5 and error < 1e-4


def test_gpt2_continues_from_its_cache_with_no_arithmetic_in_pytorch(gpt2, reference):
    model, tokens = gpt2.GPT2(reference), list(range(150))
    with torch.profiler.profile() as profile:
        pieces = [model.logits(tokens[a:b], a, keep=b - a) for a, b in [(0, 70), (70, 71), (71, 150)]]
    torch.testing.assert_close(
        torch.cat(pieces), reference(torch.tensor([tokens])).logits[0], rtol=1e-4, atol=1e-4
    )
    used = {event.key.removeprefix("aten::") for event in profile.key_averages()}
    assert used and not [
        name for name in used if not re.search("empty|slice|strided|^to$|lift|detach|alias", name)
    ]


@pytest.mark.parametrize(
    ("tokens", "past"), [([], 0), ([1] * 151, 0), ([1], 1), ([1], -1), ([301], 0), ([-1], 0)]
)
def test_gpt2_refuses_what_would_leave_its_tables(gpt2, reference, tokens, past):
    with pytest.raises(ValueError, match="tokens"):
        gpt2.GPT2(reference).logits(tokens, past)


def test_gpt2_refuses_another_activation(gpt2, reference, monkeypatch):
    monkeypatch.setattr(reference.config, "activation_function", "relu")
    with pytest.raises(ValueError, match="activation_function='gelu_new'"):
        gpt2.GPT2(reference)


def test_gpt2_compiles_for_gfx942_and_decodes_on_its_simulator(gpt2, reference, monkeypatch):
    model = gpt2.GPT2(reference)
    with hipsr.record_launches() as launches:
        model.logits(list(range(70)))
    expected = model.logits([7], 70)
    assert {launch.kernel.__name__ for launch in launches} == {"embed", "normalise", "linear", "attend"}
    assert all(launch.compile("gfx942").resources["spills"] == 0 for launch in launches)

    monkeypatch.setenv("HIPSR_TARGET", "gfx942")
    torch.testing.assert_close(model.logits([7], 70), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(
    sys.platform != "linux", reason="torchrun keeps no logs on macOS, and its store needs libuv on Windows"
)
def test_two_processes_train_together_and_compile_each_kernel_once(tmp_path, cache_directory):
    torchrun = "torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 --redirects 2"
    result = subprocess.run(
        [sys.executable, "-m", *torchrun.split(), "--log-dir", tmp_path, EXAMPLES / "train_ddp.py"],
        env=os.environ | {"HIPSR_DEBUG": "1", "HIPSR_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    logs = [path.read_text() for path in tmp_path.rglob("stderr.log")]
    assert result.returncode == 0, [result.stderr, *(log[-2000:] for log in logs)]
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", result.stdout))
    assert last < first / 10

    variants = ["forward_kernel", "product_kernel", "product_kernel", "tanh_backward_kernel"]
    assert len(logs) == 2 and sorted(re.findall(r"hipsr: compiling (\w+)", "".join(logs))) == variants
