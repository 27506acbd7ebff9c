"""Kernels are defined in many places, and files are saved in many ways."""

import code
import importlib.machinery
import importlib.util
import linecache
import os
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
from systems import QUOTE

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

DEFINITION = "@hipsr.kernel\ndef put(out):\n    tl.store(out, {})\n\n"
SESSION = "".join(DEFINITION.format(n) + "_ = put[(1,)](x := np.zeros(1)); print('got', x)\n" for n in (1, 2))
SAVED = '''\
import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

if True:
    @hipsr.kernel
    def größe(maß, länge: tl.constexpr = 4):
        """A docstring
that leaves the indentation."""
# So does this comment, with an é.
        zähler = tl.arange(0, länge)
        tl.store(maß + zähler, \\
  zähler * 2)
'''


def result_of(kernel):
    kernel[(1,)](out := np.zeros(1))
    return out[0]


@pytest.fixture
def import_saved(tmp_path, monkeypatch):
    def load(data):
        folder = tmp_path / f"a {QUOTE}földer{QUOTE} 目录"
        folder.mkdir(exist_ok=True)
        (folder / "módulo.py").write_bytes(data)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        sys.modules.pop("módulo", None)
        return importlib.import_module("módulo")

    return load


@pytest.mark.parametrize(
    "data",
    [
        SAVED.encode(),
        SAVED.encode("utf-8-sig"),
        SAVED.replace("\n", "\r\n").encode("utf-8-sig"),
        SAVED.replace("\n", "\r").encode(),
        SAVED.replace("    ", "\t").rstrip().encode(),
        SAVED.replace("if True", "\f\nif True").encode(),
        ("# -*- coding: latin-1 -*-\n" + SAVED).encode("latin-1"),
    ],
    ids=["plain", "BOM", "CRLF", "CR", "tabs", "form feed", "Latin-1"],
)
def test_however_a_file_is_saved(data, import_saved, target):
    compiled = import_saved(data).größe[(1,)](x := np.zeros(4))
    assert (x.tolist(), compiled.name, compiled.outs) == ([0, 2, 4, 6], "größe", ["maß"])


def test_a_file_edited_after_its_import_does_not_change_the_kernel(import_saved, python):
    module = import_saved((python.prelude + DEFINITION.format(1)).encode())
    with open(module.__file__, "w") as file:
        file.write(python.prelude + DEFINITION.format(22))
    assert result_of(module.put) == 1


FACTORY = "def make():\n    @hipsr.kernel\n    def put(out):\n        tl.store(out, {})\n    return put\n"


def replace_keeping_the_date(path, text):
    """As `tar` and `rsync -t` do."""
    before = os.stat(path)
    Path(path).write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_text_that_was_never_imported_is_not_compiled(import_saved, python):
    module = import_saved((python.prelude + FACTORY.format(31)).encode())
    Path(module.__file__).write_text(python.prelude + FACTORY.format(32))
    os.utime(module.__file__, (0, 0))
    with pytest.raises(hipsr.CompileError, match="has changed since it was imported"):
        result_of(module.make())


@pytest.mark.parametrize("value", ["71", "True"])
def test_an_edit_that_leaves_the_same_bytecode(import_saved, python, value):
    text = python.prelude + FACTORY.replace("tl.store(out, {})", f"n{{}} = {value}\n        tl.store(out, n)")
    module = import_saved(text.format(": tl.constexpr").encode())
    Path(module.__file__).write_text(text.format(""))
    with pytest.raises(hipsr.CompileError, match="has changed since it was imported"):
        result_of(module.make())


def test_an_edit_elsewhere_in_the_file_does_no_harm(import_saved, python):
    module = import_saved((python.prelude + FACTORY.format(41)).encode())
    Path(module.__file__).write_text(python.prelude + "\n\nnew = (\n" + FACTORY.format(41))
    assert result_of(module.make()) == 41


def test_a_factory_keeps_the_text_that_it_has_used(import_saved, python):
    module = import_saved((python.prelude + FACTORY.format(51)).encode())
    module.make()
    Path(module.__file__).write_text(python.prelude + FACTORY.format(5200))
    assert result_of(module.make()) == 51


def test_a_reload_is_followed_though_the_size_and_date_are_the_same(import_saved, python):
    module = import_saved((python.prelude + DEFINITION.format(61)).encode())
    assert result_of(module.put) == 61
    replace_keeping_the_date(module.__file__, python.prelude + DEFINITION.format(62))
    assert result_of(importlib.reload(module).put) == 62


def test_code_that_python_or_pytest_has_rewritten():
    class Holder:
        @hipsr.kernel
        def put(out):
            __mangled = 7
            assert __mangled > 0
            tl.store(out, __mangled)

    assert result_of(Holder.put) == 7


def test_code_that_an_import_hook_has_rewritten(tmp_path, python):
    class Loader(importlib.machinery.SourceFileLoader):
        def source_to_code(self, data, *origin):
            return super().source_to_code(data.replace(b"    tl.store", b"    id(out); tl.store"), *origin)

    (path := tmp_path / "hooked.py").write_text(python.prelude + DEFINITION.format(8))
    spec = importlib.util.spec_from_loader("hooked", Loader("hooked", str(path)))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    assert result_of(module.put) == 8


def test_a_notebook_cell_is_run_again_with_a_new_body():
    names = {"hipsr": hipsr, "tl": tl}
    for value in (1, 2):  # This is how IPython keeps a cell's text.
        linecache.cache["<cell>"] = 0, None, DEFINITION.format(value).splitlines(True), "<cell>"
        exec(compile("".join(linecache.cache["<cell>"][2]), "<cell>", "exec"), names)
        assert result_of(names["put"]) == value


def test_an_embedded_console():
    console = code.InteractiveConsole({"hipsr": hipsr, "tl": tl})
    for value in (1, 2):
        for line in DEFINITION.format(value).split("\n"):
            console.push(line)
        assert result_of(console.locals["put"]) == value


def test_exec_of_a_string():
    names = {"hipsr": hipsr, "tl": tl}
    for value in (1, 2):
        source = DEFINITION.format(value)
        exec(source, names)
        assert result_of(names["put"]) == value


def test_exec_in_a_generator():
    def kernels():
        for source in map(DEFINITION.format, (3, 4)):
            exec(source, names := {"hipsr": hipsr, "tl": tl})
            yield names["put"]

    assert list(map(result_of, kernels())) == [3, 4]


def test_a_kernel_whose_text_is_gone_names_the_remedy():
    names = {"hipsr": hipsr, "tl": tl}
    exec(DEFINITION.format(12345), names)
    with pytest.raises(hipsr.CompileError, match=r"(?s)source of `put` cannot be found.*exec\(source\)"):
        result_of(names["put"])


def test_a_program_on_the_command_line(python):
    assert python(None, "-c", python.prelude + SESSION) == "got [1.]\ngot [2.]"


def test_a_file_on_standard_input(python, tmp_path):
    (tmp_path / "input").write_text(python.prelude + SESSION)
    assert python("os.system(f'{sys.executable} - < input')") == "got [1.]\ngot [2.]"


def test_the_prompt_on_a_terminal(python):
    pytest.importorskip("readline")
    script = """
import pty
child, terminal = pty.fork()
if child == 0:
    os.execv(sys.executable, [sys.executable, "-q"])
shown = b""
for line in sys.stdin.read().splitlines():
    seen = shown.count(b">>> ") + shown.count(b"... ")
    os.write(terminal, line.encode() + b"\\n")
    while shown.count(b">>> ") + shown.count(b"... ") <= max(seen, 1):
        shown += os.read(terminal, 4096)
os.kill(child, 9)  # Some builds of readline spin once their terminal has gone.
print(shown.decode())
"""
    variables = {"HOME": os.devnull, "TERM": "dumb", "PYTHON_BASIC_REPL": "1"}
    shown = python(script, stdin=python.prelude + SESSION, **variables)
    assert "got [1.]" in shown and "got [2.]" in shown


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are Unicode")
def test_a_file_s_name_need_not_be_utf_8(tmp_path):
    path = tmp_path / os.fsdecode(b"caf\xe9.py")
    path.write_text(DEFINITION.format(7))
    put, x = runpy.run_path(str(path), {"hipsr": hipsr, "tl": tl})["put"], np.zeros(1)
    put[(1,)](x)
    assert x[0] == 7 and put.compile(x, target="gfx942").binary


@pytest.mark.skipif(sys.platform != "linux", reason="other systems' names are Unicode")
def test_nor_need_that_of_a_traced_function_or_of_saved_ir(tmp_path):
    path, x = tmp_path / os.fsdecode(b"caf\xe9.py"), np.ones(1)
    path.write_text(DEFINITION.format(7) + "@hipsr.trace\ndef thrice(x):\n    return x * 3\n")
    names = runpy.run_path(str(path), {"hipsr": hipsr, "tl": tl})
    assert names["thrice"](x).tolist() == [3]
    (saved := path.with_suffix(".mlir")).write_text(names["put"].compile(x).asm["hipsr"])
    assert result_of(hipsr.load_mlir(saved)) == 7
