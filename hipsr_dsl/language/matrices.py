"""Matrix products."""

from __future__ import annotations

from typing import Any

from hipsr_dsl.ir_builder import casts
from hipsr_dsl.ir_builder.dot import dot as build_dot
from hipsr_dsl.ir_builder.values import tensor, to_numeric
from hipsr_dsl.language.registry import builtin


@builtin
def dot(
    input: Any,
    other: Any,
    acc: Any = None,
    input_precision: str | None = None,
    allow_tf32: bool | None = None,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = None,
) -> tensor:
    """`acc + input @ other`, with leading axes as a batch. float32 operands keep all their bits."""
    start = None if acc is None else to_numeric(acc)
    return build_dot(to_numeric(input), to_numeric(other), start, out_dtype and casts.to_dtype(out_dtype))
