"""Set operations on two weighted graphs. A stored zero is an edge, which SciPy's `+` would drop."""

import numpy as np
import scipy.sparse

from hipsr_dsl import sparse


def cheapest_route(roads, rails):
    return sparse.binary(roads, rails, overlap=np.minimum, left=sparse.identity, right=sparse.identity)


def only_by_road(roads, rails):
    return sparse.binary(roads, rails, left=sparse.identity)


def graph(seed):
    """The graph, and its dense form with infinity where there is no edge."""
    random = np.random.default_rng(seed)
    weights = np.where(random.random((200, 200)) < 0.1, random.integers(0, 9, (200, 200)), np.inf)
    edges = np.nonzero(np.isfinite(weights))
    return scipy.sparse.csr_array((weights[edges], edges), weights.shape), weights


if __name__ == "__main__":
    (roads, dense_roads), (rails, dense_rails) = graph(0), graph(1)
    cheapest = cheapest_route(roads, rails)
    np.testing.assert_array_equal(
        sparse.min(cheapest, axis=1), np.minimum(dense_roads, dense_rails).min(axis=1)
    )
    remote = only_by_road(roads, rails)
    assert remote.nnz == (np.isfinite(dense_roads) & np.isinf(dense_rails)).sum()
    print(f"{cheapest.nnz} connections, {remote.nnz} of them only by road")
