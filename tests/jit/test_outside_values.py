"""However a kernel reaches a value outside itself, a change to that value takes effect."""

import collections
import os
import pathlib
import sys
import types
import typing

import numpy as np
import pytest

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


def follows(kernel, change, *args):
    """The results before and after `change`: of this kernel, and of one that has only the disk to go by."""
    results = []
    for each, step in [(kernel, None), (kernel, None), (kernel, change), (hipsr.kernel(kernel.fn), None)]:
        if step:
            step()
        each[(1,)](out := np.zeros(1), *args)
        results.append(out[0])
    return results == [1, 1, 2, 2]


@hipsr.kernel
def first_item(out, ITEMS: tl.constexpr):
    tl.store(out, ITEMS[0])


@hipsr.kernel
def result_of(out, FUNCTION: tl.constexpr):
    tl.store(out, FUNCTION())


@pytest.mark.parametrize("items", [collections.deque([1]), collections.UserDict({0: 1}), bytearray([1])])
def test_an_item_of_any_collection(items):
    assert follows(first_item, lambda: items.__setitem__(0, 2), items)


def test_a_view_of_a_dictionary():
    table = {0: 1}
    assert follows(first_item, lambda: table.update({0: 2}), types.MappingProxyType(table))


def test_a_bound_method_of_a_builtin_type():
    table = {"scale": 1}
    look_up = table.get

    @hipsr.kernel
    def scaled(out):
        tl.store(out, look_up("scale"))

    assert follows(scaled, lambda: table.update(scale=2))


def test_a_property_of_a_named_tuple():
    class Shape(typing.NamedTuple):
        rows: int

        @property
        def size(self):
            return self.rows * columns[0]

    @hipsr.kernel
    def sized(out):
        tl.store(out, shape.size)

    shape, columns = Shape(1), [1]
    assert follows(sized, lambda: columns.insert(0, 2))


def test_an_operator_of_a_container_s_subclass():
    class Table(dict):
        def __missing__(self, key):
            return fallback[0]

    fallback = [1]
    assert follows(first_item, lambda: fallback.insert(0, 2), Table())


def test_the_value_of_a_constexpr():
    @hipsr.kernel
    def scaled(out):
        tl.store(out, scale)

    scale = tl.constexpr(1)
    assert follows(scaled, lambda: setattr(scale, "value", 2))


@pytest.mark.parametrize("decorate", [hipsr.kernel, tl.constexpr_function])
def test_a_helper_s_default(decorate):
    @decorate
    def helper(value=1):
        return value

    assert follows(result_of, lambda: setattr(helper.fn, "__defaults__", (2,)), helper)


def test_a_function_whose_code_is_reloaded():
    function = tl.constexpr_function(lambda: 1)
    assert follows(result_of, lambda: setattr(function.fn, "__code__", (lambda: 2).__code__), function)


@pytest.mark.parametrize("read", [lambda: int(os.environ["MY_SCALE"]), lambda: int(os.getenv("MY_SCALE"))])
def test_an_environment_variable(read, monkeypatch):
    monkeypatch.setenv("MY_SCALE", "1")
    assert follows(result_of, lambda: monkeypatch.setenv("MY_SCALE", "2"), tl.constexpr_function(read))


def test_a_module_that_a_function_imports(monkeypatch):
    @tl.constexpr_function
    def scale():
        from my_settings import SCALE

        return SCALE

    monkeypatch.setitem(sys.modules, "my_settings", module := types.ModuleType("my_settings"))
    module.SCALE = 1
    assert follows(result_of, lambda: setattr(module, "SCALE", 2), scale)


def test_a_change_to_a_tensor_that_its_repr_would_hide():
    tensor = pytest.importorskip("torch").ones(1)
    function = tl.constexpr_function(lambda: 1 + (tensor.item() > 1))
    assert follows(result_of, lambda: tensor.add_(1e-6), function)


def test_a_property_that_makes_objects_without_end():
    paths = [pathlib.PurePath("a/b")]
    function = tl.constexpr_function(lambda: len(paths[0].parent.name))
    assert follows(result_of, lambda: paths.insert(0, pathlib.PurePath("aa/b")), function)
