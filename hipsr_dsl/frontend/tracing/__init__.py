"""The second front end: follows a NumPy function, and builds a tensor-form hipsr program from what it did.

Following it needs no MLIR, and gives a `Graph`, the key of the compiled code. `fusion`, `emission`,
`sparse_emission` and `scalars` run only to compile one.
"""
