"""Keeps the tensors of a launch in one storage, if they share one that the launch writes.

A functional graph may give an op copies of what it writes. Views of one base get one copy between them, but
other aliases, such as a detached tensor, get one each. A kernel would then not see through one argument what
it wrote through another.
"""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

_ALIGNMENT = 16  # In bytes. No element is longer.


def storage_of(tensor: torch.Tensor) -> int:
    """The same number for all that share one, beneath the wrapper that functionalisation adds."""
    return getattr(tensor, "elem", tensor).untyped_storage()._cdata


def find_aliases(operands: Sequence[Any], outs: Collection[int]) -> list[list[int]]:
    """For each storage that is written and is shared, the positions of its tensors."""
    by_storage: dict[int, list[int]] = {}
    for position, value in enumerate(operands):
        if isinstance(value, torch.Tensor):
            by_storage.setdefault(storage_of(value), []).append(position)
    return [group for group in by_storage.values() if group[1:] and any(each in outs for each in group)]


def byte_offset(tensor: torch.Tensor) -> Any:
    return tensor.storage_offset() * tensor.element_size()


@contextlib.contextmanager
def rejoined(tensors: Sequence[torch.Tensor], offsets: Sequence[int]) -> Iterator[Sequence[torch.Tensor]]:
    """Gives them at these distances from each other: as they are, or as copies that are then written back."""
    if len({storage_of(tensor) for tensor in tensors}) == 1:
        yield tensors
        return
    # A kernel may reach past a view, so whole storages are copied. The largest, which may be stale, go first.
    starts = [offset - byte_offset(tensor) for tensor, offset in zip(tensors, offsets, strict=True)]
    origin = min(starts) // _ALIGNMENT * _ALIGNMENT
    parts = {
        storage_of(each): (_bytes_of(each), at - origin) for each, at in zip(tensors, starts, strict=True)
    }
    ordered = sorted(parts.values(), key=lambda part: -len(part[0]))
    joined = tensors[0].new_empty(max(start + len(part) for part, start in ordered), dtype=torch.uint8)
    for part, start in ordered:
        joined[start : start + len(part)] = part
    copies = []
    for tensor, offset in zip(tensors, offsets, strict=True):
        place = (offset - origin) // tensor.element_size(), tensor.shape, tensor.stride()
        copies.append(tensor.new_empty(0).set_(joined.untyped_storage(), *place))
        _without_repeats(copies[-1]).copy_(_without_repeats(tensor))
    yield copies
    for part, start in ordered:
        part.copy_(joined[start : start + len(part)])


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def _without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]
