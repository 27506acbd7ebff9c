"""Finds the `def` that a code object was compiled from.

Text is always compiled and compared with the code object, as a file's date proves nothing. So a guess about
where to look can fail, but it cannot yield another function.
"""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import io
import linecache
import os
import re
import sys
import tokenize
import warnings
import zlib
from collections.abc import Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from hipsr_dsl.host import process

_DEF = re.compile(r"[ \t\f]*def\b")
# Which of these a call uses depends on whether the surrounding module imports the name before the dot.
_CALL_PREPARATION = ("PUSH_NULL", "EXTENDED_ARG", "NOP")


class Definition(NamedTuple):
    file: str
    text: str
    tree: ast.FunctionDef


def find_definition(fn: FunctionType, lines: Sequence[str]) -> Definition | None:
    """Look in `lines`, which are taken to be the file or the cell that defined `fn`."""
    code = fn.__code__
    expected = next((n for n in range(code.co_firstlineno - 1, len(lines)) if _DEF.match(lines[n])), None)
    if expected is not None:
        rewriter = fn.__globals__.get("@pytest_ar") if "@pytest_ar" in code.co_names else None
        imported = _imported_from(
            "".join(lines), code.co_filename, fn.__globals__.get("__loader__"), rewriter
        )
        if found := _definition_at(code, code.co_filename, lines, expected, code in imported):
            return found
    return _latest_definition(code, code.co_filename, lines)


def restore_definition(file: str, text: str, line: int) -> Definition:
    """In another process, which may lack the file or have another version of it."""
    lines = io.StringIO(text).readlines()
    if linecache.getlines(file)[line - 1 :][: len(lines)] != lines:
        file = _register(file, ["\n"] * (line - 1) + lines)
    return Definition(file, text, _parse(text, line))


def recover_definition(code: CodeType) -> Definition | None:
    """Look wherever the text of `exec`, `python -c`, the prompt or standard input may linger."""
    for text in _lingering_texts(code):
        if code.co_name in text:
            lines = io.StringIO(text + "\n", newline=None).readlines()
            if found := _latest_definition(code, code.co_filename, lines):
                return found._replace(file=_register(found.file, lines))
    return None


def code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for nested in _nested(code):
        yield from code_objects(nested)


def _register(file: str, lines: list[str]) -> str:
    """A name under which `linecache` has these lines, and will keep them."""
    name = f"<{file.strip('<>')}:{zlib.crc32(ascii(lines).encode()):08x}>"
    linecache.cache[name] = sum(map(len, lines)), None, lines, name
    return name


@functools.lru_cache(maxsize=64)
def _imported_from(text: str, file: str, loader: Any, pytest_rewriter: Any) -> tuple[CodeType, ...]:
    """The code that importing `text` gives. An import hook may rewrite it, as pytest does with `assert`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # The import has given them.
            if pytest_rewriter:
                pytest_rewriter.rewrite_asserts(tree := ast.parse(text), text.encode(), file, loader.config)
                return tuple(code_objects(_compile(tree, file)))
            return tuple(code_objects(getattr(loader, "source_to_code", _compile)(text.encode(), file)))
    except (SyntaxError, ValueError):
        return ()


def _compile(source: bytes | ast.Module, file: str) -> CodeType:
    return compile(source, file, "exec", dont_inherit=True)


def _latest_definition(code: CodeType, file: str, lines: Sequence[str]) -> Definition | None:
    starts = (n for n in reversed(range(len(lines))) if code.co_name in lines[n] and _DEF.match(lines[n]))
    return next(filter(None, (_definition_at(code, file, lines, start, False) for start in starts)), None)


def _definition_at(
    code: CodeType, file: str, lines: Sequence[str], start: int, is_proved: bool
) -> Definition | None:
    try:
        text = "".join(inspect.getblock(list(lines[start:])))
        tree = _parse(text, start + 1)
    except (SyntaxError, ValueError, tokenize.TokenError):
        return None
    if tree.name == code.co_name and (is_proved or _compiles_to(tree, code)):
        return Definition(file, text, tree)
    return None


@functools.lru_cache(maxsize=1024)
def _parse(text: str, line: int) -> ast.FunctionDef:
    indented = text[0] != "d"  # Removing the indentation would move the columns, and change strings.
    module = ast.parse("\n" * (line - 1 - indented) + "if 1:\n" * indented + text)
    tree = next(node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    return ast.increment_lineno(tree, line - tree.lineno) if tree.lineno != line else tree


def _compiles_to(tree: ast.FunctionDef, code: CodeType) -> bool:
    """For a definition that has moved, or whose surroundings have changed or are lost."""
    own_name = "pass" if code.co_name in code.co_freevars else f"global {code.co_name}"  # It may recurse.
    module = ast.parse(f"def enclosing({', '.join(code.co_freevars)}): {own_name}")
    module.body[0].body.append(tree)  # type: ignore[attr-defined]
    try:
        compiled = _compile(module, code.co_filename)
    except SyntaxError:
        return False
    return any(
        candidate.co_name == code.co_name
        and _behaviour(candidate) == _behaviour(code)
        and (_columns(candidate) == _columns(code) or not os.path.isfile(code.co_filename))
        for enclosing in _nested(compiled)
        for candidate in _nested(enclosing)
    )


def _nested(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _columns(code: CodeType) -> list[int | None]:
    """A variable's annotation leaves no bytecode, but it moves the value that follows it."""
    loads = (
        each
        for each in dis.get_instructions(code)
        if re.match("LOAD_(CONST|COMMON|SMALL|FAST|GLOBAL|DEREF)", each.opname)
    )
    return [each.positions and each.positions.col_offset for each in loads if each.argval is not None]


def _behaviour(code: CodeType) -> list[object]:
    """The bytecode, without what depends on the text around the function."""
    kept: list[dis.Instruction] = []
    position_of = {}
    for instruction in dis.get_instructions(code):
        position_of[instruction.offset] = len(kept)
        if instruction.opname not in _CALL_PREPARATION:
            kept.append(instruction)

    def operand(instruction: dis.Instruction) -> object:
        if instruction.opcode in dis.hasjrel:
            return position_of[instruction.argval]
        if isinstance(instruction.argval, CodeType):
            return _behaviour(instruction.argval)
        return repr(instruction.argval)

    steps = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), operand(step)) for step in kept]
    return [code.co_varnames, code.co_argcount, *steps]


def _lingering_texts(code: CodeType) -> list[str]:
    """The callers' strings, the command line, the prompt's history and standard input."""
    texts, frame = list(sys.orig_argv), inspect.currentframe()
    while frame := frame and frame.f_back:
        if not frame.f_globals.get("__name__", "").startswith("hipsr_dsl."):
            held = [*frame.f_locals.values(), *frame.f_code.co_consts, *frame.f_globals.values()]
            texts += [value for value in held if type(value) is str]
    if code.co_filename.startswith("<stdin"):
        if readline := sys.modules.get("readline"):
            count = readline.get_current_history_length()
            texts.append("\n".join(readline.get_history_item(n + 1) or "" for n in range(count)))
        texts.append(process.input_file().decode(errors="replace"))
    return texts
