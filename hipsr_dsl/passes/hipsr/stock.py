"""MLIR's own passes, with what they would do to hipsr's ops if they knew them."""

from __future__ import annotations

from hipsr_dsl.errors import HipsrError
from hipsr_dsl.ir import mlir, ops
from hipsr_dsl.ir.diagnostics import from_mlir
from hipsr_dsl.ir.editing import before, create, find_all, is_unused, is_visible, ops_in, replace
from hipsr_dsl.ir.traits import body_of, terminator_of


def run_stock(module: mlir.ir.Module, name: str, options: str = "") -> None:
    try:
        mlir.run_stock_passes(module, f"{name}{{{options}}}" if options else name)
    except mlir.ir.MLIRError as failure:
        raise from_mlir(failure) from None
    except ValueError as failure:
        raise HipsrError(f"cannot run {name}: {str(failure).strip().splitlines()[0]}") from None


def cse(module: mlir.ir.Module) -> None:
    _merge_constants(module)
    run_stock(module, "cse")


def canonicalize(module: mlir.ir.Module, *, options: str = "") -> None:
    changed = True
    while changed:
        run_stock(module, "canonicalize", options)
        changed = any(
            [_fold_requested_shapes(module), _merge_constants(module), _remove_dead_regions(module)]
        )


def _fold_requested_shapes(module: mlir.ir.Module) -> bool:
    changed = False
    for op in find_all(module, ops.EXPAND.name):
        context, source, *shape, init = op.operands
        constant = mlir.defining_op(shape[0]) if shape else None
        if constant is None or constant.name != "arith.constant":
            continue
        if isinstance(sizes := constant.attributes["value"], mlir.ir.DenseIntElementsAttr):
            attributes = dict(op.attributes.items(), shape_attr=mlir.ir.DenseI64ArrayAttr.get(list(sizes)))
            with before(op):
                results = [result.type for result in op.results]
                replace(op, create(op.name, [context, source, init], results, **attributes).results)
            changed = True
    return changed


def _merge_constants(module: mlir.ir.Module) -> bool:
    """Constants are pure: an unused one goes, and so does the repeat of one in the same isolated region."""
    changed = False
    kept: dict[object, list[mlir.ir.Value]] = {}
    for op in find_all(module, ops.CONSTANT.name):
        scope = op.parent
        while scope.parent is not None and not scope.name.startswith(("hipsr.", "func.")):
            scope = scope.parent
        equals = kept.setdefault((scope, op.result.type, *op.attributes.items()), [])
        earlier = next((value for value in equals if is_visible(value, op)), None)
        if earlier is None and not is_unused(op):
            equals.append(op.result)
            continue
        if earlier is not None:
            op.result.replace_all_uses_with(earlier)
        op.erase()
        changed = True
    return changed


def _remove_dead_regions(module: mlir.ir.Module) -> bool:
    """A compute or a domain has the effects of its body. A placeholder's consumer has to stay."""
    changed = False
    for name in (ops.COMPUTE.name, ops.POOL_DOMAIN.name):
        for op in find_all(module, name):
            sources = [mlir.defining_op(operand) for operand in op.operands]
            if any(source and source.name == ops.PLACEHOLDER.name for source in sources):
                continue
            if is_unused(op) and not _has_effects(op):
                op.erase()
                changed = True
    return changed


def _has_effects(op: mlir.ir.Operation) -> bool:
    """Whether MLIR keeps anything of a copy of the body that yields nothing."""
    scratch = mlir.ir.Module.create(op.location)
    copy = op.clone(ip=mlir.ir.InsertionPoint(scratch.body)).operation
    with before(end := terminator_of(copy)):
        create(end.name)
    end.erase()
    with before(copy):  # The copy must not keep uses of values in the real module.
        for position, operand in enumerate(op.operands):
            copy.operands[position] = create("ub.poison", [], [operand.type]).result
    run_stock(scratch, "canonicalize")
    return any(nested.name != ops.CONSTANT.name for nested in ops_in(body_of(copy))[:-1])
