"""Plain NumPy, traced: the cosine similarity of each pair of rows is one launch, with no temporaries."""

import numpy as np
from support import check, normal

import hipsr_dsl as hipsr


@hipsr.trace
def traced_cosine(x, y):
    return (x * y).sum(-1) / (np.sqrt((x * x).sum(-1)) * np.sqrt((y * y).sum(-1)))


reference = traced_cosine.fn


def inputs():
    return normal(19, 781), normal(19, 781, seed=1)


if __name__ == "__main__":
    print(f"largest error: {check(traced_cosine, reference, inputs()):.1e}")
