"""The running program: its place in the grid, its loops, and what it tells the compiler."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hipsr_dsl.core import dtypes
from hipsr_dsl.errors import CompileError, StaticAssertionError
from hipsr_dsl.ir import mlir
from hipsr_dsl.ir_builder.assembly import inline_assembly
from hipsr_dsl.ir_builder.builder import current
from hipsr_dsl.ir_builder.casts import to_dtype
from hipsr_dsl.ir_builder.values import Record, describe, static, static_int, tensor, to_numeric
from hipsr_dsl.language.registry import builtin, named_builtin


def _grid_query(name: str, axis: Any) -> tensor:
    axis = static_int(axis, "a grid axis")
    if axis not in (0, 1, 2):
        raise CompileError(f"the grid's axes are 0, 1 and 2, not {axis}")
    builder = current()
    dimension = mlir.ir.Attribute.parse(f"#gpu.dim<{'xyz'[axis]}>")
    index = builder.create(name, (), [mlir.ir.IndexType.get()], (), {"dimension": dimension}).result
    return tensor(
        builder.create("arith.index_cast", [index], [builder.type(dtypes.int32)]).result, dtypes.int32
    )


@builtin
def program_id(axis: int) -> tensor:
    """This program's index along an axis of the grid, as an int32."""
    return _grid_query("gpu.block_id", axis)


@builtin
def num_programs(axis: int) -> tensor:
    """The grid's size along an axis, as an int32."""
    count = _grid_query("gpu.grid_dim", axis)
    return count


@builtin
def debug_barrier() -> None:
    """Wait for the program's other waves. A program's accesses take effect in order without it."""
    current().create("gpu.barrier")


@dataclass(init=False, unsafe_hash=True)
class range(Record):
    """Python's `range` for a run-time loop. Of the hints, only `num_stages` has an effect."""

    bounds: tuple[Any, ...]
    num_stages: int | None
    is_builtin = True

    def __init__(
        self,
        arg1: Any,
        arg2: Any = None,
        step: Any = None,
        num_stages: int | None = None,
        loop_unroll_factor: int | None = None,
        disallow_acc_multi_buffer: bool = False,
        flatten: bool = False,
        warp_specialize: bool = False,
        disable_licm: bool = False,
    ) -> None:
        self.bounds = (*((0, arg1) if arg2 is None else (arg1, arg2)), 1 if step is None else step)
        self.num_stages = static(num_stages)  # A loop would carry a known scalar, and forget its value.


class static_range(range):
    """A loop that is unrolled, so its index is a compile-time value."""

    def __init__(self, arg1: Any, arg2: Any = None, step: Any = None) -> None:
        super().__init__(static(arg1), static(arg2), static(step))


@builtin
def condition(arg1: Any, disable_licm: bool = False) -> Any:
    """The condition of a `while` loop. The hint is ignored."""
    return arg1


@builtin
def static_assert(cond: Any, msg: str = "") -> None:
    """Refuse to compile unless a compile-time condition holds."""
    if isinstance(cond, tensor) and cond.truth is not None:
        cond = cond.truth
    if isinstance(static(cond), tensor):
        raise CompileError(
            f"tl.static_assert takes a compile-time condition, but this is {describe(cond)}",
            "Use tl.device_assert to check at run time.",
        )
    if not static(cond):
        raise StaticAssertionError(f"static assertion failed{f': {msg}' if msg else ''}")


@builtin
def static_print(
    *values: Any, sep: str = " ", end: str = "\n", file: Any = None, flush: bool = False
) -> None:
    """Print while compiling. A tensor prints as its type."""
    print(*values, sep=sep, end=end, file=file, flush=flush)


@builtin
def assume(cond: Any) -> None:
    """A hint, which is ignored."""


multiple_of, max_contiguous, max_constancy = (
    named_builtin(name, lambda input, values: input, "A hint, which is ignored. Returns `input`.")
    for name in ("multiple_of", "max_contiguous", "max_constancy")
)


@builtin
def expect_zero(x: Any, mask: Any) -> Any:
    """A hint, which is ignored. Returns `x`."""
    return x


@builtin
def inline_asm_elementwise(
    asm: str, constraints: str, args: Any, dtype: Any, is_pure: bool, pack: int
) -> Any:
    """Applies a GPU's own instructions to `pack` elements at a time. A tuple of dtypes gives a tuple."""
    if not (isinstance(asm, str) and isinstance(constraints, str) and isinstance(args, list | tuple)):
        raise CompileError("tl.inline_asm_elementwise takes two strings, and then a list of tiles")
    is_tuple = isinstance(dtype, list | tuple)
    outputs = list(map(to_dtype, dtype if is_tuple else [dtype]))
    results = inline_assembly(
        asm, constraints, list(map(to_numeric, args)), outputs, is_pure, static_int(pack, "pack")
    )
    return tuple(results) if is_tuple else results[0]
