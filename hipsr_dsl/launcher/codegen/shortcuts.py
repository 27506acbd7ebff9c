"""Launches of a decorated kernel: see `jit/trampolines.py` and `jit/shortcuts.py`, which fill the tables."""

from __future__ import annotations

from hipsr_dsl.backends.llvm.notation import Code, Ref, Word, exported, routine
from hipsr_dsl.launcher.abi import Attribute, CallSite, Context, Shortcut
from hipsr_dsl.launcher.codegen.arguments import MAX_ITEMS, PyObject
from hipsr_dsl.launcher.codegen.dispatcher import dispatch, guards_hold
from hipsr_dsl.launcher.codegen.objects import call, item_of, new_reference, release, tuple_of, vector_of

_PY_EQ = 2


@exported
def enter(code: Code, self: Word, objects: Word, count: Word, keywords: Word) -> Word:
    """Takes a grid and a launch's arguments to the trampoline that `self`, a dict, has for their form."""
    code.return_if((trampoline := _trampoline_for(code, self, count - 1, keywords)) == 0, 0)
    total, result = code.local(count - 1), code.local(0)
    with code.when(keywords):
        total.value += code.invoke("PyTuple_Size", keywords)
    with code.when(values := tuple_of(code, objects + 8, total.value)):
        result.value = call(code, trampoline, objects[0], values)
    release(code, trampoline, values)
    return result.value


@routine
def _trampoline_for(code: Code, trampolines: Word, positional: Word, keywords: Word) -> Word:
    code.return_if((number := code.invoke("PyLong_FromLongLong", positional)) == 0, 0)
    form = code.local(number)
    with code.when(keywords):
        form.value = tuple_of(code, vector_of(code, number, keywords), 2)
        release(code, number)
        code.return_if(form.value == 0, 0)
    found = code.local(new_reference(code, code.invoke("PyDict_GetItemWithError", trampolines, form.value)))
    with code.when(found.value == 0):  # This slower call asks `__missing__`.
        found.value = code.invoke("PyObject_GetItem", trampolines, form.value)
    release(code, form.value)
    return found.value


@exported
def take_shortcut(code: Code, self: Word, objects: Word, count: Word) -> Word:
    """A trampoline, so it takes a grid and a tuple. `self` is bytes that hold a `CallSite`."""
    site, grid, values = Ref(CallSite, code.invoke("PyBytes_AsString", self)), objects[0], objects[1]
    code.return_if((key := _key_of(code, site, values)) == 0, 0)
    candidates = new_reference(code, code.invoke("PyDict_GetItemWithError", site.shortcuts, key))
    result = code.local(0)
    with code.when(shortcut := _first_that_suits(code, candidates, values)) as otherwise:
        result.value = _take(code, site, shortcut, grid, values)
        otherwise()
        with code.when(code.invoke("PyErr_Occurred") == 0):
            result.value = call(code, site.learn, key, grid, values)
    release(code, key, candidates)
    return result.value


@routine
def _key_of(code: Code, site: Ref[CallSite], values: Word) -> Word:
    key, context = code.invoke("PyTuple_New", site.key_count), code.shared(Context)
    code.return_if(key == 0, 0)
    with code.each(site.key_count) as index:
        value, part = Ref(PyObject, item_of(code, values, site.keys[index])), code.local(0)
        is_plain = (value.type == context.int) | (value.type == context.bool) | (value.type == context.str)
        with code.when(is_plain) as otherwise:
            part.value = new_reference(code, value.address)
            otherwise()
            part.value = call(code, site.key_part, value.address)
        with code.when(part.value == 0):
            release(code, key)
            code.ret(0)
        code.invoke("PyTuple_SetItem", key, index, part.value)
    return key


@routine
def _first_that_suits(code: Code, candidates: Word, values: Word) -> Word:
    """Null if none does, or if a test has raised."""
    code.return_if(candidates == 0, 0)
    with code.each(code.invoke("PyTuple_Size", candidates)) as index:
        shortcut = Ref(Shortcut, code.invoke("PyBytes_AsString", item_of(code, candidates, index)))
        code.return_if(_suits(code, shortcut, values), shortcut)
        code.return_if(code.invoke("PyErr_Occurred"), 0)
    return code.word(0)


@routine
def _suits(code: Code, shortcut: Ref[Shortcut], values: Word) -> Word:
    with code.each(shortcut.type_count) as index:
        wanted = shortcut.types[index]
        code.return_if(Ref(PyObject, item_of(code, values, wanted.position)).type != wanted.value, False)
    with code.each(shortcut.test_count) as index:
        code.return_if(_has(code, shortcut.tests[index], values) == 0, False)
    return guards_hold(code, shortcut.guards)


@routine
def _has(code: Code, attribute: Ref[Attribute], values: Word) -> Word:
    owner = code.local(attribute.owner)
    with code.when(owner.value == 0):
        owner.value = item_of(code, values, attribute.position)
    code.return_if((found := code.invoke("PyObject_GetAttr", owner.value, attribute.name)) == 0, False)
    verdict = code.invoke("PyObject_RichCompareBool", found, attribute.value, _PY_EQ, returns="i32")
    release(code, found)
    return verdict == 1


@routine
def _take(code: Code, site: Ref[CallSite], shortcut: Ref[Shortcut], grid: Word, values: Word) -> Word:
    with code.each(shortcut.assignment_count) as index:
        each = shortcut.assignments[index]
        code.return_if(code.invoke("PyObject_SetAttr", each.owner, each.name, each.value, returns="i32"), 0)
    with code.when(code.invoke("PyDict_Size", shortcut.plans) == 0):
        code.ret(call(code, shortcut.follow, grid, values))
    # The grid function comes first, as it could move the memory of a tensor that has been read.
    code.return_if((axes := _axes_of(code, site, shortcut, grid, values)) == 0, 0)
    result = code.local(_dispatch(code, site, shortcut.plans, axes, values))
    with code.when(result.value == code.shared(Context).none):
        release(code, result.value)
        result.value = call(code, shortcut.follow, axes, values)
    release(code, axes)
    return result.value


@routine
def _axes_of(code: Code, site: Ref[CallSite], shortcut: Ref[Shortcut], grid: Word, values: Word) -> Word:
    axes = code.local(0)
    with code.when(code.invoke("PyCallable_Check", grid, returns="i32")) as otherwise:
        code.return_if((arguments := code.invoke("PyDict_Copy", shortcut.arguments)) == 0, 0)
        with code.each(site.value_count) as index:  # It has these keys already, so this cannot fail.
            name, value = (item_of(code, each, index) for each in (site.names, values))
            code.invoke("PyDict_SetItem", arguments, name, value)
        axes.value = call(code, grid, arguments)
        release(code, arguments)
        otherwise()
        axes.value = new_reference(code, grid)
    with code.when(axes.value), code.when(Ref(PyObject, axes.value).type == code.shared(Context).list):
        listed, axes.value = axes.value, code.invoke("PyList_AsTuple", axes.value)
        release(code, listed)
    return axes.value


@routine
def _dispatch(code: Code, site: Ref[CallSite], plans: Word, axes: Word, values: Word) -> Word:
    """Calls with more than `MAX_ITEMS` values have no plans, and so do not come here."""
    leading = plans, axes, site.run_time_count, site.no_options
    objects = code.array(len(leading) + MAX_ITEMS)
    for position, each in enumerate(leading):
        objects[position] = each
    with code.each(site.value_count) as index:
        objects[index + len(leading)] = item_of(code, values, site.order[index])
    return dispatch(code, 0, objects, site.value_count + len(leading))
