"""The notation in which an op states its custom syntax, for the reader and the printer alike.

`$name` stands for the values of an operand group, and `@name` for their types or for `@results`.
`{}` is the attribute dictionary, if there is one, and `^` is the region. `[...]` is optional.
Spaces matter only to the printer. Anything else stands for itself.
"""

from __future__ import annotations

import functools
import re
from typing import Literal, NamedTuple

Kind = Literal["values", "types", "attributes", "region", "optional", "space", "literal"]

_KINDS: dict[str, Kind] = {"$": "values", "@": "types", "{": "attributes", "^": "region", " ": "space"}


class Element(NamedTuple):
    kind: Kind
    text: str  # A literal, or the name of a group.
    nested: tuple[Element, ...] = ()


@functools.cache
def elements(syntax: str) -> tuple[Element, ...]:
    found = []
    for token in re.findall(r"\[.*?\]|[$@]?\w+|\{\}|->|.", syntax):
        if token[0] == "[":
            found.append(Element("optional", "", elements(token[1:-1])))
        else:
            found.append(Element(_KINDS.get(token[0], "literal"), token.lstrip("$@")))
    return tuple(found)
