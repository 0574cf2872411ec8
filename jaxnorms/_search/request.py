"""What a search is asked for: its static options, and which pairs it may choose."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class Search(NamedTuple):
    k: int
    metric: str
    exact: bool
    scaled: bool = False  # The queries have been scaled so that their inner products stay in range.


class Filter(NamedTuple):
    """A query may choose a point if `where` is true and their labels differ.

    Each array has the rank of the queries, and broadcasts against them on all but its last axis.
    That axis runs over the points, or has size 1 for `query_labels`. It is empty if the array is
    not in use.
    """

    where: Array
    query_labels: Array
    point_labels: Array

    @staticmethod
    def none(rank: int) -> "Filter":
        empty = lambda dtype: jnp.zeros((1,) * (rank - 1) + (0,), dtype)
        return Filter(empty(bool), empty(np.int32), empty(np.int32))


def in_use(array: Any) -> bool:
    """For one of a filter's arrays."""
    return array.shape[-1] != 0
