"""Random integer expressions beside large tensors, against Python's integers, exact or wrapped."""

import functools
import operator
import runpy
import textwrap

import numpy as np
import pytest
from systems import untouched

LANES, GIB = 16, 2**30
SIZES = {"width": 65_521, "page": 4096, "heads": 7, "n": 2**31 - 9, "zero": 0, "minus": -1}


def quotient(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1) if b else 0


# An expression is a name, a number, or a tuple of one of these spellings and its operands.
MEANINGS = {
    **{"({} + {})": operator.add, "({} - {})": operator.sub, "({} * {})": operator.mul},
    **{"({} & {})": operator.and_, "({} | {})": operator.or_, "({} ^ {})": operator.xor},
    **{"({} << {})": operator.lshift, "({} >> {})": operator.rshift, "({} // {})": quotient},
    **{"tl.minimum({}, {})": min, "tl.maximum({}, {})": max, "tl.abs({})": abs},
    "({} % {})": lambda a, b: a - b * quotient(a, b) if b else 0,
    "tl.where({} < {}, {}, {})": lambda a, b, c, d: c if a < b else d,
}
ADD, SUB, MUL, AND, OR, XOR, SHL, SHR, DIV, MIN, MAX, ABS, REM, WHERE = MEANINGS


def source(tree):
    return tree[0].format(*map(source, tree[1:])) if isinstance(tree, tuple) else str(tree)


def evaluate(tree, names, wraps):
    def at(tree, lane):
        if not isinstance(tree, tuple):
            return int(np.broadcast_to(names.get(tree, tree), LANES)[lane])
        number = MEANINGS[tree[0]](*(at(each, lane) for each in tree[1:]))
        return (number + 2**31) % 2**32 - 2**31 if wraps else number

    return [at(tree, lane) for lane in range(LANES)]


def parts(tree):
    return [tree, *(part for each in tree[1:] for part in parts(each))] if isinstance(tree, tuple) else []


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def count(rng, depth):
    """A row times a stride plus a column, and what kernels go on to do with one."""
    size = functools.partial(pick, rng, "width", "page", "heads", 3, 128, 5000, 50_257)
    if not depth:
        row = pick(rng, "p", (DIV, "p", "heads"), (REM, "p", size()), (DIV, "p", (MUL, "width", size())))
        return ADD, (MUL, pick(rng, row, "p"), pick(rng, "width", 65_536, 50_257)), "j"
    x, y = count(rng, depth - 1), count(rng, int(rng.integers(depth)))
    return pick(
        rng,
        *((ADD, x, size()), (ADD, x, y), (DIV, x, size()), (SHR, x, 7), (REM, x, size()), (REM, x, "n")),
        *((MIN, x, y), (MAX, x, "n"), (WHERE, x, "n", y, x), (AND, x, -8), (XOR, x, 1), (DIV, x, "zero")),
        *((DIV, (SUB, 0, x), "minus"), (DIV, x, (MUL, "width", "width"))),
    )


def anything(rng, depth, leaves):
    if not depth:
        return pick(rng, *leaves)
    x, y, z = (anything(rng, each, leaves) for each in (depth - 1, *rng.integers(depth, size=2)))
    y = pick(rng, y, y, 31, 1000, 1_640_531_527, *SIZES)
    plain = pick(rng, ADD, ADD, SUB, MUL, MUL, AND, OR, XOR, DIV, REM, MIN, MAX), x, y
    return pick(
        rng, *[plain] * 6, (pick(rng, SHL, SHR), x, pick(rng, 1, 5, 17)), (ABS, x), (WHERE, x, y, z, x)
    )


def draw(make, is_wanted):
    return list(map(next, [filter(is_wanted, iter(make, None))] * 8))


@pytest.fixture
def launch(tmp_path):
    """Runs `line` for each expression, with `{}` as it and `row` as its place in the result."""

    def run(line, trees, x, names, extra=0):
        body = "".join(
            f"row = out + {LANES * k} + j\n{line.format(source(t))}\n" for k, t in enumerate(trees)
        )
        (path := tmp_path / f"kernel{len(list(tmp_path.iterdir()))}.py").write_text(
            "import hipsr_dsl as hipsr\nimport hipsr_dsl.language as tl\n@hipsr.kernel\n"
            f"def kernel(x, out, data, first, extra, {', '.join(SIZES)}):\n"
            f"    p, j = first + tl.program_id(0), tl.arange(0, {LANES})\n"
            f"    a, b = tl.load(data + j), tl.load(data + {LANES} + j)\n" + textwrap.indent(body, "    ")
        )
        out, data = np.zeros((len(trees), LANES), np.int64), np.array([names["a"], names["b"]], np.int32)
        runpy.run_path(str(path))["kernel"][(1,)](x, out, data, names["p"], extra, *SIZES.values())
        return out.tolist()

    return run


def sparse(size):
    """With room on both sides for a wrapped offset, which then fails a test and not the process."""
    memory = untouched(size + 4 * GIB)
    return np.frombuffer(memoryview(memory)[2 * GIB : 2 * GIB + size], np.int8)


def inputs(rng, largest, row):
    a, b = rng.integers(-largest, largest, (2, LANES))
    return SIZES | {"p": row, "j": np.arange(LANES), "a": a, "b": b}


@pytest.mark.parametrize("draw_number", range(3))
def test_counts_are_exact_in_offsets_and_masks(target, launch, rng, draw_number):
    names, x = inputs(rng, 2**31, 70_001), sparse(32 * GIB)

    def is_telling(tree):
        exact = evaluate(tree, names, wraps=False)
        return 0 <= min(exact) <= max(exact) < x.size and exact != evaluate(tree, names, wraps=True)

    trees = draw(lambda: count(rng, int(rng.integers(1, 4))), is_telling)
    offsets = np.array([evaluate(tree, names, wraps=False) for tree in trees])
    x[offsets], x[:LANES] = offsets % 101 + 1, 127
    assert launch("tl.store(row, tl.load(x + {}))", trees, x, names) == x[offsets].tolist()
    found = launch("tl.store(row, tl.load(x + j, mask={} % 3 == 1))", trees, x, names)
    assert found == np.where(offsets % 3 == 1, 127, 0).tolist()


@pytest.mark.parametrize(("size", "extra"), [(GIB, 0), (4 * GIB, 0), (64, 2**40)])
def test_what_feeds_no_access_wraps(target, launch, rng, size, extra):
    names = inputs(rng, 2**31, 70_001)
    trees = draw(
        lambda: anything(rng, 3, "abpj"),
        lambda tree: evaluate(tree, names, wraps=True) != evaluate(tree, names, wraps=False),
    )
    line = "tl.store(row, {} + tl.load(x + j, mask=p * 64 + j < extra))"
    assert launch(line, trees, sparse(size), names, extra) == [evaluate(tree, names, True) for tree in trees]


@pytest.mark.parametrize("draw_number", range(3))
def test_a_bucket_of_loaded_keys_wraps_under_2_gib(target, launch, rng, draw_number):
    names, x = inputs(rng, 2**31, 3), sparse(GIB)
    x[:200] = np.arange(200) - 100
    trees = draw(
        lambda: (REM, (pick(rng, ADD, XOR), (MUL, "a", "width"), anything(rng, 3, "abpj")), 97),
        lambda tree: evaluate(tree, names, wraps=True) != evaluate(tree, names, wraps=False),
    )
    found = launch("tl.store(row, tl.load(x + 100 + {}))", trees, x, names)
    assert found == [evaluate(tree, names, wraps=True) for tree in trees]


@pytest.mark.parametrize("draw_number", range(3))
def test_what_does_not_overflow_is_neither_changed_nor_refused(target, launch, rng, draw_number):
    names, x = inputs(rng, 100, 3), sparse(2 * GIB)
    x[:200] = np.arange(200) - 100
    trees = draw(
        lambda: (REM, anything(rng, 4, "abpj"), 97),
        lambda tree: all(evaluate(each, names, True) == evaluate(each, names, False) for each in parts(tree)),
    )
    expected = np.array([evaluate(tree, names, wraps=False) for tree in trees])
    assert launch("tl.store(row, tl.load(x + 100 + {0}, mask={0} > -50))", trees, x, names) == (
        np.where(expected > -50, expected, 0).tolist()
    )
