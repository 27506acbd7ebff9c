"""The placing of buffers, for scratch, LDS and a traced function's temporaries alike."""

from __future__ import annotations

from collections.abc import Iterable


def first_fit(taken: Iterable[tuple[int, int]], size: int) -> int:
    """The lowest offset with that much room. Each taken span is a start and an end, and they may overlap."""
    offset = 0
    for start, end in sorted(taken):
        if offset + size <= start:
            break
        offset = max(offset, end)
    return offset
