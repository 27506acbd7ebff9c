"""How large a kernel may grow while it is built."""

MAX_TILE_ELEMENTS = 1 << 20
MAX_UNROLL = 4096  # Iterations of one unrolled loop or comprehension.
MAX_STEPS = 200_000  # Statements and ops of a kernel, after unrolling and inlining.
MAX_CALL_DEPTH = 40
MAX_NESTING = 64  # Run-time branches and loops inside one another.
