"""What a function's bytecode names and does, as far as a trace needs to know."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType

from hipsr_dsl.tracing.frames import CallSite, has_handler

UNKNOWN = 1 << 8  # Stands for the positional arguments of something that is not called where it is named.

_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")
_CONSTANT_LOADS = ("LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT")
_ITEM_STORES = ("STORE_SUBSCR", "STORE_SLICE", "CALL_FUNCTION_EX")  # The last may pass an `out`.
_EFFECTS = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "DELETE_ATTR", "IMPORT_NAME", "LOAD_BUILD_CLASS")

Chain = tuple[str, ...]  # A variable, and the attributes that follow it.


@dataclass(eq=False)
class Summary:
    """Of a function, with those nested in it. A number is how many positional arguments a callee gets."""

    names: set[str] = field(default_factory=set)  # Of globals and attributes, and strings that could be such.
    globals: set[tuple[Chain, int]] = field(default_factory=set)
    free: set[Chain] = field(default_factory=set)  # Those that start at a variable of its closure.
    attributes: set[tuple[str, int]] = field(default_factory=set)  # Those of anything but a global.
    imports: set[str] = field(default_factory=set)
    has_effects: bool = False  # It binds a name outside itself, or imports.
    may_store: bool = False  # To an item, in place, or through an `out`.
    catches: bool = False
    introspects: bool = False  # It calls `type` or `id`, or may do so.
    compares_type: bool = False  # With `is`.
    identity_test: CallSite | None = None  # An `is` between two variables.


@functools.lru_cache(maxsize=4096)
def summarise(code: CodeType) -> Summary:
    summary = Summary()
    for own in _codes_in(code):
        _add(summary, own, code.co_freevars)
    calls = {chain for chain, count in summary.globals if count in (1, UNKNOWN)}
    summary.introspects = ("type",) in calls or ("id",) in calls
    return summary


def _add(summary: Summary, code: CodeType, free: Sequence[str]) -> None:
    instructions = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
    arguments, strings = _positional_arguments(code, instructions), {*_strings_in(code.co_consts)}
    summary.names |= {*code.co_names, *strings}
    summary.may_store |= "out" in strings
    summary.catches |= has_handler(code) or code.co_name == "__exit__"

    def chain_at(at: int) -> Chain:
        following = itertools.takewhile(lambda each: each.opname in _ATTRIBUTE_LOADS, instructions[at + 1 :])
        return instructions[at].argval, *(each.argval for each in following)

    end = 0  # Of the last chain from a global.
    for at, each in enumerate(instructions):
        op, name, previous = each.opname, each.argval, instructions[at - 1]
        is_free = op.endswith("DEREF") and name in free
        if op in ("LOAD_GLOBAL", "LOAD_NAME"):
            end = at + len(chain := chain_at(at))
            summary.globals.add((chain, arguments.get(end - 1, UNKNOWN)))
        elif is_free and op.startswith("LOAD"):
            summary.free.add(chain_at(at))
        elif op in _ATTRIBUTE_LOADS and at >= end:
            summary.attributes.add((name, arguments.get(at, UNKNOWN)))
        elif op == "STORE_ATTR":
            summary.attributes.add((f"{name}=", UNKNOWN))
        elif op == "IMPORT_NAME":
            summary.imports.add(name)
        elif op == "IS_OP" and previous.opname not in _CONSTANT_LOADS:
            summary.identity_test = summary.identity_test or (code, each.offset)
            summary.compares_type |= (
                previous.opname in ("LOAD_GLOBAL", "LOAD_NAME") and previous.argval == "type"
            )
        summary.has_effects |= op in _EFFECTS or is_free and not op.startswith("LOAD")
        summary.may_store |= op in _ITEM_STORES or op == "BINARY_OP" and each.argrepr.endswith("=")


def _codes_in(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _codes_in(constant)


def _strings_in(constant: object) -> Iterator[str]:
    if isinstance(constant, tuple):
        yield from itertools.chain.from_iterable(map(_strings_in, constant))
    elif isinstance(constant, str) and len(constant) < 200:
        yield from constant.split(".")


def _positional_arguments(code: CodeType, instructions: Sequence[dis.Instruction]) -> dict[int, int]:
    """For the instruction that loads a callee, how many it gets. A call with a branch in it is left out."""
    found = {}
    for call, instruction in enumerate(instructions):
        if instruction.opname not in ("CALL", "CALL_KW"):
            continue
        at, count, keywords = call - 1, instruction.argval, 0
        at -= instructions[at].opname == "PRECALL"
        if instruction.opname == "CALL_KW" or instructions[at].opname == "KW_NAMES":
            at, keywords = at - 1, len(code.co_consts[instructions[at].arg or 0])
        pushed = 0
        while pushed < count and at > 0 and not instructions[at].is_jump_target:
            at, pushed = at - 1, pushed + dis.stack_effect(instructions[at].opcode, instructions[at].arg)
        if pushed == count and not any(each.is_jump_target for each in instructions[at + 1 : call + 1]):
            found[at - (instructions[at].opname == "PUSH_NULL")] = count - keywords
    return found
