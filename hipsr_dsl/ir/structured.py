"""A view of `linalg`'s structured ops."""

from __future__ import annotations

import functools

from hipsr_dsl.ir import mlir

# For each axis of an operand, the loop that indexes it; `None` for anything else, such as the constant 0.
LoopMap = tuple[int | None, ...]


def is_structured(op: mlir.ir.Operation) -> bool:
    return op.name.startswith("linalg.") and len(op.regions) == 1


class Structured:
    def __init__(self, op: mlir.ir.Operation) -> None:
        self.op = op
        sizes = op.attributes.get("operandSegmentSizes")
        # `linalg.reduce` has as many inits as inputs; `map`, `transpose` and `broadcast` have one.
        inits = sizes[1] if sizes is not None else len(op.operands) // 2 if op.name == "linalg.reduce" else 1
        operands = list(op.operands)
        self.first_init = len(operands) - inits
        self.inputs, self.inits = operands[: self.first_init], operands[self.first_init :]

    @functools.cached_property
    def maps(self) -> list[LoopMap]:
        """For the inputs, then the inits. A named op that does not spell out its maps tells us nothing."""
        ir = mlir.ir
        if "indexing_maps" not in self.op.attributes:
            ranks = [getattr(operand.type, "rank", 0) for operand in self.op.operands]
            is_elementwise = self.op.name in ("linalg.copy", "linalg.map", "linalg.fill")
            return [tuple(range(rank)) if is_elementwise else (None,) * rank for rank in ranks]
        return [
            tuple(
                result.position if isinstance(result, ir.AffineDimExpr) else None
                for result in entry.value.results
            )
            for entry in self.op.attributes["indexing_maps"]
        ]

    @property
    def reduction_loops(self) -> list[int]:
        return [
            loop for loop, kind in enumerate(self.op.attributes["iterator_types"]) if "reduction" in str(kind)
        ]
