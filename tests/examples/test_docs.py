import functools
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from hipsr_dsl.tile.ops import DEFINITIONS

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])}


def text_of(page):
    return PAGES[page].read_text("utf-8")


def without_numbers(text):
    """Leaves out spacing, and the numbers of values, registers and records, which shift with any change."""
    names = r"(%[a-z_]*|\b[vs]\[?|\b(?:layout|ldsbuffer|scratch))[\d_:]*\d\]?|-?\d*\(%r.*\)"
    text = re.sub(r"# [xyz]mm.*", "", text)  # Only the linker's LLVM explains instructions.
    return "\n".join(" ".join(line.split()) for line in re.sub(names, r"\1", text).splitlines())


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", text_of(page), re.MULTILINE | re.DOTALL)


def links(page):
    """The file and the anchor of each."""
    prose = re.sub(r"(`+).*?\1", "", text_of(page), flags=re.DOTALL)
    found = re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)", prose)
    return [((PAGES[page].parent / (file or page)).resolve(), anchor) for file, anchor in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(samples, PAGES)))
def test_the_samples_of_a_page_run_in_order(page, tmp_path, monkeypatch):
    source = "\n".join(samples(page))
    if "import torch" in source:
        pytest.importorskip("torch")
    script = tmp_path / "samples.py"
    script.write_text(source, "utf-8")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    finished = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    if page == "README.md":
        assert without_numbers(f"```text\n{finished.stdout}```") in without_numbers(text_of(page))


@pytest.fixture(scope="module")
def stages_for(tmp_path_factory):
    """The architecture page's function, which compiles its matmul for a target."""
    script = tmp_path_factory.mktemp("docs") / "matmul.py"
    script.write_text("\n".join(samples("architecture.md")), "utf-8")
    return functools.cache(runpy.run_path(str(script))["stages_for"])


@pytest.mark.parametrize("page", ["architecture.md", "cpu.md", "gpu.md"])
def test_the_lines_of_an_excerpt_are_in_its_stage_in_order(page, stages_for):
    excerpts = re.findall(r'^```\w+ stage="(\S+) (\S+)"\n(.*?)^```', text_of(page), re.MULTILINE | re.DOTALL)
    assert excerpts
    for target, stage, excerpt in excerpts:
        lines = iter(without_numbers(stages_for(target)[stage]).splitlines())
        for shown in without_numbers(excerpt).splitlines():
            pattern = ".*".join(map(re.escape, shown.split("...")))
            assert shown == "..." or any(re.fullmatch(pattern, line) for line in lines), (stage, shown)


@pytest.mark.parametrize(("page", "target"), [("cpu.md", "x86-64-v4"), ("gpu.md", "gfx942")])
def test_every_pass_and_op_is_described(page, target, stages_for):
    passes = {
        name for name in stages_for(target) if f"`{name}`" not in text_of("architecture.md") + text_of(page)
    }
    ops = {name for name in DEFINITIONS if f"`{name}`" not in text_of("tile-ir.md")}
    assert passes | {name for name in ops if not name.startswith(("arith.", "math."))} == set()


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        (page, file.name, anchor)
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    assert set(PAGES) - {file.name for file, _ in links("README.md")} <= {"README.md"}
