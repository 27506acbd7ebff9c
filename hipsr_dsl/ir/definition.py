"""How an op is declared, and what follows from its declaration: a builder, accessors and first checks."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.diagnostics import op_error
from hipsr_dsl.ir.types import Constraint

SEGMENT_SIZES = "operandSegmentSizes"

Rule = Callable[["mlir.ir.Operation"], None]


class Group(NamedTuple):
    """A named run of operands or results."""

    name: str
    constraint: Constraint
    arity: Literal["one", "optional", "many"] = "one"
    is_destination: bool = False


class Trait:
    """A rule that several ops share. Each method raises `InvalidIR` at its own stage of verification."""

    def check_structure(self, op: mlir.ir.Operation) -> None:
        """Runs before attributes and types are known to be right."""

    def check(self, op: mlir.ir.Operation) -> None:
        """Runs just before the op's own rule."""

    def check_last(self, op: mlir.ir.Operation) -> None:
        """Runs once the ops nested in `op` have passed."""


@dataclass(frozen=True, eq=False)
class OpDefinition:
    name: str
    operands: tuple[Group, ...] = ()
    results: Group | None = None
    attributes: Mapping[str, Constraint] = field(default_factory=dict)
    optional_attributes: Mapping[str, Constraint] = field(default_factory=dict)
    regions: int = 0
    traits: tuple[Trait, ...] = ()
    rule: Rule | None = None
    syntax: str = ""  # See `syntax/format.py`. An op without any has only the generic form.

    @property
    def is_segmented(self) -> bool:
        return sum(group.arity != "one" for group in self.operands) > 1

    @property
    def properties(self) -> set[str]:
        """The attributes that generic form prints in `<{...}>`."""
        return {*self.attributes, *self.optional_attributes, *[SEGMENT_SIZES] * self.is_segmented}

    def has(self, kind: type[Trait]) -> bool:
        return any(isinstance(trait, kind) for trait in self.traits)

    def build(
        self, *operands: Any, results: Sequence[mlir.ir.Type] = (), **attributes: Any
    ) -> mlir.ir.Operation:
        """Create the op at the insertion point, from a value, a list or `None` for each operand group.

        A plain integer stands for an `i64` attribute. A region starts with no block.
        """
        ir = mlir.ir
        groups = [
            list(given) if group.arity == "many" else [] if given is None else [given]
            for group, given in zip(self.operands, operands, strict=True)
        ]
        for name, value in attributes.items():
            if isinstance(value, int):
                attributes[name] = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
        if self.is_segmented:
            attributes[SEGMENT_SIZES] = ir.DenseI32ArrayAttr.get([len(values) for values in groups])
        flat = [value for values in groups for value in values]
        return ir.Operation.create(self.name, list(results), flat, attributes, regions=self.regions).operation

    def spans(self, total: int, segment_sizes: Sequence[int] = ()) -> dict[str, range]:
        """The positions of each group among `total` operands."""
        rest = total - sum(group.arity == "one" for group in self.operands)
        sizes = segment_sizes or [1 if group.arity == "one" else rest for group in self.operands]
        spans, start = {}, 0
        for group, size in zip(self.operands, sizes, strict=True):
            spans[group.name] = range(start, start + size)
            start += size
        return spans

    def positions(self, op: mlir.ir.Operation) -> dict[str, range]:
        return self.spans(len(op.operands), list(op.attributes[SEGMENT_SIZES]) if self.is_segmented else ())

    def group(self, op: mlir.ir.Operation, name: str) -> list[mlir.ir.Value]:
        return [op.operands[position] for position in self.positions(op)[name]]

    def destinations(self, op: mlir.ir.Operation) -> range:
        """The positions of the operands that the op writes."""
        name = next((group.name for group in self.operands if group.is_destination), None)
        return self.positions(op)[name] if name else range(0)

    def check(self, op: mlir.ir.Operation) -> None:
        """Everything that can be checked without looking at nested ops."""
        self.check_counts(op)
        for trait in self.traits:
            trait.check_structure(op)
        self._check_attributes(op)
        self._check_types(op)
        for trait in self.traits:
            trait.check(op)
        if self.rule:
            self.rule(op)

    def check_counts(self, op: mlir.ir.Operation) -> None:
        if len(op.regions) != self.regions:
            count = {0: "zero regions", 1: "one region"}.get(self.regions, f"{self.regions} regions")
            raise op_error(op, f"requires {count}")
        if self.results is None and len(op.results):
            raise op_error(op, "requires zero results")
        if self.results and self.results.arity == "one" and len(op.results) != 1:
            raise op_error(op, "requires one result")
        if len(op.successors):
            raise op_error(op, "requires 0 successors but found " + str(len(op.successors)))
        found, fixed = len(op.operands), sum(group.arity == "one" for group in self.operands)
        if fixed == len(self.operands) and found != fixed:
            wanted = f"expected {fixed} operands, but found {found}" if fixed else "requires zero operands"
            raise op_error(op, wanted)
        if found < fixed:
            raise op_error(op, f"expected {fixed} or more operands, but found {found}")
        if self.is_segmented:
            self._check_segments(op)

    def _check_segments(self, op: mlir.ir.Operation) -> None:
        attribute = op.attributes.get(SEGMENT_SIZES)
        count = len(self.operands)
        if attribute is not None and not (
            isinstance(attribute, mlir.ir.DenseI32ArrayAttr) and len(attribute) == count
        ):
            raise op_error(op, f"requires '{SEGMENT_SIZES}' to be a dense i32 array of {count} elements")
        sizes = [0] * count if attribute is None else list(attribute)
        if min(sizes) < 0:
            raise op_error(op, f"'{SEGMENT_SIZES}' attribute cannot have negative elements")
        if sum(sizes) != len(op.operands):
            raise op_error(
                op,
                f"operand count ({len(op.operands)}) does not match with the total size ({sum(sizes)}) "
                f"specified in attribute '{SEGMENT_SIZES}'",
            )

    def _check_attributes(self, op: mlir.ir.Operation) -> None:
        for name in self.attributes:
            if name not in op.attributes:
                raise op_error(op, f"requires attribute '{name}'")
        for name, constraint in {**self.attributes, **self.optional_attributes}.items():
            if name in op.attributes and not constraint.accepts(op.attributes[name]):
                raise op_error(
                    op, f"attribute '{name}' failed to satisfy constraint: {constraint.description}"
                )

    def _check_types(self, op: mlir.ir.Operation) -> None:
        for group, span in zip(self.operands, self.positions(op).values(), strict=True):
            if group.arity != "many" and not (group.arity == "one") <= len(span) <= 1:
                allowed = "1" if group.arity == "one" else "0 or 1"
                raise op_error(
                    op,
                    f"operand group starting at #{span.start} requires {allowed} element, "
                    f"but found {len(span)}",
                )
            for position in span:
                _check_type(op, f"operand #{position}", group, op.operands[position].type)
        if self.results:
            for position, result in enumerate(op.results):
                _check_type(op, f"result #{position}", self.results, result.type)


def _check_type(op: mlir.ir.Operation, subject: str, group: Group, type: mlir.ir.Type) -> None:
    if not group.constraint.accepts(type):
        description = "variadic of " * (group.arity == "many") + group.constraint.description
        raise op_error(op, f"{subject} must be {description}, but got '{type}'")
