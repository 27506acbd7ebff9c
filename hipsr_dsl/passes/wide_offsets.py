"""Does the signed 32-bit arithmetic that feeds the offsets of a large tensor in 64 bits.

Masks, loop bounds and other comparisons of the same numbers are widened with it. What is stored or passed to
any other op keeps its low 32 bits. Unsigned arithmetic and `^`, in which hashes wrap, stay as written.
"""

from __future__ import annotations

from collections.abc import Iterable

from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.editing import value_of
from hipsr_dsl.ir.program_reader import INTEGER_PREDICATES
from hipsr_dsl.passes.accesses import accesses_in, tensor_parameters
from hipsr_dsl.passes.rewriting import element_name
from hipsr_dsl.targets import Target

Slot = tuple["mlir.ir.Operation", int]  # An op, and the position of one of its operands.

_ARITHMETIC = {
    f"arith.{name}"
    for name in ("addi", "subi", "muli", "divsi", "remsi", "shli", "shrsi", "minsi", "maxsi", "andi", "ori")
}
_MOVES = {
    *("vector.broadcast", "vector.shape_cast", "vector.transpose"),
    *("vector.extract", "vector.extract_strided_slice"),
}
_READ_AS_NUMBERS = {"arith.extsi", "arith.sitofp", "arith.index_cast", "arith.cmpi"}


def widen_offsets(module: mlir.ir.Module, target: Target) -> None:
    parameters = tensor_parameters(module)
    if not any(parameter.holds("large") for parameter in parameters.values()):
        return
    mlir.run_stock_passes(module, "cse")  # A product that is written twice must be widened in both places.
    offsets = _Slice()
    offsets.extend(
        (access.op, access.form.offsets)
        for access in accesses_in(module.operation)
        if access.base not in parameters or parameters[access.base].holds("large")
    )
    offsets.extend((op, 0) for op in mlir.walk(module.operation) if op.name == "tile.view")
    may_wrap = {value for value in offsets.narrow if _defining_name(value) not in _MOVES}
    for op in mlir.walk(module.operation):
        if slots := _numeric_operands(op):
            reached = _Slice()
            reached.extend(slots)
            if not may_wrap.isdisjoint(reached.narrow):
                offsets.extend(slots)
    _widen(offsets)


class _Slice:
    """What some operands are computed from."""

    def __init__(self) -> None:
        self.slots: dict[Slot, None] = {}  # These two are ordered sets.
        self.narrow: dict[mlir.ir.Value, None] = {}  # The 32-bit values that can be computed in 64 bits.
        self._seen: set[mlir.ir.Value] = set()

    def extend(self, slots: Iterable[Slot]) -> None:
        pending = list(slots)
        while pending:
            op, position = slot = pending.pop()
            self.slots[slot] = None
            value = op.operands[position]
            if value not in self._seen and element_name(value) in ("i32", "i64", "index"):
                tied, sources = _origin(value)
                self._seen.update([value, *tied])
                self.narrow.update((each, None) for each in tied if element_name(each) == "i32")
                pending += sources


def _origin(value: mlir.ir.Value) -> tuple[list[mlir.ir.Value], list[Slot]]:
    """The values that must change type with this one, itself included, and the operands that they follow."""
    is_argument = isinstance(value.owner, mlir.ir.Block)
    op = (value.owner.owner if is_argument else value.owner).operation
    if op.name in ("scf.for", "scf.while", "scf.if"):
        values = list(value.owner.arguments if is_argument else op.results)
        return _carried(op, values.index(value) - (is_argument and op.name == "scf.for"))
    if is_argument:
        return [], []
    if op.name in _ARITHMETIC | _MOVES or op.name == "arith.trunci" and _counts_a_loop(op.operands[0]):
        return [value], _all_operands(op)
    if op.name == "arith.select":
        return [value], _all_operands(op)[1:]
    if op.name in ("arith.extsi", "arith.index_cast") and element_name(value) != "i32":
        return [], _all_operands(op)
    return [], []


def _carried(op: mlir.ir.Operation, place: int) -> tuple[list[mlir.ir.Value], list[Slot]]:
    """The place of a `for` loop's index is -1."""
    blocks = [region.blocks[0] for region in op.regions]
    ends = [block.operations[len(block.operations) - 1].operation for block in blocks]
    if place < 0:
        return [blocks[0].arguments[0]], _all_operands(op)[:3]
    if op.name == "scf.for":
        return [op.results[place], blocks[0].arguments[1 + place]], [(op, 3 + place), (ends[0], place)]
    if op.name == "scf.if":
        return [op.results[place]], [(end, place) for end in ends]
    arguments = [block.arguments[place] for block in blocks]
    return [op.results[place], *arguments], [(op, place), (ends[0], 1 + place), (ends[1], place)]


def _counts_a_loop(value: mlir.ir.Value) -> bool:
    """The front end counts some loops in 64 bits, times the sign of their step, and narrows the index."""
    if _defining_name(value) == "arith.muli":
        value = value.owner.operands[0]
    block = value.owner
    if not isinstance(block, mlir.ir.Block):
        return False
    name = block.owner.operation.name
    return name == "scf.while" or name == "scf.for" and value == block.arguments[0]


def _numeric_operands(op: mlir.ir.Operation) -> list[Slot]:
    """Those whose meaning changes if they have wrapped."""
    if op.name == "scf.for":
        return _all_operands(op)[:3]
    if op.name == "arith.cmpi" and INTEGER_PREDICATES[op.attributes["predicate"].value].startswith("u"):
        return []
    return _all_operands(op) if op.name in _READ_AS_NUMBERS else []


def _widen(found: _Slice) -> None:
    ir, wide = mlir.ir, {}
    indices = [
        op.regions[0].blocks[0].arguments[0] for op, i in found.slots if (op.name, i) == ("scf.for", 0)
    ]
    for value in found.narrow | dict.fromkeys(index for index in indices if element_name(index) == "i32"):
        owner, narrow_type = value.owner, value.type
        value.set_type(_as_int64(narrow_type))
        is_argument = isinstance(owner, ir.Block)
        with ir.InsertionPoint.at_block_begin(owner) if is_argument else ir.InsertionPoint.after(owner):
            low_bits = value_of("arith.trunci", [value], narrow_type)
        value.replace_all_uses_except(low_bits, low_bits.owner.operation)
        wide[low_bits] = value
    for op, position in found.slots:
        operand = op.operands[position]
        if operand in wide:
            op.operands[position] = wide[operand]
        elif element_name(operand) == "i32":
            with ir.InsertionPoint(op), op.location:
                op.operands[position] = value_of("arith.extsi", [operand], _as_int64(operand.type))
    for op in dict.fromkeys(op for op, _ in found.slots):
        if op.name in ("arith.extsi", "arith.trunci") and op.operands[0].type == op.result.type:
            op.result.replace_all_uses_with(op.operands[0])
            op.erase()


def _as_int64(type: mlir.ir.Type) -> mlir.ir.Type:
    element = mlir.ir.IntegerType.get_signless(64)
    return mlir.ir.VectorType.get(type.shape, element) if isinstance(type, mlir.ir.VectorType) else element


def _all_operands(op: mlir.ir.Operation) -> list[Slot]:
    return [(op, position) for position in range(len(op.operands))]


def _defining_name(value: mlir.ir.Value) -> str:
    op = mlir.defining_op(value)
    return op.name if op else ""
