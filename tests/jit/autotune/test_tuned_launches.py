"""Launches after tuning skip `run`, and must still do all that it would."""

import sys

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl
from hipsr_dsl.jit.autotune.autotuner import Autotuner


@hipsr.kernel
def report(out, n, CHOICE: tl.constexpr):
    tl.store(out, CHOICE)


def tuned(choose=lambda arguments: 0, inner=report, kind=Autotuner, **config_options):
    """`choose` gives the position of the one configuration that survives pruning."""
    configs = [hipsr.Config({"CHOICE": choice}, **config_options) for choice in (10, 20)]
    pruning = {"early_config_prune": lambda configs, named, **more: [configs[choose(named | more)]]}
    return kind(inner, report.arg_names, configs, ["n"], prune_configs_by=pruning)


def choice_of(kernel, *args, dtype=np.int32, **kwargs):
    results = set()
    for _ in range(3):  # The first tunes, the second is checked, and the third takes the shortcut.
        kernel[(1,)](out := np.zeros(1, dtype), *args, **kwargs)
        results.add(out[0])
    (result,) = results
    return result


def test_a_tuned_launch_identifies_nothing_again(monkeypatch):
    assert choice_of(kernel := tuned(), 5) == choice_of(kernel, n=5) == 10
    monkeypatch.delattr(Autotuner, "_identify")
    assert choice_of(kernel, 5) == choice_of(kernel, n=5) == 10


def test_each_key_and_dtype_keeps_its_configuration():
    kernel = tuned(lambda arguments: (arguments["n"] > 5) != (arguments["out"].dtype == np.int64))
    calls = [(5, np.int32, 10), (7, np.int32, 20), (5, np.int64, 20), (7, np.int64, 10)]
    for n, dtype, expected in calls * 2:
        assert choice_of(kernel, n, dtype=dtype) == kernel.best_config.kwargs["CHOICE"] == expected


def test_a_tensor_in_the_key_counts_by_its_shape_even_with_no_dimensions():
    kernel = tuned(lambda arguments: arguments["n"].ndim)
    assert [choice_of(kernel, np.zeros(shape)) for shape in [(), (2,), ()]] == [10, 20, 10]
    assert len(kernel.cache) == 2


def test_changes_to_the_tuner_take_effect():
    assert choice_of(kernel := tuned(), 5) == 10
    (key,) = kernel.cache
    kernel.cache[key] = hipsr.Config({"CHOICE": 30})
    assert choice_of(kernel, 5) == 30
    kernel.cache.clear()
    assert choice_of(kernel, 5) == 10
    kernel.configs[0].kwargs["CHOICE"] = 40
    assert choice_of(kernel, 5) == 40
    kernel.configs[0].kwargs = {"CHOICE": 50}
    assert choice_of(kernel, 5) == 50
    del kernel.configs[0]
    assert choice_of(kernel, 5) == 20


def test_a_repeated_launch_goes_straight_to_the_dispatcher(monkeypatch):
    kernel, seen = tuned(), []
    assert choice_of(kernel, 5) == choice_of(kernel, n=5, num_warps=2) == 10
    monkeypatch.setitem(report._binder._namespace, "_h_dispatch", None)
    monkeypatch.setattr(kernel, "_latest_config", None)
    assert choice_of(kernel, 5) == 10
    kernel[lambda meta: seen.append(meta) or [1]](out := np.zeros(1, np.int32), n=5, num_warps=2)
    assert seen == [{"out": out, "n": 5, "CHOICE": 10, "num_warps": 2, "num_ctas": 1, "num_stages": 3}]
    assert out[0] == 10
    assert kernel._latest_config is kernel.configs[0]


def test_the_shortcut_tells_apart_what_the_key_does_not():
    @hipsr.autotune([hipsr.Config({"CHOICE": 10})], key=[])
    @hipsr.kernel
    def total(out, n, CHOICE: tl.constexpr, EXTRA: tl.constexpr = 0):
        tl.store(out, n + CHOICE + EXTRA)

    for n, extra in [(5, 100), (1, 100), (16, 200), (2**32 + 5, 100)] * 2:
        assert choice_of(total, n, dtype=np.int64, EXTRA=extra) == n + 10 + extra
        assert choice_of(total, n, dtype=np.int64) == n + 10


def test_a_grid_function_is_called_once_when_the_shortcut_does_not_fit():
    kernel, seen, memory = tuned(), [], np.zeros(8, np.int32)
    assert choice_of(kernel, 5) == 10
    calls = [(memory[1:], (1,)), (memory, (0,)), (memory, (0,)), (memory[::2], [1]), (memory, (1,))]
    for out, axes in calls:
        kernel[lambda meta, axes=axes: seen.append(meta.pop("CHOICE")) or axes](out, 5)
    assert seen == [10] * len(calls)


@pytest.mark.parametrize("pre_hook", [None, lambda _: None])
def test_a_grid_function_sees_only_the_configuration_that_is_launched(pre_hook):
    configs, seen = [hipsr.Config({"SIZE": 4}), hipsr.Config({"SIZE": 2}, pre_hook=pre_hook)], []
    pruning = {"early_config_prune": lambda configs, named, **_: [configs[named["out"].itemsize // 8]]}

    @hipsr.autotune(configs, key=[], prune_configs_by=pruning)
    @hipsr.kernel
    def fill(out, SIZE: tl.constexpr):
        tl.store(out + tl.program_id(0) * SIZE + tl.arange(0, SIZE), 1)

    def grid(meta):
        seen.append(meta["SIZE"] * meta["out"].itemsize)
        return (8 // meta["SIZE"],)

    for dtype in [np.int32] * 3 + [np.int64, np.int32] * 3:
        fill[grid](out := np.zeros(8, dtype))
        assert out.all()
    configs[0].kwargs["SIZE"] = 8
    fill[grid](np.zeros(8, np.int32))
    assert seen == [16] * 9 + [32]


def test_a_grid_function_may_raise_or_move_a_tensors_memory():
    assert choice_of(kernel := tuned(), 5) == 10
    with pytest.raises(ZeroDivisionError):
        kernel[lambda meta: 1 / 0](out := np.zeros(1, np.int32), 5)
    kernel[lambda meta: out.resize(1 << 20, refcheck=False) or (1,)](out, 5)
    assert out[0] == 10


def test_an_optional_tensor_counts_in_the_choice():
    pruning = {"early_config_prune": lambda configs, named, **_: [configs[named["bias"] is None]]}

    @hipsr.autotune([hipsr.Config({"CHOICE": choice}) for choice in (10, 20)], [], prune_configs_by=pruning)
    @hipsr.kernel
    def kernel(out, bias, CHOICE: tl.constexpr):
        tl.store(out, CHOICE)

    assert [choice_of(kernel, bias) for bias in (None, np.ones(1)) * 2] == [20, 10] * 2


@pytest.mark.parametrize("outer", [lambda kernel: kernel, hipsr.heuristics({})])
def test_tuned_launches_keep_no_references(outer):
    kernel, out, size, axes = outer(tuned()), np.zeros(1, np.int32), 1 << 20, [1]
    watched = out, size, axes, (grid := lambda meta: axes)

    def launch(times):
        for _ in range(times):
            compiled = kernel[grid](out, size), kernel[axes](out, n=size)
        return [sys.getrefcount(each) for each in (*watched, *compiled)]

    assert launch(5) == launch(50)


def test_a_configuration_may_give_a_run_time_argument():
    @hipsr.autotune([hipsr.Config({"n": 7})], key=[])
    @hipsr.kernel
    def kernel(n, out):
        tl.store(out, n)

    for _ in range(4):
        kernel[(1,)](out=(out := np.zeros(1, np.int32)))
        assert out[0] == 7


def test_a_hook_runs_before_every_launch():
    seen = []
    choice_of(tuned(pre_hook=lambda arguments: seen.append((arguments["n"], arguments["CHOICE"]))), 5)
    assert seen == [(5, 10)] * 3


def test_wrong_calls_are_still_refused():
    choice_of(kernel := tuned(), 5)
    with pytest.raises(ValueError, match="autotune chooses `CHOICE`"):
        choice_of(kernel, 5, CHOICE=1)
    with pytest.raises(TypeError, match=r"report\(\) got multiple values for argument 'n'"):
        choice_of(kernel, 5, n=5)
    with pytest.raises(TypeError, match=r"report\(\) takes 3 positional arguments"):
        choice_of(hipsr.heuristics({})(report), 5, 6, 7)
    with pytest.raises(TypeError, match=r"report\(\) missing 1 required positional argument: 'CHOICE'"):
        choice_of(hipsr.heuristics({})(report), 5)


@pytest.mark.parametrize("outer", [lambda kernel: kernel, hipsr.heuristics({})])
@pytest.mark.parametrize("place", ["subclass", "class", "instance", "kernel"])
def test_a_replaced_run_sees_every_launch(place, outer, monkeypatch):
    class Subclass(Autotuner):
        pass

    kernel = tuned(kind=Subclass)
    assert choice_of(stack := outer(kernel), 5) == 10
    owner = {"subclass": Subclass, "class": Autotuner, "instance": kernel, "kernel": report}[place]
    grids, run = [], owner.run
    monkeypatch.setattr(owner, "run", lambda *args, **more: grids.append(more["grid"]) or run(*args, **more))
    assert choice_of(stack, 5) == 10
    assert grids == [(1,)] * 3
