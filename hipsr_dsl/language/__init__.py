"""What kernels call as `tl.*`."""
