"""Places a call's temporaries, once their sizes are known, so that the dead ones give up their space.

A result's memory is free until the launch that first writes it. So in `a @ b @ c @ d`, the first product lies
where the last will, and the call takes no more memory than NumPy does.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from hipsr_dsl.core.first_fit import first_fit

_ALIGNMENT = 256
_LEAST_IN_RESULT = 1 << 16  # In bytes. A smaller temporary is not worth a view of a result.


class Lifetime(NamedTuple):
    bytes: int
    first: int  # The launches that use an array.
    last: int


class Place(NamedTuple):
    result: int | None  # In whose memory it is. None is the pool.
    offset: int


def pack(
    temporaries: Mapping[int, Lifetime], results: Mapping[int, Lifetime]
) -> tuple[dict[int, Place], int]:
    """The place of each temporary, and the size of the pool. The largest go first, each in the lowest gap."""
    taken: dict[tuple[int | None, int], list[tuple[int, int]]] = defaultdict(list)  # By memory and launch.
    places, pool_bytes = {}, 0
    for number, (size, first, last) in sorted(temporaries.items(), key=lambda item: -item[1].bytes):
        launches = range(first, last + 1)
        free = [at for at, each in results.items() if each.first > last and size >= _LEAST_IN_RESULT]
        for result in (*free, None):
            offset = first_fit({span for launch in launches for span in taken[result, launch]}, size)
            if result is None or offset + size <= results[result].bytes:
                break
        end = offset + -(-size // _ALIGNMENT) * _ALIGNMENT
        for launch in launches:
            taken[result, launch].append((offset, end))
        places[number], pool_bytes = Place(result, offset), max(pool_bytes, end * (result is None))
    return places, pool_bytes
