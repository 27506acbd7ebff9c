"""Instructions that every back end has, and that `tl` does not name."""

from hipsr_dsl.language.registry import math_builtin

copysign = math_builtin("copysign", "copysign", "The magnitude of `x`, with the sign of the second argument.")
rint = math_builtin("rint", "roundeven", "The nearest whole number. Halves go to the even one.")
trunc = math_builtin("trunc", "trunc", "The nearest whole number toward zero.")
