"""The run-time values of a kernel, and their types. Compile-time values are plain Python objects."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.core.dtypes import dtype
from hipsr_dsl.core.integers import wrap
from hipsr_dsl.core.signature import TensorSpec
from hipsr_dsl.errors import CompileError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir_builder.builder import Draft, Shape, current
from hipsr_dsl.ir_builder.folding import fold, represent
from hipsr_dsl.ir_builder.limits import MAX_TILE_ELEMENTS

Number = bool | int | float


@dataclass(frozen=True)
class pointer_type:
    """The type of a pointer to `element_ty`."""

    element_ty: dtype
    primitive_bitwidth = 64

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        object.__setattr__(self, "element_ty", element_ty)

    @property
    def scalar(self) -> pointer_type:
        return self

    def is_ptr(self) -> bool:
        return True

    def __getattr__(self, attribute: str) -> Any:
        """A pointer fails every other test that a dtype has."""
        if not attribute.startswith("is_") or not hasattr(dtypes.int32, attribute):
            raise AttributeError(f"a pointer type has no attribute {attribute!r}")
        return lambda: False

    def __repr__(self) -> str:
        return f"pointer<{self.element_ty}>"


@dataclass(frozen=True)
class block_type:
    """The type of a tile."""

    element_ty: Any
    shape: Shape

    @property
    def scalar(self) -> Any:
        return self.element_ty

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def get_block_shapes(self) -> Shape:
        return self.shape

    def is_block(self) -> bool:
        return True

    def is_ptr(self) -> bool:
        return False

    def __repr__(self) -> str:
        return f"{self.element_ty}{list(self.shape)}"


class tensor:
    """A run-time scalar or tile. One that is a known `constant` gets an op only when it is used.

    Being known must change no result, so a `constant` counts as a compile-time value only where a run-time
    one would be refused. A Python float has an `unrounded` float64 too. A number that `and` or `or` gives has
    its `truth`, which may be known when the number is not.
    """

    __slots__ = ("_handle", "constant", "dtype", "shape", "truth", "unrounded")

    def __init__(
        self, handle: mlir.ir.Value | None, dtype: Any, shape: Shape = (), constant: Any = None
    ) -> None:
        if shape and math.prod(shape) > MAX_TILE_ELEMENTS:
            raise CompileError(
                f"a tile of shape {list(shape)} has more than the {MAX_TILE_ELEMENTS:,} elements allowed",
                "Work through the data in a loop over smaller tiles.",
            )
        self._handle = handle
        self.dtype = dtype
        self.shape = shape
        self.constant = constant
        self.unrounded: tensor | None = None
        self.truth: tensor | None = None

    def with_unrounded(self, unrounded: tensor | None) -> tensor:
        copy = tensor(self._handle, self.dtype, self.shape, self.constant)
        copy.unrounded = unrounded
        return copy

    @property
    def handle(self) -> mlir.ir.Value:
        if self._handle is not None:
            return self._handle
        builder, bits = current(), self.dtype.primitive_bitwidth
        number = wrap(self.constant, bits, signed=bits > 1) if self.dtype.is_int() else self.constant
        return builder.constant(builder.type(self.dtype, self.shape), number)

    @property
    def type(self) -> Any:
        return block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def __bool__(self) -> bool:
        if static(self) is not self:
            return bool(self.constant)
        raise CompileError(f"a compile-time value is needed here, but this is {describe(self)}")

    def __eq__(self, other: object) -> bool:
        """For the user's plain Python, such as `items.count(3)`. It also keeps tensors out of sets."""
        if not isinstance(other, tensor | Number):
            return NotImplemented
        for each in (self, other):
            if isinstance(static(each), tensor):
                raise CompileError(
                    f"plain Python cannot compare {describe(each)} that is known only at run time",
                    "Compare it with == in a @hipsr.kernel function.",
                )
        return bool(static(self) == static(other))

    def __repr__(self) -> str:
        return repr(self.type)


@dataclass(eq=False)
class Buffer:
    """A tensor argument, and what the kernel has done with it so far."""

    name: str
    spec: TensorSpec
    handle: Any  # An `mlir.ir.Value`. From Python 3.15 a dataclass looks that up, which would load MLIR.
    read_only: bool = False
    is_read: bool = False
    is_written: bool = False
    has_escaped: bool = False  # Its address has been turned into an integer.


class Pointer(tensor):
    """A scalar base, and signed offsets that count elements.

    The base is an argument or an int64 address. `origins` holds the arguments that it may point into,
    and `None` if it was made from an integer.
    """

    __slots__ = ("base", "offsets", "origins")

    def __init__(
        self, base: Buffer | tensor, offsets: tensor, element: dtype, origins: frozenset[Buffer | None]
    ) -> None:
        super().__init__(None, pointer_type(element), offsets.shape)
        self.base = base
        self.offsets = offsets
        self.origins = origins

    @property
    def handle(self) -> mlir.ir.Value:
        raise _not_a_number(self)

    def at(self, offsets: tensor) -> Pointer:
        return Pointer(self.base, offsets, self.dtype.element_ty, self.origins)


class Record:
    """An unchanging dataclass, such as a descriptor, whose fields may pass through branches and loops."""


def emit(
    name: str,
    operands: Sequence[tensor],
    element: dtype,
    shape: Shape,
    blocks: Sequence[Draft] = (),
    **attributes: Any,
) -> tensor:
    """Append an op with one result, unless it folds."""
    builder, result = current(), tensor(None, element, shape)
    if isinstance(folded := fold(name, operands, element, attributes), tensor):
        return folded if folded.dtype is element else tensor(folded.handle, element, shape)
    if folded is not None:
        return constant(folded, element, shape)
    handles = [operand.handle for operand in operands]
    result._handle = builder.create(name, handles, [builder.type(element, shape)], blocks, attributes).result
    return result


def constant(number: Number, element: dtype, shape: Shape = ()) -> tensor:
    """`number` in every element. An integer wraps around, and a float is rounded."""
    return tensor(None, element, shape, represent(number, element))


def from_handle(handle: mlir.ir.Value, element: dtype | None = None) -> tensor:
    """Wrap an MLIR scalar or vector. Integers are signed unless `element` says otherwise."""
    type = handle.type
    is_tile = isinstance(type, mlir.ir.VectorType)
    name = str(type.element_type if is_tile else type)
    element = element or next(each for each in dtypes.BY_NAME.values() if each.mlir_name == name)
    return tensor(handle, element, tuple(type.shape) if is_tile else ())


def literal_dtype(number: Number) -> dtype:
    if isinstance(number, bool):
        return dtypes.int1
    if isinstance(number, float):
        is_normal = dtypes.float32.smallest_normal <= abs(number) <= dtypes.float32.largest_finite
        return dtypes.float32 if is_normal or number == 0 or not math.isfinite(number) else dtypes.float64
    for candidate in (dtypes.int32, dtypes.uint32, dtypes.int64, dtypes.uint64):
        if candidate.get_int_min_value() <= number <= candidate.get_int_max_value():
            return candidate
    raise CompileError(f"an integer of {number.bit_length()} bits does not fit in 64")


def to_tensor(value: Any) -> tensor:
    """A tensor or pointer as it is, or a Python number as a scalar of its literal type."""
    if isinstance(value, tensor):
        return value
    if not isinstance(value, Number):
        raise _not_a_number(value)
    literal = constant(value, literal_dtype(value))
    if literal.dtype is dtypes.float32:
        literal.unrounded = constant(value, dtypes.float64)
    return literal


def to_numeric(value: Any) -> tensor:
    if isinstance(value, Pointer):
        raise _not_a_number(value)
    return to_tensor(value)


def static(value: Any) -> Any:
    """The Python number that a scalar is known to equal, or else `value` itself."""
    if type(value) is not tensor or value.constant is None or value.shape:
        return value
    return value.constant if value.unrounded is None else value.unrounded.constant or value.constant


def static_int(value: Any, what: str) -> int:
    value = static(value)
    if isinstance(value, tensor):
        raise CompileError(
            f"{what} must be known at compile time, but it is {describe(value)} known only at run time",
            "Annotate the parameter that it comes from with tl.constexpr. "
            "For a size that varies, use a fixed tile size and a mask.",
        )
    if not isinstance(value, int):
        fix = "Divide with // to keep an integer." if isinstance(value, float) else ""
        raise CompileError(f"{what} must be an integer, not {describe(value)}", fix)
    return int(value)


def describe(value: Any) -> str:
    """A phrase for a message, such as "a float32[256] tile"."""
    if isinstance(value, Pointer):
        name = value.dtype.element_ty.array_name
        return f"a {list(value.shape)} tile of pointers to {name}" if value.shape else f"a pointer to {name}"
    if isinstance(value, tensor):
        kind = f"{list(value.shape)} tile" if value.shape else " scalar"
        return _with_article(value.dtype.array_name + kind)
    if isinstance(value, tuple):
        return f"a tuple of {len(value)}"
    if value is None or isinstance(value, Number | str | dtype):
        return repr(value)
    return _with_article(type(value).__name__)


def _with_article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeioAEIO' else 'a'} {noun}"


def _not_a_number(value: Any) -> CompileError:
    if isinstance(value, Pointer):
        fix = "Read what it points to with tl.load."
    elif value is None:
        fix = "Test an optional argument with `is not None`, and check that helpers return their result."
    else:
        fix = "Pass arrays to the kernel as arguments." if hasattr(value, "__dlpack__") else ""
    return CompileError(f"expected a number or a tile of numbers, but this is {describe(value)}", fix)
