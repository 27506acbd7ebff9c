"""The ops of the hipsr dialect, each with its operands, its syntax and its rules."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hipsr_dsl.ir import mlir, types
from hipsr_dsl.ir.definition import Group, OpDefinition, Rule
from hipsr_dsl.ir.diagnostics import op_error
from hipsr_dsl.ir.traits import DESTINATION_PASSING, ISOLATED, REGION_EDGES, SingleBlock, Terminator, body_of

_CTX = Group("ctx", types.CONTEXT)
_TENSOR_RESULTS = Group("results", types.TENSOR, "many")


def _check_compute(op: mlir.ir.Operation) -> None:
    results, outputs = len(op.results), len(COMPUTE.destinations(op))
    if results not in (0, outputs):
        raise op_error(op, f"expects one result per output, but got {results} results and {outputs} outputs")


COMPUTE = OpDefinition(
    "hipsr.compute",
    (_CTX, Group("inputs", types.DATA, "many"), Group("outputs", types.DATA, "many", is_destination=True)),
    Group("results", types.DATA, "many"),
    regions=1,
    traits=(SingleBlock("hipsr.compute_yield"), REGION_EDGES, ISOLATED),
    rule=_check_compute,
    syntax="($ctx) ins([$inputs : @inputs]) outs([$outputs : @outputs]) ^[ : @results]{}",
)
COMPUTE_YIELD = OpDefinition(
    "hipsr.compute_yield",
    (Group("values", types.DATA, "many"),),
    traits=(Terminator(("hipsr.compute",)),),
    syntax="[ $values : @values]{}",
)


def is_barrier(op: mlir.ir.Operation) -> bool:
    """Whether `op` is a placeholder whose shapes depend on the values of its inputs."""
    return op.name == PLACEHOLDER.name and (
        types.PLACEHOLDER_TYPE.case_of(op.attributes["placeholder_type"]) == "barrier"
    )


def shape_region_types(placeholder: mlir.ir.Operation) -> list[mlir.ir.Type]:
    """The types of the arguments that a placeholder's region takes."""
    if is_barrier(placeholder):
        return [operand.type for operand in placeholder.operands]
    return [types.shape_type()] * (len(placeholder.operands) - 1)


def consumer_of(placeholder: mlir.ir.Operation) -> mlir.ir.Operation:
    """The one op whose destinations a placeholder stands for."""
    consumers = []
    for result in placeholder.results:
        uses = [use for use in result.uses if use.owner.operation.name not in _SHAPE_GRAPH_USERS]
        if not all(map(is_destination, uses)):
            raise op_error(
                placeholder,
                "requires each result use to be a placeholder input, pool-domain yield, "
                "or an outs operand of a hipsr operation",
            )
        if len(uses) != 1:
            raise op_error(placeholder, "requires each result to initialize exactly one hipsr operation")
        consumers.append(uses[0].owner.operation)
        if consumers[-1] != consumers[0]:
            raise op_error(placeholder, "requires all results to initialize the same hipsr operation")
    return consumers[0]


def is_destination(use: mlir.ir.OpOperand) -> bool:
    user = use.owner.operation
    if (definition := OPS.get(user.name)) is None:
        return False
    definition.check_counts(user)  # The verifier may not have reached it yet.
    return use.operand_number in definition.destinations(user)


_SHAPE_GRAPH_USERS = ("hipsr.placeholder", "hipsr.pool_domain_yield")
_SHAPE_GRAPH_SOURCES = ("hipsr.placeholder", "arith.constant", "hipsr.constant")


def _check_placeholder(op: mlir.ir.Operation) -> None:
    if not len(op.results):
        raise op_error(op, "must produce at least one tensor outs operand")
    for index, value in enumerate(PLACEHOLDER.group(op, "inputs")):
        if (source := mlir.defining_op(value)) and source.name not in _SHAPE_GRAPH_SOURCES:
            raise op_error(
                op,
                f"input {index} must be a block argument or a result of hipsr.placeholder, "
                f"arith.constant, or hipsr.constant; got result of '{source.name}'",
            )
    consumer_of(op)
    if len(op.regions[0].blocks):
        _check_shape_region(op, body_of(op).arguments, shape_region_types(op))


def _check_shape_region(
    op: mlir.ir.Operation, arguments: Sequence[mlir.ir.Value], expected: Sequence[mlir.ir.Type]
) -> None:
    if len(arguments) != len(expected):
        raise op_error(
            op,
            "shape region block argument count does not match the placeholder type layout; "
            f"expected {len(expected)}, got {len(arguments)}",
        )
    for index, (argument, type) in enumerate(zip(arguments, expected, strict=True)):
        if argument.type != type:
            raise op_error(
                op,
                f"shape region block argument {index} type '{argument.type}' "
                f"does not match expected type '{type}'",
            )


PLACEHOLDER = OpDefinition(
    "hipsr.placeholder",
    (_CTX, Group("inputs", types.TENSOR, "many")),
    _TENSOR_RESULTS,
    {"placeholder_type": types.PLACEHOLDER_KIND},
    regions=1,
    traits=(SingleBlock("hipsr.shape_yield", optional=True), ISOLATED),
    rule=_check_placeholder,
    syntax="($ctx)[ ins($inputs : @inputs)]{} : @results[ shape_region ^]",
)


def _check_shape_yield(op: mlir.ir.Operation) -> None:
    expected, found = len(op.parent.results), len(op.operands)
    if expected != found:
        raise op_error(
            op,
            f"must yield one !shape.shape per enclosing placeholder result; expected {expected}, got {found}",
        )


SHAPE_YIELD = OpDefinition(
    "hipsr.shape_yield",
    (Group("shapes", types.SHAPE, "many"),),
    traits=(Terminator(("hipsr.placeholder",)),),
    rule=_check_shape_yield,
    syntax=" $shapes{} : @shapes",
)
POOL_DOMAIN = OpDefinition(
    "hipsr.pool_domain",
    (Group("values", types.ANY, "many"),),
    Group("results", types.ANY, "many"),
    {"domain_id": types.I64},
    regions=1,
    traits=(SingleBlock("hipsr.pool_domain_yield"), REGION_EDGES, ISOLATED),
    syntax="([$values : @values]) ^[ -> @results]{}",
)
POOL_DOMAIN_YIELD = OpDefinition(
    "hipsr.pool_domain_yield",
    (Group("values", types.ANY, "many"),),
    traits=(Terminator(("hipsr.pool_domain",)),),
    syntax=COMPUTE_YIELD.syntax,
)


def _destination_passing(
    name: str, inputs: Sequence[Group], ins: str, rule: Rule | None = None, **optional: types.Constraint
) -> OpDefinition:
    return OpDefinition(
        name,
        (_CTX, *inputs, Group("init", types.DEVICE, is_destination=True)),
        _TENSOR_RESULTS,
        optional_attributes=optional,
        traits=(DESTINATION_PASSING,),
        rule=rule,
        syntax=f"($ctx) ins({ins}) outs($init : @init){{}}[ : @results]",
    )


def _binary(name: str, rule: Rule | None = None) -> OpDefinition:
    inputs = Group("lhs", types.DEVICE), Group("rhs", types.DEVICE)
    return _destination_passing(name, inputs, "$lhs, $rhs : @lhs, @rhs", rule)


def _check_matmul(op: mlir.ir.Operation) -> None:
    for name, operand in zip("AB", op.operands[1:3], strict=True):
        if operand.type.rank == 0:
            raise op_error(op, f"operand {name} must be at least 1-D")


def _check_expand(op: mlir.ir.Operation) -> None:
    _, source, *shape, init = (operand.type for operand in op.operands)
    if shape and "shape_attr" in op.attributes:
        raise op_error(op, "cannot have both shape operand and shape_attr attribute")
    if not shape and "shape_attr" not in op.attributes:
        raise op_error(op, "must have either shape operand or shape_attr attribute")
    if shape and shape[0].rank != 1:
        raise op_error(op, "shape must be rank-1")
    if shape and str(shape[0].element_type) != "i64":
        raise op_error(op, "shape element type must be i64")
    if shape and not shape[0].has_static_shape:
        raise op_error(op, "shape length must be static")
    if source.element_type != init.element_type:
        raise op_error(op, "input and output element types must match")
    rank = max(source.rank, shape[0].shape[0] if shape else len(op.attributes["shape_attr"]))
    if init.rank != rank:
        raise op_error(
            op, f"output rank must equal max(input rank, shape length); expected {rank}, got {init.rank}"
        )


ADD = _binary("hipsr.add")
MUL = _binary("hipsr.mul")
MATMUL = _binary("hipsr.matmul", _check_matmul)
CAST = _destination_passing("hipsr.cast", [Group("input", types.DEVICE)], "$input : @input")
EXPAND = _destination_passing(
    "hipsr.expand",
    [Group("input", types.DEVICE), Group("shape", types.HOST, "optional")],
    "$input[, $shape] : @input[, @shape]",
    _check_expand,
    shape_attr=types.I64_ARRAY,
)


def _check_constant(op: mlir.ir.Operation) -> None:
    value = op.attributes["value"]
    if isinstance(value, mlir.ir.DenseElementsAttr):
        if value.is_splat and math.prod(value.type.shape) > 1:
            raise op_error(op, "splat value is not supported.")
    elif not types.is_resource(value):
        raise op_error(op, "value must be dense<...> or dense_resource<...>")


CONSTANT = OpDefinition(
    "hipsr.constant",
    results=Group("results", types.DEVICE),
    attributes={"value": types.ELEMENTS},
    optional_attributes={"index": types.I64, "offset": types.I64, "size": types.I64},
    rule=_check_constant,
    syntax="{} : @results",
)
PRESERVE_SHAPE = OpDefinition(
    "hipsr.preserve_shape",
    (Group("shape", types.SHAPE), Group("data", types.SHAPED)),
    syntax=" $shape, $data{} : @data",
)
GET_POOL = OpDefinition(
    "hipsr.get_pool",
    (_CTX, Group("size", types.INDEX)),
    Group("results", types.DEVICE_MEMREF),
    {"domain_id": types.I64},
    syntax="($ctx, $size){} : @results",
)


def _check_alloc_output(op: mlir.ir.Operation) -> None:
    expected, found = len(types.dynamic_axes(op.result.type)), len(op.operands) - 1
    if expected != found:
        raise op_error(op, f"expected {expected} dynamic size operand(s), got {found}")


ALLOC_OUTPUT = OpDefinition(
    "hipsr.alloc_output",
    (_CTX, Group("sizes", types.INDEX, "many")),
    Group("results", types.MEMREF),
    {"out_idx": types.I64},
    rule=_check_alloc_output,
    syntax="($ctx[, $sizes]){} : @results",
)

OPS = {value.name: value for value in list(globals().values()) if isinstance(value, OpDefinition)}
