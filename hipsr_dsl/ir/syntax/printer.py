"""Prints a module. MLIR puts each op on lines of its own, so only hipsr's lines are rewritten."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.definition import SEGMENT_SIZES, OpDefinition
from hipsr_dsl.ir.ops import OPS
from hipsr_dsl.ir.syntax import alignment
from hipsr_dsl.ir.syntax.format import Element, elements
from hipsr_dsl.ir.traits import Terminator

_HEAD = re.compile(r'( *)((?:%[^"=]* = )?)"(hipsr\.\w+)"\(([^)]*)\)(.*)')
_PUNCTUATION = re.compile(r'"(?:\\.|[^"\\])*+"|->|[<>]=|[][(){}<>, ]')
_REGION = "\n"  # Stands for the region in the text of an op, which has no other line break.


def print_module(module: mlir.ir.Module, *, locations: bool = False, generic: bool = False) -> str:
    """The text of a valid module, in custom syntax unless `generic`."""
    text = module.operation.get_asm(enable_debug_info=locations, print_generic_op_form=generic)
    lines: list[str | None] = list(alignment.to_attribute(text).rstrip("\n").split("\n"))
    for first, line in enumerate(lines):
        if not (line and '"hipsr.' in line and (head := _HEAD.fullmatch(line))):
            continue
        indent, results, name, operands, tail = head.groups()
        last = first
        if tail == " ({":
            last = next(i for i in range(first + 1, len(lines)) if (lines[i] or "").startswith(indent + "})"))
            tail = str(lines[last]).removeprefix(indent + "})")
        op = _read_op(OPS[name], operands, tail, has_block=last > first + 1)
        if op.is_implicit and not generic:
            lines[first] = None
            continue
        opening, _, closing = (op.generic() if generic else op.custom()).partition(_REGION)
        lines[last] = indent + closing + op.location if closing else None
        lines[first] = indent + results + opening + ("" if closing else op.location)
    return "".join(line + "\n" for line in lines if line is not None)


@dataclass
class _PrintedOp:
    definition: OpDefinition
    operands: list[str]
    operand_types: list[str]
    result_types: list[str]
    signature: str
    attributes: dict[str, str]  # Each name, and its whole entry.
    has_block: bool
    location: str

    @property
    def is_implicit(self) -> bool:
        return self.definition.has(Terminator) and not self.operands and not self.attributes

    def generic(self) -> str:
        inherent = self.definition.properties
        properties = ", ".join(entry for name, entry in self.attributes.items() if name in inherent)
        others = ", ".join(entry for name, entry in self.attributes.items() if name not in inherent)
        parts = [
            f'"{self.definition.name}"({", ".join(self.operands)})',
            properties and f"<{{{properties}}}>",
            "({" + _REGION + "})" if self.definition.regions else "",
            others and f"{{{others}}}",
            f": {self.signature}",
        ]
        return " ".join(filter(None, parts))

    def custom(self) -> str:
        return self.definition.name + self._spell(elements(self.definition.syntax))

    def _spell(self, sequence: Sequence[Element]) -> str:
        return "".join(map(self._spell_element, sequence))

    def _spell_element(self, element: Element) -> str:
        match element.kind:
            case "values":
                return self._group(element.text, self.operands)
            case "types" if element.text == "results":
                return ", ".join(self.result_types)
            case "types":
                return self._group(element.text, self.operand_types)
            case "attributes":
                hidden = SEGMENT_SIZES if self.definition.is_segmented else None
                entries = ", ".join(entry for name, entry in self.attributes.items() if name != hidden)
                return entries and f" {{{entries}}}"
            case "region":
                return "{" + _REGION + "}" if self.has_block else ""
            case "optional":
                anchor = next(inner for inner in element.nested if inner.kind not in ("literal", "space"))
                return self._spell(element.nested) if self._spell_element(anchor) else ""
        return element.text

    def _group(self, name: str, items: list[str]) -> str:
        sizes = self.attributes[SEGMENT_SIZES].partition(":")[2] if self.definition.is_segmented else ""
        span = self.definition.spans(len(items), [int(size) for size in re.findall(r"\d+", sizes)])[name]
        return ", ".join(items[span.start : span.stop])


def _read_op(definition: OpDefinition, operands: str, tail: str, has_block: bool) -> _PrintedOp:
    """`tail` is what follows the operands and the region: `{attributes} : (types) -> types loc(...)`."""
    words = _split(tail, " ")
    entries = _split(words.pop(0)[1:-1], ",") if words[0] != ":" else []
    _, inputs, _, outputs, *location = words
    return _PrintedOp(
        definition,
        _split(operands, ","),
        _split(inputs[1:-1], ","),
        _split(outputs[1:-1], ",") if outputs[0] == "(" else [outputs],
        f"{inputs} -> {outputs}",
        {entry.partition(" = ")[0]: entry for entry in entries},
        has_block,
        "".join(f" {word}" for word in location),
    )


def _split(text: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets and strings."""
    parts, depth, start = [], 0, 0
    for match in _PUNCTUATION.finditer(text):
        token = match.group()
        depth += (token in ("(", "[", "{", "<")) - (token in (")", "]", "}", ">"))
        if token == separator and not depth:
            parts.append(text[start : match.start()])
            start = match.end()
    return [part.strip() for part in [*parts, text[start:]] if part.strip()]
