import re

import numpy as np
import pytest
from systems import needs_amd_assembler

import hipsr_dsl as hipsr
import hipsr_dsl.language as tl


@hipsr.kernel
def apply(
    x, out, TEXT: tl.constexpr, CONSTRAINTS: tl.constexpr, PACK: tl.constexpr, PURE: tl.constexpr = True
):
    i = tl.arange(0, 512)
    tile = tl.load(x + i)
    low, high = tl.inline_asm_elementwise(TEXT, CONSTRAINTS, [tile, 1], (tile.dtype, tl.int32), PURE, PACK)
    tl.store(x + i, low)
    tl.store(out + i, high)


def compiled(target, text, constraints, pack=1, dtype=np.float32, **more):
    arguments = np.zeros(512, dtype), np.zeros(512, np.int32), text, constraints, pack
    return apply.compile(*arguments, target=target, **more)


AMD, PTX = "v_rcp_f32 $0, $2\nv_bfrev_b32 $1, $3", "rcp.approx.f32 $0, $2; brev.b32 $1, $3;"


@pytest.mark.parametrize(
    ("target", "text", "constraints", "opcode", "count"),
    [
        pytest.param("gfx942", AMD, "=&v,=v,v,v", "v_rcp_f32", 2, marks=needs_amd_assembler),
        pytest.param("gfx1100", AMD, "=v,=v,0,s", "v_rcp_f32", 4, marks=needs_amd_assembler),
        ("sm_90", PTX, "=f,=r,f,r", "rcp.approx.f32", 4),
    ],
)
def test_it_runs_once_for_each_element_on_its_own_gpu(target, text, constraints, opcode, count):
    assert compiled(target, text, constraints).asm["isa"].count(opcode) == count


@needs_amd_assembler
def test_narrow_elements_share_a_register():
    text = "v_pk_mul_f16 $0, $3, $3\nv_mov_b32 $1, $4\nv_mov_b32 $2, $5"
    isa = compiled("gfx942", text, "=&v,=&v,=&v,v,v,v", 2, np.float16).asm["isa"]
    ((result, operand),) = re.findall(r"v_pk_mul_f16 (v\d+), (v\d+)", isa)
    assert f"buffer_load_dword {operand}," in isa and f"buffer_store_dword {result}," in isa


@pytest.mark.parametrize(
    ("target", "text", "constraints", "more", "message"),
    [
        ("cpu", AMD, "=v,=v,v,v", {}, "is for AMD GPUs, and is not portable to cpu"),
        ("gfx942", PTX, "=f,=r,f,r", {}, "is for NVIDIA GPUs"),
        pytest.param(
            *("gfx942", "v_permlane64_b32 $0, $2", "=v,=v,v,v", {}, "not valid for gfx942: .*not supported"),
            marks=needs_amd_assembler,
        ),
        ("gfx942", AMD, "=v,=v,r,v", {}, "'r' names a register that all lanes share"),
        ("gfx942", AMD, "=s,=v,0,v", {}, "'s' names a register that all lanes share"),
        ("gfx942", AMD, "=v,v,v", {}, "2 output and 2 input"),
        ("gfx942", AMD, "=v,=v,v,v", {"PURE": False}, "side effects"),
        ("sm_90", PTX, "=h,=r,f,r", {}, "'=h' names no register for 32 bits"),
        ("sm_90", "mov.b32 $0, $7;", "=f,=r,f,r", {}, r"no \$7"),
    ],
)
def test_what_cannot_be_assembled_is_an_error_at_its_line(target, text, constraints, more, message):
    with pytest.raises(hipsr.CompileError, match=f"(?s){message}.*low, high = "):
        compiled(target, text, constraints, **more)


def test_macos_says_that_it_cannot_assemble_for_amd(monkeypatch):
    monkeypatch.setattr("hipsr_dsl.host.linker.HAS_AMD_ASSEMBLER", False)
    with pytest.raises(hipsr.CompileError, match="(?s)macOS has no assembler.*low, high = "):
        compiled("gfx1201", AMD, "=&v,=v,v,v")


def test_the_simulator_refuses_it(monkeypatch):
    monkeypatch.setenv("HIPSR_TARGET", "sm_90")
    with pytest.raises(hipsr.SimulationError, match="inline assembly"):
        apply[(1,)](np.ones(512, np.float32), np.zeros(512, np.int32), PTX, "=f,=r,f,r", 1)
