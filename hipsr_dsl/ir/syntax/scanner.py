"""Moves through MLIR text, knowing only its strings, comments and brackets, and hipsr's own spellings."""

from __future__ import annotations

import re
from collections.abc import Callable

from hipsr_dsl.ir import types
from hipsr_dsl.ir.diagnostics import InvalidIR
from hipsr_dsl.ir.syntax.source import Piece, Source

MAX_NESTING = 128  # Deeper text would overflow Python's stack, or MLIR's.

_SPACE = re.compile(r"(?:\s+|//.*)*+")
_LANDMARK = re.compile(
    r'//.*|"(?:\\.|[^"\\\n])*+"|->|[][(){}<>]|[!#]hipsr(?=[.<])'
    r"|(?<![\w$.@%^#!-])(?:hipsr\.[\w$.]*|shape\.from_extents\s*:)"
)
_WORD = re.compile(r"[\w$.]+")
_TYPE_NAME = re.compile(r"!?[A-Za-z_][\w$.]*")
_CLOSERS = {"(": ")", "[": "]", "{": "}", "<": ">"}


class Scanner:
    """`read_op` is called at anything that may be a hipsr op. It returns its translation, or `None`."""

    def __init__(self, source: Source, read_op: Callable[[str], list[Piece] | None]) -> None:
        self.source = source
        self.text = source.text
        self.position = 0
        self._read_op = read_op
        self._depth = 0

    def next_position(self) -> int:
        return _SPACE.match(self.text, self.position).end()  # type: ignore[union-attr]

    def sees(self, *starts: str) -> bool:
        return self.text.startswith(starts, self.next_position())

    def match(self, pattern: re.Pattern[str]) -> Piece | None:
        found = pattern.match(self.text, self.next_position())
        if not found:
            return None
        self.position = found.end()
        return Piece(found.group(), found.start(), is_copy=True)

    def accept(self, token: str) -> bool:
        start = self.next_position()
        word = _WORD.match(self.text, start)
        found = word.group() == token if word else self.text.startswith(token, start)
        if found:
            self.position = start + len(token)
        return found

    def expect(self, token: str) -> None:
        if not self.accept(token):
            raise self.expected(f"'{token}'")

    def expected(self, what: str) -> InvalidIR:
        """As MLIR does, point at the end of the last token if the next is on another line."""
        start = self.next_position()
        return self.source.error(
            self.position if "\n" in self.text[self.position : start] else start, f"expected {what}"
        )

    def bracketed(self, opener: str) -> list[Piece]:
        """The first and the last piece are the brackets."""
        self.expect(opener)
        first = Piece(opener, self.position - 1)
        inside = self.until(_CLOSERS[opener])
        self.position += 1
        return [first, *inside, Piece(_CLOSERS[opener], self.position - 1)]

    def until(self, *closers: str) -> list[Piece]:
        """Everything up to one of `closers` outside all brackets or, with none, up to the end."""
        pieces: list[Piece] = []
        open_brackets: list[str] = []
        copied = self.position
        self._nest(1)
        while found := _LANDMARK.search(self.text, self.position):
            token, start = found.group(), found.start()
            self.position = found.end()
            if not open_brackets and token in closers:
                self.position = start
                self._nest(-1)
                return [*pieces, Piece(self.text[copied:start], copied, is_copy=True)]
            if len(token) == 1:
                self._track_bracket(token, open_brackets, closers)
            elif (replacement := self._translate(token, start)) is not None:
                pieces += [Piece(self.text[copied:start], copied, is_copy=True), *replacement]
                copied = self.position
        if closers:
            raise self.source.error(
                len(self.text.rstrip()), f"expected '{closers[0]}' before the end of the text"
            )
        return [*pieces, Piece(self.text[copied:], copied, is_copy=True)]

    def _track_bracket(self, token: str, open_brackets: list[str], closers: tuple[str, ...]) -> None:
        if token in _CLOSERS:
            if not self.text.startswith("<=", self.position - 1):
                open_brackets.append(_CLOSERS[token])
                self._nest(1)
        elif open_brackets and token == open_brackets[-1]:
            open_brackets.pop()
            self._nest(-1)
        elif token != ">":  # Affine sets compare with it.
            wanted = "".join(f"; expected '{closer}'" for closer in open_brackets[-1:] or closers[:1])
            raise self.source.error(self.position - 1, f"unbalanced '{token}'{wanted}")

    def _nest(self, step: int) -> None:
        self._depth += step
        if self._depth > MAX_NESTING:
            raise self.source.error(self.position, f"brackets are nested more than {MAX_NESTING} deep")

    def _translate(self, token: str, start: int) -> list[Piece] | None:
        if token in ("!hipsr", "#hipsr"):
            return [Piece(self._dialect_symbol(token[0]), start)]
        if token.startswith("shape."):  # MLIR prints the empty shape in a way that it cannot read.
            return [Piece('"shape.from_extents"() : () -> !shape.shape', start)]
        return self._read_op(token) if token.startswith(("hipsr.", '"hipsr.')) else None

    def _dialect_symbol(self, sigil: str) -> str:
        """The usual spelling of a type or an attribute, which MLIR would take for opaque text."""
        is_wrapped = self.text[self.position] == "<"  # As in #hipsr<mem<host>>.
        self.position += 1
        name = self.match(_WORD) or Piece("", self.position)
        if sigil == "!" and name.text == "context":
            spelling = types.CONTEXT_TYPE
            if not is_wrapped and self.text.startswith("<", self.position):
                raise self.source.error(self.position, f"{spelling} takes no parameters")
        elif sigil == "#" and name.text in types.ENUMERATIONS:
            spelling = self._enumeration(types.ENUMERATIONS[name.text])
        else:
            kind = "type" if sigil == "!" else "attribute"
            raise self.source.error(name.origin, f"unknown {kind} `{name.text}` in dialect `hipsr`")
        if is_wrapped:
            self.expect(">")
        return spelling

    def _enumeration(self, enumeration: types.Enumeration) -> str:
        self.expect("<")
        case = self.match(_WORD) or Piece("", self.position)
        if case.text not in enumeration.cases:
            title = enumeration.title
            raise self.source.error(
                case.origin,
                f"expected ::mlir::hipsr::{title} to be one of: {', '.join(enumeration.cases)}",
                f"failed to parse Hipsr_{title}Attr parameter 'value' "
                f"which is to be a `::mlir::hipsr::{title}`",
            )
        self.expect(">")
        return enumeration.spell(case.text)

    def type(self) -> list[Piece]:
        pieces = []
        if self.sees("("):
            pieces += self.bracketed("(")
            self.expect("->")
            pieces.append(Piece(" -> ", self.position))
            if self.sees("("):
                return pieces + self.bracketed("(")
        start = self.next_position()
        if self.sees("!hipsr.", "!hipsr<"):
            self.position = start + len("!hipsr")
            return [*pieces, Piece(self._dialect_symbol("!"), start)]
        if not (name := self.match(_TYPE_NAME)):
            raise self.expected("non-function type")
        return [*pieces, name, *(self.bracketed("<") if self.sees("<") else [])]
