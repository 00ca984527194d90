"""Sorting, top-k and gather."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jxent._inputs import ArrayLike, arrays, mesh, ranges, shapes, static, wide
from jxent._kernels.selection import api as selection
from jxent._kernels.selection.reference import map_along_axis


class TopK(NamedTuple):
    """The result of `top_k`, best first."""

    values: jax.Array
    """The selected entries, in the input's dtype."""
    indices: jax.Array
    """Their int32 positions."""


def sort(x: ArrayLike, axis: int = -1, *, descending: bool = False) -> jax.Array:
    """Sorts along an axis: the entries of `x` at `argsort(x)`. Differentiable.

    Args:
        x: An array of any real dtype or bool.
        axis: The axis to sort along.
        descending: Puts the greatest first.

    Returns:
        An array with the shape and dtype of `x`.

    Examples:
        >>> print(jxent.sort([2, 0, 3, 4, 1], descending=True))
        [4 3 2 1 0]
    """
    x = arrays.exact("x", x)
    axis, descending = static.axis(axis, "x", x.shape), static.flag("descending", descending)
    return _in_order(selection.sort, x, axis, descending)


def argsort(x: ArrayLike, axis: int = -1, *, descending: bool = False) -> jax.Array:
    """The indices that sort `x` along an axis.

    NaN of either sign is the greatest value, `-0.0` ties with `0.0`, and ties keep the lower index
    first, in descending order too.

    Args:
        x: An array of any real dtype or bool.
        axis: The axis to sort along.
        descending: Puts the greatest first.

    Returns:
        int32 indices with the shape of `x`.

    Examples:
        >>> print(jxent.argsort([2.0, float("nan"), 3.0, 2.0], descending=True))
        [1 2 0 3]
    """
    x = arrays.array("x", x)
    axis, descending = static.axis(axis, "x", x.shape), static.flag("descending", descending)
    scores = wide.for_selection(x, axis, x.shape[axis], descending)
    return _in_order(selection.argsort, scores, axis, descending)


def top_k(
    x: ArrayLike, k: int, *, axis: int = -1, mode: Literal["largest", "smallest"] = "largest"
) -> TopK:
    """The `k` largest or smallest entries along an axis, in the order of `argsort`.

    The indices are always the first `k` of `argsort(x, descending=mode == "largest")`. The values
    are differentiable.

    Args:
        x: An array of any real dtype or bool.
        k: A static int, at most the length of the axis.
        axis: The axis to select along.
        mode: `"largest"` or `"smallest"`.

    Returns:
        The values and their int32 indices, with `k` entries along `axis`.

    Examples:
        >>> values, indices = jxent.top_k([[4, 6, 8], [9, 4, 7]], 2)
        >>> values.tolist(), indices.tolist()
        ([[8, 6], [9, 7]], [[2, 1], [0, 2]])
    """
    static.choice("mode", mode, ("largest", "smallest"))
    x = arrays.exact("x", x)
    axis = static.axis(axis, "x", x.shape)
    k, largest = static.k_within(k, x.shape[axis]), mode == "largest"
    scores = wide.for_selection(x, axis, k, largest)
    best = _top_k(scores, k, axis, largest)
    return best if scores is x else best._replace(values=_take(x, best.indices, axis))


def gather(
    x: ArrayLike, indices: ArrayLike, axis: int | None = None, batch_dims: int = 0
) -> jax.Array:
    """Takes slices of `x` along an axis, as `tf.gather` does. Differentiable.

    An index is never wrapped or clamped. One outside `[0, n)` in a JAX array gives NaN, or for
    other data `jnp.take`'s fill value: the least signed integer, the greatest unsigned, or `True`.

    Args:
        x: The array to take from. It may be complex.
        indices: Integers.
        axis: The axis of `x` that is indexed; by default the first after the batch axes.
        batch_dims: How many leading axes `x` and `indices` share.

    Returns:
        An array of shape `x.shape[:axis] + indices.shape[batch_dims:] + x.shape[axis + 1:]`.

    Raises:
        ValueError: An index in a list or NumPy array is out of range.

    Examples:
        >>> jxent.gather([[4, 6, 8], [9, 4, 7]], [[2, 1], [0, 2]], batch_dims=1).tolist()
        [[8, 6], [9, 7]]
    """
    x, indices = arrays.exact("x", x, complex_too=True), arrays.array("indices", indices)
    if indices.dtype.kind not in "iu" and indices.size:
        remedy = "If they are whole numbers, pass `indices.astype(int)`."
        if indices.dtype == bool:
            remedy = "To select by a mask, pass `np.flatnonzero(indices)`."
        raise TypeError(f"`indices` must be integers; got dtype {indices.dtype}. {remedy}")
    given = static.integer("batch_dims", batch_dims)
    batch_dims = given + indices.ndim if given < 0 else given
    if not 0 <= batch_dims <= indices.ndim or (batch_dims and batch_dims >= x.ndim):
        raise ValueError(
            f"`batch_dims` must count leading axes that `x` {x.shape} and `indices` "
            f"{indices.shape} share, and leave `x` one to index; got {given}."
        )
    axis = static.axis(batch_dims if axis is None else axis, "x", x.shape)
    if axis < batch_dims:
        raise ValueError(f"`axis` must come after the {batch_dims} batch axes; got {axis}.")
    ranges.indices(indices, x.shape[axis])
    return _gather(x, indices, axis, batch_dims)


@functools.partial(jax.jit, static_argnums=(0, 2, 3))
def _in_order(
    fn: Callable[[jax.Array, bool, int], jax.Array], x: jax.Array, axis: int, descending: bool
) -> jax.Array:
    spec, run = mesh.spec_of(x), lambda x: fn(x, descending, axis - x.ndim)
    # The partitioner deals the rows out among the devices that share them, so each is sorted once.
    sharing = mesh.names_in((spec[axis],))
    return mesh.on_shards(run, (x,), (spec,), mesh.without(spec, [axis]), auto=sharing)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def _top_k(x: jax.Array, k: int, axis: int, largest: bool) -> TopK:
    spec, whole_rows = mesh.spec_of(x), mesh.without(mesh.spec_of(x), [axis])
    if mesh.ways(x, spec[axis]) == 1:
        spec = whole_rows

    def of_shard(rows: jax.Array) -> selection.Candidates:
        values, indices = selection.top_k(rows, min(k, rows.shape[-1]), largest)
        start = jax.lax.axis_index(spec[axis]) * rows.shape[-1] if spec[axis] else 0
        return values, indices + start

    best = mesh.on_shards(map_along_axis(of_shard, axis), (x,), (spec,), spec)
    if spec[axis]:
        merge = map_along_axis(
            lambda *candidates: selection.merge_candidates(candidates, k, largest), axis
        )
        best = mesh.on_shards(merge, best, (whole_rows, whole_rows), whole_rows)
    return TopK(*best)


_take = jax.jit(jnp.take_along_axis, static_argnums=2)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _gather(x: jax.Array, indices: jax.Array, axis: int, batch_dims: int) -> jax.Array:
    batch, own = x.shape[:batch_dims], indices.shape[batch_dims:]
    meaning = f"the leading axes {batch} of `x`"
    shapes.shape("indices", indices, batch + own, meaning, "Check `batch_dims`.")

    def take(x: jax.Array, indices: jax.Array) -> jax.Array:
        length = x.shape[axis - batch_dims]
        indices = indices if indices.dtype.itemsize > 4 else indices.astype(jnp.int32)
        inside = (indices >= 0) & (indices < length)
        indices = jnp.where(inside, indices.astype(jnp.int32), length)
        if length == 0:  # `jnp.take` refuses an empty axis.
            x, indices = x.sum(axis - batch_dims, x.dtype, keepdims=True), indices + 1
        return jnp.take(x, indices, axis - batch_dims, mode="fill")

    for _ in batch:
        take = jax.vmap(take)
    of_x, of_indices = mesh.spec_of(x), mesh.spec_of(indices)
    shared = tuple(a or b for a, b in zip(of_x[:batch_dims], of_indices, strict=False))
    spec = shared + of_x[batch_dims:axis] + of_indices[batch_dims:] + of_x[axis + 1 :]
    return mesh.on_shards(take, (x, indices), (of_x, of_indices), mesh.distinct(spec), auto=None)
