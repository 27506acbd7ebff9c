"""Counts the keys of a stored tile, one at a time."""

from __future__ import annotations

from hipsr_dsl.backends.cpu.emit.frame import Frame
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.tile.ir import Op
from hipsr_dsl.tile.ops import SOURCE


def emit_histogram(frame: Frame, op: Op) -> None:
    code, keys, counts = frame.code, op[SOURCE], op.result
    with code.count(0, counts.type.size) as bin:
        frame.write(counts, [bin], llvm.i32(0))
    with code.count(0, keys.type.size) as position:
        key = code.cast("zext", frame.read(keys, [position]), "i64")
        is_counted = code.compare("slt", key, counts.type.size)
        bin = code.select(is_counted, key, llvm.i64(0))
        frame.write(counts, [bin], code.add(frame.read(counts, [bin]), code.cast("zext", is_counted, "i32")))
