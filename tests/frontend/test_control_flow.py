import itertools

import numpy as np
import pytest
from frontend.scalar_programs import run_each
from language.tile_checks import check, f32, i32

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def trace_range(start, stop, step):
    trace = tl.full([], 0, tl.int64)
    for i in range(start, stop, step):
        trace = trace * 31 + i.to(tl.int64) % 1000 + 1
    return trace


def traced(indices):
    trace = 0
    for i in indices:
        signed = i - 2**64 if i >= 2**63 else i
        trace = trace * 31 + abs(signed) % 1000 * (-1 if signed < 0 else 1) + 1
    return trace


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_a_range_is_pythons_even_at_the_ends_of_its_type(target, dtype):
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    cases = [(2, 23, 6), (2, 23, 0), (5, 5, 1), (9, 2, 3), (high - 9, high, 4), (low, high, high // 2)]
    if low < 0:
        cases += [(23, 2, -6), (2, 23, -6), (low + 5, low, -3), (high, low, low), (23, 2, 0)]

    assert run_each(trace_range, cases, dtype) == [traced(range(*case) if case[2] else ()) for case in cases]


def test_a_constant_step_does_not_overflow_either(target):
    @hipsr.kernel
    def count(start, stop, _):
        trips = 0
        for _ in range(start, stop, 4):
            trips += 1
        for _ in range(-start, -stop, -3):
            trips += 10
        for _ in range(2**31 - 10, 2**31 - 1, 4):
            trips += 100
        return trips

    assert run_each(count, [(2**31 - 10, 2**31 - 1, 0), (0, 0, 0), (3, 4, 0)]) == [333, 300, 311]


@hipsr.kernel
def break_and_continue(a, b, c):
    total = 0
    for i in range(50):
        if i % 3 == 0:
            continue
        if i > 7:
            break
        total += i
    for i in range(a):
        for j in range(b):
            if j == c:
                break
            if (i + j) % 2:
                total += 100
                continue
            total += 1000
        total += 1
    return total


@hipsr.kernel
def return_from_loops(a, b, c):
    if a == 0:
        return -1
    for i in range(a):
        j = 0
        while True:
            if i * j == c + 1:
                return 10 * i + j
            j += 1
            if j > b:
                break
    if b > 2:
        if c > 2:
            return -2
        a += 7
    return a * 100


@hipsr.kernel
def exits_from_unrolled_loops(a, b, c):
    total = 0
    for i in (0, 1, 2, 3):
        if i == a:
            continue
        extra = i + 1
        if i > 0:
            if i == b:
                break
            if i == c:
                return -total
        total = total * 10 + extra
    return total


@hipsr.kernel
def branches(a, b, c):
    if a > b:
        a, b = b, a
        label = 1
    elif a == b:
        label = 2
    else:
        label = 3 if c else 4
    i = -1
    for i in range(b):  # noqa: B007
        a, c = c, a + c
    while a < 9 and b:
        a += b
    return ((a * 10 + label) * 10 + i) * 100 + c


@hipsr.kernel
def named_expressions(a, b, c):
    seen, last = 0, -1
    for i in range(count := a + 1):
        if (last := last + i) > b and c:
            continue
        if i == c:
            for _ in range(seen := seen + 2):
                b += (b := 1) + b
        elif (c := c + 1) > 3:
            break
    if b > 2:
        assert (count := count * 2) > 0  # noqa: RUF018
    return ((a := a + count) + a) * 10000 + last * 1000 + seen * 100 + b * 10 + c


@hipsr.kernel
def read_on_one_way_out(a, b, c):
    """`last` is read only after the `break`, and `step` only without it. Elsewhere they may be anything."""
    last = 7
    for i in range(a):
        if i > 1:
            step = 2
            if b == 1:
                step = None
                break
        else:
            step = 3
            for last in range(b):
                c += last
        if i > 0:
            if c == 2:
                return -1
            last = 0
        last = c + step
    return last * 100 + c


@hipsr.kernel
def items_as_targets(a, b, c):
    swapped, nested, counted, k = [a, b], [[a, b], c], [a, b], 0
    if c > 1:
        swapped[0], swapped[1] = swapped[1], swapped[0]
    for _ in range(c):
        (nested[0][1], _), *_ = (nested[0][1] + 2, 0), 1
    for counted[1] in range(c):
        pass
    for i in range(3):
        counted[max(k - 1 for k in (0, 1))] = i
        b += k
        k = a + i
    return swapped[0] * 10000 + nested[0][1] * 1000 + counted[1] * 100 + b


@hipsr.kernel
def indices_of_targets(a, b, c):
    items, i, j = [[a, b], [c, 1]], 0, 0
    items[i][j] += (i := 1) + (j := 1)
    items[(i := i - 1)][j] *= 2
    if a > 1:
        items[(j := j - 1)][1] = c
    return (((items[0][0] * 10 + items[0][1]) * 10 + items[1][0]) * 10 + items[1][1]) * 100 + i * 10 + j


@pytest.mark.parametrize(
    "function",
    [
        *(break_and_continue, return_from_loops, exits_from_unrolled_loops),
        *(branches, named_expressions, read_on_one_way_out),
        items_as_targets,
        indices_of_targets,
    ],
)
def test_control_flow_agrees_with_python(target, function):
    cases = list(itertools.product([0, 1, 2, 4], repeat=3))

    assert run_each(function, cases) == [function.fn(*case) for case in cases]


def test_a_program_that_returns_early_stores_nothing_more(target):
    @hipsr.kernel
    def mark(out, n, GUARD: tl.constexpr):
        i = tl.program_id(0)
        if GUARD:  # noqa: SIM102
            if i >= n:
                return
        tl.store(out + i, 1)
        if i == 1:
            return
        i = i.to(tl.int64)
        tl.store(out + i, 2)

    out = np.zeros(5, np.int32)
    mark[(5,)](out, 3, True)

    assert out.tolist() == [2, 1, 2, 0, 0]


def test_tiles_and_tuples_pass_through_branches_and_loops(target):
    @hipsr.kernel
    def flow(x, n):
        state = (x, (n, None))
        for i in range(n):
            tile, (count, nothing) = state
            if i % 2 == 0:
                tile = tile * 2
            state = (tile, (count + i, nothing))
        scratch = 0.0
        for _ in range(n):
            scratch = x + 1  # It is not read again, so its type is free to change.
            x = scratch
        return state[0], state[1][0], x, x if n > 5 else 0

    x = f32([1, 2, 3])
    check(flow, [x, i32(3)], [x * 4, i32(6), x + 3, x * 0])


def test_the_index_of_a_target_is_evaluated_once(target):
    @hipsr.kernel
    def counted(calls):
        tl.atomic_add(calls, 1)
        return 0

    @hipsr.kernel
    def assign(calls):
        items = [[1]]
        items[counted(calls)][counted(calls + 1)] = 2
        items[counted(calls + 2)][counted(calls + 3)] += 2

    assign[(1,)](calls := np.zeros(4, np.int32))

    assert calls.tolist() == [1, 1, 1, 1]


def test_a_size_that_is_named_in_the_range_of_a_loop_stays_known(target):
    @hipsr.kernel
    def sums(a, b, c):
        for _ in range(a, size := 4):
            b += tl.sum(tl.arange(0, size))
        return b

    assert run_each(sums, [(1, 2, 0), (4, 2, 0)]) == [2 + 3 * 6, 2]


def test_a_size_stays_known_beside_a_path_that_leaves(target):
    @hipsr.kernel
    def sums(a, b, c, WIDE: tl.constexpr = False):
        total, one = 0, 1
        for i in range(a):
            size, state = 4, [2, i]
            if b > 0:
                if c == 1:
                    continue
                if c == 2 and i > 0:
                    break
                if c == 3:
                    return -1
                state[1] = b
                if WIDE:
                    size = 8
            if b > 5:
                if one == 1:
                    continue
                if WIDE:
                    size = 8
            total += tl.sum(tl.arange(state[0], size)) * state[1]
        return total

    cases = [(3, 0, 1), (3, 2, 0), (3, 2, 1), (3, 2, 2), (3, 2, 3), (3, 6, 0)]
    assert run_each(sums, cases) == [5 * (0 + 1 + 2), 5 * 2 * 3, 0, 5 * 2, -1, 0]


def test_only_the_taken_side_of_a_static_branch_is_compiled(target):
    @hipsr.kernel
    def scale(x, factor=None, MODE: tl.constexpr = "plain"):
        if factor is not None and MODE == "plain":
            return x * factor
        if MODE in ("other", "unknown"):
            return undefined(x)  # noqa: F821
        return x

    @hipsr.kernel
    def calls(x):
        return scale(x), scale(x, 3), scale(factor=x, x=x)

    x = i32([1, 2])
    check(calls, [x], [x, 3 * x, x * x])


def test_an_argument_equal_to_one_still_acts_as_a_variable(target):
    @hipsr.kernel
    def count_down(out, n):
        steps = n.to(tl.int64)
        while n > -2:
            n -= 1
            steps += 1
        tl.store(out, steps)

    out = np.zeros(1, np.int64)
    count_down[(1,)](out, 1)

    assert out[0] == 4
