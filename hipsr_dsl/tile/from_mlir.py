"""Reads a kernel's MLIR module into a `Program`."""

from __future__ import annotations

import math
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.core.signature import ScalarSpec, TensorSpec
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.kernels import FLOAT_PREDICATES, INTEGER_PREDICATES, find_kernel, reduction_identity
from hipsr_dsl.ir.locations import to_frames
from hipsr_dsl.tile.ir import Block, Definition, Op, Parameter, Program, Type, Value
from hipsr_dsl.tile.ops import AXIS, DEFINITIONS, PREDICATE
from hipsr_dsl.tile.rewriter import Builder, Setting

_NAMES = {
    "arith.constant": "constant",
    "arith.index_cast": "arith.extsi",
    "vector.step": "iota",
    "vector.broadcast": "broadcast",
    "vector.shape_cast": "reshape",
    "vector.extract": "reshape",
    "vector.transpose": "transpose",
    "vector.extract_strided_slice": "slice",
    "vector.contract": "dot",
    "vector.multi_reduction": "reduce",
    "vector.gather": "load",
    "vector.scatter": "store",
    "memref.load": "load",
    "memref.store": "store",
    "memref.extract_aligned_pointer_as_index": "ptrtoint",
    "tile.view": "inttoptr",
    "gpu.block_id": "program_id",
    "gpu.grid_dim": "num_programs",
    "gpu.barrier": "barrier",
    **{f"scf.{name}": name for name in ("for", "while", "if")},
    **{
        f"tile.{name}": name
        for name in [
            "atomic_rmw",
            "atomic_cas",
            "reduce",
            "scan",
            "gather",
            "sort",
            "histogram",
            "dot_scaled",
            "inline_asm",
            "log",
            "print",
            "assert",
        ]
    },
    **{name: name for name in DEFINITIONS if name.startswith(("arith.", "math."))},
}


def read_program(module: mlir.ir.Module, values: dict[mlir.ir.Value, Value] | None = None) -> Program:
    """`values` is given what each of the body's values became."""
    function, compute = find_kernel(module)
    reader, program = _Reader({} if values is None else values), Program("", [], Block())
    operands, body = list(compute.operands), compute.regions[0].blocks[0]
    first_out = 1 + list(compute.attributes["operandSegmentSizes"])[1]
    program.name = function.attributes["sym_name"].value
    for argument in list(function.regions[0].blocks[0].arguments)[1:]:
        position, facts = operands.index(argument), function.attributes["arg_attrs"][argument.arg_number]
        program.parameters.append(parameter := _read_parameter(argument.type, facts, position >= first_out))
        element = "ptr" if argument.type.rank else parameter.spec.dtype.mlir_name
        reader.values[body.arguments[position]] = program.body.add_argument(Type(element))
    reader.read_ops(body, program.body)
    return program


def definition_of(op: mlir.ir.Operation) -> Definition | None:
    return DEFINITIONS[_NAMES[op.name]] if op.name in _NAMES else None


def outline(op: mlir.ir.Operation) -> Op:
    """An op of the same kind and attributes, without operands: enough to ask the memory model about."""
    definition = DEFINITIONS[_NAMES[op.name]]
    return Op(definition, attributes=_read_attributes(op, definition))


def read_type(mlir_type: mlir.ir.Type) -> Type:
    if isinstance(mlir_type, mlir.ir.MemRefType):
        return Type("ptr")
    if isinstance(mlir_type, mlir.ir.VectorType):
        return Type(read_type(mlir_type.element_type).element, tuple(mlir_type.shape))
    name = str(mlir_type)
    return Type("i64" if name == "index" else name)


def _read_parameter(memref: mlir.ir.MemRefType, facts: mlir.ir.DictAttr, is_out: bool) -> Parameter:
    def holds(fact: str) -> bool:
        return f"tile.{fact}" in facts

    name, dtype = facts["tile.name"].value, dtypes.BY_NAME[facts["tile.dtype"].value]
    if memref.rank == 0:
        return Parameter(name, ScalarSpec(dtype, holds("divisible"), holds("nonzero")), "in")
    spec = TensorSpec(dtype, holds("aligned"), holds("large"), holds("reversed"), holds("overlaps"))
    return Parameter(name, spec, ("inout" if holds("inout") else "out") if is_out else "in")


def _read_attributes(op: mlir.ir.Operation, definition: Definition) -> list[Setting]:
    return [
        key(_read_attribute(op.attributes[key.name]))
        for key in definition.attributes
        if key.name in op.attributes
    ]


def _read_attribute(attribute: mlir.ir.Attribute) -> Any:
    ir = mlir.ir
    if isinstance(attribute, ir.UnitAttr):
        return True
    if isinstance(attribute, ir.DenseI64ArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, ir.ArrayAttr):
        return tuple(map(_read_attribute, attribute))
    if isinstance(attribute, ir.IntegerAttr | ir.FloatAttr | ir.BoolAttr | ir.StringAttr):
        return attribute.value
    return str(attribute).partition("<")[2].removesuffix(">")  # An enum, such as #vector.kind<add>.


def _refusal(what: str, source: mlir.ir.Operation) -> CompileError:
    return CompileError(f"{what} cannot be part of a tile kernel", frames=to_frames(source.location))


class _Reader:
    def __init__(self, values: dict[mlir.ir.Value, Value]) -> None:
        self.values = values
        self._types: dict[mlir.ir.Type, Type] = {}

    def read_ops(self, source: mlir.ir.Block, block: Block) -> None:
        *ops, terminator = source.operations
        for op in ops:
            made = self._read_op(op.operation, Builder(block.end, op.location))
            self.values.update(zip(op.results, made, strict=True))
        block.end.operands = tuple(self.values[operand] for operand in terminator.operands)
        block.end.location = terminator.location

    def _type_of(self, value: mlir.ir.Value) -> Type:
        if (known := self._types.get(value.type)) is None:
            known = self._types[value.type] = read_type(value.type)
        return known

    def _read_region(self, region: mlir.ir.Region) -> Block:
        block = Block()
        for source in region.blocks:
            self.values.update((each, block.add_argument(self._type_of(each))) for each in source.arguments)
            self.read_ops(source, block)
        return block

    def _read_op(self, source: mlir.ir.Operation, build: Builder) -> list[Value]:
        """Gives each kind of op one spelling."""
        if not (definition := definition_of(source)):
            raise _refusal(source.name, source)
        operands, types = (
            [self.values[each] for each in source.operands],
            [*map(self._type_of, source.results)],
        )
        match source.name:
            case "arith.constant":
                return [build.constant(types[0], _read_number(source, types[0]))]
            case "vector.broadcast" if operands[0].constant is not None:
                return [build.constant(types[0], operands[0].constant)]
            case "memref.load" if len(operands) == 1:  # Scalar arguments are passed by value.
                return operands
            case "arith.index_cast" if types[0] == operands[0].type:
                return operands
            case "arith.index_cast" if types[0].bits < operands[0].type.bits:
                return [build.value("arith.trunci", operands, types[0])]
            case "arith.cmpi" | "arith.cmpf":
                predicates = INTEGER_PREDICATES if source.name == "arith.cmpi" else FLOAT_PREDICATES
                predicate = PREDICATE(predicates[source.attributes["predicate"].value])
                return [build.value(source.name, operands, types[0], predicate)]
            case "gpu.block_id" | "gpu.grid_dim":
                axis = AXIS("xyz".index(_read_attribute(source.attributes["dimension"])))
                return [build.value(definition.name, [], types[0], axis)]
            case "vector.multi_reduction":
                return [_read_reduction(source, operands, types[0], build)]
            case "arith.select" if operands[0].shape != types[0].shape:
                operands[0] = build.value("broadcast", operands[:1], types[0].with_element("i1"))
            case "vector.extract" if operands[0].type.size != 1 or types[0].shape or operands[1:]:
                raise _refusal("vector.extract from a tile of several elements", source)
            case "vector.gather" | "vector.scatter" if operands.pop(1).constant != 0:
                raise _refusal(f"{source.name} with a start other than the constant 0", source)
            case "memref.load":
                operands += [build.constant(Type("i1"), 1), build.constant(types[0], 0)]
            case "memref.store":
                operands = [*operands[1:], build.constant(Type("i1"), 1), operands[0]]
        blocks = [self._read_region(region) for region in source.regions]
        attributes = _read_attributes(source, definition)
        return build.op(definition.name, operands, types, *attributes, blocks=blocks).results


def _read_number(constant: mlir.ir.Operation, type: Type) -> int | float:
    value = constant.attributes["value"]
    if type.shape and not value.is_splat:
        raise _refusal("a constant whose elements differ", constant)
    number = (value.get_splat_value() if type.shape else value).value
    return number if type.is_float else int(number)


def _read_reduction(source: mlir.ir.Operation, operands: list[Value], type: Type, build: Builder) -> Value:
    tile, start = operands
    axes, kind = tuple(source.attributes["reduction_dims"]), _read_attribute(source.attributes["kind"])
    identity, first = reduction_identity(kind, type.bits), start.constant
    if (
        len(axes) != 1
        or first is None
        or not (first == identity or math.isnan(first) and math.isnan(identity))
    ):
        raise _refusal("a reduction over several axes, or from a start other than its identity,", source)
    return build.reduce(kind, tile, axes[0])
