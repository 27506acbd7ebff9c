"""The table of ops. Back ends add their own with `define`. `docs/reference/tile-ir.md` gives the meanings.

A rule is a predicate on an op, and its name is the verifier's message.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from hipsr_dsl.ir.kernels import reduction_identity, scaled_dot_shapes
from hipsr_dsl.tile.edges import BOUNDS, edges_of, steering
from hipsr_dsl.tile.ir import VALUE, Attribute, Definition, Op, Operand, Rule, Shape, Trait, Type

DEFINITIONS: dict[str, Definition] = {}
RECORDS: dict[str, type] = {}  # The named tuples that attributes and types may hold.


def define(
    name: str,
    operands: Sequence[Operand] = (),
    attributes: Sequence[Attribute[Any]] = (),
    traits: Iterable[Trait] = (),
    rules: Sequence[Rule] = (),
    results: int | None = 1,
    blocks: int = 0,
) -> None:
    assert name not in DEFINITIONS
    DEFINITIONS[name] = Definition(name, operands, [*attributes], frozenset(traits), rules, results, blocks)


def allow(attribute: Attribute[Any], *names: str) -> None:
    """Let ops that are already defined carry a back end's attribute."""
    for name in names:
        DEFINITIONS[name].attributes.append(attribute)


def define_records(*classes: type) -> None:
    RECORDS.update((each.__name__, each) for each in classes)


SOURCE, LEFT, RIGHT, ADDEND = map(Operand, ("source", "left", "right", "addend"))
BASE, OFFSETS, MASK, INDICES = map(Operand, ("base", "offsets", "mask", "indices"))
DATA = Operand("data")  # What an access writes or expects, or what the masked lanes of a load give.
CONDITION, IF_TRUE, IF_FALSE = map(Operand, ("condition", "if_true", "if_false"))
START, STOP, STEP, VALUES = map(Operand, ("start", "stop", "step", "values..."))
ACCESS = [BASE, OFFSETS, MASK, DATA]

AXIS = Attribute[int]("axis", int)
PERMUTATION = Attribute[Shape]("permutation", tuple)
CORNER = Attribute[Shape]("offsets", tuple)
PREDICATE = Attribute[str]("predicate", str)
RARE = Attribute[bool]("rare", bool, False)  # The condition is seldom true.
REDUCTION = Attribute[str]("kind", str, "")  # MLIR's name for the combiner, if it is one of the usual ones.
REVERSE = Attribute[bool]("reverse", bool, False)
DESCENDING = Attribute[bool]("descending", bool, False)
NUM_STAGES = Attribute[int]("num_stages", int, 0)
VOLATILE = Attribute[bool]("volatile", bool, False)
CACHE_MODIFIER = Attribute[str]("cache_modifier", str, "")
EVICTION_POLICY = Attribute[str]("eviction_policy", str, "")
UPDATE = Attribute[str]("kind", str)  # As `atomicrmw` names it.
SEMANTICS = Attribute[str]("sem", str, "acq_rel")
SCOPE = Attribute[str]("scope", str, "gpu")
CACHING: list[Attribute[Any]] = [VOLATILE, CACHE_MODIFIER, EVICTION_POLICY]


def _form(type: Type) -> tuple[Shape, Any]:
    return type.shape, type.layout if type.shape else None


def operands_have_the_results_shape(op: Op) -> bool:
    return all(_form(operand.type) == _form(op.results[0].type) for operand in op.operands)


def operands_have_the_results_element(op: Op) -> bool:
    operands = op.operands[op.name == "arith.select" :]
    return all(operand.type.element == op.result.type.element for operand in operands)


def keeps_the_element(op: Op) -> bool:
    return all(a.type.element == b.type.element for a, b in zip(op.operands, op.results, strict=False))


def keeps_the_shape(op: Op) -> bool:
    return all(a.shape == b.shape for a, b in zip(op.operands, op.results, strict=False))


def compares_like_with_like(op: Op) -> bool:
    return op[LEFT].type.element == op[RIGHT].type.element and op.result.type.element == "i1"


def conditions_are_bools(op: Op) -> bool:
    return (steering(op) if op.blocks else op.operands)[0].type.element == "i1"


def changes_the_width_as_named(op: Op) -> bool:
    before, after = op[SOURCE].type.bits, op.result.type.bits
    return before < after if "ext" in op.name else before > after if "trunc" in op.name else before == after


def broadcasts_axes_of_length_one(op: Op) -> bool:
    before, after = op[SOURCE].shape[::-1], op.result.shape[::-1]
    return len(before) <= len(after) and all(old in (1, new) for old, new in zip(before, after, strict=False))


def keeps_the_size(op: Op) -> bool:
    return op[SOURCE].type.size == op.result.type.size


def permutes_the_axes(op: Op) -> bool:
    shape, order = op[SOURCE].shape, op[PERMUTATION]
    return sorted(order) == list(range(len(shape))) and tuple(shape[i] for i in order) == op.result.shape


def stays_within_the_source(op: Op) -> bool:
    axes = zip(op[CORNER], op.result.shape, op[SOURCE].shape, strict=True)
    return all(0 <= start <= whole - length for start, length, whole in axes)


def _without_axis(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def gathers_along_the_axis(op: Op) -> bool:
    others = [_without_axis(value.shape, op[AXIS]) for value in op.operands[:2]]
    return _form(op[INDICES].type) == _form(op.result.type) and others[0] == others[1]


def shortens_only_the_axis(op: Op) -> bool:
    before, after, axis = op[SOURCE].shape, op.result.shape, op[AXIS]
    return _without_axis(before, axis) == _without_axis(after, axis) and after[axis] <= before[axis]


def drops_the_axis(op: Op) -> bool:
    shapes = [_without_axis(operand.shape, op[AXIS]) for operand in op.operands]
    return shapes == [result.shape for result in op.results]


def combines_two_of_each_result(op: Op) -> bool:
    combiner, elements = op.blocks[0], [Type(result.type.element) for result in op.results]
    takes, gives = ([value.type for value in values] for values in (combiner.arguments, combiner.yields))
    is_simple = all(each.is_elementwise or each.name == "constant" for each in combiner.ops)
    return is_simple and takes == elements * 2 and gives == elements


def multiplies_matrices(op: Op) -> bool:
    (*batch, rows, columns), depth = op.result.shape, op[LEFT].shape[-1]
    fit = (op[LEFT].shape, op[RIGHT].shape) == ((*batch, rows, depth), (*batch, depth, columns))
    return fit and op[ADDEND].type[:3] == op.result.type[:3]


def has_a_scale_for_each_block(op: Op) -> bool:
    shapes = scaled_dot_shapes(op.result.shape, op[LEFT_SCALES].shape[-1], op[FORMATS])
    return [operand.shape for operand in op.operands] == shapes


def accesses_a_tile_of_offsets(op: Op) -> bool:
    tiles = [*op.operands[1:4], *op.results]
    is_addressed = op[BASE].type.element == "ptr" and op[OFFSETS].type.element in ("i32", "i64")
    is_one_shape = all(_form(tile.type) == _form(op[OFFSETS].type) for tile in tiles)
    gives_the_data = all(result.type.element == op[DATA].type.element for result in op.results)
    return is_addressed and is_one_shape and op[MASK].type.element == "i1" and gives_the_data


def passes_values_of_the_right_types(op: Op) -> bool:
    edges = edges_of(op)
    passed = sum(len(each.operands) for each in (op, *(block.end for block in op.blocks)))
    return passed == len(steering(op)) + sum(len(edge.passed_at) for edge in edges) and all(
        value.type == edge.targets[0].type for edge in edges for value in (*edge.sources, *edge.targets)
    )


def counts_in_one_type(op: Op) -> bool:
    return all(bound.type == op.blocks[0].arguments[0].type for bound in op.operands[:BOUNDS])


def _elementwise(
    names: str, operands: list[Operand], rules: Sequence[Rule], attributes: Sequence[Attribute[Any]] = ()
) -> None:
    dialect, *mnemonics = names.split()
    for mnemonic in mnemonics:
        checked = [operands_have_the_results_shape, *rules]
        define(f"{dialect}.{mnemonic}", operands, attributes, [Trait.ELEMENTWISE], checked)


_UNIFORM = [operands_have_the_results_element]
_elementwise("arith addi subi muli andi ori xori shli shrsi shrui", [LEFT, RIGHT], _UNIFORM)
_elementwise("arith divsi divui remsi remui minsi maxsi minui maxui", [LEFT, RIGHT], _UNIFORM)
_elementwise("arith addf subf mulf divf remf minnumf maxnumf minimumf maximumf", [LEFT, RIGHT], _UNIFORM)
_elementwise("arith negf", [SOURCE], _UNIFORM)
_elementwise("arith cmpi cmpf", [LEFT, RIGHT], [compares_like_with_like], [PREDICATE])
_elementwise("arith select", [CONDITION, IF_TRUE, IF_FALSE], [*_UNIFORM, conditions_are_bools], [RARE])
_elementwise("arith extsi extui extf trunci truncf bitcast", [SOURCE], [changes_the_width_as_named])
_elementwise("arith sitofp uitofp fptosi fptoui", [SOURCE], [])
_elementwise("math absi absf ctlz cttz ctpop floor ceil trunc round roundeven", [SOURCE], _UNIFORM)
_elementwise("math sqrt rsqrt cbrt exp exp2 expm1 log log2 log10 log1p erf", [SOURCE], _UNIFORM)
_elementwise("math sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", [SOURCE], _UNIFORM)
_elementwise("math copysign powf atan2", [LEFT, RIGHT], _UNIFORM)
_elementwise("math fma", [LEFT, RIGHT, ADDEND], _UNIFORM)

# These never trap. Dividing by zero gives 0, and the lowest integer divided by -1 is itself.
DIVISIONS = frozenset({"arith.divsi", "arith.divui", "arith.remsi", "arith.remui"})

define("constant", attributes=[VALUE])
define("iota")
define("program_id", attributes=[AXIS])
define("num_programs", attributes=[AXIS])
define("ptrtoint", [SOURCE])
define("inttoptr", [SOURCE])
define("log")

define("broadcast", [SOURCE], [], [Trait.VIEW], [keeps_the_element, broadcasts_axes_of_length_one])
define("reshape", [SOURCE], [], [Trait.VIEW], [keeps_the_element, keeps_the_size])
define("transpose", [SOURCE], [PERMUTATION], [Trait.VIEW], [keeps_the_element, permutes_the_axes])
define("slice", [SOURCE], [CORNER], [Trait.VIEW], [keeps_the_element, stays_within_the_source])
define("gather", [SOURCE, INDICES], [AXIS], rules=[keeps_the_element, gathers_along_the_axis])

COMBINING = [keeps_the_element, combines_two_of_each_result]
define("reduce", [VALUES], [AXIS, REDUCTION], [], [*COMBINING, drops_the_axis], results=None, blocks=1)
define("scan", [VALUES], [AXIS, REVERSE], [], [*COMBINING, keeps_the_shape], results=None, blocks=1)
define("sort", [SOURCE], [AXIS, DESCENDING], rules=[keeps_the_element, shortens_only_the_axis])
define("histogram", [SOURCE], rules=[keeps_the_element])
define("dot", [LEFT, RIGHT, ADDEND], rules=[multiplies_matrices])
LEFT_SCALES, RIGHT_SCALES = Operand("left_scales"), Operand("right_scales")
FORMATS = Attribute[tuple[str, str]]("formats", tuple)
define(
    "dot_scaled",
    [LEFT, RIGHT, ADDEND, LEFT_SCALES, RIGHT_SCALES],
    [FORMATS],
    rules=[has_a_scale_for_each_block],
)

ASSEMBLY, CONSTRAINTS = Attribute[str]("asm", str), Attribute[str]("constraints", str)
PACK, OUTPUT = Attribute[int]("pack", int), Attribute[int]("output", int)
OUTPUT_BITS = Attribute[tuple[int, ...]]("output_bits", tuple)
_ASSEMBLED: list[Attribute[Any]] = [ASSEMBLY, CONSTRAINTS, PACK, OUTPUT, OUTPUT_BITS]
define("inline_asm", [VALUES], _ASSEMBLED, [Trait.ELEMENTWISE], [operands_have_the_results_shape])

REPLACEMENT = Operand("replacement")
_ATOMIC, _ADDRESSED = [Trait.READS, Trait.WRITES, Trait.ORDERS], [accesses_a_tile_of_offsets]
define("load", ACCESS, CACHING, [Trait.READS], _ADDRESSED)
define("store", ACCESS, CACHING, [Trait.WRITES], _ADDRESSED, results=0)
define("atomic_rmw", ACCESS, [UPDATE, SEMANTICS, SCOPE], _ATOMIC, _ADDRESSED)
define("atomic_cas", [*ACCESS, REPLACEMENT], [SEMANTICS, SCOPE], _ATOMIC, _ADDRESSED)
define("barrier", traits=[Trait.ORDERS], results=0)
define("print", [VALUES], traits=[Trait.WRITES], results=0)
define("assert", [VALUES], traits=[Trait.WRITES], results=0)

_FLOW, _PASSES = [Trait.CONTROL_FLOW], [passes_values_of_the_right_types]
define(
    "for", [START, STOP, STEP, VALUES], [NUM_STAGES], _FLOW, [*_PASSES, counts_in_one_type], None, blocks=1
)
define("while", [VALUES], [], _FLOW, [*_PASSES, conditions_are_bools], results=None, blocks=2)
define("if", [CONDITION], [], _FLOW, [*_PASSES, conditions_are_bools], results=None, blocks=2)


def identity_of(reduction: Op) -> int | float | None:
    """The number that leaves any other unchanged, if the combiner is one of the usual ones."""
    kind = reduction[REDUCTION]
    return reduction_identity(kind, reduction.results[0].type.bits) if kind else None
