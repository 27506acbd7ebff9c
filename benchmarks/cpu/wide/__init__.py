"""Kernels in the styles of vLLM, Liger, fla and Inductor, with the tile sizes that their authors use on GPUs.

Each case is a function that makes its inputs, and returns our computation and the peers', by name.
"""

from wide import atomics, convolutions, layouts, products, quantised, rows
from wide.registry import CASES

__all__ = ["CASES", "atomics", "convolutions", "layouts", "products", "quantised", "rows"]
