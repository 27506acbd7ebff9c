"""Random kernels, run by the compiler and by NumPy. Start a campaign with `python -m tests.fuzz`."""
