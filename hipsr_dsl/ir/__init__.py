"""MLIR: the bindings, the hipsr dialect, and the view of a kernel that back ends read."""
