"""Sorting and top-k, by the platform's implementation and for any sharding of the rows."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import apply_mask, is_float
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.fusion import tie_gradient_sharding
from jxent._kernels.selection import cpu, order, reference
from jxent._kernels.selection.reference import get_positions, take

type Candidates = tuple[jax.Array, jax.Array]
"""Values and their indices."""


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def sort(x: jax.Array, descending: bool, axis: int) -> jax.Array:
    """Each row in order, along a negative axis."""

    def run(context: LoweringContext, x: jax.Array) -> jax.Array:
        return _get_implementation(context).sort(x, descending, axis)

    return dispatch_at_lowering(run, x, shared_count=0)


@sort.defjvp
def _sort_jvp(descending: bool, axis: int, primals: Any, tangents: Any) -> Any:
    # Without this rule the derivative is the same, but the backward pass sorts again.
    indices = argsort(primals[0], descending, axis)
    return jax.jvp(lambda x: _take_values(x, indices, axis), primals, tangents)


def argsort(x: jax.Array, descending: bool, axis: int) -> jax.Array:
    """The indices that put each row in order."""

    def run(context: LoweringContext, x: jax.Array) -> jax.Array:
        return _get_implementation(context).argsort(x, descending, axis)

    return dispatch_at_lowering(run, lax.stop_gradient(x), shared_count=0)


def select_local_top_k(context: LoweringContext, x: jax.Array, k: int, largest: bool) -> Candidates:
    """The `k` largest or smallest entries of each row, which is on one device."""
    if k == 0 or 0 in x.shape:
        return x[..., :k], get_positions(x)[..., :k]
    select_fn = _get_implementation(context).select_top_indices
    indices = select_fn(lax.stop_gradient(x), k, largest, context.device_count > 1)
    return _take_values(x, indices), indices


def top_k(x: jax.Array, k: int, largest: bool) -> Candidates:
    """The `k` largest or smallest entries of each row, which may be sharded."""

    def run(context: LoweringContext, x: jax.Array) -> Candidates:
        shard_count = context.get_shard_count(x.shape[-1]) if k else 1
        if shard_count == 1:
            return select_local_top_k(context, x, k, largest)
        # Each shard selects its own candidates, so that only those move between devices.
        length = x.shape[-1] // shard_count
        shards = x.reshape(*x.shape[:-1], shard_count, length)
        starts = lax.broadcast_to_rank(length * jnp.arange(shard_count, dtype="i4"), x.ndim)[
            ..., None
        ]
        values, columns = select_local_top_k(
            context, lax.stop_gradient(shards), min(k, length), largest
        )
        values, indices = merge_shards((values, columns + starts), k, largest)
        if is_float(x):
            values = override_jvp(values, _take_from_shards(shards, indices[..., None, :] - starts))
        return values, indices

    return dispatch_at_lowering(run, x, shared_count=0)


def merge_candidates(candidates: Candidates, k: int, largest: bool) -> Candidates:
    """The best `k`, by one sort. A selection and a `take` would each gather sharded candidates."""
    values, indices = candidates
    operands = order.compute_keys(values, largest), indices, values
    _, indices, values = lax.sort(operands, is_stable=False, num_keys=2)
    return values[..., :k], indices[..., :k]


def merge_shards(candidates: Candidates, k: int, largest: bool) -> Candidates:
    """`merge_candidates`, for arrays of shape `(..., shards, n)`."""
    values, indices = (lax.collapse(x, -2) for x in candidates)
    return merge_candidates((values, indices), k, largest)


def _get_implementation(context: LoweringContext) -> Any:
    return cpu if context.platform == "cpu" else reference


def _take_values(x: jax.Array, indices: jax.Array, axis: int = -1) -> jax.Array:
    """`take`. If its gradient shared the indices, a GPU would write them out with their rows'."""
    return override_jvp(take(x, indices, axis), take(x, lax.optimization_barrier(indices), axis))


def _take_from_shards(shards: jax.Array, columns: jax.Array) -> jax.Array:
    """The sum over the shards of their entries at `columns`, or of 0 if those are out of range."""
    is_inside = (columns >= 0) & (columns < shards.shape[-1])
    shards = tie_gradient_sharding(shards)
    return apply_mask(is_inside, take(shards, apply_mask(is_inside, columns))).sum(-2)
