"""The error function and its relatives."""

import hipsr_dsl.language as tl
from hipsr_dsl.language.elementary.exponentials import reduce_by_one
from hipsr_dsl.language.elementary.floats import FORMATS, at_most, from_exponent, polynomial
from hipsr_dsl.language.elementary.primitives import copysign
from hipsr_dsl.language.elementary.tables import ERF_FAR, ERF_NEAR, EXP2
from hipsr_dsl.source import DeviceFunction


@DeviceFunction
def erf(x):
    near = tl.fma(x, polynomial(x * x, ERF_NEAR), x)
    beyond = tl.abs(x) - 0.875
    r, exponent = reduce_by_one(polynomial(at_most(beyond, 5.125), ERF_FAR), FORMATS[x.dtype].bias)
    far = tl.fma(tl.fma(polynomial(r, EXP2, -1), r, -1.0), from_exponent(exponent, x.dtype), 1.0)
    return tl.where(beyond < 0, near, copysign(far, x))
