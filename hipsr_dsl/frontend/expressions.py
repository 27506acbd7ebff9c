"""Evaluates expressions, to Python values at compile time and to tensors otherwise."""

from __future__ import annotations

import ast
import copy
import functools
import inspect
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from hipsr_dsl import language
from hipsr_dsl.errors import CompileError
from hipsr_dsl.frontend import operators
from hipsr_dsl.frontend.logical import short_circuit
from hipsr_dsl.frontend.scope import Scope, from_host, suggest
from hipsr_dsl.ir_builder import arithmetic, control, indexing, shapes
from hipsr_dsl.ir_builder.builder import on_host
from hipsr_dsl.ir_builder.limits import MAX_UNROLL
from hipsr_dsl.ir_builder.values import (
    Number,
    Pointer,
    Record,
    describe,
    static,
    static_int,
    tensor,
    to_tensor,
)
from hipsr_dsl.language.registry import METHODS
from hipsr_dsl.source.function import DeviceFunction

_TENSOR_PROPERTIES = ("dtype", "shape", "type", "numel")
_TENSORS_ARE_POINTERS = "A tensor arrives as a pointer to its start. Pass its sizes and strides as arguments."
_ADVICE = {
    ast.Lambda: ("a lambda", "Define a @hipsr.kernel function outside the kernel."),
    ast.FunctionDef: ("a nested function", "Define it outside the kernel, with @hipsr.kernel."),
    ast.NamedExpr: ("a `:=` that may be skipped or repeated", "Assign in a statement of its own."),
    ast.Try: ("`try`", "Test for the failure with `if`."),
    ast.Raise: ("`raise`", "Use tl.static_assert or tl.device_assert."),
    ast.Import: ("`import`", "Import outside the kernel."),
    ast.ImportFrom: ("`import`", "Import outside the kernel."),
    ast.Global: ("`global`", "Kernels can read globals, but they write only to tensors."),
    ast.Nonlocal: ("`nonlocal`", "Kernels can read captured variables, but they write only to tensors."),
    ast.Set: ("a set", "Use a tuple."),
    ast.Dict: ("a dict", "Use a tuple or a named tuple."),
}


def unsupported(node: ast.AST) -> CompileError:
    what, fix = _ADVICE.get(type(node), (f"Python's {type(node).__name__.lower()}", ""))
    return CompileError(f"{what} cannot be part of a kernel", fix)


@dataclass(frozen=True)
class BoundMethod(Record):
    function: Any
    owner: Any


class Evaluator(Scope):
    def evaluate(self, node: ast.expr) -> Any:
        outer = self.builder.place
        self.go_to(node)
        if (rule := getattr(self, f"_evaluate_{type(node).__name__}", None)) is None:
            raise unsupported(node)
        value = rule(node)
        self.builder.place = outer
        return value

    def evaluate_condition(self, node: ast.expr) -> bool | tensor:
        """A Python bool for a compile-time value, or else a boolean scalar."""
        if not isinstance(value := self.evaluate(node), tensor):
            return on_host(bool, value)
        if value.numel > 1:
            self.go_to(node)
            raise CompileError(
                f"a condition must be one value, but this is {describe(value)}",
                "Choose by element with tl.where(condition, a, b), or reduce it first, as with tl.max.",
            )
        if isinstance(value, Pointer):
            return value.origins != {None} or arithmetic.truth(language.cast(value, language.int64))
        return arithmetic.truth(shapes.reshape(value, ()))

    def bind(self, target: ast.expr, value: Any) -> None:
        match target:
            case ast.Name(name):
                self.variables[name] = value
            case ast.Tuple(targets) | ast.List(targets):
                for each, item in zip(targets, _unpack(value, targets), strict=True):
                    self.bind(each.value if isinstance(each, ast.Starred) else each, item)
            case ast.Subscript():
                _, replace = self.locate(target)
                replace(value)
            case _:
                raise self._not_assignable(target)

    def locate(self, target: ast.expr) -> tuple[Any, Callable[[Any], None]]:
        """A target's value, and a function that replaces it without evaluating its indices again."""
        if not isinstance(target, ast.Subscript):
            return self.evaluate(target), functools.partial(self.bind, target)
        root = target.value
        while isinstance(root, ast.Subscript):
            root = root.value
        items, replace_items = self.locate(target.value)
        if type(items) is not tuple or not isinstance(root, ast.Name):
            raise self._not_assignable(target)
        whole = self.variables.get(root.id)
        index = self._tuple_index(target.value, items, self.evaluate(target.slice))

        def replace(value: Any) -> None:
            if self.variables.get(root.id) is not whole:
                raise CompileError(
                    f"`:=` replaces `{root.id}` while one of its items is being assigned",
                    "Assign in a statement of its own.",
                )
            changed = list(items)
            changed[index] = value
            replace_items(tuple(changed))

        return from_host(items[index]), replace

    def _not_assignable(self, target: ast.expr) -> CompileError:
        self.go_to(target)
        return CompileError(
            "only variables and the items of tuples can be assigned to",
            "Write to memory with tl.store(pointer + offsets, value). Change a tile with tl.where.",
        )

    def unrolled(self, iterable: Any) -> Any:
        """The items of a compile-time loop."""
        if isinstance(iterable, language.range):
            iterable = range(*(static_int(bound, "a bound of an unrolled loop") for bound in iterable.bounds))
        if not isinstance(iterable, range | tuple):
            raise CompileError(
                f"a loop runs over a range or a tuple, but this is {describe(iterable)}",
                "Operate on a whole tile at once, or loop over range(...) and load each element.",
            )
        if iterable[MAX_UNROLL:]:
            raise CompileError(
                f"this loop would be unrolled more than {MAX_UNROLL:,} times", "Use a `for` loop over range."
            )
        return iterable

    def _evaluate_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _evaluate_Name(self, node: ast.Name) -> Any:
        return self.lookup(node.id)

    def _evaluate_Tuple(self, node: ast.Tuple | ast.List) -> tuple[Any, ...]:
        return tuple(self._spread(node.elts))

    _evaluate_List = _evaluate_Tuple

    def _spread(self, nodes: list[ast.expr]) -> Iterator[Any]:
        for node in nodes:
            if isinstance(node, ast.Starred):
                yield from self.unrolled(self.evaluate(node.value))
            else:
                yield self.evaluate(node)

    def _evaluate_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> tuple[Any, ...]:
        inner = copy.copy(self)
        inner.variables = dict(self.variables)
        return tuple(inner.evaluate(node.elt) for _ in inner._comprehend(node.generators))

    _evaluate_GeneratorExp = _evaluate_ListComp

    def _comprehend(self, clauses: list[ast.comprehension]) -> Iterator[None]:
        if not clauses:
            yield
            return
        for item in self.unrolled(self.evaluate(clauses[0].iter)):
            self.builder.count_step()
            self.bind(clauses[0].target, item)
            if all(self.evaluate_condition(test) for test in clauses[0].ifs):
                yield from self._comprehend(clauses[1:])

    def _evaluate_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.evaluate, node.values))

    def _evaluate_FormattedValue(self, node: ast.FormattedValue) -> str:
        value = static(self.evaluate(node.value))
        value = repr(value) if node.conversion == ord("r") else value
        return on_host(format, value, self.evaluate(node.format_spec) if node.format_spec else "")

    def _evaluate_Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and static(self.evaluate(part)) for part in (node.lower, node.upper, node.step)))

    def _evaluate_UnaryOp(self, node: ast.UnaryOp) -> Any:
        return operators.apply(node.op, self.evaluate(node.operand))

    def _evaluate_BinOp(self, node: ast.BinOp) -> Any:
        return operators.apply(node.op, self.evaluate(node.left), self.evaluate(node.right))

    def _evaluate_Compare(self, node: ast.Compare) -> Any:
        def links() -> Iterator[Any]:
            left = self.evaluate(node.left)
            for symbol, operand in zip(node.ops, node.comparators, strict=True):
                right = self.evaluate(operand)
                yield operators.apply(symbol, left, right)
                left = right

        return short_circuit(links(), is_or=False)

    def _evaluate_BoolOp(self, node: ast.BoolOp) -> Any:
        is_or = isinstance(node.op, ast.Or)

        def operands() -> Iterator[Any]:
            """Those after a known scalar that decides are evaluated too, but need not compile."""
            is_decided = False
            for operand in node.values:
                if is_decided and not self.builder.dry_run(lambda: [self.evaluate(operand)]):  # noqa: B023
                    return
                yield (value := self.evaluate(operand))
                is_decided |= static(value) is not value and bool(value) is is_or

        return short_circuit(operands(), is_or)

    def _evaluate_IfExp(self, node: ast.IfExp) -> Any:
        if isinstance(condition := self.evaluate_condition(node.test), bool):
            return self.evaluate(node.body if condition else node.orelse)
        sides = (functools.partial(self.evaluate, side) for side in (node.body, node.orelse))
        chosen = control.conditional(condition, *sides)
        return to_tensor(chosen) if isinstance(chosen, Number) else chosen  # Even if both are one number.

    def _evaluate_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.evaluate(node.value), self.evaluate(node.slice)
        if isinstance(owner, tensor | Number):
            return indexing.subscript(to_tensor(owner), key)
        if isinstance(owner, tuple) and not isinstance(key, slice):
            return from_host(owner[self._tuple_index(node.value, owner, key)])
        if hasattr(type(owner), "__dlpack__"):
            raise CompileError("a kernel cannot index an array that it captures", "Pass it as an argument.")
        return from_host(on_host(lambda: owner[static(key)]))

    def _tuple_index(self, node: ast.expr, items: tuple[Any, ...], key: Any) -> int:
        if -len(items) <= (index := static_int(key, "a tuple's index")) < len(items):
            return index
        if not (isinstance(node, ast.Attribute) and node.attr == "shape"):
            raise CompileError(f"there is no item {index} in {describe(items)}")
        owner = self.evaluate(node.value)
        fix = _TENSORS_ARE_POINTERS if isinstance(owner, Pointer) else ""
        raise CompileError(f"there is no axis {index} in {describe(owner)}", fix)

    def _evaluate_Attribute(self, node: ast.Attribute) -> Any:
        return get_attribute(self.evaluate(node.value), node.attr)

    def _evaluate_Call(self, node: ast.Call) -> Any:
        function, args = self.evaluate(node.func), tuple(self._spread(node.args))
        kwargs: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            kwargs |= {keyword.arg: value} if keyword.arg else on_host(lambda given: dict(**given), value)
        return self.builder.call(function, *args, **kwargs)


def _unpack(value: Any, targets: list[ast.expr]) -> tuple[Any, ...]:
    star = next((index for index, each in enumerate(targets) if isinstance(each, ast.Starred)), None)
    if isinstance(value, tuple) and star is not None and len(value) >= len(targets) - 1:
        end = star + len(value) - len(targets) + 1
        return (*value[:star], value[star:end], *value[end:])
    if not isinstance(value, tuple) or len(value) != len(targets):
        raise CompileError(f"{describe(value)} cannot be unpacked into {len(targets)} variables")
    return value


def get_attribute(owner: Any, name: str) -> Any:
    if isinstance(owner, tensor) or (
        isinstance(owner, Number) and name != "value" and not hasattr(owner, name)
    ):
        return _tensor_attribute(to_tensor(owner), name)
    if isinstance(function := getattr(type(owner), name, None), DeviceFunction):
        is_static = isinstance(inspect.getattr_static(type(owner), name), staticmethod)
        return function if is_static else BoundMethod(function, owner)
    if on_host(hasattr, owner, name):
        return from_host(on_host(getattr, owner, name))
    if name == "value":  # Compile-time values are held without their constexpr wrappers.
        return owner
    what = f"the module {owner.__name__}" if isinstance(owner, types.ModuleType) else describe(owner)
    fix = "A list in a kernel is a tuple. Grow it with items = items + [item]." if name == "append" else ""
    raise CompileError(f"{what} has no attribute `{name}`", fix or suggest(name, dir(owner)))


def _tensor_attribute(x: tensor, name: str) -> Any:
    if name in _TENSOR_PROPERTIES:
        return getattr(x, name)
    if name == "T":
        return language.trans(x)
    if name in METHODS:
        return BoundMethod(METHODS[name], x)
    if static(x) is not x and (name == "value" or hasattr(static(x), name)):
        return get_attribute(static(x), name)
    fix = suggest(name, [*METHODS, *_TENSOR_PROPERTIES])
    if isinstance(x, Pointer) and name in ("stride", "strides", "size"):
        fix = _TENSORS_ARE_POINTERS
    elif name in ("astype", "float", "half", "int", "long"):
        fix = "Convert with .to(), as in x.to(tl.float32)."
    raise CompileError(f"{describe(x)} has no attribute `{name}`", fix)
