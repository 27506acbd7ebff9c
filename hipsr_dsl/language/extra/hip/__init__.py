"""`tl.extra.hip`: libdevice."""

import sys

from hipsr_dsl.language.extra import libdevice

sys.modules[f"{__name__}.libdevice"] = libdevice
