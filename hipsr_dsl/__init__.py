"""Triton-style tile kernels that run fast on any CPU and compile for AMD GPUs."""
