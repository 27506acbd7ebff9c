from __future__ import annotations

import enum
import itertools
import math
import pickle
from typing import NamedTuple

import numpy as np
import pytest
from frontend.scalar_programs import run_each
from language.tile_checks import check, f32, i32

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl

PLAIN, WRAPPED, SIZES = 3, tl.constexpr(4), [2, np.int64(3)]
TRIPLES = list(itertools.product((0, 1, 3), repeat=3))


class Mode(enum.Enum):
    ADD = 1
    SCALE = 2


class Affine(NamedTuple):
    scale: object
    shift: object


@tl.constexpr_function
def halved(n):
    return n // 2


@hipsr.kernel
def power(x, n: tl.constexpr):
    return 1 if n == 0 else x * power(x, n - 1)


@hipsr.kernel
def total(first, *rest):
    for each in rest:
        first += each
    return first


def test_globals_closures_and_compile_time_calls(target):
    captured = 0.5

    @hipsr.kernel
    def read(x):
        size: tl.constexpr = hipsr.next_power_of_2(max(PLAIN, len(SIZES)))
        return (
            *(x * PLAIN + WRAPPED + WRAPPED.value, x * captured, tl.zeros(SIZES, x.dtype), x * math.sqrt(4)),
            *(tl.arange(0, halved(size)), x + (Mode(2) is Mode.SCALE), float("-inf"), power(x, 3)),
        )

    x = f32([1, 2])
    expected = [x * 3 + 8, x / 2, np.zeros((2, 3), np.float32), x * 2, i32([0, 1]), x + 1, f32(-np.inf), x**3]
    check(read, [x], expected)


def test_tuples(target):
    @hipsr.kernel
    def arrange(x):
        first, *middle, last = [x * i for i in range(1, 6) if i != 3]
        items = middle + [last]
        items[0] += 100
        line = Affine(shift=x, scale=2)
        products = [a * b for a, b in zip(items, reversed(items), strict=True)]
        return first, total(*items), line.scale * line.shift, products[-1], items[1:][0], len(x.shape)

    x = i32([1, 2])
    check(arrange, [x], [x, 11 * x + 100, 2 * x, 5 * x * (2 * x + 100), 4 * x, i32(1)])


def test_a_change_to_the_callers_list_is_returned_or_refused():
    @hipsr.kernel
    def returned(sums, x):
        sums[0] += x
        return sums

    @hipsr.kernel
    def copied(sums, x):
        sums = list(sums)
        sums[0] += x
        total = sums[0]
        return total  # noqa: RET504

    @hipsr.kernel
    def lost(rows, x):
        for _ in range(3):
            rows[0][0] += x

    @hipsr.kernel
    def right(x):
        sums = returned([x, x], x)
        return copied(sums, x), sums[0]

    @hipsr.kernel
    def wrong(x):
        lost(rows := [[x]], x)
        return rows[0][0]

    x = i32([1, 2])
    check(right, [x], [3 * x, 2 * x])
    with pytest.raises(hipsr.CompileError, match="the caller would not see this change to `rows`"):
        check(wrong, [x], [4 * x])


def test_membership_compares_values(target):
    pairs = {(1, 2)}

    @hipsr.kernel
    def found(a, b, c):
        known = (1, 2)
        answers = [
            *(3 in (a, b), 0 not in (a, None, c), 2 in known, 5 in known, known in pairs),
            *((a, b) in ((1, 3), (c, 0), (1,)), (1, 3) in ((a, b), (b, c)), a in (b, 1)),
        ]
        bits = 0
        for answer in answers:
            bits = bits * 2 + int(answer)
        if 1 not in (a, 1) or None not in (a, None):
            tl.static_assert(False)
        return bits

    assert run_each(found, TRIPLES) == [found.fn(*case) for case in TRIPLES]


def test_membership_passes_over_other_kinds_of_things():
    @hipsr.kernel
    def found(out, n):
        tl.store(out, 1 in (out, 1))
        tl.store(out + 1, 3 in (out, n))
        tl.store(out + 2, (1, 2) in (n, (1, 2)))
        tl.store(out + 3, ("a", 1) in ((n, 1), n))

    found[(1,)](out := np.zeros(4, np.bool_), 3)
    assert out.tolist() == [1 in (..., 1), 3 in (..., 3), (1, 2) in (3, (1, 2)), ("a", 1) in ((3, 1), 3)]


def test_plain_python_compares_known_scalars_by_value():
    class Point(NamedTuple):
        x: object
        y: object

        def is_on_diagonal(self):
            return self.x == self.y

    @hipsr.kernel
    def compared(a, b, c):
        sizes, point = (1, 2, 2), Point(4, 4)
        others = (a, None).count(None) + ((a, b) != (c,))
        return sizes.count(2) * 1000 + sizes.index(2) * 100 + point.is_on_diagonal() * 10 + others

    assert run_each(compared, [(0, 0, 0)]) == [compared.fn(0, 0, 0)]


def test_and_and_or_between_numbers_give_an_operand(target):
    @hipsr.kernel
    def chosen(a, b, c):
        digits = 0
        for each in (a or 5, a and 5, a or b or a, a and b and c, a or b or 0, a and 0, (a or b) and c):  # noqa: SIM223
            digits = digits * 10 + each
        return digits

    @hipsr.kernel
    def small(a, b, _):
        return 1 if (a * 1e-20).to(tl.bfloat16) or (b * 0).to(tl.float16) else 0

    assert run_each(chosen, TRIPLES) == [chosen.fn(*case) for case in TRIPLES]
    assert run_each(small, [(0, 1, 0), (3, 1, 0)]) == [0, 1]


def test_and_and_or_widen_to_hold_each_operand(target):
    @hipsr.kernel
    def chosen(a, b, c):
        half, byte = b.to(tl.float16), b.to(tl.float8e4nv)
        if c > 0:
            small = half and 1e-10
        else:
            small = byte and 1e-4
        large = int(half or 100_000) + int(a * 100_000 or half) + int(byte and a)
        return (a.to(tl.uint32) or -1) + (b.to(tl.int8) and 300) + (c or 2**32) + large + (7 if small else 0)

    def reference(a, b, c):
        large = (b or 100_000) + (a * 100_000 or b) + (b and a)
        return (a or -1) + (b and 300) + (c or 2**32) + large + (7 if b else 0)

    assert run_each(chosen, TRIPLES) == [reference(*case) for case in TRIPLES]


@pytest.mark.parametrize(("a", "b"), [(0, 0), (0, 2), (3, 0), (3, 2), (1, 1)])
def test_and_and_or_between_numbers_keep_their_truth(a, b):
    @hipsr.kernel
    def truths(out, a, b, tiny, ALWAYS: tl.constexpr):
        both, zero = a and b, 0
        tl.store(out, 1, mask=both)
        tl.store(out + 1, 1, mask=a or b)
        tl.store(out + 2, 1 if a and tiny else 0)
        tl.store(out + 3, not (tiny or b))
        tl.static_assert(a or ALWAYS)
        if a or ALWAYS:
            assigned = 5
        if b and zero:
            tl.static_assert(False)
        tl.store(out + 4, assigned)

    truths[(1,)](out := np.zeros(5, np.int32), a, b, 1e-60, 2)
    assert out.tolist() == [bool(a and b), bool(a or b), bool(a and 1e-60), not (1e-60 or b), 5]  # noqa: SIM222


def test_a_range_and_a_method_pass_through_a_branch(target):
    @hipsr.kernel
    def passed(a, b, c):
        if a > 0:
            steps, convert = range(c + 1), (b + 1).to
        elif b > 0:
            steps, convert = range(2, 5), (c * 2).to
        else:
            return -1
        total = 0
        for i in steps:
            total += i + convert(tl.int32)
        return total

    def reference(a, b, c):
        return sum(i + b + 1 for i in range(c + 1)) if a else 9 + 6 * c if b else -1

    assert run_each(passed, TRIPLES) == [reference(*case) for case in TRIPLES]


def test_a_range_keeps_what_is_known_through_a_loop():
    @tl.constexpr_function
    def count_distinct(*ranges):
        return len(set(ranges))

    @hipsr.kernel
    def carried(a, b, c):
        three, total = 3, count_distinct(range(2), range(5))
        loops = tl.static_range(three), tl.range(b, num_stages=three), 0
        for _ in range(a):
            for i in loops[0]:
                total += i
            for j in loops[1]:
                total += j + loops[2]
            loops[2] += c
        return total

    @hipsr.kernel
    def undecided(a, b, c):
        for i in tl.range(b, num_stages=2) if a > 0 else tl.range(b, num_stages=3):
            c += i
        return c

    def reference(a, b, c):
        return 2 + sum(3 + sum(j + turn * c for j in range(b)) for turn in range(a))

    assert run_each(carried, TRIPLES) == [reference(*case) for case in TRIPLES]
    with pytest.raises(hipsr.CompileError, match="`num_stages` must be known at compile time"):
        run_each(undecided, TRIPLES)


@pytest.mark.parametrize("kind", [tl.range, tl.static_range])
def test_a_range_that_is_an_argument_is_part_of_the_key(kind):
    @hipsr.kernel
    def add_up(out, STEPS: tl.constexpr):
        for i in STEPS:
            tl.store(out, tl.load(out) + i)

    for bounds in [(3,), (4,), (2, 4), (2, 9, 3)]:
        add_up[(1,)](out := np.zeros(1, np.int32), kind(*bounds))
        assert out[0] == sum(range(*bounds))


def test_booleans_that_are_equal_are_identical(target):
    @hipsr.kernel
    def identical(a, b, c):
        known, flag = True, a > 0
        bits = 0
        for answer in (
            known is True,
            flag is False,
            flag is not True,
            flag is (b > 0),
            c is True,
            flag is None,
        ):
            bits = bits * 2 + int(answer)
        return bits

    assert run_each(identical, TRIPLES) == [identical.fn(*case) for case in TRIPLES]


def test_a_change_is_refused_unless_the_list_is_replaced_first_or_returned_whole():
    @hipsr.kernel
    def returns_an_item(state):
        state[0] += 1
        return state[0]

    @hipsr.kernel
    def replaces_it_later(state):
        state[0] += 1
        state = None

    @hipsr.kernel
    def shadows_it(state):
        one = len([state for state in (0,)])  # noqa: C416
        state[0] += one

    @hipsr.kernel
    def caller(out, change: tl.constexpr):
        change(state := [0])
        tl.store(out, state[0])

    for change in (returns_an_item, replaces_it_later, shadows_it):
        with pytest.raises(hipsr.CompileError, match="the caller would not see this change to `state`"):
            caller[(1,)](np.zeros(1, np.int32), change)


def test_any_assignment_makes_a_parameter_the_functions_own():
    @hipsr.kernel
    def own(annotated, named, looped, c):
        annotated: tuple = list(annotated)
        annotated[0] += c
        size = len(named := list(named))
        named[0] += size
        total = annotated[0] * 100 + named[0] * 10
        for looped in ([1], [c]):
            looped[0] += 1
            total += looped[0]
        return total

    @hipsr.kernel
    def caller(a, b, c):
        return own([a], [b], None, c)

    assert run_each(caller, TRIPLES) == [own.fn([a], [b], None, c) for a, b, c in TRIPLES]


def test_tuples_as_arguments(target):
    @hipsr.kernel
    def transform(pair, line):
        tl.store(pair[1], tl.load(pair[0]) * line.scale + tl.load(line.shift))

    x, y = f32([3]), f32([0])
    compiled = transform[(1,)]((x, y), Affine(2.0, f32([1])))

    assert (y[0], compiled.outs) == (7, ["pair.1"])


def test_types_answer_questions():
    @hipsr.kernel
    def ask(p):
        tile = tl.load(p + tl.arange(0, 4)[:, None])
        assert p.dtype.is_ptr() and not p.dtype.is_floating() and p.type.element_ty == tl.float16
        assert tile.dtype.is_fp16() and tile.type.get_block_shapes() == [4, 1] and tile.numel == 4
        assert tl.core.get_int_dtype(tile.dtype.primitive_bitwidth, signed=True) is tl.int16
        assert isinstance(tile, tl.tensor) and isinstance(tile.shape[0], tl.constexpr)
        assert p.dtype == tl.pointer_type(tl.float16) and tl.target_info.is_hip()

    assert ask.compile(np.zeros(4, np.float16), target="gfx942").ins == ["p"]
    with pytest.raises(hipsr.CompileError, match="is_hip"):
        ask.compile(np.zeros(4, np.float16), target="cpu")


def test_static_print_shows_types(capsys):
    @hipsr.kernel
    def show(N: tl.constexpr):
        tl.static_print(f"{N:03d}", tl.arange(0, N))

    show.compile(5)

    assert capsys.readouterr().out == "005 int32[5]\n"


def test_a_constexpr_acts_as_its_value_on_the_host():
    assert (WRAPPED + 1 == 5, 9 // WRAPPED == 2, "abcde"[WRAPPED], bool(tl.constexpr(0))) == (
        True,
        True,
        "e",
        False,
    )


def test_roles_are_inferred_or_declared():
    @hipsr.kernel
    def roles(read, written, both, unused, n, spare: hipsr.Out, counter, chosen):
        tl.store(written, tl.load(read) + tl.load(both))
        tl.store(both if n > 2 else chosen, 1.0)
        tl.atomic_add(counter, 1)

    x = [f32([0]) for _ in range(7)]
    compiled = roles.compile(*x[:4], 3, *x[4:])

    assert compiled.ins == ["read", "unused", "n"]
    assert compiled.outs == ["written", "both", "spare", "counter", "chosen"]
    assert compiled.asm["hipsr"].count("tile.inout") == 2


def test_the_ir_is_folded_as_it_is_built():
    @hipsr.kernel
    def tidy(x, n, stride):
        i = tl.arange(0, 16)
        at = x + (i[:, None] * stride + 0) % n + i[None, :] // 4
        a = tl.load(at, mask=(i < n) & True)
        total = tl.zeros([16, 16], tl.float32)
        for _ in range(0, n, 16):
            total += tl.dot(a, a)
        tl.store(at, total)

    text = tidy.compile(f32([0] * 32), 32, 1).asm["hipsr"]

    assert "scf.for" in text
    assert [op for op in ("muli", "andi", "select", "addf") if f"arith.{op}" in text] == []


@tl.aggregate
class Running:
    total: tl.tensor
    count: tl.tensor
    scale: tl.constexpr

    @tl.constexpr_function
    def __init__(self, total, count, root):
        self.total, self.count, self.scale = total, count, tl.constexpr(root * root)

    @hipsr.kernel
    def add(self, x):
        return tl.aggregate_replace(self, total=self.total + x * self.scale, count=self.count + 1)

    @staticmethod
    @hipsr.kernel
    def twice(x):
        return 2 * x


def test_an_aggregate_passes_through_loops_and_branches():
    @hipsr.kernel
    def accumulate(x, n):
        running = Running(tl.zeros_like(x), tl.to_tensor(0), root=2)
        for k in range(n):
            if k % 2 == 0:
                running = running.add(x + k)
        return running.total, running.twice(running.count), tl.arange(0, running.scale)

    check(accumulate, [i32([1, 2]), i32(5)], [i32([36, 48]), i32(6), i32([0, 1, 2, 3])])


def test_a_dtype_is_found_by_its_name():
    assert tl.dtype("bf16") is tl.bfloat16 is pickle.loads(pickle.dumps(tl.bfloat16))
    with pytest.raises(ValueError, match="no dtype 'float'.*fp32"):
        tl.dtype("float")
