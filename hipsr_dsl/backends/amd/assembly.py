"""Reads AMD assembly, as LLVM prints it, into basic blocks."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from hipsr_dsl.core.source_lines import Line

_INSTRUCTION = re.compile(r"\s+((?:[sv]|ds|buffer|global|flat|scratch)_\w+)([^;]*)")
_START = re.compile(r"(?:(\.LBB\w+)|; %bb\.\d+):\s*(?:; %(\S+))?")
_DEPTH = re.compile(r"(?!\s+\.).*(?:in Loop: Header=\w+|Loop Header:) Depth=(\d+)")
_FILE = re.compile(r'\s+\.file\s+(\d+) (?:"((?:[^"\\]|\\.)*)" )?"((?:[^"\\]|\\.)*)"')
_LINE = re.compile(r"\s+\.loc\s+(\d+) ([1-9]\d*)")
_LEAVING = ("s_branch", "s_endpgm", "s_setpc")


class Instruction(NamedTuple):
    opcode: str
    operands: str
    line: Line | None = None

    def __str__(self) -> str:
        return f"{self.opcode} {self.operands}".rstrip()


@dataclass(eq=False)
class Block:
    """Only assembly with comments gives the name and the depth."""

    label: str = ""
    name: str = ""  # Of the block of LLVM IR that it came from.
    depth: int = 0  # In loops.
    instructions: list[Instruction] = field(default_factory=list)
    successors: list[Block] = field(default_factory=list)


def read_blocks(assembly: str) -> list[Block]:
    blocks, files, line = [Block()], dict[str, str](), None
    for text in assembly.split("\n"):
        if match := _INSTRUCTION.match(text):
            if blocks[-1].instructions and "branch" in blocks[-1].instructions[-1].opcode:
                blocks.append(Block("", blocks[-1].name, blocks[-1].depth))
            blocks[-1].instructions.append(Instruction(match[1], match[2].strip(), line))
        elif match := _START.match(text):
            blocks.append(Block(match[1] or "", match[2] or ""))
        elif match := _FILE.match(text):
            files[match[1]] = os.path.join(_unescaped(match[2] or ""), _unescaped(match[3]))
        elif match := _LINE.match(text):
            line = files[match[1]], int(match[2])
        if match := _DEPTH.match(text):
            blocks[-1].depth = int(match[1])
    labelled = {block.label: block for block in blocks}
    for block, following in zip(blocks, [*blocks[1:], None], strict=True):
        opcode, operands, _ = block.instructions[-1] if block.instructions else Instruction("", "")
        block.successors += [labelled[operands]] if "branch" in opcode and operands in labelled else []
        block.successors += [following] if following and not opcode.startswith(_LEAVING) else []
    return blocks


def _unescaped(text: str) -> str:
    return text.encode().decode("unicode_escape").encode("latin-1").decode()
