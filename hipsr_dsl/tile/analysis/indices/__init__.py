"""All that is known of a kernel's integers. Arithmetic wraps, and nothing here assumes that it does not.

| Module | Tells |
|---|---|
| `ranges` | The least and the greatest value of each |
| `facts` | Those, divisibility, and which neighbours in a tile are equal or count up |
| `affine` | Offsets and masks as functions of a tile's coordinates, under conditions that code then tests |
| `scalars` | The terms of those functions |
| `lanes` | Offsets that differ by constants from one lane of a vector to the next |
| `separable` | Offsets that are a number for the row plus a number for the column |
| `constants` | The elements of a tile that needs no argument |
"""
