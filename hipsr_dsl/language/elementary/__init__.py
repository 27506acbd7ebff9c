"""The math library, written in the language for float32 and float64. `docs/math.md` gives its errors."""
