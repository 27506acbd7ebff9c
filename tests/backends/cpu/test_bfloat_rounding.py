"""Rounding to bf16 skips its test for NaN only where no NaN could round to something else."""

import ml_dtypes
import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

EVERY_BFLOAT = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
LONG_NANS = np.resize(np.array([0x7FFFFFFF, 0xFFFFFFFF, 0x7F800001, 0x7FFF8000], np.uint32), 1 << 16)


@hipsr.kernel
def multiply(x, y, out):
    i = tl.program_id(0) * 256 + tl.arange(0, 256)
    tl.store(out + i, -(tl.load(x + i).to(tl.float32) * tl.load(y + i).to(tl.float32)))


@pytest.mark.parametrize(
    "y",
    [
        np.roll(EVERY_BFLOAT, 12345),
        EVERY_BFLOAT[::-1].copy(),
        np.arange(1 << 16, dtype=np.int32) % 7 - 3,
        np.arange(1 << 16, dtype=np.uint16).view(np.float16),
        LONG_NANS.view(np.float32),
    ],
    ids=["bf16", "bf16 reversed", "int32", "f16", "f32"],
)
def test_every_bfloat_times_another_type(y):
    out = np.zeros_like(EVERY_BFLOAT)
    multiply[(256,)](EVERY_BFLOAT, y, out)
    with np.errstate(all="ignore"):
        expected = (-(EVERY_BFLOAT.astype(np.float32) * y.astype(np.float32))).astype(out.dtype)
    np.testing.assert_array_equal(out.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("lower_half", [0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
def test_every_tie_and_its_neighbours(lower_half):
    x = (np.arange(1 << 16, dtype=np.uint32) << 16 | lower_half).view(np.float32)
    multiply[(256,)](x, np.full_like(x, -1), out := np.zeros_like(EVERY_BFLOAT))
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out.astype(np.float32), x.astype(out.dtype).astype(np.float32))
