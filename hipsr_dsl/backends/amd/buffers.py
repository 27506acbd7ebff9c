"""Buffer instructions, which mask a lane with an offset that is out of range, and so need no branch."""

from __future__ import annotations

from hipsr_dsl.backends.gpu.code import Code
from hipsr_dsl.backends.gpu.layout import log2
from hipsr_dsl.backends.gpu.vendor import Address
from hipsr_dsl.backends.llvm.builder import Value, constant, i32, i64

_RESOURCE = "ptr addrspace(8)"
_EXTENT = 0xFFFF0000  # Also the offset of a masked lane. No instruction's own offset makes it wrap.
_BIAS = 0x7FFF0000  # Offsets are unsigned, so a buffer starts this far before a tensor that may need less.
_OWN_OFFSET = 0xFFF


def suits_buffer(address: Address) -> bool:
    return address.spec is not None and not (address.spec.large or address.spec.reversed)


def buffer_operands(code: Code, address: Address, is_rdna: bool) -> list[Value]:
    """The resource, the lane's offset, the wave's offset and the cache policy."""
    offset, shift = address.offset.resized("i32", code), log2(address.itemsize)
    if address.is_count:
        base, lane = address.base, code.binary("shl", code.add(offset.varying, offset.uniform), shift)
    elif offset.is_small and offset.constant >= 0:  # What is left to each lane is small and not negative.
        start = code.resize(address.offset.uniform, "i64")
        base = code.offset(address.base, f"i{8 * address.itemsize}", start)
        lane = code.binary("shl", offset.varying, shift)
    else:
        base = code.offset(address.base, "i8", -_BIAS)
        start = code.add(code.binary("shl", offset.uniform, shift), _BIAS)
        lane = code.add(code.binary("shl", offset.varying, shift), start)
    own = offset.constant << shift & _OWN_OFFSET
    lane = code.select(address.mask, code.add(lane, (offset.constant << shift) - own), i32(_EXTENT))
    extent = code.select(address.uniform_mask, i64(_EXTENT), i64(0))
    flags = i32(0x31027000 if is_rdna else 0x27000)
    resource = code.call(
        "llvm.amdgcn.make.buffer.rsrc.p8.p1", _RESOURCE, base, constant("i16", 0), extent, flags
    )
    return [resource, code.add(lane, own), i32(0), i32(0)]
