"""Compiled kernels in one file, which runs where no compiler is installed."""
