"""`tl.extra.cuda`: libdevice, and two hints for overlapping launches."""

import sys

from hipsr_dsl.language.extra import libdevice
from hipsr_dsl.language.registry import builtin

sys.modules[f"{__name__}.libdevice"] = libdevice


@builtin
def gdc_wait() -> None:
    """Does nothing: a launch starts only when the one before it has finished."""


@builtin
def gdc_launch_dependents() -> None:
    """Does nothing, like `gdc_wait`."""
