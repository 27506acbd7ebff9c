"""The second front end: follows a NumPy function, and builds a tensor-form hipsr program from what it did.

`call`, `array`, `ufuncs`, `functions`, `value` and `recorder` follow the function without MLIR. They give
a `Graph`, the key of the compiled code. `fusion`, `emission` and `scalars` run only to compile one.
"""
