import pytest
from systems import UNDER_QEMU, UNDER_WINE

from fuzz.cases import NEEDS_CAST, UNMAPPED, VARIATIONS, Buffer, Case, Count, View, difference, expected
from fuzz.generator import generate
from fuzz.memory import Undefined
from fuzz.shrinking import shrink

HANDOVER = """
if tl.program_id(0) == 1:
    tl.store(data, 7)
    {signal}
else:
    while {poll} == 0:
        pass
    tl.store(data + 1, tl.load(data))
"""


def handover(signal="tl.atomic_xchg(flag, 1)", poll="tl.atomic_add(flag, 0)"):
    buffers = [Buffer("int32", 2), Buffer("int32", 1, "flags")]
    return Case(HANDOVER.format(signal=signal, poll=poll), {"data": View(0), "flag": View(1)}, buffers, (2,))


@pytest.mark.parametrize("seed", range(12))
def test_random_kernels_agree_with_numpy(target, seed):
    case, wanted = generate(f"{target} {seed}")

    for each in (case._replace(variations=()), case):
        found = difference(each, target, wanted)
        if found == UNMAPPED and (UNDER_WINE or UNDER_QEMU):
            pytest.skip("the emulator cannot map a file that is larger than the machine's memory")
        assert found in ("", NEEDS_CAST), str(each)


@pytest.mark.parametrize("variation", VARIATIONS)
def test_a_wrong_element_is_noticed(variation):
    arguments, buffers = {"p": View(0), "n": 4}, [Buffer("int32", 4)]
    case = Case(
        "i = tl.arange(0, 4)\ntl.store(p + i, 9, mask=i < n)", arguments, buffers, variations=(variation,)
    )

    assert "has 9 at 3" in difference(case, "cpu", expected(case._replace(arguments=arguments | {"n": 3})))


def test_a_wrong_element_is_noticed_past_four_gibibytes():
    arguments = {"p": View(0), "row": Count(65536), "n": 4}
    body = "i = tl.arange(0, 4)\ntl.store(p + row * 65536 + i, 9, mask=i < n)"
    case = Case(body, arguments, [Buffer("int8", 2**32 + 100)])

    wanted = expected(case._replace(arguments=arguments | {"n": 3}))

    assert f"has 9 at {2**32 + 3}" in difference(case, "cpu", wanted)


def test_a_program_can_wait_for_a_later_one():
    (places, data), _ = expected(handover())

    assert data[places == 1] == 7


@pytest.mark.parametrize(
    "weakened",
    [
        {"signal": 'tl.atomic_xchg(flag, 1, sem="acquire")'},
        {"signal": "tl.store(flag, 1)"},
        {"poll": 'tl.atomic_add(flag, 0, sem="release")'},
        {"poll": "tl.load(flag)"},
    ],
)
def test_a_handover_needs_a_release_and_an_acquire(weakened):
    with pytest.raises(Undefined, match="races"):
        expected(handover(**weakened))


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
