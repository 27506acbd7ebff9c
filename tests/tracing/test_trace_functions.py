"""Indexing by arrays and masks, the functions that are made of others, and complex and foreign arrays."""

import sys
import zlib

import numpy as np
import pytest
import scipy.special
from tracing import expressions
from tracing.likeness import agree

import hipsr_dsl as hipsr
from hipsr_dsl.tracing.numpy.ufuncs import SPECIAL

RANDOM = np.random.default_rng(0)
ARGUMENTS = {
    "x": RANDOM.integers(-9, 9, (5, 6)) / 2,
    "y": RANDOM.integers(-9, 9, (6, 4, 5)).astype(np.float32),
    "i": np.array([3, 0, -1, 3]),
    "n": np.where(RANDOM.random((5, 6)) < 0.3, np.nan, RANDOM.integers(0, 4, (5, 6))),
    "z": RANDOM.integers(1, 9, (5, 6)) + 1j * RANDOM.integers(-9, 9, (5, 6)),
}


def function_of(body):
    exec(f"def function({', '.join(ARGUMENTS)}): {body}", namespace := {"np": np, "special": scipy.special})
    return namespace["function"]


@pytest.mark.parametrize(
    "body",
    [
        "return y[i, :, [1]], y[2, :, i], y[:, i[:, None], i], x[x.argmax() % 5].copy()",
        "return np.take(x, i * 9, mode='wrap'), np.take_along_axis(x, x.argsort(1)[:, :2], 1)",
        "np.add.at(x, (i, 2), y[0, :, 0]); x[i] -= 1",
        "x[x > 0] = np.sqrt(x[x > 0]); x[x < 0] *= 2; return x[x > 1].mean(), y[y[:, 0, 0] > 0].max(0)",
        "return x[x > 0], len(y[y < 0]), np.nonzero(x > 3)",
        "return np.einsum('ij,jkl->lik', x, y), np.einsum('...j,ij', x, x)",
        "return np.tensordot(x, y, ([0, 1], [2, 0]))",
        "return x.cumsum(1), np.maximum.accumulate(y, 1), np.cumprod(i > 0)",
        "return np.pad(x, (1, 2), constant_values=7), np.pad(i, 6, 'reflect'), np.roll(x, (2, -1), (0, 1))",
        "return np.tile(i, (2, 5)), np.repeat(x, 2, 0), np.triu(y, 1), np.diag(i, -1), np.trace(x, 1)",
        "return np.sort(n, 0), np.argsort(n, stable=True), np.median(x, 1)",
        "return np.bincount(i + 1, x[0, :4], 7)",
        "return np.cov(x), np.corrcoef(x, rowvar=False)",
        "return np.nanmean(n, 0), np.nanstd(n, ddof=1), np.nanmax(n, 1), np.nanargmin(n), np.nansum(n)",
        "return np.asarray(x), np.asarray(x, np.float32), np.array([x[0, 0], 2])",
        "return x[:3, :3] * np.eye(3, k=1) + np.arange(3) - np.linspace(0, 1, 3)",
        "return special.logsumexp(x, 1), special.softmax(y, -1)",
        "return z * z / (z.conj() + 1j) - x, abs(z), np.exp(z / 9), np.sqrt(-z), z.real",
        "z[1:] *= 2; z.imag[0] = x[0]; return z.T @ z, z.mean(0)",
    ],
)
def test_what_numpy_gives(body, request):
    if not request.config.getoption("--everything") and zlib.crc32(body.encode()) % 3:
        pytest.skip("left to --everything")
    function = function_of(body)
    function(*map(np.copy, ARGUMENTS.values()))  # So the two do not just raise alike.

    agree(function, *ARGUMENTS.values(), tolerance=1e-6)


@pytest.mark.parametrize(
    ("body", "kind"),
    [("x[i + 2]", IndexError), ("x[x > 99].min()", ValueError), ("np.bincount(i)", ValueError)],
)
def test_errors_that_depend_on_values(body, kind):
    with pytest.raises(kind) as raised:
        hipsr.trace(function_of(f"return {body}"))(*ARGUMENTS.values())
    assert not isinstance(raised.value, hipsr.CompileError)


def test_the_special_functions_of_scipy():
    functions = [getattr(scipy.special, name) for name in sorted(SPECIAL)]
    x = np.array([-np.inf, -30.5, -2, -0.4, 0, 1e-9, 0.3, 0.5, 0.999, 1, 2.5, 40, np.inf, np.nan])

    def each_in_turn(x, y):
        return np.stack([function(*(x, y)[: function.nin]) for function in functions])

    x, y = np.tile(x, 2), np.repeat([0.0, 0.4], len(x))
    for function, ours, theirs in zip(
        functions, hipsr.trace(each_in_turn)(x, y), each_in_turn(x, y), strict=True
    ):
        np.testing.assert_allclose(ours, theirs, 1e-12, err_msg=function.__name__)


def test_tensors_are_indexed_as_pytorch_does():
    torch = pytest.importorskip("torch")

    def pick(y, i):
        row = y[i[0]]
        row += 1
        y[i, 1] = 7
        return y[2, :, i], y[y > 3].sum()

    agree(pick, torch.from_numpy(ARGUMENTS["y"]), torch.tensor([3, 0, -1]))


def test_a_long_sort_on_the_host():
    agree(lambda x: np.sort(x * 2)[::7] + 1, RANDOM.random(10_000))


def test_what_needs_values_cannot_be_compiled_ahead():
    with pytest.raises(hipsr.CompileError, match="needs values"):
        hipsr.trace(lambda x: x[x > 0][:2]).compile(np.ones(3))


@pytest.mark.parametrize("dtype", [">f4", "<f4", ">c8"])
def test_byte_swapped_and_unaligned_arrays(dtype):
    def shift(x):
        x[1:] += x[0]
        return x * 2, x[::2]

    def packed():
        records = np.zeros(5, [("flag", "u1"), ("value", dtype)])
        records["value"] = [1, 2, 3, 4, 5]
        return (records["value"],)

    agree(shift, make=packed)


def test_new_arrays_have_numpys_byte_order():
    def derive(x):
        zeros, copy = np.zeros(4, x.dtype), x.copy()
        zeros[1:] = x[:3]
        return zeros, copy, copy[::2], x + x, x[[0, 2]], np.zeros_like(x), x.sum(dtype=x.dtype.type), x.dtype

    agree(derive, np.arange(4, dtype=">i4"))


@pytest.mark.parametrize(
    ("make", "conversion"),
    [
        (lambda: np.ones((4, 6))[:, :3], np.ascontiguousarray),
        (lambda: np.ones(4)[::-1], lambda x: np.asarray(x, order="C")),
        (lambda: np.ones(4, "u1,f8")["f1"], np.ravel),
        (lambda: np.ones(4, ">f8"), lambda x: x.astype(float, copy=False)),
        (lambda: np.ones(4, ">f8"), lambda x: np.asarray(x, x.dtype)),
        (lambda: np.ones(4, ">f8"), lambda x: np.asarray(x.copy(), x.dtype)),
        (lambda: np.ones(4), lambda x: x.astype(">f8", copy=False)),
        (lambda: np.ones(4, complex), lambda x: np.asarray(x, complex)),
        (lambda: np.ones(4, np.int64), lambda x: np.asarray(x, np.longlong)),
    ],
)
def test_a_conversion_copies_where_numpys_does(make, conversion):
    def increment(x):
        converted = conversion(x)
        converted += 1

    agree(increment, make=lambda: (make(),))


@pytest.mark.parametrize(
    "body",
    [
        "return np.take(x, [True, False, True]), np.take(x, i > 0), x[0, :1].take(i * 0)",
        "return np.isclose(i.astype(np.uint8), 4, atol=3), np.isclose(i.astype(np.uint8), [4], atol=3)",
        "return np.nanvar(i, ddof=4)",
        pytest.param(
            "return np.exp(z[0] * 0 + (710 + 1.5j)).real",
            marks=pytest.mark.skipif(sys.platform == "win32", reason="NumPy overflows too early there"),
        ),
        "x[n > 1] = np.flip(x[n > 1].copy()); x[x > 99] = x[0, :0]; i[i > 0] = [7, 8]",
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_edges_of_what_numpy_gives(body):
    function = function_of(body)
    function(*map(np.copy, ARGUMENTS.values()))

    agree(function, *ARGUMENTS.values(), tolerance=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: (x.cumsum(1), x.cumsum(0), x.cumsum()),
        lambda x, ids: (np.bincount(ids), np.bincount(ids, x[:, 0])),
        lambda x, ids: np.add.at(x, ids, x[::-1] * 2),
    ],
)
def test_programs_share_rows_columns_and_blocks_and_round_as_numpy_does(target, function):
    random = np.random.default_rng(0)
    with expressions.tiles_for(1):
        agree(function, random.random((21, 6), np.float32), random.integers(0, 3, 21))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.T @ x * 2, x @ x.T),
        lambda x: (x @ x[::-1].T, x.T @ x + x[0]),  # These only look symmetric.
        lambda x: (x[:3] @ x.T, x[:, :3] @ x[:3], x[:, 0] @ x, x @ x[0]),
    ],
)
def test_symmetric_thin_and_shallow_products(function):
    with expressions.tiles_for(1):
        agree(function, np.arange(37.0 * 41).reshape(37, 41) % 11)


def test_arrays_that_numpy_makes_in_a_pure_function_do_not_stop_a_replay():
    def ripple(x):
        rows, columns = np.mgrid[: x.shape[0], : x.shape[1]]
        return x * np.exp(1j * rows * columns)

    agree(ripple, x := np.ones((3, 4)), tolerance=1e-12)
    (traced := hipsr.trace(ripple))(x)
    assert traced._replays


def test_writes_to_a_diagonal_and_to_the_parts_of_complex_numbers(target):
    def write(z, x):
        z.imag *= -1
        z.real = x
        np.fill_diagonal(x, 7)
        np.fill_diagonal(x[::-1], x[0, :2].copy())

    agree(write, np.arange(12).reshape(3, 4) * (1 + 2j), np.arange(12.0).reshape(3, 4))
    agree(lambda x: np.fill_diagonal(x, [1, 2], wrap=True), np.zeros((9, 3)))


def clear_through(x, mask):
    x[mask] = False


SQUARE = np.arange(16).reshape(4, 4)


@pytest.mark.parametrize(
    ("write", "array", "view"),
    [
        (lambda x, y: np.fill_diagonal(x, y), SQUARE, lambda x: x[::-1, 0]),
        (clear_through, SQUARE % 3 > 0, lambda x: x.T),
        (lambda x, y: np.take(x * 2, y, out=x[0], mode="clip"), SQUARE, lambda x: x[0, ::-1]),
        (lambda x, y: np.argmax(y, 1, out=x[2]), SQUARE, lambda x: x[:]),
        (lambda x, y: np.concatenate([x[2:], y], out=x), SQUARE, lambda x: x[:2]),
        (lambda x, y: np.stack([x[1], y], out=x[:2]), SQUARE, lambda x: x[0]),
    ],
)
def test_what_numpy_reads_as_it_writes_may_not_overlap_by_any_name(write, array, view):
    agree(write, array, view(array).copy())
    outside = view(x := array.copy())
    (traced := hipsr.trace(write))(array.copy(), outside.copy())
    for call in (
        lambda: hipsr.trace(lambda x: write(x, view(x)))(x),
        lambda: hipsr.trace(lambda x: write(x, outside))(x),
        lambda: traced(x, outside),
    ):
        with pytest.raises(hipsr.CompileError, match="overlaps what is written"):
            call()
    np.testing.assert_array_equal(x, array)


def test_only_out_need_be_traced():
    agree(lambda x: np.sum(SQUARE, 0, out=x), np.zeros(4, int))


def test_views_of_one_array_are_fine_where_the_order_cannot_matter():
    def write(x, flags):
        np.fill_diagonal(x[:3], x[3])
        np.concatenate([x[1:], x[3:] * 2], out=x)
        np.take(x[1] * 3, x[0], out=x[0], mode="clip")
        for i in range(1, 12):
            flags[i][flags[i - 1]] = False
        flags[0][flags[0]] = False

    agree(write, SQUARE, np.arange(60).reshape(12, 5) % 4 > 0)


def test_empty_arrays_are_joined_and_made_complex(target):
    agree(lambda x: (x[:0] * 1j, np.concatenate([x[:0], x[:0] * 2], 1)), np.ones((3, 2)))
