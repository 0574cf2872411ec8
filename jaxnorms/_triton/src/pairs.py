"""Exact distances between all pairs of points, and their gradients, in register tiles.

Each of a batch of sets has `N` points in `x` and `M` in `y`, with `D` features.
"""

import triton
import triton.language as tl

from jaxnorms._triton.src.ranges import (
    RATIO,
    any_of,
    choose_scale,
    is_finite,
    masked,
    scale_power,
    scaled_difference,
)


@triton.jit
def _place(DOWN: tl.constexpr, ACROSS: tl.constexpr) -> tl.tuple:
    """This program's set, and its place among the `DOWN` by `ACROSS` tiles of that set."""
    program = tl.program_id(0)
    return (program // (DOWN * ACROSS)).to(tl.int64), program // ACROSS % DOWN, program % ACROSS


@triton.jit
def _sums(
    x_ptr: tl.tensor, y_ptr: tl.tensor, i: tl.tensor, j: tl.tensor, scale: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, L1: tl.constexpr, UNROLL: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The sets are transposed, so that a feature of neighbouring points is one load."""
    total = tl.zeros((i.shape[0], j.shape[1]), tl.float32)
    x_ptr, y_ptr = x_ptr + i, y_ptr + j
    for _ in tl.range(D, loop_unroll_factor=UNROLL, num_stages=1):
        x, y = tl.load(x_ptr, i < N, other=0.0), tl.load(y_ptr, j < M, other=0.0)
        offsets = x - y if scale is None else scaled_difference(x, y, scale)
        # Left to itself, the compiler could fuse either of the first two squares into their sum.
        total = total + tl.abs(offsets) if L1 else tl.fma(offsets, offsets, total)
        x_ptr, y_ptr = x_ptr + N, y_ptr + M
    return total


@triton.jit
def distances(
    x_ptr: tl.tensor, y_ptr: tl.tensor, out_ptr: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, METRIC: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """From `(sets, D, N)` and `(sets, D, M)`, the distances `(sets, N, M)`."""
    member, down, across = _place((N + TALL - 1) // TALL, (M + WIDE - 1) // WIDE)
    x_ptr, y_ptr, out_ptr = x_ptr + member * D * N, y_ptr + member * D * M, out_ptr + member * N * M
    i = (down * TALL + tl.arange(0, TALL))[:, None]
    j = (across * WIDE + tl.arange(0, WIDE))[None, :]
    total = _sums(x_ptr, y_ptr, i, j, None, N, M, D, METRIC == "l1", UNROLL)
    inside = (i < N) & (j < M)
    found = tl.sqrt_rn(total) if METRIC == "l2" else total
    tl.store(out_ptr + i.to(tl.int64) * M + j, found, inside)
    # The first test is made when the kernel is compiled, and the second when it runs.
    if METRIC == "l2":  # noqa: SIM102
        if any_of(inside & (choose_scale(total) != 1)):
            tl.debug_barrier()  # Other threads now write over some of those results.
            # Taking few rows at a time keeps this rare branch from claiming more registers.
            for part in range(0, TALL, 8):
                few = (down * TALL + part + tl.arange(0, 8))[:, None]
                scale = choose_scale(_sums(x_ptr, y_ptr, few, j, None, N, M, D, False, 1))
                root = tl.sqrt_rn(_sums(x_ptr, y_ptr, few, j, scale, N, M, D, False, 1))
                mended = (few < N) & (j < M) & (scale != 1)
                at = few.to(tl.int64) * M + j
                tl.store(out_ptr + at, root * scale_power(scale, 1 / RATIO), mended)


@triton.jit
def _slopes(offsets: tl.tensor, L1: tl.constexpr) -> tl.tensor:
    if L1:
        offsets = tl.where(offsets > 0, 1.0, tl.where(offsets < 0, -1.0, offsets))
    return offsets


@triton.jit
def _scale_of(distances: tl.tensor) -> tl.tensor:
    """`scale_of` in _search/pairwise_gradients.py."""
    large = (distances > 2.0**42) & is_finite(distances)
    return tl.where(
        large, 1 / RATIO, tl.where((distances < 2.0**-64) & (distances > 0), RATIO, 1.0)
    )


@triton.jit
def pulls(
    weights_ptr: tl.tensor, own_ptr: tl.tensor, others_ptr: tl.tensor,
    distances_ptr: tl.tensor, any_scaled_ptr: tl.tensor, out_ptr: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, L1: tl.constexpr, SIDE: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, RUN: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """`out[run, i] = sum(weights[j, i] * slope(own[i] - others[j]))`, over a `RUN` of the `j`.

    The weights are `(sets, M, N)`, and so are any distances, except that those of `SIDE` 0 are
    transposed. The points are not transposed, and a tile is points by features.
    """
    member, down, across = _place((N + TALL - 1) // TALL, (D + WIDE - 1) // WIDE)
    i = (down * TALL + tl.arange(0, TALL))[:, None]
    feature = (across * WIDE + tl.arange(0, WIDE))[None, :]
    run, inside = tl.program_id(1), (i < N) & (feature < D)
    own = tl.load(own_ptr + (member * N + i) * D + feature, inside, other=0.0)
    first, count = member * M + run * RUN, tl.minimum(RUN, M - run * RUN)
    weight_at, other_at = weights_ptr + first * N + i, others_ptr + first * D + feature
    total = tl.zeros_like(own)
    for _ in tl.range(count, loop_unroll_factor=UNROLL, num_stages=1):
        weight = tl.load(weight_at, i < N, other=0.0)
        total += weight * _slopes(own - tl.load(other_at, feature < D, other=0.0), L1)
        weight_at, other_at = weight_at + N, other_at + D
    again = any_of(inside & ~is_finite(total))  # A weight of zero may have met a NaN.
    if distances_ptr is not None:
        again |= tl.load(any_scaled_ptr) != 0
    if again:
        total = tl.zeros_like(own)
        for j in tl.range(count, num_stages=1):
            weight = tl.load(weights_ptr + (first + j) * N + i, i < N, other=0.0)
            other = tl.load(others_ptr + (first + j) * D + feature, feature < D, other=0.0)
            slopes = _slopes(own - other, L1)
            if distances_ptr is not None:
                at = (first + j) * N + i if SIDE else (member * N + i) * M + run * RUN + j
                slopes *= _scale_of(tl.load(distances_ptr + at, i < N, other=0.0))
            total += weight * masked(slopes, weight)
    share = member * tl.num_programs(1) + run
    tl.store(out_ptr + (share * N + i) * D + feature, total, inside)


@triton.jit
def _store_pulls(
    weights: tl.tensor, scale: tl.tensor, i: tl.tensor, j: tl.tensor,
    x_ptr: tl.tensor, y_ptr: tl.tensor, dx_ptr: tl.tensor, dy_ptr: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, L1: tl.constexpr,
) -> None:  # fmt: skip
    for _ in range(D):
        x, y = tl.load(x_ptr + i, i < N, other=0.0), tl.load(y_ptr + j, j < M, other=0.0)
        slopes = _slopes(x - y, L1) if scale is None else (x - y) * scale
        terms = tl.where(weights == 0, 0.0, weights * slopes)
        tl.store(dx_ptr + i, tl.sum(terms, 1, keep_dims=True), i < N)
        tl.store(dy_ptr + j, -tl.sum(terms, 0, keep_dims=True), j < M)
        x_ptr, y_ptr, dx_ptr, dy_ptr = x_ptr + N, y_ptr + M, dx_ptr + N, dy_ptr + M


@triton.jit
def pulls_of_few_features(
    weights_ptr: tl.tensor, x_ptr: tl.tensor, y_ptr: tl.tensor,
    distances_ptr: tl.tensor, any_scaled_ptr: tl.tensor, dx_ptr: tl.tensor, dy_ptr: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, L1: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr,
) -> None:  # fmt: skip
    """Reads weights `(sets, N, M)` once, and writes each tile's share of both gradients.

    The points and the shares are transposed, as for `distances`.
    """
    DOWN: tl.constexpr = (N + TALL - 1) // TALL
    ACROSS: tl.constexpr = (M + WIDE - 1) // WIDE
    member, down, across = _place(DOWN, ACROSS)
    i = (down * TALL + tl.arange(0, TALL))[:, None]
    j = (across * WIDE + tl.arange(0, WIDE))[None, :]
    x_ptr, y_ptr = x_ptr + member * D * N, y_ptr + member * D * M
    dx_ptr += (member * ACROSS + across) * D * N
    dy_ptr += (member * DOWN + down) * D * M
    at, inside = (member * N + i) * M + j, (i < N) & (j < M)
    weights = tl.load(weights_ptr + at, inside, other=0.0)
    # The first test is made when the kernel is compiled, and the second when it runs.
    if distances_ptr is not None:  # noqa: SIM102
        if tl.load(any_scaled_ptr) != 0:
            scale = _scale_of(tl.load(distances_ptr + at, inside, other=0.0))
            _store_pulls(weights, scale, i, j, x_ptr, y_ptr, dx_ptr, dy_ptr, N, M, D, L1)
            return
    _store_pulls(weights, None, i, j, x_ptr, y_ptr, dx_ptr, dy_ptr, N, M, D, L1)


@triton.jit
def group_minima(
    x_ptr: tl.tensor, y_ptr: tl.tensor,
    where_ptr: tl.tensor, query_labels_ptr: tl.tensor, point_labels_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr, M: tl.constexpr, D: tl.constexpr, MASKS: tl.constexpr,
    TALL: tl.constexpr, WIDE: tl.constexpr, UNROLL: tl.constexpr,
) -> None:  # fmt: skip
    """Each query's least squared distance to each group of `TALL` points, as `(sets, groups, N)`.

    It is NaN if the query may choose none of them. `where` has `MASKS` rows, which is 1 or `N`.
    """
    GROUPS: tl.constexpr = (M + TALL - 1) // TALL
    member, group, across = _place(GROUPS, (N + WIDE - 1) // WIDE)
    x_ptr, y_ptr = x_ptr + member * D * N, y_ptr + member * D * M
    point = (group * TALL + tl.arange(0, TALL))[:, None]
    query = (across * WIDE + tl.arange(0, WIDE))[None, :]
    total = _sums(y_ptr, x_ptr, point, query, None, M, N, D, False, UNROLL)
    usable = point < M
    if where_ptr is not None:
        if MASKS == 1:
            usable &= tl.load(where_ptr + member * M + point, usable, other=0) != 0
        else:
            at = (member * N + query) * M + point
            usable = tl.load(where_ptr + at, usable & (query < N), other=0) != 0
    if point_labels_ptr is not None:
        own = tl.load(query_labels_ptr + member * N + query, query < N, other=0)
        usable = usable & (
            own != tl.load(point_labels_ptr + member * M + point, point < M, other=0)
        )
    # Triton's minimum passes over a NaN, unless there is nothing else.
    least = tl.min(tl.where(usable, total, float("nan")), 0, keep_dims=True)
    tl.store(out_ptr + (member * GROUPS + group) * N + query, least, query < N)
