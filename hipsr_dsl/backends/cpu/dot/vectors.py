"""Turns the product of a few vectors and a matrix into sums, which read the matrix once, where it lies."""

from __future__ import annotations

from hipsr_dsl.backends.cpu.dot.lowering import converted
from hipsr_dsl.backends.cpu.storage import materialise_row_major
from hipsr_dsl.core.targets import CpuTarget
from hipsr_dsl.tile.analysis.elements import loads_behind, whole
from hipsr_dsl.tile.ir import Op, Program, Type, Value
from hipsr_dsl.tile.ops import ADDEND, CORNER, LEFT, RIGHT
from hipsr_dsl.tile.rewriter import Builder, replace

FEW_ROWS = 4  # With more, packing the matrix for a micro-kernel pays.


def multiply_vectors(program: Program, target: CpuTarget) -> None:
    for dot in program.body.walk("dot"):
        type, build = dot.result.type, Builder.before(dot)
        is_widest = max(dot[LEFT].type.bits, dot[RIGHT].type.bits) <= type.bits
        if type.element not in ("f32", "f64", "i32") or not is_widest:
            continue
        has_few_rows = len(type.shape) == 2 and type.shape[0] <= FEW_ROWS and streams_matrix(dot)
        if not (1 in type.shape[-2:] or has_few_rows):
            continue
        left, right = (converted(dot[side], type.element) for side in (LEFT, RIGHT))
        if type.shape[-2] == 1:
            product = _times_vector(build, right, left, len(type.shape) - 2, type)
        elif type.shape[-1] == 1:
            product = _times_vector(build, left, right, len(type.shape) - 1, type)
        else:
            product = _times_rows(build, right, materialise_row_major(left), type)
        replace(dot, build.binary("addf" if type.is_float else "addi", dot[ADDEND], product))


def streams_matrix(dot: Op) -> bool:
    """Whether it multiplies floats by a matrix from memory. Bytes have instructions for several products."""
    return dot.result.type.is_float and bool(loads_behind([(dot[RIGHT], whole(dot[RIGHT].shape))]))


def _times_vector(build: Builder, matrix: Value, vector: Value, axis: int, type: Type) -> Value:
    """`axis` is the matrix's depth."""
    turned = vector.type._replace(shape=(*vector.shape[:-2], vector.shape[-1], vector.shape[-2]))
    repeated = build.value("broadcast", [build.value("reshape", [vector], turned)], matrix.type)
    products = build.binary("mulf" if type.is_float else "muli", matrix, repeated)
    return build.value("reshape", [build.reduce("add", products, axis)], type)


def _times_rows(build: Builder, matrix: Value, rows: Value, type: Type) -> Value:
    """The sums of all the rows share one nest."""
    (height, depth), width = rows.shape, type.shape[1]
    numbers = build.value(
        "reshape", [build.value("iota", [], Type("i32", (height,)))], Type("i32", (height, 1))
    )
    numbers = build.value("broadcast", [numbers], type.with_element("i32"))
    result = build.constant(type, 0.0)
    for number in range(height):
        row = build.value("slice", [rows], Type(type.element, (1, depth)), CORNER((number, 0)))
        sums = _times_vector(build, matrix, row, 0, Type(type.element, (1, width)))
        result = build.select(
            build.compare("eq", numbers, number), build.value("broadcast", [sums], type), result
        )
    return result
