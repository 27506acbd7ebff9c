"""The language that kernels are written in, with Triton's names and arguments. Import it as `tl`."""

# ruff: noqa: F401
from builtins import slice, tuple

from hipsr_dsl.core.dtypes import (
    bfloat16,
    dtype,
    float8e4b8,
    float8e4b15,
    float8e4nv,
    float8e5,
    float8e5b16,
    float16,
    float32,
    float64,
    int1,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from hipsr_dsl.ir_builder.limits import MAX_TILE_ELEMENTS as TRITON_MAX_TENSOR_NUMEL
from hipsr_dsl.ir_builder.values import block_type, pointer_type, tensor
from hipsr_dsl.language import core, extra, math, random, standard, target_info
from hipsr_dsl.language.aggregates import aggregate, aggregate_replace
from hipsr_dsl.language.blocks import (
    advance,
    load_tensor_descriptor,
    make_block_ptr,
    make_tensor_descriptor,
    store_tensor_descriptor,
    tensor_descriptor,
)
from hipsr_dsl.language.counting import histogram
from hipsr_dsl.language.debugging import device_assert, device_print
from hipsr_dsl.language.elementwise import (
    PropagateNan,
    abs,
    add,
    cast,
    cdiv,
    ceil,
    clamp,
    cos,
    div_rn,
    erf,
    exp,
    exp2,
    fdiv,
    floor,
    fma,
    log,
    log2,
    map_elementwise,
    maximum,
    minimum,
    mul,
    rsqrt,
    sin,
    sqrt,
    sqrt_rn,
    sub,
    umulhi,
    where,
)
from hipsr_dsl.language.extra import libdevice
from hipsr_dsl.language.markers import In, InOut, Out, const, constexpr, constexpr_function
from hipsr_dsl.language.matrices import dot, dot_scaled
from hipsr_dsl.language.memory import (
    atomic_add,
    atomic_and,
    atomic_cas,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xchg,
    atomic_xor,
    load,
    store,
)
from hipsr_dsl.language.program import (
    assume,
    condition,
    debug_barrier,
    expect_zero,
    inline_asm_elementwise,
    max_constancy,
    max_contiguous,
    multiple_of,
    num_programs,
    program_id,
    range,
    static_assert,
    static_print,
    static_range,
)
from hipsr_dsl.language.random import (
    pair_uniform_to_normal,
    philox,
    philox_impl,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    uint_to_uniform_float,
)
from hipsr_dsl.language.reductions import (
    argmax,
    argmin,
    associative_scan,
    cumprod,
    cumsum,
    max,
    min,
    reduce,
    reduce_or,
    sum,
    xor_sum,
)
from hipsr_dsl.language.sorting import bitonic_merge, sort, topk
from hipsr_dsl.language.standard import sigmoid, softmax, swizzle2d
from hipsr_dsl.language.tiles import (
    arange,
    broadcast,
    broadcast_to,
    cat,
    expand_dims,
    flip,
    full,
    gather,
    interleave,
    join,
    permute,
    ravel,
    reshape,
    split,
    squeeze,
    to_tensor,
    trans,
    unsqueeze,
    view,
    zeros,
    zeros_like,
)

pi32_t = pointer_type(int32)
