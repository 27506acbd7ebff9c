"""The decorators: specialising, compiling on first use, launching."""
