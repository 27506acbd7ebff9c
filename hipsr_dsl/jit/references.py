"""What a function's source or bytecode refers to."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import importlib.util
import types
from collections.abc import Iterable, Iterator

from hipsr_dsl.cache.keys import digest


def imports_of(fn: types.FunctionType) -> Iterator[str]:
    """The full names of the modules that `fn` may import when it runs."""
    for code in code_objects(fn.__code__):
        instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for level, members, statement in zip(instructions, instructions[1:], instructions[2:], strict=False):
            if statement.opname == "IMPORT_NAME":
                with contextlib.suppress(ImportError):
                    relative = "." * level.argval + statement.argval
                    yield (name := importlib.util.resolve_name(relative, fn.__globals__.get("__package__")))
                    yield from (f"{name}.{member}" for member in members.argval or ())


def identifiers(constants: Iterable[object]) -> set[str]:
    """Strings that `getattr` may be given."""
    return {item for item in constants if isinstance(item, str) and item.isidentifier()}


def code_objects(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from code_objects(constant)


@functools.lru_cache(maxsize=1024)
def summary(tree: ast.FunctionDef, code: types.CodeType) -> tuple[str, list[tuple[str, ...]], set[str]]:
    """A digest blind to comments and layout; the outer names read, as `a.b.c`; the attributes named."""
    annotations = [node.annotation for node in ast.walk(tree.args) if isinstance(node, ast.arg)]
    nodes = [node for root in (*tree.body, *filter(None, annotations)) for node in ast.walk(root)]
    assigned = {
        node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)
    }
    # The variable of a comprehension may share its name with a global that is read elsewhere.
    in_comprehensions = {
        name.id
        for node in nodes
        if isinstance(node, ast.comprehension)
        for name in ast.walk(node.target)
        if isinstance(name, ast.Name)
    }
    local = {*code.co_varnames, *code.co_cellvars, *assigned} - (in_comprehensions & set(code.co_names))
    inner = {node.value for node in nodes if isinstance(node, ast.Attribute)}
    chains = {
        chain for node in nodes if node not in inner and (chain := _chain(node)) and chain[0] not in local
    }
    attribute_names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    attribute_names |= identifiers(node.value for node in nodes if isinstance(node, ast.Constant))
    # Breadth first, with the length of each list, this fixes the tree without recursing on its depth.
    outline = [
        (type(node).__name__, [_outline(field) for _, field in ast.iter_fields(node)])
        for node in (*ast.walk(tree.args), *nodes)
    ]
    return digest(repr((len(tree.body), outline))), sorted(chains), attribute_names


def _outline(field: object) -> object:
    if isinstance(field, list):
        return [_outline(item) for item in field]
    return "." if isinstance(field, ast.AST) else repr(field)


def _chain(node: ast.AST) -> tuple[str, ...]:
    names: list[str] = []
    while isinstance(node, ast.Attribute):
        names.insert(0, node.attr)
        node = node.value
    return (node.id, *names) if isinstance(node, ast.Name) else ()
