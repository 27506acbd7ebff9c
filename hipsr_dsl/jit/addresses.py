"""Whether a kernel reaches memory that is none of its arguments'.

These go by the hipsr text, as a bundle may run with no compiler installed. In doubt they answer yes.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from hipsr_dsl.jit.compiled import CompiledKernel

_VALUE = r"%[-\w$.]+"
_VIEW = re.compile(rf'({_VALUE}) = "?tile\.view\b\W*?({_VALUE})')
_WRITE = re.compile(r"^.*\b(?:vector\.scatter|memref\.store|tile\.atomic_\w+)\b.*", re.MULTILINE)
_ARGUMENT_ADDRESS = re.compile(rf"extract_aligned_pointer_as_index .*\n\s*({_VALUE}) = arith\.index_cast")


def may_write_through_addresses(compiled: CompiledKernel) -> bool:
    text = compiled.asm["hipsr"]
    written = {name for line in _WRITE.findall(text) for name in re.findall(_VALUE, line)}
    return any(view in written for view, _ in _VIEW.findall(text))


def parameters_written(variants: Sequence[CompiledKernel]) -> set[str] | None:
    """Those that any of them writes, a tuple counting as one. None if it may write anywhere."""
    if any(map(may_write_through_addresses, variants)):
        return None
    return {name.partition(".")[0] for compiled in variants for name in compiled.outs}


def may_take_addresses(compiled: CompiledKernel) -> bool:
    """Whether it makes pointers of integers that it is given, rather than of its tensors' addresses."""
    text = compiled.asm["hipsr"]
    own = _ARGUMENT_ADDRESS.findall(text)
    is_given_some = any(each.dtype in ("int64", "uint64") for each in compiled._artifact.parameters)
    return (is_given_some or not own) and any(address not in own for _, address in _VIEW.findall(text))
