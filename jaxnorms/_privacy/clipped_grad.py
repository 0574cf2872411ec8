"""Per-example clipping of a model's gradient, without a copy of the model for each example."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxnorms._core import cpu_costs, meshes
from jaxnorms._core.axes import is_static
from jaxnorms._core.checks import Checks, describe, is_array
from jaxnorms._core.jaxprs import name_of, trace
from jaxnorms._core.retry import never_remade
from jaxnorms._privacy import across_devices, isolation
from jaxnorms._privacy.clipped_sum import check_mask
from jaxnorms._privacy.factoring import factored
from jaxnorms._privacy.forms import (
    Gradient,
    blame,
    bytes_an_example,
    cheapest_form,
    explanation,
    sparse_form,
)
from jaxnorms._privacy.per_example import clip_and_sum, in_microbatches
from jaxnorms._reductions.norm_kernel import Shards
from jaxnorms._rows.selected_rows import is_sparse
from jaxnorms._rows.trees import Counted, check_tree
from jaxnorms._sparse.arguments import (
    Positions,
    call_pure,
    check_function,
    chosen_leaves,
    split_aux,
    table_names,
)

_check = Checks("clipped_grad")

# By default, a microbatch on a CPU holds up to this much in gradients and convolved images.
CPU_MICROBATCH_BYTES = 1 << 24

_RANDOM_ADVICE = (
    " For dropout, give each example a key of its own, by folding its record's id into the step's "
    "key. Pass the ids at `batch_argnums`."
)


class PerExample(NamedTuple):
    """What `clipped_grad` gives for each example. None of it is private.

    Attributes:
        values: The losses.
        norms: The gradients' norms before clipping, with the structure of `max_norm`.
        aux: With `has_aux`, the second result of `fun`, and otherwise None.
    """

    values: Array
    norms: Any
    aux: Any


def clipped_grad(
    fun: Callable[..., Any],
    max_norm: Any,
    argnums: int | Sequence[int] = 0,
    *,
    batch_argnums: int | Sequence[int] | None = None,
    has_aux: bool = False,
    sparse: Any = None,
    materialise: Any = None,
    microbatch_size: int | None = None,
    axis_name: Hashable | None = None,
) -> "ClippedGrad":
    """Computes `clipped_sum(vmap(grad(fun))(...), max_norm)`, at about the cost of one gradient.

    The model needs no change. Where a weight's gradient is a matrix product, a convolution or a
    lookup of rows, each example's norm comes from the factors, and the example's own gradient is
    never formed. Any other leaf is materialised. No example adds more than `1.002 * max_norm`, and
    one that is masked or not finite adds nothing. The result cannot be differentiated again.

    The bound covers only the arguments at `batch_argnums`. Private data that reaches `fun` in any
    other way, as by a closure, is in every example's gradient. A loss with an effect that outlives
    an example, such as a write to a `Ref` from outside it, is an error.

    Args:
        fun: The loss of one example: a scalar, or with `has_aux` a scalar and anything else.
        max_norm: As for `clip_by_global_norm`: a scalar, or a prefix of the tree.
        argnums: The position or positions of the arguments to differentiate.
        batch_argnums: Those of the arguments whose arrays all have a leading example axis.
            None means 1, and then any other array with the examples' leading size is an error.
        has_aux: Whether `fun` returns a pair.
        sparse: As for `sparse_grad`. The sums of these tables are `SelectedRows`.
        materialise: Chooses leaves as `sparse` does. They are never factored, so their norms are
            exact even where an example's terms cancel.
        microbatch_size: How many examples to work on at once, which bounds the memory. Fewer are
            padded, so that an example rounds alike in a batch of any size. With None, a jitted
            call on a CPU cuts a large batch itself, which is faster there.
        axis_name: As for `global_norm`: the mesh axes that the parameters are shards along. Inside
            `jax.shard_map` the sums cover this device's examples, and the caller adds `psum`. A
            collective along any other axis, of a value that depends on the examples, is an error.
            So are parameters that vary along an axis that is neither here nor the examples'.

    Returns:
        A function that is called as `fun` is, and also takes `where`, one boolean an example. It
        returns the sums, in float32 or wider and with None for leaves that are not floats, and a
        `PerExample`. Its method `explain` takes the same arguments, or their shapes, and says how
        each leaf is held.

    Examples:
        >>> private = jaxnorms.clipped_grad(lambda w, x: w @ x, 5.0)
        >>> sums, examples = private(jnp.ones(2), jnp.array([[6.0, 8.0], [1.0, 0.0]]))
        >>> sums, examples.norms
        (Array([4., 4.], dtype=float32), Array([10.,  1.], dtype=float32))
    """
    check_function(_check, fun)
    for bound in jax.tree.leaves(max_norm, lambda x: x is None):
        _check.threshold("max_norm", bound, jnp.float32)
    size = microbatch_size
    size = None if size is None else _check.count("microbatch_size", size, most=math.inf)
    params = Positions(_check, "argnums", argnums)
    given = batch_argnums is not None
    batch = Positions(_check, "batch_argnums", batch_argnums if given else 1)
    return ClippedGrad(
        fun, max_norm, params, batch, has_aux, sparse, size, axis_name, materialise, given
    )


@dataclasses.dataclass(frozen=True, eq=False)
class ClippedGrad:
    """The function that `clipped_grad` returns."""

    fun: Callable[..., Any]
    max_norm: Any
    params: Positions
    batch: Positions
    has_aux: bool
    sparse: Any
    microbatch_size: int | None
    axis_name: Hashable | None
    # A pickle from an earlier release may lack these, and then gets their defaults.
    materialise: Any = None
    batch_was_given: bool = False

    def __call__(
        self, *args: Any, where: ArrayLike | None = None, **kwargs: Any
    ) -> tuple[Any, PerExample]:
        call = _Call(self, args, kwargs, where)
        with never_remade():
            sums, (values, norms, aux) = _final(call.results())
        sums = [
            x.merge() if is_sparse(x) else meshes.placed_like(x, leaf)
            for x, leaf in zip(sums, call.counted.arrays, strict=True)
        ]
        norms = jax.tree.unflatten(jax.tree.structure(self.max_norm), norms)
        examples = PerExample(values, norms, call.rebuild_aux(aux))
        return call.counted.with_leaves(sums, keep_others=False), examples

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle then names only what is public."""
        names = "has_aux", "sparse", "materialise", "microbatch_size", "axis_name"
        options = {name: getattr(self, name) for name in names}
        if self.batch_was_given or self.batch.given != 1:
            options["batch_argnums"] = self.batch.given
        return functools.partial(clipped_grad, **options), (
            self.fun,
            self.max_norm,
            self.params.given,
        )

    def explain(self, *args: Any, where: ArrayLike | None = None, **kwargs: Any) -> str:
        """A table of each leaf's method, its bytes for an example, and why it is materialised.

        Any array may be a `jax.ShapeDtypeStruct`, and nothing is computed. The text ends with the
        total, with any operation that makes the examples run one at a time, and with the arrays
        that are not split into examples and so are outside the bound.
        """
        leaves, structure = jax.tree.flatten((args, kwargs, where))
        shapes = {
            i: x for i, x in enumerate(leaves) if isinstance(x, (Array, jax.ShapeDtypeStruct))
        }
        texts = []

        def describe_call(arrays: dict[int, Array]) -> None:
            given = [arrays.get(i, x) for i, x in enumerate(leaves)]
            call = _Call(self, *jax.tree.unflatten(structure, given))
            gradients = call.each_gradient(call.examples)[0]
            names = map(jax.tree_util.keystr, call.counted.paths)
            at_once = self.microbatch_size or len(call.mask)
            rows = zip(names, gradients, call.reasons, strict=True)
            texts.append(explanation(rows, at_once, call.unbatched_by, call.describe_shared()))

        jax.eval_shape(describe_call, shapes)
        return texts[0]


class _Call:
    """The checked arguments of one call."""

    def __init__(self, owner: ClippedGrad, args: Any, kwargs: Any, where: Any) -> None:
        if set(owner.params.places(args)) & set(owner.batch.places(args)):
            raise _check.value_error(
                "`argnums` and `batch_argnums` overlap. An argument holds either parameters or "
                "examples."
            )
        self.owner, self.args, self.kwargs = owner, args, kwargs
        tree = owner.params.pick(args)
        self.counted = Counted(_check, tree, merge=False)
        if not self.counted.arrays:
            raise _check.value_error(
                "the argument at `argnums` has no float array. Pass the parameters there."
            )
        check_tree(_check, tree)
        self.shards = Shards.along(_check, owner.axis_name)
        self.groups = self.counted.groups(owner.max_norm)
        names = None if owner.sparse is None else table_names(_check, tree, owner.sparse)
        self.tables = [names[i] if names else None for i in self.counted.places]
        self.materialised = self._materialised(tree)
        self.examples, self.mask = _check_batch(owner.batch, args, where)
        if not owner.batch_was_given and owner.batch.given == 1:
            self._refuse_forgotten_examples()

        # JAX sums the gradient of a replicated parameter over the devices, unless it is cast first.
        across = meshes.varying_axes((self.examples, self.mask))
        named = across.union(self.shards.axis_names)
        across_devices.refuse_unnamed_shards(_check, self.counted.arrays, named)
        split = jax.tree.leaves([meshes.spec_of(x)[0] for x in (*self.examples, self.mask)])
        self.leaves = [
            meshes.vary_along(meshes.unsplit(x, split), across) for x in self.counted.arrays
        ]
        # Devices may work on one example together along an axis of `axis_name`, unless that cast
        # or a mask shows that each of them has examples of its own.
        cast = frozenset().union(*(across - meshes.varying_axes(x) for x in self.counted.arrays))
        self.model_axes = set(self.shards.axis_names) - cast - meshes.varying_axes(self.mask)
        self.rebuild_aux: Callable[[list[Array]], Any] = lambda _: None
        self.reasons: list[str] = []  # Why each leaf is materialised, once it has been traced.
        self.unbatched_by: str | None = None  # What makes the examples run one at a time.
        self.held = 0  # The bytes of one example's gradient.
        self.images: list[Any] = []  # The types of what its convolutions give.
        self.has_effects = False

    def results(self) -> tuple[list[Any], Any]:
        run = functools.partial(in_microbatches, self.sums, self.examples, self.mask)
        whole = run(self.owner.microbatch_size)
        if self.owner.microbatch_size or not (size := self._cpu_microbatch(whole)):
            return whole
        # Tracing the whole batch showed how much an example holds. A CPU drops that trace as dead
        # code, and runs the microbatches.
        return lax.platform_dependent(cpu=lambda: run(size), default=lambda: whole)

    def _cpu_microbatch(self, whole: Any) -> int | None:
        """On a CPU, a large batch's temporaries are faulted in on every call and miss the cache.

        Each microbatch adds to the sums of all the parameters, so it must hold more than those do.
        """
        found = jax.tree.leaves(whole)
        staged = isinstance(found[0], jax.core.Tracer) and not self.has_effects
        on_one_cpu = jax.default_backend() == "cpu" and jax.device_count() == 1
        has_sizes = is_static(self.mask, *found, *self.images)
        if not (staged and on_one_cpu and has_sizes) or any(self.tables):
            return None
        room = max(CPU_MICROBATCH_BYTES, 2 * cpu_costs.total_bytes(self.leaves))
        held = self.held + cpu_costs.total_bytes(self.images)
        size = 1 << max(1, room // max(1, held)).bit_length() - 1
        steps = -(-len(self.mask) // size)
        return -(-len(self.mask) // steps) if steps > 2 else None  # Even shares need least padding.

    def _materialised(self, tree: Any) -> list[bool]:
        if self.owner.materialise is None:
            return [False] * len(self.tables)
        chosen = chosen_leaves(_check, "materialise", self.owner.materialise, tree)
        flags = [chosen[i] for i in self.counted.places]
        if not any(flags):
            raise _check.value_error(
                "`materialise` chooses no float leaf. Choose one, or pass None."
            )
        for table in filter(None, itertools.compress(self.tables, flags)):
            raise _check.value_error(f"{table} is also in `materialise`. Leave it out of one.")
        return flags

    def _shared_shapes(self) -> dict[str, list[tuple[int, ...]]]:
        """For each argument that every example sees whole, the shapes of its arrays."""
        owner, args = self.owner, self.args
        taken = owner.params.places(args) + owner.batch.places(args)
        others = {f"args[{i}]": x for i, x in enumerate(args) if i not in taken} | self.kwargs
        return {
            name: [x.shape for x in jax.tree.leaves(tree) if hasattr(x, "shape")]
            for name, tree in others.items()
        }

    def _refuse_forgotten_examples(self) -> None:
        for name, shapes in self._shared_shapes().items():
            for shape in (shape for shape in shapes if shape[:1] == self.mask.shape):
                raise _check.value_error(
                    f"`{name}` has an array of shape {shape}, whose leading size is the number of "
                    "examples, but `batch_argnums` was not given. If it holds examples, pass it by "
                    "position and list it there, as in `batch_argnums=(1, 2)`, or the bound will "
                    "not cover it. If all examples share it, pass `batch_argnums=1`."
                )

    def describe_shared(self) -> list[str]:
        return [
            f"{name} of shape {found[0]}" if len(found) == 1 else f"{name} of {len(found)} arrays"
            for name, found in self._shared_shapes().items()
            if found
        ]

    def each_gradient(self, examples: list[Array]) -> tuple[list[Gradient], Array, list[Array]]:
        """`gradient` of every example, with a leading example axis."""
        try:
            return jax.vmap(functools.partial(self.gradient, batched=True))(examples)
        except NotImplementedError as error:  # JAX raises it too, for what it cannot batch.
            self.unbatched_by = str(error)
        whole = [meshes.unshard(x, 0) for x in examples]
        results = lax.map(functools.partial(self.gradient, batched=False), whole)
        return jax.tree.map(lambda x: meshes.spread_like(x, examples[0]), results)

    def gradient(
        self, example: list[Array], batched: bool
    ) -> tuple[list[Gradient], Array, list[Array]]:
        """For one example: each leaf's gradient, the loss, and the arrays of `aux`."""

        def differentiate(arrays: tuple[list[Array], list[Array]]) -> Any:
            (value, aux), grads = jax.value_and_grad(self.loss, has_aux=True)(*arrays)
            return grads, value, aux

        jaxpr, rebuild = trace(differentiate, (self.leaves, example))
        count = len(self.leaves)
        uses = isolation.dependent_uses(jaxpr, [False] * count + [True] * len(example))
        isolation.refuse_effects(_check, jaxpr)
        self.has_effects = bool(jaxpr.effects)
        convolutions = (use for use in uses if name_of(use.eqn) == "conv_general_dilated")
        self.images = [use.eqn.outvars[0].aval for use in convolutions if not all(use.operands)]
        isolation.refuse_batch_norm(_check, uses)
        if batched and (reason := isolation.why_not_batched(uses)):
            raise NotImplementedError(reason)
        example = across_devices.kept_apart(_check, example, uses, self.model_axes)
        grouped = isolation.grouped_by_vmap(uses) if batched else frozenset()
        in_factors = [i < count and not self.materialised[i] for i in range(len(jaxpr.outvars))]
        results, causes = factored(jaxpr, self.leaves + example, in_factors, grouped)
        self.rebuild_aux = lambda arrays: rebuild(iter([None] * (count + 1) + arrays))[2]
        forms = [
            (sparse_form(_check, result, like, table), "") if table else cheapest_form(result, like)
            for result, like, table in zip(results, jaxpr.out_avals, self.tables, strict=False)
        ]
        self.reasons = [
            "`materialise` chooses it" if chosen else reason or blame(cause)
            for (_, reason), cause, chosen in zip(forms, causes, self.materialised, strict=False)
        ]
        return [form for form, _ in forms], results[count], results[count + 1 :]

    def loss(self, leaves: list[Array], example: list[Array]) -> tuple[Array, Any]:
        owner = self.owner
        structure = jax.tree.structure(owner.batch.pick(self.args))
        args = owner.batch.replace(self.args, jax.tree.unflatten(structure, example))
        of_params = lambda params: owner.fun(*owner.params.replace(args, params), **self.kwargs)
        result = call_pure(_check, of_params, self.counted.with_arrays(leaves), _RANDOM_ADVICE)
        value, aux = split_aux(_check, result, owner.has_aux)
        is_scalar = (is_array(value) or isinstance(value, float)) and not jnp.shape(value)
        if not (is_scalar and jnp.issubdtype(jnp.result_type(value), jnp.floating)):
            raise _check.type_error(
                f"`fun` returned {describe(value)}. It must give one example's loss, a real "
                "scalar, or with `has_aux` a pair of that and anything else."
            )
        return jnp.asarray(value), aux

    def sums(self, examples: list[Array], mask: Array) -> tuple[list[Any], Any]:
        gradients, values, aux = self.each_gradient(examples)
        self.held = bytes_an_example(gradients) if is_static(*jax.tree.leaves(gradients)) else 0
        sums: dict[int, Any] = {}
        norms = []
        for bound, members in self.groups:
            leaves = [(gradients[i], self.leaves[i], self.tables[i]) for i in members]
            found, norm = clip_and_sum(self.shards, leaves, bound, mask)
            sums.update(zip(members, found, strict=True))
            norms.append(norm)
        return [sums[i] for i in sorted(sums)], (values, norms, aux)


def _check_batch(positions: Positions, args: Any, where: Any) -> tuple[list[Array], Array]:
    found = [
        (f"`args[{i}]{jax.tree_util.keystr(path)}`", x)
        for i in positions.places(args)
        for path, x in jax.tree.leaves_with_path(args[i])
    ]
    if not found:
        raise _check.value_error("`batch_argnums` chooses no array. Choose the examples.")
    for name, x in found:
        if not (is_array(x) and x.ndim):
            raise _check.value_error(
                f"{name} is {describe(x)}, with no example axis. Leave it out of `batch_argnums`."
            )
        if x.shape[0] != found[0][1].shape[0]:
            raise _check.value_error(
                f"{name} has {x.shape[0]} examples, but {found[0][0]} has {found[0][1].shape[0]}. "
                "Give every argument at `batch_argnums` the same leading axis."
            )
    examples = [x if isinstance(x, Array) else _check.array(name, x) for name, x in found]
    shape = examples[0].shape[:1]
    mask = jnp.ones(shape, bool) if where is None else _check.mask("where", where)
    check_mask(_check, mask, shape)
    return meshes.leading_alike((examples, mask))  # `vmap` needs that.


@jax.custom_jvp
def _final(results: Any) -> Any:
    return results


@_final.defjvp
def _refuse(*_: Any) -> Any:
    raise _check.type_error(
        "its results cannot be differentiated again. Use "
        "clipped_sum(jax.vmap(jax.grad(fun))(...)), which can."
    )
