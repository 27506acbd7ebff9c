"""Runs a helper on whole arrays as tiles, so that one compilation checks many results."""

import numpy as np

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def whole(pointer, shape: tl.constexpr):
    if shape == ():
        return pointer
    size: tl.constexpr = tl.zeros(shape, tl.int8).numel
    return pointer + tl.arange(0, size).reshape(shape)


@hipsr.kernel
def apply(function: tl.constexpr, ins, outs, in_shapes: tl.constexpr, out_shapes: tl.constexpr):
    results = function(*[tl.load(whole(ins[i], in_shapes[i])) for i in range(len(ins))])
    tl.static_assert(len(results) == len(outs))
    for i in tl.static_range(len(outs)):
        result = results[i]
        tl.static_assert(result.dtype == outs[i].dtype.element_ty, f"result {i} is {result}")
        tl.static_assert(result.shape == out_shapes[i], f"result {i} is {result}")
        tl.store(whole(outs[i], out_shapes[i]), result)


def check(function, inputs, expected, tolerance=0.0):
    """`function(*inputs)` gives the dtypes, shapes and values of `expected`."""
    inputs, expected = ([np.array(each, order="C") for each in arrays] for arrays in (inputs, expected))
    outs = [np.where(each == 1, 0, 1).astype(each.dtype) for each in expected]  # No missed store can pass.
    shapes = (tuple(each.shape for each in arrays) for arrays in (inputs, outs))
    apply[(1,)](function, tuple(inputs), tuple(outs), *shapes)
    for index, (out, want) in enumerate(zip(outs, expected, strict=True)):
        if want.dtype.kind in "biu":
            np.testing.assert_array_equal(out, want, f"result {index}")
        else:
            np.testing.assert_allclose(
                out.astype(float), want.astype(float), tolerance, tolerance, err_msg=f"result {index}"
            )


def i32(values):
    return np.array(values, np.int32)


def f32(values):
    return np.array(values, np.float32)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def integers(*shape, low=-50, high=50, dtype=np.int32, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)
