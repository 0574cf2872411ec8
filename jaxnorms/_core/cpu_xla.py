"""The routes that suit XLA's CPU backend, on which a branch is cheaper than a second sum."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxnorms._clipping import backward_kernels as projection
from jaxnorms._clipping import rescale_kernel as clips
from jaxnorms._core import cpu_costs as plan
from jaxnorms._core import floats, stored, sums
from jaxnorms._core.axes import Axes
from jaxnorms._core.jaxprs import inline_jit
from jaxnorms._core.kernel import Form
from jaxnorms._core.norm import choose_scale, in_range, step
from jaxnorms._core.retry import retry_unless
from jaxnorms._core.sums import sum_axis_by_axis
from jaxnorms._layers import layer_kernels as layers
from jaxnorms._private import clipped_sum_kernel as examples
from jaxnorms._reductions import integer_mean_kernel as integers
from jaxnorms._reductions import mean_kernel as means
from jaxnorms._reductions import norm_kernel as norms
from jaxnorms._search import pairwise_kernels as pairs
from jaxnorms._search import search_kernel as search

pairs.distances_kernel.route("by_feature")(pairs.distances_by_feature)
pairs.pull_kernel.route("by_feature")(pairs.pull_by_feature)


@sums.kernel.route("by_axis")
def _sum(*operands: Array, how: sums.Sum) -> list[Array]:
    terms = how.terms(*operands)
    if operands[0].dtype == np.float16:  # XLA would write out a float32 copy of each operand
        terms = floats.pin(terms)
    if how.term == sums.Term.LARGEST:
        return [how.finish(how.reduce(terms))]
    return [how.finish(sum_axis_by_axis(terms, how.axes))]


@sums.kernel.route("nan_flag")
def _largest(x: Array, *, how: sums.Sum) -> list[Array]:
    """Looks for a NaN beside the maximum. XLA fuses the operand into a reduction of a pair."""
    sizes = how.terms(x)
    join = lambda a, b: (lax.max(a[0], b[0]), a[1] | b[1])
    start = np.zeros((), sizes.dtype), np.False_
    largest, has_nan = lax.reduce((sizes, jnp.isnan(sizes)), start, join, how.axes)
    return [how.finish(jnp.where(has_nan, np.nan, largest))]


@stored.kernel.route("branch")
def _through_a_branch(*arrays: Array) -> Sequence[Array]:
    """XLA writes out the operands of a branch, and the barriers keep it from removing this one."""
    same = stored.kernel.reference
    return lax.cond(lax.optimization_barrier(jnp.array(True)), same, same, *arrays)


def _unrolled(
    term: Callable[..., Array],
    operands: Sequence[Array],
    axes: Axes,
    add: Callable[..., Array] = lax.add,
) -> Array:
    """The sum of `term` of the operands' slices, which XLA fuses like any other arithmetic."""
    operands = jnp.broadcast_arrays(*operands)
    places = itertools.product(
        *(range(size) if i in axes else [slice(None)] for i, size in enumerate(operands[0].shape))
    )
    return functools.reduce(add, (term(*(x[place] for x in operands)) for place in places))


@sums.kernel.route("unrolled")
def _unrolled_sum(*operands: Array, how: sums.Sum) -> list[Array]:
    add = lax.max if how.term == sums.Term.LARGEST else lax.add
    return [how.finish(_unrolled(how.terms, operands, how.axes, add))]


@means.kernel.route("unrolled")
def _unrolled_mean(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> list[Array]:
    shrunk = lambda v: floats.pin(means.shrunk(v))  # or XLA would add first, and then scale
    total, of_shrunk = (_unrolled(term, [x], axes) for term in (floats.widen, shrunk))
    by = means.divisor(x, *count, axes=axes, dtype=floats.wide_dtype(x.dtype))
    return means.from_sums(total, of_shrunk, by, dtype)


@norms.kernel.route("unrolled")
def _unrolled_norm(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    squares = lambda *xs: norms.squares([floats.widen(x, np.float64) for x in xs])
    return _narrowed(_unrolled(squares, operands, axes[0]))


def _pairs_in_float64(x: Array, y: Array, metric: str) -> Array:
    """Spelled out for few features, so that a loop around it compiles as one kernel."""
    term = lambda a, b: (abs if metric == "l1" else jnp.square)(a.astype(np.float64) - b)
    operands = x[..., :, None, :], y[..., None, :, :].astype(np.float64)
    few = 0 < x.shape[-1] <= plan.UNROLLED_TERMS
    total = _unrolled(term, operands, (x.ndim,)) if few else term(*operands).sum(-1)
    return jnp.sqrt(total) if metric == "l2" else total


@pairs.distances_kernel.route("float64")
def _distances_in_float64(x: Array, y: Array, *, metric: str) -> list[Array]:
    return [_pairs_in_float64(x, y, metric).astype(np.float32)]


@search.kernel.route("float64")
@search.on_matrices
def _search_in_float64(
    x: Array, points: Array, mask: Array, *, how: search.Search, batch: tuple[int, ...]
) -> list[Array]:
    """No distance leaves the range of float64."""
    distances, top = _pairs_in_float64(x, points, how.metric), np.finfo(np.float64).max
    # Distances that are reported as equal must tie, so they are ranked with the digits of float32.
    distances = lax.reduce_precision(distances, np.finfo(np.float64).nexp, np.finfo(x.dtype).nmant)
    undefined = jnp.isnan(x).any(-1, keepdims=True)
    usable = ~jnp.isnan(distances) | undefined & ~jnp.isnan(points).any(-1)[..., None, :]
    usable = usable & mask[..., None, :] if mask.shape[-1] else usable
    keys = jnp.where(usable, jnp.where(distances < top, distances, top), np.inf)
    missing = [(0, 0)] * (keys.ndim - 1) + [(0, max(0, how.k - keys.shape[-1]))]
    keys = jnp.pad(keys, missing, constant_values=np.inf)
    places = lax.broadcasted_iota(np.int32, keys.shape, keys.ndim - 1)
    if how.k == 1:
        least = keys.min(-1, keepdims=True)
        first = jnp.where(keys == least, places, keys.shape[-1]).min(-1, keepdims=True)
    else:
        least, first = (v[..., : how.k] for v in lax.sort([keys, places]))
    found = jnp.where(undefined & (least < np.inf), np.nan, least).astype(x.dtype)
    return [jnp.where(least < np.inf, first, -1), found]


@integers.mean_kernel.route("unrolled")
def _unrolled_integers(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    """Half a unit away from zero keeps a rounded quotient from falling short of a whole one."""
    total = _unrolled(lambda v: v.astype(np.float64), [x], axes)
    if total.size == x.size:
        return [x.reshape(total.shape)]
    count = jnp.maximum(integers.picked(x, *mask, axes=axes, dtype=np.float64), 1)
    return [((total + jnp.sign(total) / 2) / count).astype(x.dtype)]


@means.kernel.route("float64")
def _mean_in_float64(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Sequence[Array]:
    # For a symbolic shape `Kernel` leaves x64 as it was, and the size must be read that way.
    by = means.divisor(x, *count, axes=axes, dtype=np.float32)
    with jax.enable_x64(True):
        return [
            floats.divide(sum_axis_by_axis(floats.widen(x, np.float64), axes), by).astype(dtype)
        ]


@means.kernel.route("checked")
def _checked_mean(x: Array, *count: Array, axes: Axes, dtype: np.dtype) -> Sequence[Array]:
    params: dict[str, Any] = {"axes": axes, "dtype": floats.widen(x).dtype}
    (plain,) = means.plain(x, *count, **params)

    def retry(x: Array, *count: Array) -> list[Array]:
        # It needs no pin: what overflows is so large that no constant in it can underflow here.
        up = jnp.asarray(step(floats.wide_dtype(x.dtype)), floats.wide_dtype(x.dtype))
        (scaled,) = means.plain(floats.widen(x) * (1 / up).astype(plain.dtype), *count, **params)
        return [floats.times(scaled, up)]

    if x.dtype != np.float16:
        (plain,) = retry_unless(jnp.isfinite(plain), [plain], retry, x, *count)
    return [plain.astype(dtype)]


@means.weighted_kernel.route("float64")
def _weighted_in_float64(
    x: Array, weights: Array, *, axes: Axes, add: Callable[..., Sequence[Array]] = sums.sum_together
) -> list[Array]:
    """One read, for real numbers of 32 bits or fewer."""
    x, weights = (v.astype(np.float64) for v in jnp.broadcast_arrays(x, weights))
    whole, count = add([jnp.where(weights == 0, 0, x * weights), weights], axes)
    unit = jnp.where(count == 0, 1, 1 / choose_scale(count * count, np.float32))
    results = whole / jnp.where(count == 0, 1, count), count / unit, unit
    return [v.astype(np.float32) for v in results]


@means.weighted_kernel.route("unrolled")
def _unrolled_weighted(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    add = lambda terms, axes: [_unrolled(jnp.asarray, [v], axes) for v in terms]
    return _weighted_in_float64(x, weights, axes=axes, add=add)


@means.weighted_kernel.route("checked")
def _checked_weighted(x: Array, weights: Array, *, axes: Axes) -> Sequence[Array]:
    wide = floats.widen(weights)
    whole = sum_axis_by_axis(floats.widen(x) * wide, axes)
    count = jnp.broadcast_to(means.weight_sum(x, wide, axes), whole.shape)
    fits = (in_range(abs(whole)) & in_range(abs(count))) | ((whole == 0) & (count == 0))
    plain = [whole / jnp.where(count == 0, 1, count), count, jnp.ones_like(count)]
    retry = functools.partial(_weighted_in_float64, axes=axes)
    return retry_unless(fits, plain, retry, x, weights)


# Jitted so that the leaves of a tree that share a shape are traced once.
@functools.partial(inline_jit, static_argnums=(1, 2))
def _sum_of_squares(xs: Sequence[Array], axes: Axes, dtype: type) -> Array:
    return sum_axis_by_axis(norms.squares([floats.widen(x, dtype) for x in xs]), axes)


def _narrowed(squares: Array) -> list[Array]:
    """A float32 norm, from a sum of squares in float64."""
    scale = choose_scale(squares, np.float32)
    return [(jnp.sqrt(squares) * scale).astype(np.float32), scale.astype(np.float32)]


@norms.kernel.route("float64")
@jax.enable_x64(True)  # It also serves symbolic shapes, for which `Kernel` does not turn this on.
def _norm_in_float64(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> list[Array]:
    """No square of a float32 leaves the range of float64."""
    terms = zip(norms.terms_of(operands, subtract), axes, strict=True)
    return _narrowed(norms.add_all(_sum_of_squares(xs, a, np.float64) for xs, a in terms))


@norms.kernel.route("checked")
def _checked_norm(*operands: Array, axes: tuple[Axes, ...], subtract: bool) -> Sequence[Array]:
    """Sums once, and again only if out of range."""
    small = [x for x in operands if plan.is_tiny([x])]
    if len(small) > 2 and len(axes[0]) == operands[0].ndim:  # one sum is quicker to compile
        joined = jnp.concatenate([floats.widen(x).ravel() for x in small])
        operands = (*(x for x in operands if not plan.is_tiny([x])), joined)
        axes = tuple(tuple(range(x.ndim)) for x in operands)
    terms = list(zip(norms.terms_of(operands, subtract), axes, strict=True))
    dtype = floats.wide_dtype(operands[0].dtype)
    if dtype == np.float64:
        large, settled = terms, []

        def safe(*arrays: Array) -> Sequence[Array]:
            return norms.kernel.reference(*arrays, axes=axes, subtract=subtract)
    else:
        # Only what is large is worth compiling twice.
        terms.sort(key=lambda term: plan.is_tiny(term[0]))
        count = max(1, sum(not plan.is_tiny(xs) for xs, _ in terms))
        large, rest = terms[:count], [_sum_of_squares(*term, np.float64) for term in terms[count:]]
        settled = [norms.add_all(rest)] if rest else []

        def safe(*arrays: Array) -> Sequence[Array]:
            again = zip(norms.terms_of(arrays[len(settled) :], subtract), large, strict=True)
            sums = [_sum_of_squares(xs, a, np.float64) for xs, (_, a) in again]
            return _narrowed(norms.add_all([*arrays[: len(settled)], *sums]))

    sums = [_sum_of_squares(*term, dtype.type) for term in large]
    plain = norms.add_all(sums + [part.astype(dtype) for part in settled])
    results = [jnp.sqrt(plain), jnp.ones_like(plain)]
    if all(x.dtype == np.float16 for x in operands):  # its squares always fit float32
        return results
    arrays = [x for xs, _ in large for x in xs]
    return retry_unless(in_range(plain), results, safe, *settled, *arrays)


def _stored(reference: Form, threshold: Array, *xs: Array, axes: Axes | None) -> Sequence[Array]:
    """What is read twice may as well be written out, which lets its norm take a quicker route."""
    return reference(threshold, *map(lax.optimization_barrier, xs), axes=axes)


for _kernel in (clips.clip_kernel, clips.normalize_kernel):
    _kernel.route("stored")(functools.partial(_stored, _kernel.reference))


@clips.clip_kernel.route("float64")
def _clip_in_float64(bound: Array, x: Array, *, axes: Axes | None) -> list[Array]:
    axes = tuple(range(x.ndim)) if axes is None else axes
    squares, bound = _sum_of_squares([x], axes, np.float64), bound.astype(np.float64)
    factor = jnp.where(squares <= bound * bound, 1, bound * lax.rsqrt(squares))
    factor = lax.expand_dims(factor, axes)
    return [*_narrowed(squares), jnp.where(factor == 1, x, floats.times(x, factor).astype(x.dtype))]


@clips.normalize_kernel.route("float64")
def _normalize_in_float64(eps: Array, x: Array, *, axes: Axes) -> list[Array]:
    squares = _sum_of_squares([x], axes, np.float64)
    # The floor is below any square but zero's, and keeps a slice of zeros at zero.
    floor = jnp.maximum(jnp.square(jnp.maximum(eps.astype(np.float64), 0)), 1e-200)
    inverse = lax.rsqrt(jnp.maximum(squares, floor))
    return [*_narrowed(squares), floats.times(x, lax.expand_dims(inverse, axes)).astype(x.dtype)]


@jax.jit
def _sum_in_pieces(*arrays: Array) -> Array:
    """As `sum_weighted`, which would write out a clipped copy of the batch."""
    size = plan.examples_at_once(arrays[0])
    if size >= len(arrays[0]):
        return examples.sum_weighted(*arrays)
    pieces = len(arrays[0]) // size

    def add_piece(i: Array, total: Array) -> Array:
        piece = (lax.dynamic_slice_in_dim(x, i * size, size) for x in arrays)
        return total + examples.sum_weighted(*piece)

    rest = examples.sum_weighted(*(x[pieces * size :] for x in arrays))
    return lax.fori_loop(0, pieces, add_piece, rest)


examples.kernel.route("in_pieces")(functools.partial(examples.reference, add=_sum_in_pieces))


@examples.batched_kernel.route("one_by_one")
def _clipped_sums(*operands: Array, batched: tuple[bool, ...], summed: int) -> Sequence[Array]:
    def one(members: list[Array | None]) -> list[Array]:
        own = (x if m is None else m for x, m in zip(operands, members, strict=True))
        return examples.kernel.bind(*own, summed=summed)

    return lax.map(one, [x if b else None for x, b in zip(operands, batched, strict=True)])


def exact_sums(rounded: Array, x: Array, axes: Axes) -> Array:
    """The int64 sums of `x`, given those in float64, which round above 2**53."""
    sums, count = rounded.astype(np.int64), math.prod(x.shape[axis] for axis in axes)
    if isinstance(count, int) and count << (8 * x.dtype.itemsize) <= 2**53:
        return sums
    # A sum that wraps has the right low bits.
    return sums + (sum_axis_by_axis(x.astype(np.int32), axes) - sums.astype(np.int32)).astype(
        np.int64
    )


@integers.mean_kernel.route("float64")
def _integer_mean(x: Array, *mask: Array, axes: Axes, word: np.dtype) -> list[Array]:
    sums = exact_sums(sum_axis_by_axis(x.astype(np.float64), axes), x, axes)
    return integers.divide_sums(sums, x, *mask, axes=axes)


@projection.kernel.route("checked")
def _along(x: Array, dout: Array, root: Array, scale: Array, *, axes: Axes) -> list[Array]:
    """The CPU cannot fuse a pin into a sum, and a norm that is in range needs none."""
    plain = lax.expand_dims(sum_axis_by_axis(floats.real_product(x, dout), axes), axes)
    fits = jnp.isfinite(plain) & (scale == 1)

    def safe(x: Array, dout: Array, root: Array, scale: Array) -> list[Array]:
        half = projection.half_factor(root, scale).astype(floats.widen(x, root.dtype).dtype)
        terms = floats.real_product(x.astype(half.dtype) * half * half, dout)
        return [lax.expand_dims(sum_axis_by_axis(terms, axes), axes)]

    result = floats.times(plain, floats.inverse_or_zero(root))
    return retry_unless(fits, [result], safe, x, dout, root, scale)


@layers.forward_kernel.route("float64")
@layers.forward_from
def _moments_in_float64(x: Array, eps: Array, axes: Axes, centred: bool) -> layers.Moments:
    wide, pivot, mean = x.astype(np.float64), None, None
    if centred:
        first = layers.first_element(x, axes).astype(np.float64)
        from_first = layers.average(wide - first, axes)
        wide = wide - first - from_first
        move = jnp.where(abs(from_first) < layers.least_step(np.float32), 0, from_first)
        # The pin keeps XLA from cancelling the two conversions.
        pivot = floats.pin((first + move).astype(np.float32))
        mean = first - pivot.astype(np.float64) + from_first
    variance, eps = layers.average(jnp.square(wide), axes), eps.astype(np.float64)
    squares, scale = variance + eps, layers.scale_for(variance, eps, np.float32)
    narrow = lambda v: v.astype(np.float32)
    moments = (
        narrow(scale),
        narrow(layers.inverse_root(squares * scale * scale)),
        pivot,
        mean if mean is None else narrow(mean * scale),
    )
    return lax.optimization_barrier(layers.Moments(*moments))
