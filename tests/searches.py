"""A search's reference in float64, and data that is made to defeat a screen."""

import jax
import numpy as np
from helpers import wide
from scipy.spatial.distance import cdist

import jaxnorms as jn

SCIPY = {"l2": "euclidean", "squared_l2": "sqeuclidean", "l1": "cityblock", "cosine": "cosine"}
METRICS = [*SCIPY, "inner_product"]


def keys(x, y, metric):
    """What a search sorts by."""
    if metric == "inner_product":
        return -wide(x) @ wide(y).T
    if metric == "cosine":  # SciPy's loses close directions even in float64
        x, y = (wide(v) / np.linalg.norm(wide(v), axis=1, keepdims=True) for v in (x, y))
        return cdist(x, y, "sqeuclidean") / 2
    return cdist(wide(x), wide(y), SCIPY[metric])


def searcher(k, metric, **options):
    return jax.jit(
        lambda x, y, where=None: jn.k_nearest(x, y, k, metric=metric, where=where, **options)
    )


def assert_nearest(found, x, y, metric, rtol=2e-5):
    indices, distances = map(np.asarray, found)
    every = keys(x, y, metric)
    right = np.sort(every, 1)[:, : indices.shape[1]]
    # A product may cancel, and a direction is rounded before it is compared.
    atol = {
        "inner_product": 1e-6 * abs(every).max(),
        "cosine": 3e-7 * right.max() ** 0.5 if metric == "cosine" else 0,
    }.get(metric, 0)
    np.testing.assert_allclose(np.take_along_axis(every, indices, 1), right, rtol, atol)
    assert all(len(set(row)) == len(row) for row in indices)
    with np.errstate(over="ignore"):
        right = right.astype(distances.dtype)
    signed = -distances if metric == "inner_product" else distances
    np.testing.assert_allclose(signed, right, rtol, min(atol, 1e38) + 1e-37)
    assert (signed[:, 1:] >= signed[:, :-1]).all()


def _with_specials(rng, points):
    for value in (np.nan, np.inf, -np.inf, 3e38):
        rows = rng.integers(len(points), size=len(points) // 30)
        points[rows, rng.integers(points.shape[1], size=len(rows))] = value
    return points


def _drawn_from(rng, count, points):
    return points[rng.integers(len(points), size=count)]


# Each maps a generator and normal points to other points.
HARD_DATA = {
    "normal": lambda rng, z: z,
    "tight clusters": lambda rng, z: 1e3 * _drawn_from(rng, len(z), z[:5]) + 1e-2 * z,
    "loose clusters": lambda rng, z: _drawn_from(rng, len(z), z[:40]) + 0.2 * z,
    "far from the origin": lambda rng, z: z + 1e4,
    "one huge feature": lambda rng, z: z * np.r_[1e6, np.ones(z.shape[1] - 1)],
    "many decades": lambda rng, z: z * 10 ** rng.uniform(-25, 25, (len(z), 1)),
    "a lattice": lambda rng, z: np.round(z),
    "signs": lambda rng, z: np.sign(z[:, :1]) + np.sign(z) * (z > 2),
    "duplicates": lambda rng, z: _drawn_from(rng, len(z), z[:60]),
    "a line": lambda rng, z: z[:, :1] * z[0],
    "a sphere": lambda rng, z: z / np.linalg.norm(z, axis=1, keepdims=True) * (z[:, :1] < 2),
    "ever nearer": lambda rng, z: z * np.linspace(9, 0.1, len(z))[:, None],
    "NaN and inf": _with_specials,
}


def hard_data(kind, rng, n, m, depth):
    """Queries and points. A few of the queries are among the points."""
    both = np.float32(HARD_DATA[kind](rng, rng.normal(size=(n + m, depth))))
    return both[m - 3 : m - 3 + n], both[:m]
