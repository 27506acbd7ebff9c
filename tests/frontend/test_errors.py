"""Mistakes that a new user makes. Each message names the cause, points at the line and says what to do."""

import importlib.util
import sys
import textwrap
import traceback

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

PRELUDE = """\
import math
import numpy as np
import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

WEIGHTS = np.ones(4)
ODD = {1, 3, 5}
COUNTS = [0]

def plain(value):
    return value

@tl.constexpr_function
def is_five(value):
    return value == 5

@tl.constexpr_function
def is_odd(value):
    return value in ODD

@hipsr.kernel
def forgetful(value):
    value + 1

@hipsr.kernel
def kernel(x: hipsr.In, y, n):
    i = tl.arange(0, 8)
    t = tl.load(x + i)
"""
NESTED_IFS = (
    "".join(f"{' ' * depth}if n > {depth}: {'#!' * (depth == 64)}\n" for depth in range(70)) + " " * 70
)

# The body, with #! on the line at fault; a phrase of the cause; a phrase of the fix.
MISTAKES = [
    ("tl.arange(0, n) #!", "known at compile time", "tl.constexpr"),
    ("tl.zeros([n, 4], tl.float32) #!", "a tile's size must be known", "tl.constexpr"),
    ("tl.arange(0, 8 / 2) #!", "must be an integer, not 4.0", "//"),
    ("tl.arange(4, 4) #!", "is empty", "above its start"),
    ("tl.zeros([4], np.float32) #!", "expected a dtype", "tl.float32"),
    ("t.to(y.dtype) #!", "cannot become a pointer", "element_ty"),
    ("s = 0.0\nfor k in range(n):\n    s += t #!", "float32 scalar (line 29)", "tl.zeros([8], tl.float32)"),
    ("while n > 0:\n    n = n / 2 #!", "`n` changes type inside a loop", "one type"),
    ("if t > 0: #!\n    pass", "a bool[8] tile", "tl.where"),
    ("if n > 0:\n    z = t\ntl.store(y + i, z) #!", "only one side", "before the `if`"),
    ("z = 0\nif n > 0:\n    z = t\nz + 1 #!", "`z` is a float32[8] tile on one path", "one dtype and shape"),
    ("for k in range(n):\n    z = t\nz + 1 #!", "only inside the loop", "before the loop"),
    ("z += 1 #!", "read before it has a value", "Assign it earlier"),
    ("tt + 1 #!", "`tt` is not defined", "Did you mean `t`?"),
    ("tl.laod(x) #!", "no attribute `laod`", "Did you mean `load`?"),
    ("tl.load(x, msk=n > 0) #!", "unexpected keyword argument 'msk'", "pointer, mask, other"),
    ("tl.log(t, 2) #!", "too many positional arguments", "(x)"),
    ("tl.zeros([4]) #!", "missing a required argument: 'dtype'", "shape, dtype"),
    ("np.exp(t) #!", "numpy.exp runs on the host", "Use tl.exp."),
    ("math.sqrt(t) #!", "only compile-time values", "Use tl.sqrt."),
    ("sum(t) #!", "only compile-time values", "Use tl.sum."),
    ("max(t) #!", "compare their arguments", "tl.max"),
    ("plain(t) #!", "plain Python function", "@hipsr.kernel"),
    ("forgetful(t, 2) #!", "too many positional arguments", "(value)"),
    ("forgetful(t) * t #!", "this is None", "return their result"),
    ("t * WEIGHTS #!", "ndarray", "as arguments"),
    ("t + tl.arange(0, 6) #!", "[8] and [6] do not broadcast", "x[:, None]"),
    ("x * 2 #!", "a pointer to float32", "tl.load"),
    ("x[i] #!", "too many indices", "tl.load(pointer + offsets)"),
    ("x.stride(0) #!", "no attribute `stride`", "strides as arguments"),
    ("tl.load(x + i * x.shape[0]) #!", "no axis 0", "sizes and strides as arguments"),
    ("y[i] = t #!", "can be assigned to", "tl.store"),
    ("t[n] #!", "known at compile time", "tl.gather"),
    ("t.astype(tl.int32) #!", "no attribute `astype`", ".to()"),
    ("tl.load(x + n / 2) #!", "moves by integers", "//"),
    ("tl.store(t, y + i) #!", "expected a pointer", "first argument"),
    ("tl.store(y, t) #!", "single pointer", "tl.arange"),
    ("tl.store(x + i, t) #!", "`x` is declared In", "InOut"),
    ("tl.load(x + i, mask=n) #!", "mask must be boolean", "comparison"),
    ("t > 0 & t < 1 #!", "`&` takes integers", "parentheses"),
    ("t // 2 #!", "`//` takes integers", "tl.floor"),
    ("i // i.to(tl.uint32) #!", "signed and unsigned", ".to()"),
    ("i.to(tl.int8) + 300 #!", "300 does not fit in int8", ".to()"),
    ("tl.exp(i) #!", "takes floats", "tl.float32"),
    ("tl.sum(t, axis=1) #!", "no axis 1 in a tile of rank 1", "from -1 to 0"),
    ("tl.dot(t, t) #!", "rank", "tl.sum(a * b, axis)"),
    ("tl.dot(t[:, None], t[:, None]) #!", "[8, 1] and [8, 1]", "tl.trans"),
    ("tl.dot(t[:, None], t[None, :].to(tl.float16)) #!", "one dtype", "a.to(b.dtype)"),
    ("for value in t: #!\n    pass", "runs over a range", "whole tile"),
    ("for k in range(n / 2): #!\n    pass", "integer scalars", "tl.cdiv"),
    ("for k in tl.static_range(n): #!\n    pass", "known at compile time", "tl.constexpr"),
    ("items = []\nitems.append(t) #!", "no attribute `append`", "items + [item]"),
    ("n > 0 and (n := 1) #!", "skipped or repeated", "statement of its own"),
    ("0 < n < (n := 1) #!", "skipped or repeated", "statement of its own"),
    ("(n := 1) if n > 0 else 2 #!", "skipped or repeated", "statement of its own"),
    ("[n := k for k in (1, 2)] #!", "skipped or repeated", "statement of its own"),
    ("while (n := n - 1) > 0: #!\n    pass", "skipped or repeated", "statement of its own"),
    ("items = [1]\nitems[0] += (items := [2])[0] #!", "`:=` replaces `items`", "statement of its own"),
    ("n in ODD #!", "only in a tuple, but this is a set", "in a tuple"),
    ("(n, 1) not in ODD #!", "only in a tuple, but this is a set", "in a tuple"),
    ("(n, 1).count(5) #!", "plain Python cannot compare an int32 scalar", "@hipsr.kernel"),
    ("is_odd(n) #!", "unhashable type", ""),
    ("is_five(n) #!", "plain Python cannot compare an int32 scalar", "@hipsr.kernel"),
    ("for _ in range(n):\n    COUNTS[0] += 1 #!", "cannot change `COUNTS`", "list(COUNTS)"),
    ("for i in range(n.to(tl.uint32), -1, -1): #!\n    pass", "uint32, which cannot hold -1", "tl.int64"),
    ("for i in range(-2, n.to(tl.uint64)): #!\n    pass", "uint64, which cannot hold -2", "tl.int64"),
    ("f = lambda v: v #!", "lambda", "@hipsr.kernel"),
    ("raise ValueError #!", "`raise`", "tl.static_assert"),
    ("return t #!", "cannot return a value", "tl.store"),
    ("tl.static_assert(n > 0) #!", "compile-time condition", "tl.device_assert"),
    ("tl.program_id(3) #!", "not 3", "0, 1 and 2"),
    ("tl.inline_asm_elementwise('nop', '', [], tl.int32, True, 1) #!", "portable", "libdevice"),
    ("tl.load_tensor_descriptor(x, [0]) #!", "expected a tensor descriptor", "plain pointer"),
    ("tl.sum(t, keep_dims=WEIGHTS) #!", "ndarray", "as arguments"),
    ("tl.extra.libdevice.hypot(t) #!", "missing a required argument", "(x, y)"),
    ("float(t, 2) #!", "too many positional arguments", "(x)"),
    # What Python itself raises.
    ("1 // 0 #!", "ZeroDivisionError", "by zero"),
    ("tl.cdiv(4, 0) #!", "ZeroDivisionError", "by zero"),
    ("math.factorial(-1) #!", "ValueError", "negative"),
    ("len(5) #!", "'int'", "no len()"),
    ("'abc'[7] #!", "IndexError", "out of range"),
    ("if WEIGHTS: #!\n    pass", "ValueError", "ambiguous"),
    ("f'{1:q}' #!", "ValueError", "format code"),
    ("tl.load(x, **3) #!", "mapping", "int"),
    ("items = (1, 2)\nitems[2] = 0 #!", "no item 2", "a tuple of 2"),
    # Limits.
    ("tl.zeros([1 << 12, 1 << 12], tl.int8) #!", "1,048,576 elements", "smaller tiles"),
    ("for k in tl.static_range(10**12): #!\n    pass", "4,096 times", "range"),
    ("[0 for a in range(4000) for b in range(4000)] #!", "200,000", "tl.static_range"),
    ("[0] * 10**12 #!", "items", "tile"),
    ("2 ** 10**12 #!", "bits", "float"),
    ("kernel(x, y, n) #!", "nested more than 40 deep", "recursion must end"),
    (NESTED_IFS + "pass", "nested more than 64 deep", "tl.where"),
]


def load(path, text):
    path.write_text(text, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def failure_of(kernel):
    y = np.zeros(8, np.float32)
    with pytest.raises(hipsr.CompileError) as caught:
        kernel[(1,)](np.ones(8, np.float32), y, 5)
    assert not y.any()
    return caught.value


@pytest.mark.parametrize(("body", "cause", "fix"), MISTAKES, ids=[body[:30] for body, _, _ in MISTAKES])
def test_a_mistake_is_explained_at_its_line(tmp_path, body, cause, fix):
    text = PRELUDE + textwrap.indent(body, "    ")
    number, line = next((number, line) for number, line in enumerate(text.splitlines(), 1) if "#!" in line)

    message = str(failure_of(load(tmp_path / "mine.py", text).kernel))

    assert f'File "{tmp_path / "mine.py"}", line {number}, in kernel\n    {line.strip()}\n' in message
    explanation = message.replace(line.strip(), "")
    assert cause in explanation and fix in explanation
    assert message.count('File "') == 1


def test_the_call_chain_is_the_users_alone():
    @hipsr.kernel
    def inner(tile):
        return tl.softmax(tile, 1)

    @hipsr.kernel
    def outer(x, y, n):
        tl.store(y, 1.0)
        inner(tl.load(x + tl.arange(0, 8)))

    first, second = failure_of(outer), failure_of(outer)

    assert [(frame.file, frame.function) for frame in first.frames] == [
        (__file__, "outer"),
        (__file__, "inner"),
    ]
    assert str(first) == str(second)
    printed = "".join(traceback.format_exception(first))
    assert not any(f"hipsr_dsl/{package}" in printed for package in ("frontend", "ir_builder", "language"))


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_caret_counts_characters(tmp_path, newline):
    text = "\ufeff" + PRELUDE.replace("    ", "\t") + "\tgröße = 'é', t + tl.arange(0, 6)\n"

    lines = str(failure_of(load(tmp_path / "größe.py", text.replace("\n", newline)).kernel)).splitlines()

    assert (
        "".join(c for c, mark in zip(lines[2], lines[3], strict=True) if mark == "^") == "t + tl.arange(0, 6)"
    )


def test_a_very_long_expression_is_compiled_or_refused(tmp_path, request):
    limit = sys.getrecursionlimit()  # torch.compile raises it, if an earlier test has used that.
    request.addfinalizer(lambda: sys.setrecursionlimit(limit))
    sys.setrecursionlimit(1000)

    def kernel(terms):
        return load(tmp_path / f"long{terms}.py", f"{PRELUDE}    tl.store(y + i, t{' + t' * terms})").kernel

    y = np.zeros(8, np.float32)
    kernel(200)[(1,)](np.ones(8, np.float32), y, 5)

    assert y[0] == 201
    assert "Split it" in str(failure_of(kernel(900)))


@pytest.mark.parametrize("fault", [TypeError, KeyError])
def test_a_fault_of_the_compiler_is_not_blamed_on_the_kernel(monkeypatch, fault):
    def broken(size):
        raise fault("oops")

    @hipsr.kernel
    def fine(y):
        tl.store(y + tl.arange(0, 8), 1.0)

    monkeypatch.setattr("hipsr_dsl.ir_builder.shapes.iota", broken)
    with pytest.raises(hipsr.InternalError, match=f"the front end: {fault.__name__}") as caught:
        fine[(1,)](np.zeros(8, np.float32))
    assert traceback.extract_tb(caught.value.__cause__.__traceback__)[-1].name == "broken"


def test_the_language_cannot_be_called_on_the_host():
    with pytest.raises(hipsr.HipsrError, match="tl.arange can be called only inside"):
        tl.arange(0, 4)
    with pytest.raises(hipsr.HipsrError, match="tl.sort can be called only inside"):
        tl.sort(np.ones(4))
