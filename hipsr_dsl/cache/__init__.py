"""Compiled kernels on disk. Nothing here imports a compiler."""
