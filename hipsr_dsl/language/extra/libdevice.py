"""The functions of CUDA's libdevice and AMD's OCML, on every target. `docs/math.md` gives their errors."""

# ruff: noqa: F401
from hipsr_dsl.language.elementary.primitives import copysign, rint, trunc
from hipsr_dsl.language.elementwise import (
    abs,
    ceil,
    cos,
    erf,
    exp,
    exp2,
    floor,
    fma,
    log,
    log2,
    rsqrt,
    sin,
    sqrt,
)
from hipsr_dsl.language.registry import math_builtin

acos = math_builtin("acos", "acos", "The angle whose cosine is `x`.")
acosh = math_builtin("acosh", "acosh", "The inverse hyperbolic cosine.")
asin = math_builtin("asin", "asin", "The angle whose sine is `x`.")
asinh = math_builtin("asinh", "asinh", "The inverse hyperbolic sine.")
atan = math_builtin("atan", "atan", "The angle whose tangent is `x`.")
atan2 = math_builtin(
    "atan2", "atan2", "The angle of the point whose y is the first argument, and x the second."
)
atanh = math_builtin("atanh", "atanh", "The inverse hyperbolic tangent.")
cbrt = math_builtin("cbrt", "cbrt", "The cube root.")
cosh = math_builtin("cosh", "cosh", "The hyperbolic cosine.")
expm1 = math_builtin("expm1", "expm1", "`exp(x) - 1`, accurate near 0.")
log10 = math_builtin("log10", "log10", "The logarithm to base 10.")
log1p = math_builtin("log1p", "log1p", "`log(1 + x)`, accurate near 0.")
pow = math_builtin("pow", "powf", "`x` to the power of the second argument.")
round = math_builtin("round", "round", "The nearest whole number. Halves go away from zero.")
sinh = math_builtin("sinh", "sinh", "The hyperbolic sine.")
tan = math_builtin("tan", "tan", "The tangent.")
tanh = math_builtin("tanh", "tanh", "The hyperbolic tangent.")
