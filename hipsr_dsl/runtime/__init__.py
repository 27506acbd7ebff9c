"""Loading and launching compiled kernels. Nothing here imports a compiler."""
