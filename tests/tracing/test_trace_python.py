"""The Python around the arrays means the same in a traced function: types, exceptions, aliases and state."""

import builtins
import collections
import collections.abc
import contextlib
import copy
import ctypes
import dataclasses
import functools
import gc
import numbers
import sys
import threading
import tracemalloc
import types
import typing
import warnings
import weakref
import zlib

import numpy as np
import pytest
from tracing.likeness import agree, assert_alike

import hipsr_dsl as hipsr

X = np.float32([[1, 2, 6], [3, 9, 4]])
STATE = None


def refused(function, *arguments, match):
    with pytest.raises(hipsr.CompileError, match=match) as raised:
        hipsr.trace(function)(*arguments)
    assert __file__ in str(raised.value)


# Types


@pytest.mark.parametrize(
    "body",
    [
        "return x + 1 if eval('type(x) is np.ndarray', {'np': np, 'x': x}) else x",
        "exec('def kind(x): return type(x).__name__', names := {}); return names['kind'](x.sum()), x",
    ],
)
def test_code_that_is_made_during_the_call_sees_the_real_types(body):
    exec(f"def function(x): {body}", namespace := {"np": np})
    agree(namespace["function"], X)


@functools.singledispatch
def dispatched(value):
    return "other"


dispatched.register(np.ndarray, lambda value: "array")
dispatched.register(np.floating, lambda value: "float")


def is_exactly_an_array(value):
    return type(value) is np.ndarray


def describe(value):
    classes = (np.ndarray, np.generic, np.floating, float, numbers.Number, collections.abc.Iterable)
    classes += (collections.abc.Sized, collections.abc.Hashable)
    names = (
        "shape __len__ __iter__ __array__ __array_ufunc__ cumsum value detach is_integer __iadd__ __index__"
    )
    match value:
        case np.ndarray(ndim=rank):
            matched = rank
        case _:
            matched = None
    return (
        [isinstance(value, each) for each in classes],
        [hasattr(value, name) for name in names.split()],
        (np.isscalar(value), np.iterable(value), dispatched(value), matched, callable(value)),
        (type(value), value.__class__, is_exactly_an_array(value), isinstance(type(value), type)),
    )


def test_type_tests_answer_as_for_the_real_thing():
    def each_kind(x, single):
        total = x.sum(dtype=float)
        arrays = x, x + 1, x[0], single, x[0, 0, ...], np.where(total > 0, 1, 2), np.zeros_like(total)
        return [*map(describe, (*arrays, total, x[0, 0], x.argmax(), x.any(), single + 1, single[()]))]

    agree(each_kind, X, np.array(2.0))
    assert "type" not in globals()


def test_type_is_followed_into_methods_and_callbacks():
    class Scaler:
        def __init__(self):
            self.tests = {"array": lambda x: type(x) is np.ndarray}

        def __call__(self, x):
            return self.tests["array"](x), type(self).__name__

    assert hipsr.trace(Scaler())(X) == (True, "Scaler")


def test_a_compiled_test_for_scalars_is_refused():
    is_scalar = pytest.importorskip("pandas").api.types.is_scalar

    assert hipsr.trace(lambda x: is_scalar(x))(X) is False
    refused(lambda x: is_scalar(x.sum()), X, match="`is_scalar`")


def test_an_array_that_is_passed_twice_is_one_object():
    traced, other = hipsr.trace(lambda x, y: x is y), X.copy()

    assert [traced(X, other), traced(X, X), traced(X, other), traced(X, X)] == [False, True, False, True]
    refused(lambda x: x is X, X, match="in the function's reach by another name")


def test_only_a_test_between_variables_could_tell_an_argument_from_a_global():
    def add_global(x, scale=None):
        is_plain = scale is None
        return x + X if is_plain and any(size > 0 for size in x.shape) else x

    assert np.array_equal(hipsr.trace(add_global)(X), X + X)


def test_a_list_that_is_passed_twice_is_one_object():
    traced, items = hipsr.trace(lambda x, a, b: a is b), [1]

    assert [traced(X, items, [1]), traced(X, items, items), traced(X, items, [1])] == [False, True, False]


def test_an_argument_has_the_id_of_the_real_array():
    doubled, arrays = {}, [X * factor for factor in range(4)]
    traced = hipsr.trace(lambda x: doubled.setdefault(id(x), x * 2))

    assert_alike([*map(traced, arrays)], [each * 2 for each in arrays])
    assert [*doubled] == [*map(id, arrays)] and "id" not in globals()


def test_type_is_refused_under_another_name_but_not_as_a_class():
    class Settings:
        kind: typing.Type[int] = int  # noqa: UP006

    table, classes = {"kind": type}, (int, type)

    refused(lambda x: table["kind"](x), X, match="`type` under another name")
    refused(lambda x, kind=type: kind(x), X, match="`type` under another name")
    agree(lambda x: x + isinstance(getattr(Settings, "kind", None), classes), X)


def test_a_type_test_in_a_module_that_the_call_imports_is_not_missed(tmp_path, monkeypatch):
    def lazily(x):
        import imported_late

        return imported_late.kind(x)

    (tmp_path / "imported_late.py").write_text("def kind(x): return type(x)")
    monkeypatch.syspath_prepend(tmp_path)

    refused(lazily, X, match="imported just now")
    assert hipsr.trace(lazily)(X) is np.ndarray


# Exceptions


def with_fallback(x):
    try:
        return np.unique(x)
    except BaseException:
        return x


def suppressing(x):
    with contextlib.suppress(Exception):
        x = x * float(x.sum())
    return x + 1


def translating(x):
    try:
        return x.max(initial=100)
    except Exception as problem:
        raise KeyError("bad input") from problem


def hashing(x):
    try:
        return x + zlib.crc32(x)
    except TypeError:
        return x


class Quiet:
    def __enter__(self):
        pass

    def __exit__(self, *problem):
        return True


def hashing_quietly(x):
    with Quiet():
        return zlib.crc32(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (with_fallback, "np.unique"),
        (suppressing, "a Python number"),
        (translating, "initial"),
        (hashing, "needs real data|__buffer__"),
        (hashing_quietly, "needs real data|__buffer__"),
        (lambda x: builtins.type(x), "`type` under another name"),
        (lambda x: (x, weakref.ref(x)), "a weak reference"),
        (lambda x: x.var(dtype=int), "a variance in int64"),
        (lambda x: x.sum(0, out=x.argmax(0)), "cannot be written to"),
        (lambda x: getattr(x, "flags", None), "ndarray.flags"),
    ],
)
def test_a_refusal_cannot_be_caught(function, message):
    refused(function, X, match=message)


def test_a_swallowed_rejection_is_found_under_a_debugger():
    def debugger(*_):
        return debugger

    before = sys.gettrace()
    sys.settrace(debugger)
    try:
        refused(hashing, X, match="needs real data|__buffer__")
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(before)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + x.T,
        lambda x: x[7],
        lambda x: x.sum(5),
        lambda x: x.reshape(4),
        lambda x: x & x,
        lambda x: x.argmax(0).__iadd__(0.5),
        lambda x: x.astype(np.int8) + 300,
        lambda x: np.concatenate([x, x], dtype=int),
        lambda x: np.copyto(x.argmax(0), 0.5),
        lambda x: x[:0].min(),
        lambda x: len(x.sum()),
        lambda x: x.missing,
    ],
)
def test_numpys_own_errors_can_be_caught(mistake):
    def caught(x):
        try:
            mistake(x)
        except Exception as problem:
            return [isinstance(problem, each) for each in (ValueError, TypeError, IndexError, OverflowError)]

    assert caught(X) is not None
    agree(caught, X)


def test_what_was_done_before_an_exception_stays_done():
    def stopping(x, log):
        x += 1
        log.append(x.sum())
        raise StopIteration(x * 2)

    agree(stopping, X, [])
    with pytest.raises(StopIteration) as raised:
        hipsr.trace(stopping)(X.copy(), [])
    assert_alike(raised.value.value, (X + 1) * 2)


@pytest.mark.parametrize(
    ("kind", "function", "harmless", "harmful"),
    [
        ("divide", lambda x: np.log(x) / 2, [1, np.inf], [1, 0]),
        ("divide", lambda x: 7 // x.astype(int), [1, 2], [1, 0]),
        ("invalid", lambda x: np.sqrt(x), [np.nan, 0], [1, -1]),
        ("invalid", lambda x: x.sum(), [np.inf, np.inf], [np.inf, -np.inf]),
        ("invalid", lambda x: x.astype(np.int32), [-2.5, 2e9], [np.nan, 0]),
        ("over", lambda x: 1 / x * 1e30, [0, np.inf], [1, 1e-30]),
        ("over", lambda x: x[:, None] @ x[None], [np.inf, 1], [1e30, 1]),
        ("over", lambda x: x.astype(np.int8)[0] + 100, [27, 0], [28, 0]),
        ("under", lambda x: np.exp(x), [-np.inf, -3], [0, -200]),
    ],
)
def test_errstate_raises_where_numpy_does(kind, function, harmless, harmful):
    traced, harmless, harmful = hipsr.trace(function), np.float32(harmless), np.float32(harmful)
    with np.errstate(all="ignore"):
        traced(harmful)
        with np.errstate(**{kind: "raise"}):
            assert_alike(traced(harmless), function(harmless), 1e-6)
            for each in (function, traced):
                with pytest.raises(FloatingPointError, match=kind):
                    each(harmful)


def test_a_floating_point_error_can_be_caught_inside(target):
    def safe_ratio(x, y):
        try:
            with np.errstate(divide="raise"):
                return x / y
        except FloatingPointError:
            return x

    traced = hipsr.trace(safe_ratio)
    for y in (X, X - 1, X):
        assert_alike(traced(X, y), safe_ratio(X, y))


def test_elements_that_where_leaves_out_raise_nothing():
    with np.errstate(all="raise"):
        agree(lambda x: np.divide(1, x, out=np.zeros_like(x), where=x != 0), X - 1)


def test_a_warning_that_is_an_error_is_raised_and_nothing_is_written():
    def invert(x):
        x[...] = 1 / x

    traced, x = hipsr.trace(invert), X - 1
    traced(x.copy())
    with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="divide by zero"):
        traced(x)
    assert_alike(x, X - 1)


def test_a_warning_that_a_filter_asks_for_is_issued():
    def checked_log(x):
        with warnings.catch_warnings(record=True, action="always") as caught:
            return np.log(x), [str(each.message) for each in caught]

    agree(checked_log, X - 1, tolerance=1e-6)
    with pytest.warns(RuntimeWarning, match="divide by zero") as caught:
        assert hipsr.trace(lambda x: 1 / x)(X - 1)[0, 0] == np.inf
    assert caught[0].filename == __file__
    with (
        warnings.catch_warnings(action="always"),
        np.errstate(invalid="raise"),
        pytest.raises(FloatingPointError),
    ):
        hipsr.trace(lambda x: np.sqrt(-1 / x))(X - 1)


def test_a_filter_for_another_module_asks_for_no_warning():
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        warnings.filterwarnings("error", module="elsewhere")
        assert hipsr.trace(lambda x: 1 / x)(X - 1)[0, 0] == np.inf

    assert not caught


def test_an_integer_to_a_negative_power_is_an_error(target):
    traced = hipsr.trace(lambda base, exponent: base**exponent)

    assert traced(np.int32([2, 3]), np.int32([3, 0])).tolist() == [8, 1]
    with pytest.raises(ValueError, match="negative integer powers"):
        traced(np.int32([2, 3]), np.int32([3, -1]))


# Aliases


def written_after_a_view(x):
    y = x + 1
    row, flat, turned, element = y[0], y.reshape(-1), y.T.reshape(-1), y[0, 0]
    y *= 2
    return row + 0, flat, turned, element, y


def single_values(x):
    array, scalar = np.zeros_like(x.sum()), x.sum()
    names = [array, scalar, scalar.reshape(1)]
    array += 1
    scalar += 1
    return names


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (
            x,
            x[1:, ::-2],
            x.T,
            x[None, 0],
            x[...],
            x.ravel(),
            x[:, 1:].ravel(),
            x[0, 0],
            x[0, 0, ...],
        ),
        lambda x: (np.split(x, 3, 1), np.broadcast_to(x, (2, 2, 3)), x.astype(x.dtype, copy=False)),
        lambda x: (y := x.T * 2, y[0], y.T.reshape(-1), y.reshape(-1), copy.copy(y), y),
        lambda x: np.broadcast_to(x.sum(), 3),
        lambda x: (x.__setitem__(..., x[None, ::-1]), x.reshape(-1, 2), x[:0].ravel()),
        written_after_a_view,
        single_values,
    ],
)
def test_arrays_share_memory_as_in_numpy(function):
    agree(function, X)


def test_a_new_array_is_laid_out_as_numpys():
    def layouts(x):
        return x + 1, x.copy(), x.sum(1)

    x = np.ones((4, 3, 2)).T
    assert [each.strides for each in hipsr.trace(layouts)(x)] == [each.strides for each in layouts(x)]


def test_arguments_that_overlap_see_each_others_writes():
    def step(x, y):
        before = y * 1
        x += y
        return before, y * 1

    agree(step, make=lambda: (lambda memory: (memory[1:], memory[:-1]))(np.arange(4.0)))


@pytest.mark.parametrize("holder", [lambda w: w, lambda w: memoryview(w), lambda w: w[::-1]])
def test_an_argument_that_has_another_name_is_read_and_written_in_turn(holder):
    def run(decorate):
        w = np.arange(4.0)
        box = types.SimpleNamespace(items={"w": holder(w)})

        def step(x):
            early, other = x * 2, np.asarray(box.items["w"])
            x -= 1
            seen = other.sum()
            other[0] = 50
            return early, seen, x * 2, x[1:]

        return decorate(step)(w), w

    assert_alike(run(hipsr.trace), run(lambda function: function))


def in_an_object_array(w):
    holder = np.empty(1, object)
    holder[0] = w
    return holder


@pytest.mark.parametrize(
    ("hold", "read"),
    [
        (lambda w: (ctypes.c_double * 4).from_buffer(w), lambda held: held[2]),
        (lambda w: w.flat, lambda held: held[2]),
        (lambda w: w[:1], lambda held: held.base[2]),
        (lambda w: w.view([("a", float, 4)])[0], lambda held: held["a"][2]),
        (weakref.proxy, lambda held: held.sum()),
        (in_an_object_array, lambda held: held[0].sum()),
    ],
)
def test_a_write_is_seen_through_any_kind_of_reference(hold, read):
    def run(decorate):
        w = np.array([1.0, 2, 3, 4])
        held = hold(w)

        def step(x):
            x += 1
            return x * read(held)

        return decorate(step)(w[2:])

    assert_alike(run(hipsr.trace), run(lambda function: function))


def test_a_buffer_that_changes_itself_is_read_where_it_is_used():
    def run(decorate):
        weights = np.frombuffer(memory := bytearray([1, 2, 3]), np.uint8)
        return decorate(lambda x: (x * weights, memory.reverse(), x * weights))(X)

    assert_alike(run(hipsr.trace), run(lambda function: function))


def fill_by_method(array, number):
    array.fill(number)


def fill_by_item(array, number):
    array[:] = number


@pytest.mark.parametrize(
    "fill",
    [
        fill_by_method,
        fill_by_item,
        lambda array, number: np.add(array, number, array),
        lambda array, number: np.add(array, number, out=array),
        lambda array, number: array.clip(number, number, array),
        lambda array, number: np.copyto(array, number),
        lambda array, number: [*map(np.add, [array], [number], [array])],
        lambda array, number: np.random.default_rng(number).random(None, array.dtype, array),
    ],
)
def test_a_scratch_array_is_read_where_it_is_used(fill):
    def accumulate(x):
        scratch = np.zeros(x.shape)
        for number in (1, 2, 3):
            fill(scratch, number)
            x = x + scratch
        return x

    agree(accumulate, np.zeros(10_000))


def test_an_alias_among_very_many_objects_is_allowed_for():
    def run(decorate):
        boxes = [Plain(w=np.zeros(2)) for _ in range(1000)]

        def step(x):
            x += 1
            return x * boxes[500].w.sum()

        return decorate(step)(boxes[500].w)

    assert_alike(run(hipsr.trace), run(lambda function: function))


def test_weights_that_are_only_read_are_not_copied():
    class Layer:
        def __init__(self):
            self.w, self.b = np.ones((500, 1000)), np.zeros(1000)

        @hipsr.trace
        def __call__(self, x):
            return np.clip(np.dot(x, self.w) + self.b, 0, 6).sum(-1, keepdims=True)

    layer, x = Layer(), np.ones((2, 500))
    layer(x)
    tracemalloc.start()
    result, peak = layer(x), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    assert result.tolist() == [[6000], [6000]] and peak < layer.w.nbytes / 10


# Containers and state


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    first: object
    rest: object = None


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)


Named = collections.namedtuple("Named", "first rest")


@pytest.mark.parametrize(
    "pack",
    [
        lambda y: Frozen(y, (Frozen(y[0]), 3)),
        lambda y: Plain(a=y, b=[Named(y, {"c": (y,)})]),
        lambda y: types.SimpleNamespace(a=y),
        lambda y: (collections.OrderedDict(a=y), collections.defaultdict(list, b=y), collections.deque([y])),
        lambda y: [shared := [y], shared],
    ],
)
def test_any_container_may_be_returned(pack):
    agree(lambda x: pack(x + 1), X)


def test_a_returned_closure_holds_arrays():
    def prepare(x):
        y = x + 1
        return lambda: y

    assert_alike(hipsr.trace(prepare)(X)(), X + 1)


def test_containers_that_are_passed_are_changed_in_place():
    def step(state, log):
        state["x"] = state["x"] + 1
        state["all"].append(state.pop("old"))
        log.append(len(log))
        return state

    agree(step, {"x": X, "old": X + 5, "all": [X * 2]}, [])


def test_state_is_kept_wherever_it_is_stored():
    def run(decorate):
        global STATE
        STATE = total = 0.0

        class Model:
            shared, history = 0.0, []

            def __init__(self):
                self.running = np.ones((2, 3), np.float32)

            @decorate
            def step(self, x):
                global STATE
                nonlocal total
                self.running = y = self.running + x
                self.last, Model.shared, STATE, total = x, y[0], (y, 1), y[1]
                self.history.append({"y": y})
                return y

        model = Model()
        return [model.step(X) for _ in range(3)], vars(model), Model.shared, Model.history, STATE, total, X

    assert_alike(run(hipsr.trace), run(lambda function: function))


def test_an_attribute_of_a_function_is_state():
    @hipsr.trace
    def scaled(x):
        return x * scaled.factor

    def shifted(x):
        try:
            return x + shifted.offset
        except AttributeError:
            return x

    traced, scaled.factor = hipsr.trace(shifted), 2
    first = scaled(X), traced(X)
    scaled.factor = shifted.offset = 3

    assert_alike((*first, scaled(X), traced(X)), (X * 2, X, X * 3, X + 3))


def test_state_out_of_the_functions_sight_is_found(monkeypatch):
    monkeypatch.setattr(collections, "stash", stash := [], raising=False)
    hipsr.trace(lambda x: vars(collections)["stash"].append((x + 1, 2)))(X)

    assert_alike(stash, [(X + 1, 2)])


def test_garbage_is_not_computed():
    def littering(x):
        cycle = [x * 3]
        cycle.append(cycle)
        return x + 1

    assert len(hipsr.trace(littering).compile(X).kernels) == 1


def test_a_proxy_that_cannot_be_replaced_is_an_error():
    def lazily(x):
        yield x

    def in_objects(x):
        objects = np.empty(1, object)
        objects.fill(x.sum)
        return objects

    with pytest.raises(hipsr.CompileError, match="outlives the call"):
        hipsr.trace(lazily)(X)
    with pytest.raises(hipsr.CompileError, match="outlives the call"):
        hipsr.trace(in_objects)(X)


def test_a_refusal_and_compiling_leave_state_and_arguments_as_they_were():
    def step(x, model, finish):
        x += 1
        model.count += 1
        model.running = model.fresh = model.running + x
        model.log.append(Plain(x=x))
        return finish(x)

    x, model = X.copy(), Plain(count=0, running=X * 2, log=[1])
    refused(step, x, model, np.unique, match="np.unique")
    hipsr.trace(step).compile(x, model, abs)

    assert_alike((x, model), (X, Plain(count=0, running=X * 2, log=[1])))


def test_no_array_waits_for_the_garbage_collector():
    x, scale = X.copy(), np.ones(3)
    gc.disable()
    try:
        result = hipsr.trace(lambda x: x * scale)(x)
        references = weakref.ref(x), weakref.ref(result)
        del x, result
        assert [each() for each in references] == [None, None]
    finally:
        gc.enable()


def test_a_function_may_use_threads():
    def in_threads(x):
        found = {}
        threads = [threading.Thread(target=lambda: found.setdefault("y", x + 1)) for _ in range(4)]
        for step in (threading.Thread.start, threading.Thread.join):
            [*map(step, threads)]
        return found

    agree(in_threads, X)
