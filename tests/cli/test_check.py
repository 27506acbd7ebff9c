import json

import pytest
from systems import needs_amd_assembler

from hipsr_dsl.cli import main

SCRIPT = """
import sys
import numpy as np
import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

@hipsr.kernel
def total(x, y, SIZE: tl.constexpr):
    tl.store(y, tl.sum(tl.load(x + tl.arange(0, SIZE))))

if __name__ == "__main__":
    print("the script's own output")
    for size in map(int, sys.argv[1:] or [512, 512]):
        total[(1,)](np.ones(size, np.float32), np.zeros(1, np.float32), SIZE=size)
"""


@pytest.fixture
def check(tmp_path, capsys):
    def run(*options, source=SCRIPT, name="model.py"):
        (tmp_path / "model.py").write_text(source)
        return main(["check", str(tmp_path / name), *options]), *capsys.readouterr()

    return run


def test_each_variant_is_reported_once_for_each_target(check):
    status, out, err = check("--target", "gfx942,gfx1100", "--json", "--args", "512", "1024", "512")
    findings = json.loads(out)
    assert status == 0 and "own output" in err
    assert [(finding["constants"], finding["target"]) for finding in findings] == [
        (f"SIZE={size}", target) for size in (512, 1024) for target in ("gfx942", "gfx1100")
    ]
    assert all(finding["resources"]["vgprs"] > 0 for finding in findings)


@needs_amd_assembler
def test_a_script_goes_on_past_inline_assembly_and_is_told_that_it_did_not_run(check):
    reverse = """@hipsr.kernel
def reverse(x):
    tl.store(x, tl.inline_asm_elementwise("v_bfrev_b32 $0, $1", "=v,v", [tl.load(x)], tl.int32, True, 1))

reverse[(1,)](np.ones(1, np.int32))
if __name__"""
    status, out, err = check("--target", "gfx942", source=SCRIPT.replace("if __name__", reverse))
    assert status == 0 and [line.split()[0] for line in out.splitlines()[1:3]] == ["reverse", "total"]
    assert "reverse for gfx942: not checked: its inline assembly was not run" in out
    assert "its outputs keep their values" in err


def test_a_directory_stands_for_its_scripts(check):
    status, out, _ = check("--target", "gfx942", "--max-spills", "0", name=".")
    assert status == 0 and out.splitlines()[1].split()[:2] == ["total", "gfx942"]


@pytest.mark.parametrize("budget", ["--max-vgprs 1", "--max-lds 0", "--min-occupancy 99"])
def test_a_broken_budget_fails(check, budget):
    status, out, _ = check("--target", "gfx942", *budget.split())
    assert status == 1 and "FAILED" in out and f"breaks {budget}" in out


def test_a_budget_that_cannot_be_checked_does_not_pass(check):
    status, out, _ = check("--target", "sm_90", "--max-spills", "0")
    assert status == 1 and "--max-spills cannot be checked" in out


def test_a_kernel_that_fits_one_gpu_fails_on_another(check):
    source = SCRIPT.replace("SIZE=size", "SIZE=size, num_warps=32")
    status, out, _ = check("--target", "gfx1100", "gfx942", "--json", source=source)
    fits, overflows = json.loads(out)
    assert status == 1 and not fits["problems"] and "needs 2048 threads" in overflows["problems"][0]

    status, out, _ = check("--target", "gfx1100", "gfx942", "--json", "--clamp-warps", source=source)
    assert status == 0
    assert [finding["constants"].split()[-1] for finding in json.loads(out)] == [
        "num_warps=32",
        "num_warps=16",
    ]


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ("pass", {}, "no kernel was launched"),
        (SCRIPT + "    1 / 0", {}, "ZeroDivisionError"),
        (SCRIPT + "    sys.exit(3)", {}, "model.py failed"),
        ("def", {}, "SyntaxError"),
        (SCRIPT, {"name": "absent.py"}, "absent.py does not exist"),
    ],
    ids=["idle", "raises", "exits", "unparsable", "absent"],
)
def test_a_script_that_proves_nothing_fails(check, source, options, message):
    status, _, err = check("--target", "gfx942", source=source, **options)
    assert status == 1 and message in err and "runpy" not in err


def test_an_unknown_target_is_refused_before_the_script_runs(check):
    status, _, err = check("--target", "gfx9000")
    assert status == 1 and "unknown target 'gfx9000'" in err and "own output" not in err


TUNED = """
import numpy as np
import triton
import triton.language as tl

WAVE = triton.runtime.driver.active.get_current_target().warp_size

@triton.autotune([triton.Config({"N": WAVE * n}, num_warps=n) for n in (32, 2, 1)], key=[])
@triton.heuristics({"LAST": lambda arguments: arguments["N"] - 1})
@triton.jit
def fill(x, N: tl.constexpr, LAST: tl.constexpr):
    tl.store(x + tl.arange(0, N), LAST)

fill[(1,)](np.zeros(2048, np.int32))
"""


def test_a_triton_script_sees_each_gpu_and_every_configuration_is_reported(check):
    status, out, _ = check("--target", "gfx942", "gfx1100", "--json", source=TUNED)
    rows = {(each["target"], each["constants"].split()[0]): each["skipped"] for each in json.loads(out)}

    assert status == 0 and "2048 threads" in rows.pop(("gfx942", "N=2048"))
    sizes = {"gfx942": (128, 64), "gfx1100": (1024, 64, 32)}
    assert rows == {(target, f"N={size}"): "" for target in sizes for size in sizes[target]}


def test_an_autotuner_fails_if_no_configuration_fits(check):
    status, out, _ = check("--target", "gfx942", source=TUNED.replace("32, 2, 1", "32, 64"))
    assert status == 1 and [line.split()[6] for line in out.splitlines()[1:4]] == ["skipped"] * 2 + ["FAILED"]


def test_a_configuration_that_is_skipped_for_one_type_is_still_checked_for_another(check):
    source = TUNED.replace("32, 2, 1", "2, 1").replace(
        "    tl.store", "    tl.static_assert(N == WAVE or x.dtype.element_ty != tl.int32)\n    tl.store"
    )
    _, out, _ = check("--target", "gfx942", "--json", source=source + "fill[(1,)](np.zeros(128, np.int8))")
    wide = [each for each in json.loads(out) if each["constants"].startswith("N=128")]
    assert [bool(each["resources"]) for each in wide] == [False, True]


def test_an_export_holds_for_each_gpu_the_configuration_that_it_would_run_fastest(command, tmp_path):
    (script := tmp_path / "model.py").write_text(TUNED)
    listed = command(
        "export", script, "--target", "gfx942,gfx1100", "--exact", "--json", "-o", tmp_path / "out"
    )
    chosen = [(each["target"], each["tuning"][0]["keywords"]["N"]) for each in json.loads(listed)]
    assert chosen == [("gfx942", 128), ("gfx1100", 64)]  # 2048 does not fit, and 1024 is more work.
