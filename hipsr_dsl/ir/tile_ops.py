"""The ops that kernels use where MLIR has none. `docs/reference/tile-ir.md` gives their meanings."""

from __future__ import annotations

from collections.abc import Sequence

from hipsr_dsl.ir import mlir, types
from hipsr_dsl.ir.definition import Group, OpDefinition
from hipsr_dsl.ir.diagnostics import op_error
from hipsr_dsl.ir.kernels import BLOCK_BYTES, scaled_dot_shapes
from hipsr_dsl.ir.traits import SingleBlock, Terminator, body_of
from hipsr_dsl.ir.types import Constraint


def _shape(type: mlir.ir.Type) -> list[int]:
    return type.shape if isinstance(type, mlir.ir.VectorType) else []


def _element(type: mlir.ir.Type) -> mlir.ir.Type:
    return type.element_type if isinstance(type, mlir.ir.VectorType) else type


def _of(*elements: str) -> Constraint:
    return Constraint(
        f"scalar or tile of {' or '.join(elements)}", lambda type: str(_element(type)) in elements
    )


def _one_of(choices: str) -> Constraint:
    return Constraint(
        f"one of the strings {', '.join(choices.split())}",
        lambda attribute: isinstance(attribute, mlir.ir.StringAttr) and attribute.value in choices.split(),
    )


_TILE = Constraint("tile", lambda type: isinstance(type, mlir.ir.VectorType))
_NUMBERS = Constraint(
    "scalar or tile", lambda type: isinstance(_element(type), mlir.ir.IntegerType | mlir.ir.FloatType)
)
_BASE = Constraint("rank-1 memref", lambda type: types.is_memref(type) and type.rank == 1)
_STRING = Constraint("string attribute", lambda attribute: isinstance(attribute, mlir.ir.StringAttr))
_UNIT = Constraint("unit attribute", lambda attribute: isinstance(attribute, mlir.ir.UnitAttr))
_INTEGER = Constraint("integer attribute", lambda attribute: isinstance(attribute, mlir.ir.IntegerAttr))
_AXIS = {"axis": _INTEGER}
_WIDTHS = Constraint(
    "array of 8, 16, 32 or 64",
    lambda attribute: isinstance(attribute, mlir.ir.DenseI64ArrayAttr) and set(attribute) <= {8, 16, 32, 64},
)
MOST_PACKED = 64
_ACCESS = Group("base", _BASE), Group("offsets", _of("i32", "i64")), Group("mask", _of("i1"))
_ORDERING = {"sem": _one_of("relaxed acquire release acq_rel"), "scope": _one_of("cta gpu sys")}


def _axis_of(op: mlir.ir.Operation) -> int:
    axis, rank = op.attributes["axis"].value, op.operands[0].type.rank
    if not 0 <= axis < rank:
        raise op_error(op, f"axis {axis} is out of range for rank {rank}")
    return axis


def _require_types(
    op: mlir.ir.Operation, what: str, values: Sequence[mlir.ir.Value], expected: Sequence[mlir.ir.Type]
) -> None:
    if (found := [value.type for value in values]) != list(expected):
        raise op_error(
            op, f"expects {what} ({', '.join(map(str, expected))}), but got ({', '.join(map(str, found))})"
        )


def _tile_type(shape: list[int], element: mlir.ir.Type) -> mlir.ir.Type:
    return (
        mlir.ir.VectorType.get(shape, element, loc=mlir.ir.Location.unknown(element.context))
        if shape
        else element
    )


def _require_one_shape(op: mlir.ir.Operation, values: Sequence[mlir.ir.Value]) -> None:
    if len({tuple(_shape(value.type)) for value in values}) != 1:
        raise op_error(op, "expects one or more scalars or tiles, all of one shape")


def _check_gather(op: mlir.ir.Operation) -> None:
    source, indices = (operand.type for operand in op.operands)
    axis, shape = _axis_of(op), _shape(indices)
    if len(shape) != source.rank or any(shape[i] != source.shape[i] for i in range(len(shape)) if i != axis):
        raise op_error(op, f"expects '{indices}' to match '{source}' on every axis but {axis}")
    _require_types(op, "results", op.results, [_tile_type(shape, source.element_type)])


def _check_combiner(op: mlir.ir.Operation) -> None:
    """A reduction drops its axis, and a scan keeps it."""
    _require_one_shape(op, op.operands)
    axis, shape = _axis_of(op), op.operands[0].type.shape
    if op.name == "tile.reduce":
        del shape[axis]
    elements = [operand.type.element_type for operand in op.operands]
    _require_types(op, "results", op.results, [_tile_type(shape, element) for element in elements])
    _require_types(op, "region arguments", body_of(op).arguments, elements * 2)
    *inner, end = (nested.operation for nested in body_of(op).operations)
    for nested in inner:
        if not nested.name.startswith(("arith.", "math.")):
            raise op_error(
                nested, f"cannot be in the region of '{op.name}', which holds only elementwise ops"
            )
    _require_types(op, "its region to yield", end.operands, elements)


def _check_sort(op: mlir.ir.Operation) -> None:
    keys, axis = op.operands[0].type, _axis_of(op)
    if str(keys.element_type) not in ("i32", "i64"):
        raise op_error(op, "expects keys of i32 or i64")
    shape = [
        *keys.shape[:axis],
        min([keys.shape[axis], *_shape(op.result.type)[axis : axis + 1]]),
        *keys.shape[axis + 1 :],
    ]
    _require_types(op, "a result", op.results, [_tile_type(shape, keys.element_type)])


def _check_histogram(op: mlir.ir.Operation) -> None:
    if any(
        (str(each.type.element_type), each.type.rank) != ("i32", 1) for each in (op.operands[0], op.result)
    ):
        raise op_error(op, "expects keys and counts of i32, with one axis each")


def _check_atomic(op: mlir.ir.Operation) -> None:
    _require_one_shape(op, [*op.operands[1:], op.result])
    values = op.operands[len(_ACCESS) :]
    _require_types(op, "values", values, [op.result.type] * len(values))


def _check_scaled_dot(op: mlir.ir.Operation) -> None:
    _require_types(op, "results", op.results, [op.operands[2].type])
    shapes, formats = (
        [tuple(each.type.shape) for each in op.operands],
        [x.value for x in op.attributes["formats"]],
    )
    if len(shapes[2]) not in (2, 3) or shapes != scaled_dot_shapes(shapes[2], shapes[3][-1], formats):
        raise op_error(
            op, "expects matrices that can be multiplied, with a scale for each 32 elements along k"
        )


def _check_assembly(op: mlir.ir.Operation) -> None:
    _require_one_shape(op, [*op.operands, op.result])
    pack, output, widths = (
        op.attributes["pack"].value,
        op.attributes["output"].value,
        op.attributes["output_bits"],
    )
    if not 1 <= pack <= MOST_PACKED or pack.bit_count() != 1:
        raise op_error(op, f"expects pack to be a power of two, up to {MOST_PACKED}")
    if not 0 <= output < len(widths) or widths[output] != max(8, _element(op.result.type).width):
        raise op_error(op, "expects its result to be one of the outputs, with that output's width")


def _tile_of(*elements: str) -> Constraint:
    return Constraint(
        f"tile of {' or '.join(elements)}",
        lambda type: bool(_shape(type)) and str(_element(type)) in elements,
    )


def _are_two_formats(attribute: mlir.ir.Attribute) -> bool:
    is_pair = isinstance(attribute, mlir.ir.ArrayAttr) and len(attribute) == 2
    return is_pair and all(isinstance(x, mlir.ir.StringAttr) and x.value in BLOCK_BYTES for x in attribute)


def _combining(name: str) -> OpDefinition:
    return OpDefinition(
        name,
        (Group("tiles", _TILE, "many"),),
        Group("results", _NUMBERS, "many"),
        _AXIS,
        regions=1,
        traits=(SingleBlock("tile.yield"),),
        rule=_check_combiner,
    )


_KINDS = "xchg add sub and nand or xor max min umax umin fadd fsub fmax fmin fmaximum fminimum"
_DEFINITIONS = [
    OpDefinition(
        "tile.gather",
        (Group("source", _TILE), Group("indices", _of("i32"))),
        Group("results", _TILE),
        _AXIS,
        rule=_check_gather,
    ),
    OpDefinition(
        "tile.dot_scaled",
        (
            *(Group(name, _tile_of("i8", "f8E4M3FN", "f8E5M2")) for name in ("left", "right")),
            Group("addend", _tile_of("f32")),
            *(Group(name, _tile_of("i8")) for name in ("left_scales", "right_scales")),
        ),
        Group("results", _TILE),
        {"formats": Constraint(f"two of the strings {', '.join(BLOCK_BYTES)}", _are_two_formats)},
        rule=_check_scaled_dot,
    ),
    OpDefinition(
        "tile.sort",
        (Group("keys", _TILE),),
        Group("results", _TILE),
        _AXIS,
        {"descending": _UNIT},
        rule=_check_sort,
    ),
    OpDefinition("tile.histogram", (Group("keys", _TILE),), Group("results", _TILE), rule=_check_histogram),
    _combining("tile.reduce"),
    _combining("tile.scan"),
    OpDefinition(
        "tile.yield", (Group("values", _NUMBERS, "many"),), traits=(Terminator(("tile.reduce", "tile.scan")),)
    ),
    OpDefinition(
        "tile.atomic_rmw",
        (*_ACCESS, Group("value", _NUMBERS)),
        Group("results", _NUMBERS),
        {"kind": _one_of(_KINDS)},
        _ORDERING,
        rule=_check_atomic,
    ),
    OpDefinition(
        "tile.atomic_cas",
        (*_ACCESS, Group("expected", _NUMBERS), Group("value", _NUMBERS)),
        Group("results", _NUMBERS),
        optional_attributes=_ORDERING,
        rule=_check_atomic,
    ),
    OpDefinition(
        "tile.inline_asm",
        (Group("values", _NUMBERS, "many"),),
        Group("results", _NUMBERS),
        {
            "asm": _STRING,
            "constraints": _STRING,
            "pack": _INTEGER,
            "output": _INTEGER,
            "output_bits": _WIDTHS,
        },
        rule=_check_assembly,
    ),
    OpDefinition("tile.view", (Group("address", types.exactly("i64", "i64")),), Group("results", _BASE)),
    OpDefinition("tile.log", results=Group("results", _BASE)),
    OpDefinition("tile.print", (Group("values", types.ANY, "many"),), attributes={"prefix": _STRING}),
    OpDefinition("tile.assert", (Group("condition", _of("i1")),), attributes={"message": _STRING}),
]
TILE_OPS = {definition.name: definition for definition in _DEFINITIONS}
