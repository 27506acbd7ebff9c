"""Instructions that every back end has, and that `tl` does not name."""

from hipsr_dsl.ir_builder.arithmetic import math_op
from hipsr_dsl.ir_builder.values import emit, tensor
from hipsr_dsl.language.registry import builtin, math_builtin

copysign = math_builtin("copysign", "copysign", "The magnitude of `x`, with the sign of the second argument.")
rint = math_builtin("rint", "roundeven", "The nearest whole number. Halves go to the even one.")
trunc = math_builtin("trunc", "trunc", "The nearest whole number toward zero.")
leading_zeros = builtin(lambda x: math_op("ctlz", x))
trailing_zeros = builtin(lambda x: math_op("cttz", x))
set_bits = builtin(lambda x: math_op("ctpop", x))


@builtin
def where_rarely(condition: tensor, rare: tensor, usual: tensor) -> tensor:
    """`tl.where`, for which the CPU computes `rare` only when a lane needs it."""
    return emit("arith.select", [condition, rare, usual], usual.dtype, usual.shape, rare=True)
