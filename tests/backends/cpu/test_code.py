"""What the CPU's emitter does in place of LLVM's passes."""

import ctypes

from hipsr_dsl.backends.cpu.emit.code import Code
from hipsr_dsl.backends.llvm import builder as llvm
from hipsr_dsl.backends.llvm import toolchain
from hipsr_dsl.core.targets import host_cpu
from hipsr_dsl.host.libraries import load_library, symbol_address


def new_function():
    code = Code(llvm.Module(), "f", [("i64", "", "n")], "i64")
    return code, code.parameters[0]


def test_a_value_is_reused_only_where_it_is_sure_to_have_been_computed():
    code, n = new_function()
    outer = code.mul(n, 3)
    with code.when(code.compare("eq", n, 0)) as otherwise:
        assert code.mul(n, 3) == outer
        first = code.mul(n, 5)
        otherwise()
        second = code.mul(n, 5)
    with code.count(0, n):
        third = code.mul(n, 5)
    assert len({first, second, third, code.mul(n, 5)}) == 4


def test_a_rotated_loop_may_run_no_times():
    code, n = new_function()
    total = code.variable(llvm.i64(0))
    with code.count(2, n, 3) as index:
        total.set(code.add(total.get(), index))
    code.ret(total.get())
    machine = toolchain.cpu_machine(host_cpu())
    library = load_library("f", toolchain.shared_object(toolchain.parse(str(code.module), machine), machine))
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(symbol_address(library, "f"))
    assert [function(n) for n in range(-1, 10)] == [sum(range(2, n, 3)) for n in range(-1, 10)]
