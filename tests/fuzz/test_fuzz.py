import pytest

from fuzz.cases import Buffer, Case, View, difference, expected
from fuzz.generator import generate
from fuzz.reference import Undefined
from fuzz.shrinking import shrink


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_agree_with_numpy(target, seed):
    case, wanted = generate(f"{target} {seed}")

    assert not difference(case, target, wanted), str(case)


def test_a_wrong_element_is_noticed():
    case = Case("tl.store(p + tl.arange(0, 4), 9)", {"p": View(0)}, [Buffer("int32", 4)])
    other = case._replace(body="tl.store(p + tl.arange(0, 3), 9)")

    assert "has 9 at 3" in difference(case, "cpu", expected(other))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("tl.store(p + tl.arange(0, 5), 1)", "leaves its array"),
        ("tl.store(p, 1)", "races"),
        ("tl.sum(tl.load(p + tl.arange(0, 4)) * 0.1)", "may round"),
    ],
)
def test_kernels_without_one_right_answer_are_refused(body, reason):
    with pytest.raises(Undefined, match=reason):
        expected(Case(body, {"p": View(0)}, [Buffer("float32", 4)], grid=(2,)))


def test_shrinking_keeps_only_what_the_failure_needs():
    body = "i = tl.arange(0, 4)\nx = tl.load(p + i)\ntl.store(p + i, x + x)\ntl.store(q + i, tl.abs(i * i))"
    case = Case(body, {"p": View(0), "q": View(1)}, [Buffer("int32", 4), Buffer("int32", 4)])

    smallest = shrink(case, lambda smaller, _: "tl.abs" in smaller.body)

    assert smallest.body == "i = tl.arange(0, 4)\ntl.store(q + i, tl.abs(i))"
    assert smallest.arguments == {"q": View(0)}
