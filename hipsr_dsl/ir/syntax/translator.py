"""Rewrites each hipsr op of a text, in either form, as an op that MLIR can read without knowing it."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import TypeVar

from hipsr_dsl.ir.definition import SEGMENT_SIZES, OpDefinition
from hipsr_dsl.ir.ops import OPS
from hipsr_dsl.ir.syntax.format import Element, elements
from hipsr_dsl.ir.syntax.scanner import Scanner
from hipsr_dsl.ir.syntax.source import Piece, Source, Translation

# Marks an op whose region may lack its terminator: only MLIR knows whether the last op there is one.
CUSTOM_REGION = "hipsr.custom_region"

_VALUE = re.compile(r"%(?:\d+|[A-Za-z$._-][\w$.-]*)(?:#\d+)?")
_COMMENT = re.compile(r"//.*")

Item = TypeVar("Item")


def translate(source: Source) -> Translation:
    def read_op(token: str) -> list[Piece] | None:
        start = scanner.position - len(token)
        if token[0] == '"':
            return _read_generic(scanner, Piece(token, start)) if scanner.sees("(") else None
        if scanner.sees("=", ","):  # The name of an attribute.
            return None
        if token in OPS:
            return _CustomOp(scanner, OPS[token], start).read()
        if scanner.sees("}"):
            return None
        raise source.error(start, f"custom op '{token}' is unknown")

    scanner = Scanner(source, read_op)
    return Translation(source, scanner.until())


def _read_generic(scanner: Scanner, name: Piece) -> list[Piece]:
    """Properties join the other attributes, as those of an unregistered op are out of Python's reach."""
    pieces = [name, *scanner.bracketed("(")]
    if scanner.sees("["):
        pieces += scanner.bracketed("[")
    if not scanner.accept("<"):
        return pieces
    properties = _entries(scanner)
    scanner.expect(">")
    if scanner.sees("("):
        pieces += scanner.bracketed("(")
    others = _entries(scanner) if scanner.sees("{") else []
    return pieces + _joined(" {", [properties, others], "}", name.origin)


def _entries(scanner: Scanner) -> list[Piece]:
    """What a dictionary holds, without its braces."""
    inside = scanner.bracketed("{")[1:-1]
    return inside if any(_COMMENT.sub("", piece.text).strip() for piece in inside) else []


def _joined(opening: str, items: Sequence[list[Piece]], closing: str, origin: int) -> list[Piece]:
    pieces = [piece for item in items if item for piece in (Piece(", ", item[0].origin), *item)]
    return [Piece(opening, origin), *pieces[1:], Piece(closing, origin)]


class _CustomOp:
    def __init__(self, scanner: Scanner, definition: OpDefinition, start: int) -> None:
        self.scanner = scanner
        self.definition = definition
        self.start = start
        self.groups = {group.name: group for group in (*definition.operands, definition.results) if group}
        self.values: dict[str, list[Piece]] = {name: [] for name in self.groups}
        self.types: dict[str, list[list[Piece]]] = {}
        self.attributes: list[list[Piece]] = []
        self.region: list[Piece] = []

    def read(self) -> list[Piece]:
        self.read_sequence(elements(self.definition.syntax))
        operands = [self.values[group.name] for group in self.definition.operands]
        operand_types = [type for group in self.definition.operands for type in self.types_of(group.name)]
        if self.definition.is_segmented:
            sizes = ", ".join(str(len(values)) for values in operands)
            self.attributes.append([Piece(f"{SEGMENT_SIZES} = array<i32: {sizes}>", self.start)])
        values = [[value] for group in operands for value in group]
        pieces = _joined(f'"{self.definition.name}"(', values, ")", self.start)
        if self.definition.regions:
            pieces += _joined(" (", [self.region or [Piece("{}", self.start)]], ")", self.start)
        return [
            *pieces,
            *_joined(" {", self.attributes, "}", self.start),
            *_joined(" : (", operand_types, ")", self.start),
            *_joined(" -> (", self.types.get("results", []), ") ", self.start),
        ]

    def types_of(self, name: str) -> list[list[Piece]]:
        values, implied = self.values[name], self.groups[name].constraint.implied
        types = self.types.get(name, [[Piece(implied, value.origin)] for value in values if implied])
        if len(types) != len(values):
            raise self.scanner.source.error(
                values[0].origin if values else self.start,
                f"custom op '{self.definition.name}' number of operands and types do not match: "
                f"got {len(values)} operands and {len(types)} types",
            )
        return types

    def read_sequence(self, sequence: Sequence[Element]) -> None:
        scanner = self.scanner
        for element in sequence:
            match element.kind:
                case "literal":
                    scanner.expect(element.text)
                case "values" if scanner.sees("%") or self.groups[element.text].arity != "many":
                    self.values[element.text] = self.read_list(element.text, self.read_value)
                case "types":
                    self.types[element.text] = self.read_list(element.text, scanner.type)
                case "attributes" if scanner.sees("{") and not scanner.sees("{-#"):
                    self.attributes.append(_entries(scanner))
                case "region":
                    self.region = scanner.bracketed("{")
                    self.attributes.append([Piece(CUSTOM_REGION, self.start)])
                case "optional":
                    first, *rest = (inner for inner in element.nested if inner.kind != "space")
                    if first.kind == "values" and scanner.sees("%"):
                        self.read_sequence(element.nested)
                    elif first.kind == "literal" and scanner.accept(first.text):
                        self.read_sequence(rest)

    def read_list(self, name: str, read_item: Callable[[], Item]) -> list[Item]:
        items = [read_item()]
        while self.groups[name].arity == "many" and self.scanner.accept(","):
            items.append(read_item())
        return items

    def read_value(self) -> Piece:
        if not (value := self.scanner.match(_VALUE)):
            raise self.scanner.expected("SSA operand")
        return value
