"""Refuses the calls in which NumPy would read what it has just written.

A trace reads all operands before it writes. So do most of NumPy's functions, by copying where memory
overlaps. The few that do not give a result that depends on the order in which they take the elements.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hipsr_dsl.tracing.errors import unsupported
from hipsr_dsl.tracing.numpy.affine import first_varying
from hipsr_dsl.tracing.numpy.array import TracedArray
from hipsr_dsl.tracing.numpy.recorder import Recorder
from hipsr_dsl.tracing.numpy.views import Slice, dense_strides, order_of


def require_apart(recorder: Recorder, written: Any, read: Any, what: str) -> None:
    """Each may be a traced array or a real one. Anything else has no memory to share."""
    if type(written) is type(read) is TracedArray and written.root is read.root:
        recorder.has_used_sizes = True
        stand_in = _stand_in(written.root)
        overlaps = np.shares_memory(_view_of(stand_in, written), _view_of(stand_in, read))
    else:
        overlaps = written is not None and recorder.are_aliases(written, read)
    if overlaps:
        cause = f"{what} that overlaps what is written"
        raise recorder.refuse(unsupported(cause, "NumPy reads it as it writes, so copy it."))


def require_mask_apart(written: TracedArray, key: Sequence[Any]) -> None:
    """NumPy turns a mask into positions first, unless it is the whole key and has all the axes."""
    is_whole = len(key) == 1 and getattr(key[0], "dtype", None) == np.bool_ and key[0].shape == written.shape
    if is_whole and not is_same_view(key[0], written):
        require_apart(written.recorder, written, key[0], "assigning through a mask")


def is_same_view(first: Any, second: Any) -> bool:
    if type(first) is type(second) is TracedArray:
        return (first.root, first.steps) == (second.root, second.steps)
    return first is second


def _stand_in(root: TracedArray) -> np.ndarray:
    """A real array with its shape and order. Its pages are never touched."""
    _require_fixed(root.shape)
    strides = dense_strides(root.shape, order_of(root.shape, root.strides))
    return np.ndarray(root.shape, root.dtype, strides=[each * root.dtype.itemsize for each in strides])


def _view_of(stand_in: np.ndarray, array: TracedArray) -> np.ndarray:
    for step in array.steps:
        if type(step) is Slice:
            _require_fixed([end for each in step.slices for end in (each.start, each.stop)])
        stand_in = step.of_array(stand_in)
    return stand_in


def _require_fixed(extents: Any) -> None:
    if (extent := first_varying(extents)) is not None:
        extent.give_up("two views that vary with it may overlap")
