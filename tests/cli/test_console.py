"""The command line on consoles of any width and encoding."""

import io
import os
import re
import subprocess
import sys

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl import cli
from hipsr_dsl.cli.terminal import print_table


@pytest.fixture
def console(monkeypatch):
    """Runs a function with both streams on one console, and returns the bytes that it got, less colours."""

    def run(action, columns=None, encoding="utf-8"):
        stream = io.TextIOWrapper(screen := io.BytesIO(), encoding, newline="\n", write_through=True)
        stream.isatty = lambda: columns is not None
        with monkeypatch.context() as patch:
            patch.setenv("COLUMNS", str(columns or 80))
            patch.setattr(sys, "stdout", stream)
            patch.setattr(sys, "stderr", stream)
            try:
                run.status = action()
            except SystemExit as exit:
                run.status = exit.code
        return re.sub(rb"\x1b\[[\d;]*m", b"", screen.getvalue())

    return run


def hipsr_command(*words):
    return lambda: cli.main(list(map(str, words)))


@pytest.mark.parametrize(("words", "listed"), [([], cli.SUBCOMMANDS), (["cache"], ["list", "show", "prune"])])
def test_a_bare_command_lists_what_may_follow(console, words, listed):
    text = console(hipsr_command(*words)).decode()
    assert console.status == 0 and all(re.search(rf"^ +{name} +\w", text, re.MULTILINE) for name in listed)


@pytest.mark.parametrize(
    "words",
    [["export", "x.py", "-o", "x", "--target", "gfx1"], ["no-such-command"], ["opt", "--help"], ["run"]],
    ids=" ".join,
)
def test_messages_wrap_between_words(console, words, monkeypatch):
    narrow, wide = (console(hipsr_command(*words), columns).decode() for columns in (80, 10_000))
    assert max(map(len, narrow.splitlines())) <= 80 < max(map(len, wide.splitlines()))
    assert narrow.split() == wide.split()


@pytest.mark.parametrize("columns", [50, 64, 80])
def test_tables_wrap_between_words(console, columns):
    rows = [
        ["fused_linear_cross_entropy_forward", "x86-64-v3", "x:*bf16:16 BLOCK_SIZE_VOCABULARY=32768 n:int32"],
        ["two words", "gfx942", "a-hyphenated-name /a/long/path/to/the/cache/of/kernels\nand a second line"],
    ]
    text = console(lambda: print_table(rows, ["name", "target", "variant"]), columns).decode()
    assert max(map(len, text.splitlines())) <= columns
    assert sorted(text.split()[3:]) == sorted(" ".join(sum(rows, [])).split())


@pytest.mark.parametrize("at", [0, 1])
def test_a_long_name_gets_a_line_of_its_own_and_the_figures_stay_under_their_headings(console, at):
    headings = ["target", "VGPRs", "spills", "LDS", "occupancy", "result", "constants"]
    figures = ["gfx942", "41", "0", "65536", "8", "ok", "N=64"]
    names = ["kernel", "fused_linear_cross_entropy_forward_kernel", "add"]
    headings, *rows = (
        [*row[:at], name, *row[at:]] for name, row in zip(names, [headings, figures, figures], strict=True)
    )
    top, name, rest, short = console(lambda: print_table(rows, headings), 80).decode().splitlines()
    assert len(top) <= 80 and top.split() == headings and (name + rest).split() == rows[0]
    assert name.index("fused") == short.index("add") == top.index("kernel")
    assert rest.index("65536") == short.index("65536") == top.index("LDS")


def test_reports_and_diagnostics_wrap_between_words(console, python, tmp_path):
    script = """
@hipsr.kernel
def fused_linear_cross_entropy_forward(x, BLOCK_SIZE_VOCABULARY: tl.constexpr):
    tl.store(x, 1)

fused_linear_cross_entropy_forward[(1,)](np.zeros(1), BLOCK_SIZE_VOCABULARY=32768)
raise SystemExit("unbroken " * 20)
"""
    (path := tmp_path / "a.py").write_text(python.prelude + script)
    text = console(hipsr_command("profile", path, "--target", "gfx942"), 80).decode()
    assert "Bound by" in text and text.split().count("unbroken") == 20
    text += console(hipsr_command("opt", path), 80).decode()
    assert "is unknown" in " ".join(text.split())
    assert [line for line in text.splitlines() if len(line) > 80 and " " in line] == []


def test_a_directory_is_no_place_for_a_bundle(console, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert (
        console(hipsr_command("export", "a.py", "-o", ".")) == b"error: cannot write .: it is a directory\n"
    )
    with pytest.raises(OSError):
        hipsr.export(größe_α.compile(np.ones(1)), ".", general=False)
    assert not os.listdir()


def test_columns_line_up_after_wide_characters(console):
    text = console(lambda: print_table([["加法", "a"], ["e\u0301", "b"], ["add", "c"]])).decode()
    assert text.splitlines() == ["加法  a", "e\u0301     b", "add   c"]


@hipsr.kernel
def größe_α(λ):
    tl.device_print("α ≥ é", tl.load(λ))


@pytest.mark.parametrize("columns", [None, 80], ids=["pipe", "terminal"])
def test_what_a_console_cannot_encode_is_escaped(console, columns):
    assert b"\\u03b1 \\u2265 \xe9" in console(lambda: größe_α[(1,)](np.ones(1)), columns, "cp1252")
    for words in (["list"], ["show", "größe_α"], ["why"], ["show", "größe_α", "--stage", "α"]):
        assert b"\\u03b1" in console(hipsr_command("cache", *words), columns, "cp1252")
        assert console.status == ("--stage" in words)


def test_messages_wrap_by_the_width_of_their_escapes(console):
    text = console(hipsr_command("load", " ".join(["ядро"] * 8)), 80, "cp1252").decode()
    assert max(map(len, text.splitlines())) <= 80 and text.count(ascii("ядро")[1:-1]) == 8


def test_code_in_a_pipe_is_utf8_whatever_the_console(console, tmp_path):
    größe_α.compile(np.ones(1))
    show = hipsr_command("cache", "show", "größe_α", "--stage", "hipsr")
    (path := tmp_path / "ядро 1.mlir").write_bytes(text := console(show, encoding="ascii"))
    assert text == console(show) == console(hipsr_command("opt", path), encoding="ascii")


def hipsr_process(*words, **variables):
    command = [sys.executable, "-m", "hipsr_dsl.cli", *map(str, words)]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, timeout=300)


def test_a_script_may_print_what_the_console_cannot(tmp_path):
    (script := tmp_path / "mein größtes α.py").write_text("print('α ≥ é')", encoding="utf-8")
    done = hipsr_process("export", script, "-o", tmp_path / "out", PYTHONIOENCODING="cp1252")
    assert done.stderr.splitlines() == [
        b"\\u03b1 \\u2265 \xe9",
        b"error: no kernel was launched, so no bundle was written",
    ]


def test_run_passes_on_arguments_and_the_exit_status():
    words = ["two words", 'a "quote"', "α", ""]
    done = hipsr_process("run", "-c", "import sys; print(ascii(sys.argv[1:])); sys.exit(7)", *words)
    assert (done.returncode, done.stdout.decode().strip()) == (7, ascii(words))
