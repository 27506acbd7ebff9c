"""Gives every function a leading `!hipsr.context`."""

from __future__ import annotations

from hipsr_dsl.ir import mlir, types
from hipsr_dsl.ir.diagnostics import error
from hipsr_dsl.ir.editing import before, create, find_all, replace
from hipsr_dsl.ir.traits import body_of


def takes_context(function: mlir.ir.Operation) -> bool:
    inputs = function.attributes["function_type"].value.inputs
    return bool(inputs) and types.is_context(inputs[0])


def add_context_arg(module: mlir.ir.Module) -> None:
    changed = [function for function in find_all(module, "func.func") if not takes_context(function)]
    for function in changed:
        _prepend_argument(function)
    names = {function.attributes["sym_name"].value for function in changed}
    for call in find_all(module, "func.call"):
        if call.attributes["callee"].value in names:
            if (context := visible_context(call)) is None:
                raise error(call, "cannot find a visible !hipsr.context to pass to this call")
            attributes = dict(call.attributes.items())
            if "arg_attrs" in attributes:
                attributes["arg_attrs"] = _with_blank_entry(attributes["arg_attrs"])
            with before(call):
                results = [result.type for result in call.results]
                replace(call, create(call.name, [context, *call.operands], results, **attributes).results)


def visible_context(op: mlir.ir.Operation) -> mlir.ir.Value | None:
    """The context that is an argument of a region around `op`, looking no further than isolation allows."""
    while op.parent is not None:
        for argument in op.block.region.blocks[0].arguments:
            if types.is_context(argument.type):
                return argument
        op = op.parent
        if op.name.startswith(("hipsr.", "func.")):
            break
    return None


def _prepend_argument(function: mlir.ir.Operation) -> None:
    ir = mlir.ir
    signature = function.attributes["function_type"].value
    inputs = [types.context_type(), *signature.inputs]
    function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(inputs, signature.results))
    if "arg_attrs" in function.attributes:
        function.attributes["arg_attrs"] = _with_blank_entry(function.attributes["arg_attrs"])
    if not len(function.regions[0].blocks):
        return
    entry = body_of(function)
    old = list(entry.arguments)
    entry.add_argument(inputs[0], function.location)
    for argument in old:  # The bindings can only append.
        argument.replace_all_uses_with(entry.add_argument(argument.type, argument.location))
    for _ in old:
        entry.erase_argument(0)


def _with_blank_entry(argument_attributes: mlir.ir.ArrayAttr) -> mlir.ir.ArrayAttr:
    return mlir.ir.ArrayAttr.get([mlir.ir.DictAttr.get(), *argument_attributes])
