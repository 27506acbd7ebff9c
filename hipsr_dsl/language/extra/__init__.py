"""What Triton keeps apart for each vendor. Here there is one libdevice, and it runs on every target."""

from hipsr_dsl.language.extra import cuda, hip, libdevice

__all__ = ["cuda", "hip", "libdevice"]
