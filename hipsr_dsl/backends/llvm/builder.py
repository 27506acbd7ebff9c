"""Writes LLVM IR as text, with structured control flow and folding of integer constants."""

from __future__ import annotations

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from hipsr_dsl.core.integers import wrap

_FLOAT_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64}
_MANGLED = {"half": "f16", "bfloat": "bf16", "float": "f32", "double": "f64", "ptr": "p0"}
_FOLDS: dict[str, Callable[[int, int], int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor},
}
_SIGNED_COMPARISONS: dict[str, Callable[[int, int], bool]] = {
    **{"eq": operator.eq, "ne": operator.ne, "slt": operator.lt},
    **{"sle": operator.le, "sgt": operator.gt, "sge": operator.ge},
}


class Value(NamedTuple):
    """An operand. `known` is the signed value of every lane of an integer constant; true is -1."""

    type: str
    ref: str
    known: int | None = None

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def lanes(self) -> int:
        return lanes_of(self.type)

    @property
    def element(self) -> str:
        return element_of(self.type)


def vector_of(element: str, lanes: int) -> str:
    """The type of `lanes` elements: the element itself for one."""
    return f"<{lanes} x {element}>" if lanes > 1 else element


def structure_of(field: str, count: int) -> str:
    """The type of `count` results: the field itself for one."""
    return f"{{{', '.join([field] * count)}}}" if count > 1 else field


@functools.cache
def lanes_of(type: str) -> int:
    return int(type[1 : type.index(" ")]) if type[0] == "<" else 1


@functools.cache
def element_of(type: str) -> str:
    return type[type.index(" x ") + 3 : -1] if type[0] == "<" else type


@functools.cache
def bits_of(type: str) -> int:
    """The width of one element."""
    element = element_of(type)
    return _FLOAT_BITS.get(element) or (64 if element == "ptr" else int(element[1:]))


def is_float(type: str) -> bool:
    return element_of(type) in _FLOAT_BITS


def mangle(type: str) -> str:
    """How an overloaded intrinsic's name spells a type."""
    element = element_of(type)
    name = f"p{element[14:-1]}" if element.startswith("ptr addrspace") else _MANGLED.get(element, element)
    return f"v{lanes_of(type)}{name}" if type[0] == "<" else name


def constant(type: str, number: int | float) -> Value:
    """A constant with `number` in every lane. Integers wrap, and floats round to the type."""
    if not is_float(type):
        return _integer(type, int(number))
    if (element := element_of(type)) == "half":
        return _splat(type, f"0xH{struct.pack('>e', number).hex()}")
    rounded = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else number
    return _splat(type, f"0x{struct.pack('>d', rounded).hex()}")


@functools.lru_cache(maxsize=4096)
def _integer(type: str, number: int) -> Value:
    known = wrap(number, bits_of(type), signed=True)
    return _splat(type, ("true" if known else "false") if element_of(type) == "i1" else str(known), known)


def _splat(type: str, text: str, known: int | None = None) -> Value:
    return Value(type, f"splat ({element_of(type)} {text})" if type[0] == "<" else text, known)


def constant_vector(element: str, numbers: Sequence[int | float]) -> Value:
    if len(set(numbers)) == 1:
        return constant(vector_of(element, len(numbers)), numbers[0])
    items = ", ".join(str(constant(element, number)) for number in numbers)
    return Value(vector_of(element, len(numbers)), f"<{items}>")


def poison(type: str) -> Value:
    return Value(type, "poison")


def i32(number: int) -> Value:
    return constant("i32", number)


def i64(number: int) -> Value:
    return constant("i64", number)


def as_value(operand: Value | int, type: str) -> Value:
    return constant(type, operand) if isinstance(operand, int) else operand


TRUE, FALSE = constant("i1", 1), constant("i1", 0)


@functools.lru_cache(maxsize=1024)
def quoted(text: str) -> str:
    """`text` as an LLVM string or name, whatever characters it holds."""
    plain = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text.encode()
    )
    return f'"{"".join(plain)}"'


class Module:
    def __init__(self) -> None:
        self.functions: list[Function] = []
        self.declarations: dict[str, str] = {}
        self.lines: list[str] = []  # Globals, attributes and metadata.

    def __str__(self) -> str:
        defined = {function.name for function in self.functions}
        declared = [line for name, line in self.declarations.items() if name not in defined]
        return "\n".join([*self.lines, *declared, *map(str, self.functions), ""])


class Variable(NamedTuple):
    """A mutable local. LLVM turns these into registers and phis."""

    function: Function
    type: str
    slot: Value

    def get(self) -> Value:
        return self.function.effect(self.type, f"load {self.type}, {self.slot}")

    def set(self, value: Value) -> None:
        self.function.statement(f"store {value}, {self.slot}")


class Function:
    """One function of a module, written from top to bottom."""

    def __init__(
        self,
        module: Module,
        name: str,
        parameters: Sequence[tuple[str, str, str]],  # Type, attributes, name.
        returns: str = "void",
        prefix: str = "",
        suffix: str = "",
        stack: str = "",  # The address space of locals, such as "addrspace(5)".
    ) -> None:
        self.module, self.name, self.returns, self._stack = module, name, returns, stack
        self.suffix = suffix
        self.parameters = [Value(type, f"%{quoted(name)}") for type, _, name in parameters]
        listed = ", ".join(f"{type} {attributes} %{quoted(name)}" for type, attributes, name in parameters)
        self._heading = f"define {prefix} {returns} @{quoted(name)}({listed}) {suffix} {{\n.entry:"
        self._allocas: list[str] = []
        self._lines: list[str] = []
        self.size = 0  # About how many instructions it has so far.
        module.functions.append(self)

    def __str__(self) -> str:
        return "\n".join([self._heading, *self._allocas, *self._lines, "unreachable\n}"])

    def fresh_name(self) -> str:
        self.size += 1
        return f".{self.size}"  # No Python name starts with a dot, so none collides with a parameter.

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, type: str, text: str) -> Value:
        """An instruction whose result depends on its operands alone. A subclass may reuse an equal one."""
        return self.effect(type, text)

    def effect(self, type: str, text: str) -> Value:
        """An instruction that may read or write memory, and so runs wherever it is written."""
        name = f"%{self.fresh_name()}"
        self._lines.append(f"{name} = {text}")
        return Value(type, name)

    # Arithmetic

    def binary(self, opcode: str, left: Value, right: Value | int, flags: str = "") -> Value:
        right = as_value(right, left.type)
        if opcode in _FOLDS and left.known is not None:
            if right.known is not None:
                return constant(left.type, _FOLDS[opcode](left.known, right.known))
            if opcode != "sub":
                left, right = right, left
        match opcode, right.known:
            case (
                ("add" | "sub" | "or" | "xor" | "shl" | "lshr" | "ashr", 0)
                | ("mul" | "udiv", 1)
                | ("and", -1)
            ):
                return left
            case ("mul" | "and", 0) | ("or", -1):
                return right
        return self.emit(left.type, f"{opcode} {flags} {left}, {right.ref}")

    def add(self, left: Value, right: Value | int) -> Value:
        return self.binary("add", left, right)

    def sub(self, left: Value, right: Value | int) -> Value:
        return self.binary("sub", left, right)

    def mul(self, left: Value, right: Value | int) -> Value:
        return self.binary("mul", left, right)

    def negate(self, value: Value) -> Value:
        return self.emit(value.type, f"fneg {value}")

    def compare(self, predicate: str, left: Value, right: Value | int) -> Value:
        right = as_value(right, left.type)
        result = vector_of("i1", left.lanes)
        if left.known is not None and right.known is not None and predicate in _SIGNED_COMPARISONS:
            return constant(result, _SIGNED_COMPARISONS[predicate](left.known, right.known))
        return self.emit(
            result, f"{'fcmp' if is_float(left.type) else 'icmp'} {predicate} {left}, {right.ref}"
        )

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if condition.known is not None or if_true == if_false:
            return if_true if condition.known else if_false
        return self.emit(if_true.type, f"select {condition}, {if_true}, {if_false}")

    def cast(self, opcode: str, value: Value, element: str) -> Value:
        """Convert each lane to `element`."""
        type = vector_of(element, value.lanes)
        if type == value.type:
            return value
        if value.known is not None and opcode in ("sext", "zext", "trunc"):
            return constant(
                type, value.known % (1 << bits_of(value.type)) if opcode == "zext" else value.known
            )
        return self.emit(type, f"{opcode} {value} to {type}")

    def resize(self, value: Value, element: str) -> Value:
        """Sign-extend or truncate an integer."""
        return self.cast("sext" if bits_of(element) > bits_of(value.type) else "trunc", value, element)

    def bitcast(self, value: Value, type: str) -> Value:
        return value if type == value.type else self.emit(type, f"bitcast {value} to {type}")

    # Vectors

    def splat(self, value: Value, lanes: int) -> Value:
        if lanes == value.lanes:
            return value
        type = vector_of(value.type, lanes)
        if value.ref[0] not in "%@":
            return Value(type, f"splat ({value})", value.known)
        return self.shuffle(self.insert(poison(type), value, 0), [0] * lanes)

    def extract(self, vector: Value, lane: Value | int) -> Value:
        if vector.lanes == 1:
            return vector
        return self.emit(vector.element, f"extractelement {vector}, {as_value(lane, 'i32')}")

    def insert(self, vector: Value, value: Value, lane: Value | int) -> Value:
        if vector.lanes == 1:
            return value
        return self.emit(vector.type, f"insertelement {vector}, {value}, {as_value(lane, 'i32')}")

    def pack(self, values: Sequence[Value]) -> Value:
        vector = poison(vector_of(values[0].type, len(values)))
        for lane, value in enumerate(values):
            vector = self.insert(vector, value, lane)
        return vector

    def shuffle(self, first: Value, lanes: Sequence[int], second: Value | None = None) -> Value:
        """Pick lanes from `first` followed by `second`."""
        if second is None and list(lanes) == list(range(first.lanes)):
            return first
        if len(lanes) == 1 and lanes[0] < first.lanes:
            return self.extract(first, lanes[0])
        sources = f"{first}, {second or poison(first.type)}"
        return self.emit(
            vector_of(first.element, len(lanes)), f"shufflevector {sources}, {constant_vector('i32', lanes)}"
        )

    def fields(self, structure: Value) -> list[Value]:
        if structure.type[0] != "{":
            return [structure]
        types = structure.type[1:-1].split(", ")
        return [self.emit(type, f"extractvalue {structure}, {index}") for index, type in enumerate(types)]

    def concatenate(self, vectors: Sequence[Value]) -> Value:
        """Of vectors that have one length."""
        if len(vectors) == 1 or vectors[0].lanes == 1:
            return vectors[0] if len(vectors) == 1 else self.pack(vectors)
        half = 1 << (len(vectors) - 1).bit_length() - 1
        first, second = self.concatenate(vectors[:half]), self.concatenate(vectors[half:])
        padded = self.shuffle(second, [lane % second.lanes for lane in range(first.lanes)])
        return self.shuffle(first, range(first.lanes + second.lanes), padded)

    # Memory

    def offset(self, pointer: Value, element: str, index: Value | int) -> Value:
        """The address `index` elements on. A vector of indices gives a vector of addresses."""
        index = as_value(index, "i64")
        if index.known == 0 and index.lanes == 1:
            return pointer
        type = vector_of(pointer.element, max(pointer.lanes, index.lanes))
        return self.emit(type, f"getelementptr {element}, {pointer}, {index}")

    def load(self, type: str, pointer: Value, align: int = 1) -> Value:
        return self.effect(type, f"load {type}, {pointer}, align {align}")

    def store(self, value: Value, pointer: Value, align: int = 1) -> None:
        self.statement(f"store {value}, {pointer}, align {align}")

    def allocate(self, type: str, align: int = 0) -> Value:
        name = f"%{self.fresh_name()}"
        options = filter(None, [type, f"align {align}" if align else "", self._stack])
        self._allocas.append(f"{name} = alloca {', '.join(options)}")
        return Value(f"ptr {self._stack}".strip(), name)

    def variable(self, initial: Value) -> Variable:
        variable = Variable(self, initial.type, self.allocate(initial.type))
        variable.set(initial)
        return variable

    # Calls

    def call(self, name: str, returns: str, *arguments: Value) -> Value:
        """Call a function that may have any effect, declaring it from the types given."""
        text = self._call_text(name, returns, arguments)
        if returns == "void":
            self.statement(text)
            return poison("void")
        return self.effect(returns, text)

    def call_pure(self, name: str, returns: str, *arguments: Value) -> Value:
        return self.emit(returns, self._call_text(name, returns, arguments))

    def _call_text(self, name: str, returns: str, arguments: Sequence[Value]) -> str:
        types = ", ".join(argument.type for argument in arguments)
        self.module.declarations.setdefault(name, f"declare {returns} @{quoted(name)}({types})")
        return f"call {returns} @{quoted(name)}({', '.join(map(str, arguments))})"

    def intrinsic(self, name: str, *arguments: Value) -> Value:
        """Call a pure intrinsic that returns, and is overloaded on, the type of its first argument."""
        return self.call_pure(f"llvm.{name}.{mangle(arguments[0].type)}", arguments[0].type, *arguments)

    def pin(self, values: Sequence[Value], constraint: str) -> None:
        """An effect that costs nothing. LLVM computes the values before it, and moves no access across."""
        constraints = ",".join([constraint] * len(values))
        self.statement(f'call void asm sideeffect "", "{constraints}"({", ".join(map(str, values))})')

    def hidden(self, value: Value) -> Value:
        """The same integer or pointer, of which LLVM knows nothing."""
        return self.emit(
            value.type, f'call {value.type} asm "", "=r,0"({value}) nounwind willreturn memory(none)'
        )

    def minimum(self, left: Value, right: Value) -> Value:
        return self.select(self.compare("slt", left, right), left, right)

    def maximum(self, left: Value, right: Value) -> Value:
        return self.select(self.compare("sgt", left, right), left, right)

    # Control flow

    def label(self, name: str) -> None:
        self.statement(f"{name}:")

    def jump(self, name: str) -> None:
        self.statement(f"br label %{name}")

    def branch(self, condition: Value, if_true: str, if_false: str) -> None:
        self.statement(f"br {condition}, label %{if_true}, label %{if_false}")

    def ret(self, value: Value | None = None) -> None:
        self.statement(f"ret {value or 'void'}")
        self.label(self.fresh_name())

    @contextmanager
    def when(self, condition: Value) -> Iterator[Callable[[], None]]:
        """An `if`. Call what it yields to start the `else`."""
        then, otherwise, done = self.fresh_name(), self.fresh_name(), self.fresh_name()
        pending = [otherwise]

        def start_else() -> None:
            self.jump(done)
            self.label(pending.pop())

        self.branch(condition, then, otherwise)
        self.label(then)
        yield start_else
        if pending:
            start_else()
        self.jump(done)
        self.label(done)

    def only_if(self, condition: Value) -> AbstractContextManager[object]:
        return nullcontext() if condition.known else self.when(condition)

    @contextmanager
    def loop(self) -> Iterator[Callable[[Value], None]]:
        """An endless loop. Call what it yields with a condition, to leave unless that holds."""
        top, done = self.fresh_name(), self.fresh_name()

        def continue_while(condition: Value) -> None:
            rest = self.fresh_name()
            self.branch(condition, rest, done)
            self.label(rest)

        self.jump(top)
        self.label(top)
        yield continue_while
        self.jump(top)
        self.label(done)

    @contextmanager
    def loop_while(self, test: Callable[[], Value]) -> Iterator[Callable[[Value], None]]:
        """A `loop` that is written with its test before it and at its end."""
        with self.only_if(test()), self.loop() as continue_while:
            yield continue_while
            continue_while(test())

    @contextmanager
    def count(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Count upwards in signed arithmetic, which must not overflow. Plain ints are i64."""
        type = next((bound.type for bound in (start, stop, step) if isinstance(bound, Value)), "i64")
        counter = self.variable(as_value(start, type))
        with self.loop() as continue_while:
            index = counter.get()
            continue_while(self.compare("slt", index, stop))
            yield index
            counter.set(self.binary("add", index, step, "nsw"))
