"""A view of `linalg`'s structured ops."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.editing import create, new_block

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


def build_generic(
    inputs: Sequence[mlir.ir.Value],
    inits: Sequence[mlir.ir.Value],
    input_maps: Sequence[LoopMap],
    reduces: bool,
) -> tuple[mlir.ir.Operation, mlir.ir.Block]:
    """A `linalg.generic` and its empty block. It loops over each axis of its inits, then reduces."""
    rank, parse = inits[0].type.rank, mlir.ir.Attribute.parse
    loops = ", ".join(f"d{loop}" for loop in range(rank + reduces))
    maps = [
        f"affine_map<({loops}) -> ({', '.join('0' if loop is None else f'd{loop}' for loop in each)})>"
        for each in [*input_maps, *[tuple(range(rank))] * len(inits)]
    ]
    kinds = [f"#linalg.iterator_type<{kind}>" for kind in ["parallel"] * rank + ["reduction"] * reduces]
    op = create(
        "linalg.generic",
        [*inputs, *inits],
        [init.type for init in inits],
        regions=1,
        indexing_maps=parse(f"[{', '.join(maps)}]"),
        iterator_types=parse(f"[{', '.join(kinds)}]"),
        operandSegmentSizes=mlir.ir.DenseI32ArrayAttr.get([len(inputs), len(inits)]),
    )
    return op, new_block(op, [operand.type.element_type for operand in op.operands])
