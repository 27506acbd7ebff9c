"""Where ops go: the block being filled, and the line of the user's that they come from."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from hipsr_dsl import settings
from hipsr_dsl.core.dtypes import dtype
from hipsr_dsl.core.targets import CpuTarget, Target, find_target
from hipsr_dsl.errors import CompileError, InternalError, SourceLocation
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir.locations import to_location
from hipsr_dsl.ir_builder.limits import MAX_NESTING, MAX_STEPS

Shape = tuple[int, ...]

_current: contextvars.ContextVar[Builder] = contextvars.ContextVar("builder")


def current() -> Builder:
    return _current.get()


def is_building() -> bool:
    return _current.get(None) is not None


def on_host(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run Python on the user's behalf. What that raises is the kernel's fault, and no other exception is."""
    try:
        return function(*args, **kwargs)
    except (CompileError, InternalError, RecursionError):
        raise
    except Exception as error:
        raise CompileError(f"{type(error).__name__}: {error}".removeprefix("TypeError: ")) from error


class RoundedTooEarly(BaseException):
    """The kernel turns out to have a float64, after a Python float has lost bits. It must be built again."""


class BeyondPretence(BaseException):
    """What a kernel does on the pretended GPU cannot run on the CPU. It must take the CPU's branches."""


def apparent_target_of(target: Target) -> Target:
    """Under `hipsr run --pretend`, users' kernels take the CPU for that GPU."""
    pretended = isinstance(target, CpuTarget) and settings.pretended_gpu()
    return find_target(pretended) if pretended else target


class Builder:
    """The state of one compilation. `call(function, *args, **kwargs)` is the front end's inliner."""

    def __init__(
        self,
        point: mlir.ir.InsertionPoint,
        target: Target,
        call: Callable[..., Any],
        location: mlir.ir.Location | None = None,
    ) -> None:
        self.point = point
        self.target = target
        self.apparent_target = target  # What `tl.target_info` tells.
        self.call = call
        self.callers: tuple[SourceLocation, ...] = ()
        self.place: Callable[[], SourceLocation] | None = None  # Worked out only if an op or error needs it.
        self.call_depth = 0
        self.nesting = 0
        self.selects_only = False  # Inside a combiner, where a branch becomes a select.
        self.has_dot = False
        self.has_float64 = True  # A kernel's first build hopes not.
        self.records_steps = False
        self.indirect_accesses: set[str] = set()  # "read" or "write", through a pointer made from an integer.
        self.constants: dict[object, mlir.ir.Value] = {}  # Those of the current block.
        self._steps = 0
        self._has_rounded = False
        self._endless: set[object] = set()  # The places where a dry run has failed in a recursion.
        self._types: dict[tuple[dtype, Shape], mlir.ir.Type] = {}
        self._locations: dict[object, mlir.ir.Location] = {((), None): location or mlir.ir.Location.unknown()}

    @contextlib.contextmanager
    def activate(self) -> Iterator[Builder]:
        token = _current.set(self)
        try:
            yield self
        finally:
            _current.reset(token)

    @property
    def frames(self) -> tuple[SourceLocation, ...]:
        return (*self.callers, self.place()) if self.place else self.callers

    @property
    def location(self) -> mlir.ir.Location:
        key = self.callers, self.place
        if (location := self._locations.get(key)) is None:
            location = self._locations[key] = to_location(self.frames)
        return location

    def type(self, element: dtype, shape: Shape = ()) -> mlir.ir.Type:
        if (known := self._types.get((element, shape))) is None:
            if not element.mlir_name:
                raise CompileError(f"no target has {element.array_name}", "Use tl.float8e4nv or tl.float8e5.")
            text = f"vector<{'x'.join(map(str, shape))}x{element.mlir_name}>" if shape else element.mlir_name
            known = self._types[element, shape] = mlir.ir.Type.parse(text)
        return known

    def keeps_bits(self) -> bool:
        """Whether what is made from Python floats has an unrounded value."""
        self._has_rounded |= not self.has_float64
        return self.has_float64

    def meet_float64(self) -> None:
        if self._has_rounded and not self.has_float64:
            raise RoundedTooEarly
        self.has_float64 = True

    def dry_run(self, build: Callable[[], Any]) -> Any:
        """Build code that will not run, and keep only the types of its result. None if it is refused."""
        state = self.callers, self.place, self.call_depth, self.selects_only
        result, draft = None, Draft()
        try:
            with draft:
                result = None if self.place in self._endless else build()
        except (CompileError, RecursionError):
            if len(set(self.callers)) < len(self.callers):
                self._endless.add(state[1])
        self.callers, self.place, self.call_depth, self.selects_only = state
        draft.discard()
        return result

    def count_step(self) -> None:
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise CompileError(
                f"the kernel has more than {MAX_STEPS:,} statements and ops once it is unrolled and inlined",
                "Use range in place of tl.static_range for the longest loops.",
            )

    def create(
        self,
        name: str,
        operands: Sequence[mlir.ir.Value] = (),
        results: Sequence[mlir.ir.Type] = (),
        blocks: Sequence[Draft] = (),
        attributes: dict[str, Any] | None = None,
    ) -> mlir.ir.Operation:
        """Append an op. Attributes may be Python bools, ints and strings."""
        self.count_step()
        converted = attributes and {key: _to_attribute(value) for key, value in attributes.items()}
        op = mlir.ir.Operation.create(
            name, results, operands, converted, None, len(blocks), self.location, self.point
        ).operation
        for index, draft in enumerate(blocks):
            draft.block.append_to(op.regions[index])
            draft.discard()
        return op

    def constant(self, type: mlir.ir.Type, number: int | float) -> mlir.ir.Value:
        key = type, repr(number)
        if (known := self.constants.get(key)) is None:
            ir = mlir.ir
            is_tile = isinstance(type, ir.VectorType)
            kind = ir.FloatAttr if isinstance(number, float) else ir.IntegerAttr
            value = kind.get(type.element_type if is_tile else type, number)
            value = ir.DenseElementsAttr.get_splat(type, value) if is_tile else value
            known = self.create("arith.constant", (), [type], attributes={"value": value}).result
            self.constants[key] = known
        return known


class Draft:
    """A block that is filled, inside `with`, before its op exists: only then are the op's results known."""

    def __init__(self, argument_types: Sequence[mlir.ir.Type] = ()) -> None:
        self._builder = builder = current()
        if builder.nesting > MAX_NESTING:  # The body itself is one level.
            raise CompileError(
                f"branches and loops are nested more than {MAX_NESTING} deep",
                "Flatten them, or choose between values with tl.where.",
            )
        self._holder = mlir.ir.Operation.create("tile.draft", regions=1, ip=builder.point).operation
        self.block = self._holder.regions[0].blocks.append(*argument_types)
        self._state: tuple[Any, dict[object, Any]] = mlir.ir.InsertionPoint(self.block), {}

    @property
    def is_empty(self) -> bool:
        return len(self.block.operations) == 0

    def discard(self) -> None:
        self._holder.erase()

    def __enter__(self) -> Draft:
        self._swap_state()
        self._builder.nesting += 1
        return self

    def __exit__(self, *_: object) -> None:
        self._swap_state()
        self._builder.nesting -= 1

    def _swap_state(self) -> None:
        builder = self._builder
        outer = builder.point, builder.constants
        builder.point, builder.constants = self._state
        self._state = outer


def _to_attribute(value: Any) -> mlir.ir.Attribute:
    ir = mlir.ir
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), value)
    return ir.StringAttr.get(value) if isinstance(value, str) else value
