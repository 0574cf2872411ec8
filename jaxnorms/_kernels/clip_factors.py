"""A norm together with the factors that clip to a bound.

The factors are a dozen scalar operations. On the CPU they would be several more steps for XLA to
schedule, which for small arrays costs as much as the norm.
"""

from collections.abc import Sequence

import jax
from jax import Array

from jaxnorms._kernels import floats
from jaxnorms._kernels.layout import Axes, kept_shape, native_view
from jaxnorms._kernels.norms import joint_norm, norm
from jaxnorms._kernels.primitive import Form, Site, define_shortcut
from jaxnorms._kernels.scaled import Norm


def norm_and_factors(
    xs: Sequence[Array], axes: Axes | None, bound: Array
) -> tuple[Norm, tuple[Array, Array]]:
    """For the slices along `axes` of one array or, if that is None, for all of `xs` together."""
    root, scale, a, b = _kernel.bind(bound, *xs, axes=axes)
    return Norm(root, scale), (a, b)


def _composed(bound: Array, *xs: Array, axes: Axes | None) -> list[Array]:
    size = joint_norm(xs) if axes is None else norm(xs[0], None, axes)
    return [*size, *size.clip_factors(bound)]


def _choose(site: Site, *, axes: Axes | None) -> Form:
    bound, *xs = site.operands
    reduced = tuple(range(xs[0].ndim)) if axes is None else axes
    view = native_view(site, xs, reduced, subtract=False)
    if view is None or any(floats.wide_dtype(x.dtype) != bound.dtype for x in xs):
        return _composed
    results = [jax.ShapeDtypeStruct(kept_shape(xs[0].shape, reduced), bound.dtype)] * 4
    return lambda *args, axes: jax.ffi.ffi_call("jaxnorms_clip_factors", results)(*args, **view)


_kernel = define_shortcut("clip_factors", _composed, _choose)
