"""Lowers the set operations of `sparse_tensor` to tile kernels over CSR arrays."""
