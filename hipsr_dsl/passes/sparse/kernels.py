"""Row-parallel kernels over CSR arrays, in the kernel language. A set operation's regions are inlined.

A program takes `ROUNDS` times `LANES` rows. A GPU gives a row to each lane, and the CPU takes one at a time.
The row pointers are known to be sound. The column indices are checked on the way: a row in which they do not
rise strictly from 0 to below `width` is flagged, and the host then repairs or refuses the matrix.
"""

import hipsr_dsl.language as tl
from hipsr_dsl.source import DeviceFunction

BEYOND = tl.constexpr((1 << 63) - 1)  # The column of a row that has run out.


@DeviceFunction
def rows_of(round, ROUNDS: tl.constexpr, LANES: tl.constexpr):
    first = (tl.program_id(0).to(tl.int64) * ROUNDS + round) * LANES
    return first if LANES == 1 else first + tl.arange(0, LANES)


@DeviceFunction
def anywhere(holds):
    return tl.max(holds.to(tl.int32)) > 0 if len(holds.shape) else holds


@DeviceFunction
def span(starts, row, height):
    if starts is None:
        return row * 0, row * 0
    first = tl.load(starts + row, row < height, 0).to(tl.int64)
    return first, tl.load(starts + row + 1, row < height, 0).to(tl.int64)


@DeviceFunction
def column_at(columns, at, end):
    """With no `columns`, the row has every one."""
    found = at if columns is None else tl.load(columns + at, at < end, 0).to(tl.int64)
    return tl.where(at < end, found, BEYOND)


@DeviceFunction
def next_column(a_columns, i, a_end, b_columns, j, b_end):
    """The lower of the two rows' next columns, and which of them have it."""
    a, b = column_at(a_columns, i, a_end), column_at(b_columns, j, b_end)
    return tl.minimum(a, b), (a <= b) & (i < a_end), (b <= a) & (j < b_end)


@DeviceFunction
def count(
    a_starts, a_columns, b_starts, b_columns, counts, height, width,
    KEPT: tl.constexpr, COMPLEMENT: tl.constexpr, ROUNDS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """The entries of each row of the result, or -1. `KEPT` is for overlap, left and right."""
    for round in range(ROUNDS):
        row = rows_of(round, ROUNDS, LANES)
        i, a_end = span(a_starts, row, height)
        j, b_end = span(b_starts, row, height)
        a_count, b_count = a_end - i, b_end - j
        union, previous, is_sound = row * 0, row * 0 - 1, row >= 0
        while anywhere((i < a_end) | (j < b_end)):
            column, in_a, in_b = next_column(a_columns, i, a_end, b_columns, j, b_end)
            is_active = in_a | in_b if LANES > 1 else True
            # Both rows rise strictly if and only if their merge does.
            is_sound &= tl.where(is_active, column > previous, True)
            previous = tl.where(is_active, column, previous)
            i, j, union = i + in_a, j + in_b, union + is_active
        both = a_count + b_count - union
        total = KEPT[0] * both + KEPT[1] * (a_count - both) + KEPT[2] * (b_count - both)
        total += COMPLEMENT * (width - union)
        tl.store(counts + row, tl.where(is_sound & (previous < width), total, -1), row < height)


@DeviceFunction
def fill(
    a_starts, a_columns, a_values, b_starts, b_columns, b_values,
    starts, columns, values, height, width, numbers,
    OVERLAP: tl.constexpr, LEFT: tl.constexpr, RIGHT: tl.constexpr,
    COMPLEMENT: tl.constexpr, ROUNDS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    """With `COMPLEMENT`, the second matrix is one that stores every position."""
    for round in range(ROUNDS):
        row = rows_of(round, ROUNDS, LANES)
        i, a_end = span(a_starts, row, height)
        j, b_end = span(b_starts, row, height)
        if COMPLEMENT:
            b_end += width
        k, end = span(starts, row, height)
        while anywhere(k < end):
            column, in_a, in_b = next_column(a_columns, i, a_end, b_columns, j, b_end)
            x = tl.load(a_values + i, i < a_end, 0)
            y = None if b_values is None else tl.load(b_values + j, j < b_end, 0)
            value = tl.zeros_like(row).to(values.dtype.element_ty)
            if LEFT is not None:
                value = LEFT(numbers, x, y)
            if RIGHT is not None:
                value = tl.where(in_a, value, RIGHT(numbers, x, y))
            if OVERLAP is not None:
                value = tl.where(in_a & in_b, OVERLAP(numbers, x, y), value)
            # What is not kept is stored too, and then overwritten: that is cheaper than a branch.
            is_open = k < end if LANES > 1 else None
            tl.store(columns + k, column, is_open)
            tl.store(values + k, value, is_open)
            if OVERLAP is None or LEFT is None or RIGHT is None:
                k += tl.where(in_a, tl.where(in_b, OVERLAP is not None, LEFT is not None), RIGHT is not None)
            else:
                k += 1
            i, j = i + in_a, j + in_b


@DeviceFunction
def reduce(
    a_starts, a_values, totals, height, numbers, identity,
    COMBINE: tl.constexpr, ROUNDS: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    for round in range(ROUNDS):
        row = rows_of(round, ROUNDS, LANES)
        i, end = span(a_starts, row, height)
        total = identity if LANES == 1 else tl.broadcast_to(identity, (LANES,))
        while anywhere(i < end):
            total = tl.where(i < end, COMBINE(numbers, total, tl.load(a_values + i, i < end, 0)), total)
            i += 1
        tl.store(totals + row, total, row < height)
