"""The norm of a whole tree, or of each of its leaves."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxnorms._core import cpu_costs, floats, sums
from jaxnorms._core.axes import reduced_type
from jaxnorms._core.both_modes import Shortcut
from jaxnorms._core.checks import Checks
from jaxnorms._core.kernel import Kernel
from jaxnorms._core.norm import Norm, join
from jaxnorms._core.routes import Backend, Call, Route
from jaxnorms._core.rules import call, cotangent, defvjp
from jaxnorms._core.stored import stored
from jaxnorms._core.sums import Term
from jaxnorms._core.vmaps import BatchAxes, Bind
from jaxnorms._native import calls
from jaxnorms._reductions.direction_kernel import norm_tangent
from jaxnorms._reductions.l1_norm import l1_gradient
from jaxnorms._reductions.l2_norm import norm_gradients, squared_l2_norm
from jaxnorms._reductions.norm_kernel import Shards, joint_norm, norm_value
from jaxnorms._reductions.squared_l2_distance import squares_gradient
from jaxnorms._rows.trees import Counted, check_tree


def global_norm(
    tree: Any, *, ord: float = 2, squared: bool = False, axis_name: Hashable | None = None
) -> Array:
    """Computes `sqrt(sum(abs(leaf)**2))` over all leaves, even where the squares overflow.

    The gradient is `dout * leaf / norm`, and 0 where the norm is 0.

    Args:
        tree: Any pytree. Float and complex arrays count, and sparse ones count merged. So does a
            Python float, unless it is an attribute such as a dropout rate. Counters, keys
            and functions beside them are ignored. A tree of integers alone is an error, and so is
            a leaf that holds floats but is no array, such as an unregistered dataclass.
        ord: 2, or 1 or `math.inf` for that norm of all the elements together.
        squared: Whether to give the norm's square. For `ord=2` that has the true Hessian at zero.
        axis_name: Inside `jax.shard_map`, the mesh axis or tuple of axes that the leaves are shards
            along. A leaf that is replicated along an axis counts once. A `SelectedRows` that
            varies is a shard of a table split by rows, with ids local to the shard.

    Returns:
        A float32 scalar, or float64 if a leaf is that precise.

    Examples:
        >>> jaxnorms.global_norm({"w": jnp.array([3.0], jnp.bfloat16), "b": jnp.array([4.0])})
        Array(5., dtype=float32)
    """
    check = Checks("global_norm")
    check_tree(check, tree)
    counted, term = Counted(check, tree), _check_term(check, ord)
    shards, squared = Shards.along(check, axis_name), bool(check.static("squared", squared))
    if not counted.arrays:
        return jnp.zeros((), counted.dtype)
    request = _Request(term, shards, joint=True, root=term == Term.SQUARE and not squared)
    (result,) = call(_tree_norms, request, counted.arrays, except_along=shards.axis_names)
    return squared_l2_norm(result) if squared and term != Term.SQUARE else result


def leaf_norms(tree: Any, *, ord: float = 2, axis_name: Hashable | None = None) -> Any:
    """Computes `lp_norm(leaf, ord)` for every leaf, in one native call and one collective.

    Args:
        tree: Any pytree. Leaves count as in `global_norm`.
        ord: 1, 2 or `math.inf`.
        axis_name: As for `global_norm`.

    Returns:
        The tree with a scalar for each leaf that counts, and None for the others. A norm is
        float32, or float64 if its leaf is that precise.

    Examples:
        >>> jaxnorms.leaf_norms({"step": 7, "w": jnp.array([300.0, 400.0], jnp.float16)})
        {'step': None, 'w': Array(500., dtype=float32)}
    """
    check = Checks("leaf_norms")
    check_tree(check, tree)
    counted, term = Counted(check, tree), _check_term(check, ord)
    request = _Request(term, Shards.along(check, axis_name), joint=False, root=term == Term.SQUARE)
    names = request.shards.axis_names
    norms = counted.arrays and call(_tree_norms, request, counted.arrays, except_along=names)
    return counted.with_leaves(norms, keep_others=False)


def _check_term(check: Checks, ord: Any) -> Term:
    terms = {1: Term.ABS, 2: Term.SQUARE, math.inf: Term.LARGEST}
    if (order := check.order(ord)) not in terms:
        raise check.value_error(
            f"`ord` is {ord}. Pass 1, 2 or math.inf, or map lp_norm over the leaves."
        )
    return terms[order]


class _Request(NamedTuple):
    """With `joint`, there is one result for all the leaves. With `root`, each is an L2 norm."""

    term: Term
    shards: Shards
    joint: bool
    root: bool

    def stack(self, parts: list[Array]) -> Array:
        dtype = floats.wide_dtype(*(part.dtype for part in parts))
        return jnp.stack([self.shards.once(part).astype(dtype) for part in parts])

    def combine(self, parts: list[Array], term: Term) -> list[Array]:
        """The results, from a sum or maximum of each leaf's shard. It takes one collective."""
        names = self.shards.axis_names
        if not (names or self.joint):
            return parts
        stack = self.stack(parts)
        if term == Term.LARGEST:  # `pmax` may drop a NaN.
            stack = lax.all_gather(stack, names, to="invarying") if names else stack[None]
            stack = sums.largest(stack, (0, 1) if self.joint else (0,))
        else:
            stack = lax.psum(stack.sum() if self.joint else stack, names)
        return [stack] if self.joint else list(map(_typed_like, jnp.unstack(stack), parts))

    def combine_norms(self, parts: list[Norm]) -> list[Norm]:
        if not self.shards.axis_names:
            return parts
        parts = [part.astype(floats.wide_dtype(*(p.root.dtype for p in parts))) for part in parts]
        stack = Norm(self.stack([p.root for p in parts]), jnp.stack([p.scale for p in parts]))
        return list(map(Norm, *map(jnp.unstack, join([stack], self.shards.add))))


def _typed_like(norm: Array, x: Array) -> Array:
    return norm.astype(floats.wide_dtype(x.dtype))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _tree_norms(request: _Request, xs: list[Array]) -> list[Array]:
    if request.root and request.joint:
        return _forward(request, xs)[0]
    parts = _leaf_sums(*xs, term=request.term, root=request.root, leading=0)
    if request.root and request.shards.axis_names:
        norms = request.combine_norms(list(map(Norm.of, parts)))
        return list(map(_typed_like, map(Norm.value, norms), xs))
    return request.combine(parts, request.term)


def _forward(request: _Request, xs: list[Array]) -> tuple[list[Array], Any]:
    # A `Norm` keeps the gradient right even where the norm overflows.
    if request.root and request.joint:
        norm = request.shards.joint_norm(xs)
        return [norm.value()], (xs, [norm])
    if request.root:
        norms = request.combine_norms([joint_norm([x]) for x in xs])
        return list(map(_typed_like, map(Norm.value, norms), xs)), (xs, norms)
    if request.term == Term.LARGEST:  # Computed twice, a leaf might not equal its own maximum.
        xs = stored(xs)
    results = _tree_norms.fun(request, xs)
    return results, (xs, results)


def _backward(request: _Request, saved: Any, douts: list[Array]) -> tuple[list[Array]]:
    xs, results = saved
    repeats = len(xs) if request.joint else 1
    dxs: Iterable[Array]
    if request.root:
        groups = [xs] if request.joint else [[x] for x in xs]
        dxs = itertools.chain(*map(norm_gradients, groups, results, douts))
    elif request.term == Term.LARGEST:
        tied = list(map(sums.ties, xs, results * repeats))
        counts = request.combine([t.sum() for t in tied], Term.ABS)
        dxs = map(sums.largest_gradient, xs, tied, counts * repeats, douts * repeats)
    else:
        gradient = squares_gradient if request.term == Term.SQUARE else l1_gradient
        dxs = map(gradient, xs, douts * repeats)
    return (list(map(cotangent, dxs, xs)),)


def _tangents(request: _Request, saved: Any, dxs: list[Array]) -> list[Array] | None:
    if not request.root:
        return None
    xs, norms = saved
    leaves = zip(xs, dxs, norms * len(xs) if request.joint else norms, strict=True)
    parts = [norm_tangent(x, dx, norm, tuple(range(x.ndim))) for x, dx, norm in leaves]
    if request.joint:
        return [request.shards.add(parts)]
    return list(map(_typed_like, request.combine(parts, Term.SQUARE), xs))


defvjp(_tree_norms, _forward, _backward, Shortcut((0,), _tangents))


def _reference(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    """The wide sum of each array's terms, or with `root` its L2 norm, past its `leading` axes."""
    axes = lambda x: tuple(range(leading, x.ndim))
    return [norm_value(x, None, axes(x)) if root else sums.reduce(term, [x], axes(x)) for x in xs]


def _types(*xs: Array, leading: int, **_: Any) -> list[Array]:
    distinct = {jax.typeof(x): x for x in xs}
    total = lambda x: lax.reduce_sum(floats.widen(lax.abs(x)), range(leading, x.ndim))
    found = {key: total(x) for key, x in distinct.items()}
    return [found[jax.typeof(x)] for x in xs]


def _batch(
    bind: Bind, args: Any, dims: BatchAxes, *, term: Term, root: bool, leading: int, **_: Any
) -> Any:
    batched = [jnp.moveaxis(x, d, 0) for x, d in zip(args, dims, strict=True) if d is not None]
    shared = [x for x, d in zip(args, dims, strict=True) if d is None]
    of_batched = iter(_leaf_sums(*batched, term=term, root=root, leading=leading + 1))
    of_shared = iter(_leaf_sums(*shared, term=term, root=root, leading=leading))
    results = [next(of_shared if d is None else of_batched) for d in dims]
    return results, [None if d is None else 0 for d in dims]


def _native(*xs: Array, term: Term, root: bool, leading: int) -> list[Array]:
    types = [reduced_type(x, tuple(range(leading, x.ndim))) for x in xs]
    return calls.call("leaf_sums", types, xs, term=term, root=root, leading=leading)


def _fits_native(call: Call, *xs: Any, **_: Any) -> bool:
    return cpu_costs.can_reduce_natively(xs, ())


def _native_pays(call: Call, *_: Any, **__: Any) -> bool:
    return cpu_costs.native_sum_pays(call)


_leaf_sums = Kernel(
    "leaf_sums",
    _reference,
    _types,
    _batch,
    routes=[Route("native", _native, Backend.NATIVE, _fits_native, _native_pays)],
)
