"""Tells PyTorch which tensors a kernel writes.

PyTorch finds that out by walking Triton's IR from each store back to a parameter. So it is given a function
in that IR, of which it sees only the methods here: a load of each tensor, and a store to each out.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hipsr_dsl.core.signature import ArgumentSpec, ConstantSpec, TupleSpec
from hipsr_dsl.jit.addresses import parameters_written
from hipsr_dsl.jit.compiled import CompiledKernel
from hipsr_dsl.language.blocks import DescriptorArgument


@dataclasses.dataclass
class _Node:
    """A value, a region, or a block with its arguments."""

    arguments: Sequence[_Node] = ()
    region: _Node | None = None

    def id(self) -> int:
        return id(self)

    def get_parent(self) -> _Node | None:
        return self.region

    def get_num_arguments(self) -> int:
        return len(self.arguments)

    def get_argument(self, position: int) -> _Node:
        return self.arguments[position]


@dataclasses.dataclass
class _Operation:
    name: str
    block: _Node | None
    operands: Sequence[_Node] = ()
    regions: Sequence[_Node] = ()
    attributes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def get_name(self) -> str:
        return self.name

    def get_block(self) -> _Node | None:
        return self.block

    def get_num_operands(self) -> int:
        return len(self.operands)

    def get_operand(self, position: int) -> _Node:
        return self.operands[position]

    def get_num_results(self) -> int:
        return 0

    def get_num_regions(self) -> int:
        return len(self.regions)

    def get_region(self, position: int) -> _Node:
        return self.regions[position]

    def get_str_attr(self, name: str) -> str:
        return self.attributes[name]


class Module:
    def __init__(self, variants: Sequence[CompiledKernel], specs: Mapping[str, ArgumentSpec]) -> None:
        """Any of `variants` may be the one that runs."""
        outs = parameters_written(variants)
        parameters: list[_Node] = []
        region = _Node()
        body = _Node(parameters, region)
        self._operations = []
        for name, spec in specs.items():
            if isinstance(spec, ConstantSpec):
                continue
            parameters += [value := _Node(), *(_Node() for _ in range(_further_parameters(spec)))]
            # An out is loaded too: the kernel need not write all of it.
            kinds = ["tt.load", "tt.store"] if outs is None or name in outs else ["tt.load"]
            self._operations += [_Operation(kind, body, [value]) for kind in kinds]
        self._operations.append(_Operation("tt.return", body))
        self._operations.append(_Operation("tt.func", None, (), [region], {"sym_name": variants[0].name}))

    def verify(self) -> bool:
        """The kernel has compiled."""
        return True

    def walk(self, visit: Callable[[_Operation], None]) -> None:
        for operation in self._operations:
            visit(operation)


def _further_parameters(spec: ArgumentSpec) -> int:
    """A descriptor is followed by its sizes and its strides. PyTorch counts any other tuple as one."""
    if isinstance(spec, TupleSpec) and spec.fields == DescriptorArgument._fields:
        return sum(len(each.items) for each in spec.items if isinstance(each, TupleSpec))
    return 0
