"""The two functions that Python calls, both `METH_FASTCALL`.

`hipsr_dispatch(plans, grid, run_time_count, options, *run_time_arguments, *constexprs)` launches if `plans`
has a plan for the call whose guards hold, and returns the plan's result. Otherwise it returns None, having
done nothing. `hipsr_key` takes a list in place of `plans`, and returns the call's key or None.
"""

from __future__ import annotations

from hipsr_dsl.backends.llvm.notation import Code, Operand, Ref, Word, exported, routine
from hipsr_dsl.launcher.abi import (
    LEAST_LOCKED_BYTES,
    Axes,
    Context,
    CpuCode,
    CpuLaunch,
    GpuCode,
    GuardSet,
    LaunchPlan,
)
from hipsr_dsl.launcher.codegen.arguments import (
    MAX_ITEMS,
    Argument,
    PyObject,
    Reading,
    decline_if,
    make_key,
    mix_into_sizes,
)
from hipsr_dsl.launcher.codegen.objects import new_reference
from hipsr_dsl.launcher.codegen.running import run

_LEADING_ARGUMENTS = 3
_AXIS_LIMIT = 1 << 31


def _none_unless(code: Code, condition: Word) -> None:
    with code.when(condition == 0):
        code.ret(new_reference(code, code.shared(Context).none))


def _read_call(code: Code, objects: Word, count: Word, held: Operand) -> tuple[Ref[Reading], Word]:
    reading = code.new(Reading, clear=False)
    reading.held = held
    rest = objects + 8 * _LEADING_ARGUMENTS, count - _LEADING_ARGUMENTS
    _none_unless(code, key := make_key(code, reading, *rest, code.invoke("PyLong_AsLongLong", objects[2])))
    return reading, key


@exported
def key(code: Code, self: Word, objects: Word, count: Word) -> Word:
    return _read_call(code, objects, count, objects[0])[1]


@exported
def dispatch(code: Code, self: Word, objects: Word, count: Word) -> Word:
    reading, key = _read_call(code, objects, count, 0)
    owner = code.invoke("PyDict_GetItemWithError", objects[0], key)  # Bytes that hold a `LaunchPlan`.
    code.invoke("Py_DecRef", key)
    _none_unless(code, owner)
    plan = Ref(LaunchPlan, code.invoke("PyBytes_AsString", new_reference(code, owner)))
    launch, result = code.new(CpuLaunch, clear=False), code.local(0)
    with (
        code.when(_read_grid(code, reading, objects[1], launch.grid)),
        code.when(guards_hold(code, plan.guards)),
        code.when(_follow_plan(code, plan, reading, launch)),
    ):
        result.value = new_reference(code, plan.result)
    code.invoke("Py_DecRef", owner)
    with code.when(result.value == 0):
        _none_unless(code, code.invoke("PyErr_Occurred"))
    return result.value


@exported
def count_loads(code: Code) -> Word:
    return code.system.count_loads()


@routine
def _read_grid(code: Code, reading: Ref[Reading], grid: Ref[PyObject], axes: Ref[Axes]) -> int:
    """Empty, huge and wrong grids are left to the general path."""
    code.return_if(grid.type != code.shared(Context).tuple, False)
    rank, programs = code.invoke("PyTuple_Size", grid), code.word(1)
    code.return_if((rank < 1) | (rank > 3), False)
    axes.y = axes.z = 1
    for axis, name in enumerate("xyz"):
        code.return_if(rank == axis, True)
        size = code.invoke("PyLong_AsLongLong", code.invoke("PyTuple_GetItem", grid, axis))
        decline_if(code, (size < 1) | (size >= _AXIS_LIMIT) | (programs >= _AXIS_LIMIT))
        programs *= size
        setattr(axes, name, size)
        mix_into_sizes(reading, size)
    return True


@routine
def guards_hold(code: Code, guards: Ref[GuardSet]) -> Word:
    with code.each(guards.count) as index:
        guard = guards.entries[index]
        code.return_if(
            code.invoke("PyDict_GetItemWithError", guard.table, guard.key) != guard.expected, False
        )
    code.return_if(guards.check == 0, True)
    code.invoke("Py_DecRef", verdict := code.invoke("PyObject_CallNoArgs", guards.check))
    return verdict == code.shared(Context).true


@routine
def _follow_plan(code: Code, plan: Ref[LaunchPlan], reading: Ref[Reading], launch: Ref[CpuLaunch]) -> Word:
    """False if it has launched nothing, or has raised."""
    launch.arguments = words = code.array(3 * MAX_ITEMS)
    with code.each(plan.binding_count) as index:
        binding = plan.bindings[index]
        words[index] = value = reading.arguments[binding.argument].value
        with code.when(binding.is_float32):
            code.store(
                code.cast("fptrunc", code.bitcast(value.value, "double"), "float"), words.pointer(index)
            )
        with code.when(binding.is_bounded):
            bounds = words + (plan.binding_count + index * 2) * 8
            code.return_if(
                _find_allocation(code, plan.cpu_code, reading.arguments[binding.argument], bounds) == 0, False
            )
    with code.when(plan.marked_count):
        code.return_if(_mark_written(code, plan, reading) == 0, False)
    with code.when(plan.gpu_code):
        code.ret(_launch_on_gpu(code, plan.gpu_code, words, plan.binding_count, launch.grid))
    launch.kernel, launch.threads, launch.prefers_openmp = plan.cpu_code, plan.threads, plan.prefers_openmp
    launch.tensor_bytes, launch.sizes = reading.tensor_bytes, reading.sizes
    launch.may_lock = _may_lock(code, plan, reading)
    with code.when(plan.run == 0):
        code.ret(run(code, launch))
    result = code.invoke(
        "PyObject_CallOneArg", plan.run, address := code.invoke("PyLong_FromVoidPtr", launch)
    )
    for each in (address, result):
        code.invoke("Py_DecRef", each)
    return result != 0


@routine
def _find_allocation(code: Code, kernel: Ref[CpuCode], argument: Ref[Argument], bounds: Word) -> int:
    """False if it has raised."""
    bounds[0] = argument.storage
    bounds[1] = argument.storage + code.choose(argument.value, argument.storage_bytes, 0)
    code.return_if((argument.storage != 0) | (argument.value == 0), True)
    pair = code.invoke("PyObject_CallOneArg", kernel.memory_behind, argument.object)
    code.return_if(pair == 0, False)
    for end in range(2):
        bounds[end] = code.invoke("PyLong_AsLongLong", code.invoke("PyTuple_GetItem", pair, end))
    code.invoke("Py_DecRef", pair)
    return True


@routine
def _may_lock(code: Code, plan: Ref[LaunchPlan], reading: Ref[Reading]) -> int:
    kernel = plan.cpu_code
    code.return_if((kernel.locks == 0) | (reading.tensor_bytes < LEAST_LOCKED_BYTES), False)
    with code.each(plan.binding_count) as index, code.when((binding := plan.bindings[index]).is_bounded):
        tensor = reading.arguments[binding.argument].object
        code.invoke("Py_DecRef", verdict := code.invoke("PyObject_CallOneArg", kernel.is_unshared, tensor))
        decline_if(code, verdict != code.shared(Context).true)
    return True


@routine
def _mark_written(code: Code, plan: Ref[LaunchPlan], reading: Ref[Reading]) -> Word:
    tensors, filled = code.invoke("PyTuple_New", plan.marked_count), code.local(0)
    code.return_if(tensors == 0, False)
    with code.each(plan.binding_count) as index, code.when((binding := plan.bindings[index]).is_marked):
        tensor = new_reference(code, reading.arguments[binding.argument].object)
        code.invoke("PyTuple_SetItem", tensors, filled.value, tensor)
        filled.value += 1
    has_marked = code.invoke("hipsr_framework_mark_written", tensors)
    code.invoke("Py_DecRef", tensors)
    return has_marked


@routine
def _launch_on_gpu(code: Code, gpu: Ref[GpuCode], words: Word, count: Word, grid: Ref[Axes]) -> Word:
    """False if nothing was launched. The general path then changes the device, or reports."""
    largest, current = gpu.largest_grid, code.local(0)
    code.return_if((grid.x > largest.x) | (grid.y > largest.y) | (grid.z > largest.z), False)
    with code.each(gpu.alarms.count) as index:
        code.return_if(gpu.alarms.words[index], False)
    code.return_if(code.invoke(gpu.get_current, current.address, returns="i32"), False)
    code.return_if(current.value != gpu.current, False)
    number = code.invoke("PyObject_CallNoArgs", gpu.current_stream)
    decline_if(code, number == 0)
    stream, pointers = code.invoke("PyLong_AsVoidPtr", number), code.array(MAX_ITEMS)
    code.invoke("Py_DecRef", number)
    with code.each(count) as index:
        pointers[index] = words.pointer(index)  # The runtime reads the low bytes of each word.
    shape = grid.x, grid.y, grid.z, gpu.threads, 1, 1, gpu.dynamic_lds
    state = code.invoke("PyEval_SaveThread")  # A launch waits while the GPU's queue is full.
    status = code.invoke(gpu.launch, gpu.function, *shape, stream, pointers, 0, returns="i32")
    code.invoke("PyEval_RestoreThread", state)
    return status == 0
