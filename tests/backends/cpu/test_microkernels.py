"""The micro-kernels of dot-product instructions. Where this CPU lacks one, a model of it stands in."""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.backends.cpu.dot import lowering
from hipsr_dsl.backends.cpu.dot.microkernels import MICROKERNELS
from hipsr_dsl.backends.cpu.emit.instructions import FALLBACKS, INSTRUCTIONS
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.core.targets import TARGETS, CpuTarget, host_cpu

BF16 = ml_dtypes.bfloat16
PROCESSORS = {
    name: CpuTarget(name, "x86_64", TARGETS[baseline].features.union(more), vendor, TARGETS[baseline].system)
    for name, vendor, baseline, more in [
        ("alderlake", "GenuineIntel", "x86-64-v3", ["avx_vnni"]),
        ("cascadelake", "GenuineIntel", "x86-64-v4", ["avx512_vnni"]),
        ("cooperlake", "GenuineIntel", "x86-64-v4", ["avx512_vnni", "avx512_bf16"]),
        ("znver4", "AuthenticAMD", "x86-64-v4", ["avx512_vnni", "avx512_bf16"]),
    ]
}


def model_of_bytes(kernel, code, left, right, sums):
    def byte(words, kind, number):
        top = code.binary("shl", words, 24 - 8 * number)
        return code.binary("ashr" if kind == "i8" else "lshr", top, 24)

    products = (code.mul(byte(left, kernel.left, n), byte(right, kernel.right, n)) for n in range(4))
    return functools.reduce(code.add, products, sums)


def model_of_bfloats(kernel, code, left, right, sums):
    def flushed(bits):
        is_tiny = code.compare("eq", code.binary("and", bits, 0x7F800000), 0)
        return code.bitcast(code.select(is_tiny, code.binary("and", bits, 1 << 31), bits), sums.type)

    for shift in (0, 16):
        halves = (
            flushed(code.binary("and", code.binary("shl", x, shift), 0xFFFF0000)) for x in (left, right)
        )
        sums = code.intrinsic("fma", *halves, sums)
        sums = flushed(code.bitcast(sums, llvm.vector_of("i32", sums.lanes)))
    return sums


@pytest.fixture
def vector_width():
    """Each feature has a width of its own."""


@pytest.fixture
def feature(request, monkeypatch, cache_directory):
    """Leaves only this feature's micro-kernels. A model stands in for an instruction that is missing."""
    anywhere = {"feature": "", "vector_bytes": 0, "vendor": ""}
    kernels = [each._replace(**anywhere) for each in MICROKERNELS if each.feature == request.param]
    monkeypatch.setattr(lowering, "MICROKERNELS", kernels)
    if request.param in {"avx2", "avx_vnni"} - host_cpu().features:  # AVX-VNNI's model would be AVX-512's.
        pytest.skip(f"this CPU has no {request.param}")
    if request.param not in host_cpu().features:
        for each in kernels:
            model = model_of_bfloats if each.name in FALLBACKS else model_of_bytes
            monkeypatch.setitem(INSTRUCTIONS, each.name, functools.partial(model, each))
    elif request.param == "avx_vnni":  # This CPU may have AVX-512's form as well.
        monkeypatch.setitem(TARGETS, "alderlake", PROCESSORS["alderlake"])
        monkeypatch.setenv("HIPSR_TARGET", "alderlake")


def product(a, b, c, M, N, K, strides, TILE: tl.constexpr):
    m = tl.program_id(0) * TILE[0] + tl.arange(0, TILE[0])[:, None]
    n = tl.program_id(1) * TILE[1] + tl.arange(0, TILE[1])[None, :]
    k, total = tl.arange(0, TILE[2]), tl.full(TILE[:2], 0, c.dtype.element_ty)
    for start in range(0, K, TILE[2]):
        across, down = start + k[None, :], start + k[:, None]
        left = tl.load(a + m * strides[0] + across * strides[1], mask=(m < M) & (across < K), other=0)
        right = tl.load(b + down * strides[2] + n * strides[3], mask=(n < N) & (down < K), other=0)
        if left.dtype != right.dtype:
            left, right = left.to(tl.int16), right.to(tl.int16)
        total = tl.dot(left, right, total)
    tl.store(c + m * N + n, total, mask=(m < M) & (n < N))


def arguments(a, b, tile):
    c = np.full((len(a), b.shape[1]), 99, np.float32 if a.dtype == BF16 else np.int32)
    return a, b, c, *c.shape, len(b), tuple(stride // a.itemsize for stride in a.strides + b.strides), tile


def multiply(kernel, a, b, tile):
    given = arguments(a, b, tile)
    kernel[hipsr.cdiv(len(a), tile[0]), hipsr.cdiv(b.shape[1], tile[1])](*given)
    return given[2]


def extremes(rng, dtype, shape, order):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    numbers = rng.integers(low, high + 1, shape).astype(dtype, order)
    numbers[0], numbers[1], numbers[:, 0], numbers[:, 1] = low, high, low, high
    return numbers


@pytest.mark.parametrize("feature", ["avx2", "avx_vnni", "avx512_vnni", "asimddp"], indirect=True)
@pytest.mark.parametrize(
    ("left", "right", "orders", "tile"),
    [
        ("int8", "int8", "CF", (32, 128, 64)),
        ("uint8", "int8", "CC", (16, 32, 32)),
        ("int8", "uint8", "FC", (7, 21, 12)),
        ("uint8", "uint8", "FF", (2, 4, 4)),
    ],
)
def test_bytes_of_either_sign_multiply_exactly(feature, rng, left, right, orders, tile):
    a, b = extremes(rng, left, (70, 333), orders[0]), extremes(rng, right, (333, 150), orders[1])
    np.testing.assert_array_equal(multiply(hipsr.kernel(product), a, b, tile), a.astype(np.int32) @ b)


@pytest.mark.parametrize("feature", ["avx_vnni", "avx512_vnni", "asimddp"], indirect=True)
def test_sums_of_bytes_wrap_and_never_saturate(feature):
    a, b = np.full((2, 140_000), -128, np.int8), np.full((140_000, 4), -128, np.int8)
    c = multiply(hipsr.kernel(product), a, b, (2, 4, 140_000))
    np.testing.assert_array_equal(c, np.full((2, 4), 140_000 * 128 * 128 - 2**32))


@pytest.mark.parametrize("dtype", ["int16", "uint16"])
def test_wider_integers_are_not_narrowed(rng, dtype):
    a, b = (extremes(rng, dtype, (16, 16), "C") for _ in range(2))
    np.testing.assert_array_equal(multiply(hipsr.kernel(product), a, b, (16, 16, 16)), a.astype(np.int32) @ b)


@pytest.mark.parametrize("feature", ["avx512_bf16"], indirect=True)
@pytest.mark.parametrize(
    ("orders", "tile"), [("CF", (32, 64, 32)), ("CC", (16, 128, 16)), ("FC", (7, 21, 6))]
)
def test_bfloats_keep_their_subnormals(feature, rng, orders, tile):
    """Each scale gives sums that float32 holds exactly, so any flush shows."""
    kernel = hipsr.kernel(product)

    def check(a, b):
        a, b = a.astype(BF16, orders[0]), b.astype(BF16, orders[1])
        expected = (a.astype(np.float64) @ b.astype(np.float64)).astype(np.float32)
        np.testing.assert_array_equal(multiply(kernel, a, b, tile), expected)

    a, b = rng.integers(-255, 256, (70, 200)), rng.integers(-255, 256, (200, 150))
    for left, right in [(0, 0), (-133, 100), (100, -133), (-70, -70), (-63, -63), (-63, -64), (-126, 0)]:
        check(a * 2.0**left, b * 2.0**right)
    for i, k, j in [(0, 0, 0), (69, 199, 149), *rng.integers(0, [70, 200, 150], (20, 3))]:
        for left, right in [(2.0**-130, 2.0**90), (2.0**90, -(2.0**-130)), (2.0**-64, 2.0**-64)]:
            a, b = np.zeros((70, 200)), np.zeros((200, 150))
            a[i, k], b[k, j] = left, right
            check(a, b)
    for exponent in range(-115, -108):  # Normal products, which cancel to their last bit.
        a, b = np.zeros((70, 200)), np.zeros((200, 150))
        a[3, :2], b[:2, 5] = [129 / 128, -130 / 128], np.array([129 / 128, 1]) * 2.0**exponent
        check(a, b)


@pytest.mark.parametrize("feature", ["avx512_bf16"], indirect=True)
def test_a_subnormal_does_not_change_how_other_rows_round(feature, rng):
    kernel, a, b = hipsr.kernel(product), *(rng.normal(size=(64, 64)).astype(BF16) for _ in range(2))
    before = multiply(kernel, a, b, (64, 64, 64))
    np.testing.assert_allclose(before, a.astype(np.float64) @ b.astype(np.float64), atol=2e-5)
    a[0, 0] = 2.0**-130
    np.testing.assert_array_equal(multiply(kernel, a, b, (64, 64, 64))[1:], before[1:])


@pytest.mark.parametrize("feature", ["avx512_bf16"], indirect=True)
def test_bfloats_pass_infinities_and_nans_on(feature, rng):
    kernel, a, b = hipsr.kernel(product), *(rng.integers(-3, 4, (32, 32)).astype(BF16) for _ in range(2))
    a[1, 2], a[3, 5], b[6, 7], b[9, 8], a[31] = np.inf, np.nan, -np.inf, np.nan, 0
    for tiny in (0, 2.0**-130):  # By the instruction, and then by its fallback.
        a[31, 0] = tiny
        with np.errstate(invalid="ignore"):
            expected = np.einsum("ik,kj", a.astype(np.float64), b.astype(np.float64))
        np.testing.assert_array_equal(multiply(kernel, a, b, (32, 32, 32)), expected)


def batched_product(a, b, c):
    batch, i, k, j = tl.arange(0, 3)[:, None, None], tl.arange(0, 5), tl.arange(0, 8), tl.arange(0, 20)
    left = tl.load(a + batch * 40 + i[None, :, None] * 8 + k[None, None, :])
    right = tl.load(b + batch * 160 + k[None, :, None] * 20 + j[None, None, :])
    c += batch * 100 + i[None, :, None] * 20 + j[None, None, :]
    tl.store(c, tl.dot(left, right, tl.load(c)))


@pytest.mark.parametrize(
    ("feature", "dtype", "wide", "tiny"),
    [("avx512_vnni", np.int8, np.int32, 1), ("avx512_bf16", BF16, np.float32, 2.0**-130)],
    indirect=["feature"],
)
def test_each_matrix_of_a_batch_has_its_own_bias_and_subnormals(feature, rng, dtype, wide, tiny):
    a, b, c = (rng.integers(-128, 128, (3, *shape)) * 1.0 for shape in [(5, 8), (8, 20), (5, 20)])
    a[1], c[1] = a[1] * tiny, c[1] * tiny
    expected, c = a @ b + c, c.astype(wide)
    hipsr.kernel(batched_product)[(1,)](a.astype(dtype), b.astype(dtype), c)
    np.testing.assert_array_equal(c, expected)


# The left operand is the one that is broadcast. In this syntax, vpdpbusd's unsigned factor comes second.
UNSIGNED_LEFT = r"vpbroadcastd\t.*, (%{0}\d+)\n\s*{1}vpdpbusd\t%{0}\d+, \1,"
UNSIGNED_RIGHT = r"vpbroadcastd\t.*, (%zmm\d+)\n\s*vpdpbusd\t\1,"


@pytest.mark.parametrize(
    ("name", "dtype", "pattern"),
    [
        ("alderlake", np.int8, UNSIGNED_LEFT.format("ymm", r"\{vex\}\t")),
        ("cascadelake", np.int8, UNSIGNED_LEFT.format("zmm", "")),
        ("cascadelake", np.uint8, UNSIGNED_RIGHT),
        ("znver4", BF16, r"vdpbf16ps\t%zmm"),
        ("cooperlake", BF16, r"\A(?![\s\S]*vdpbf16ps)"),
    ],
    ids=["avx_vnni", "avx512_vnni", "swapped", "bf16", "no bf16 on Intel"],
)
def test_a_processor_gets_the_instruction_that_suits_it(monkeypatch, name, dtype, pattern):
    monkeypatch.setitem(TARGETS, name, PROCESSORS[name])
    a = np.zeros((64, 64), dtype)
    compiled = hipsr.kernel(product).compile(*arguments(a, a, (16, 64, 32)), target=name)
    assert re.search(pattern, compiled.asm["isa"])


@pytest.mark.parametrize("processor", ["x86-64-v3", "x86-64-v4"])
@pytest.mark.parametrize("tile", [(32, 32, 32), (128, 32, 64), (64, 64, 32)])
def test_a_micro_kernel_spills_nothing(processor, tile):
    a, b, c = np.zeros((3, 128, 128), np.float32)
    compiled = hipsr.kernel(product).compile(a, b, c, 128, 128, 128, (128, 1, 128, 1), tile, target=processor)
    loops = [
        block for block in re.split(r"\n\.LBB|\n\tj", compiled.asm["isa"]) if block.count("vfmadd") >= 32
    ]
    assert loops and not any(re.search(r"mm\d+, -?\d*\(%r[sb]p\)", loop) for loop in loops)
