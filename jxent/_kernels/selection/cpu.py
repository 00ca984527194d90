"""Sorting and top-k for the CPU, where XLA sorts quickly only one array of integers.

The gains that are named here were timed on JAX 0.12.2, for float32.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.reductions.cpu import MAX_FUSED_LENGTH, compute_integer_max
from jxent._kernels.selection import order, reference

MAX_COUNTED_LENGTH = 32
"""Rows up to this length are ordered by counting. Longer ones would not be unrolled."""
MAX_UNGROUPED_LENGTH = 128
"""Up to this length, groups do not pay: for the top 2 of 16384 x 64 they take 1.7 times as long."""
MAX_UNGROUPED_READS = 512
"""Nor up to this length times `k`: for the top 1 of rows of 180 they take 4 times as long."""
MAX_ROUND_COUNT = 24
"""Up to this `k`, a pass for each result beats a sort: 5 times for the top 8 of 1024 x 1000."""
MIN_ROW_COUNT = 8
"""With fewer rows the sort wins, as it is one kernel: 3 times for the top 20 of 1 x 32000."""


def sort(x: jax.Array, descending: bool, axis: int = -1) -> jax.Array:
    """Each row in order. Floats go by `argsort`, which gains 2.8 times at 1024 x 1000."""
    short = _can_pack(x) and x.shape[axis] <= MAX_COUNTED_LENGTH
    if jnp.issubdtype(x.dtype, jnp.floating) or short:
        return reference.take(x, argsort(x, descending, axis), axis)
    return reference.map_along_axis(lambda x: reference.sort(x, descending), axis)(x)


def argsort(x: jax.Array, descending: bool, axis: int = -1) -> jax.Array:
    """The indices that put each row in order."""
    if not _can_pack(x):  # Keys still compare 1.9 times as fast as float64s, at 256 x 1000.
        return reference.argsort(order.compute_keys(x, descending), False, axis)
    return reference.map_along_axis(
        lambda x: select_top_indices(x, x.shape[-1], descending, False), axis
    )(x)


def select_top_indices(x: jax.Array, k: int, largest: bool, is_partitioned: bool) -> jax.Array:
    """The indices of the `k` largest or smallest entries of each row, best first."""
    if not _can_pack(x):
        return reference.select_top_indices(order.compute_keys(x), k, largest, is_partitioned)

    def compute_keys(x: jax.Array) -> jax.Array:
        return order.compute_keys(x, reverse=not largest).astype(jnp.int32)

    def select_groups(maxima: jax.Array) -> jax.Array:
        return sort(select_top_indices(maxima, k, True, is_partitioned), False)

    is_16_bit = x.dtype.itemsize <= 2
    length, select = x.shape[-1], functools.partial(_select_by_packing, k=k, is_16_bit=is_16_bit)
    # A pass for one result costs about as much as counting three columns.
    if length <= MAX_COUNTED_LENGTH and 3 * k > length:
        return _select_by_counting(compute_keys(x), k)
    if length <= max(
        MAX_UNGROUPED_LENGTH, MAX_UNGROUPED_READS // k, reference.MIN_ENTRIES_PER_RESULT * k
    ):
        return select(compute_keys(x))
    # Groups, whose maxima are grouped in turn, gain 6.6 times for the top 5 of 256 x 128256.
    return reference.select_top_indices_by_groups(
        x, _choose_group_size(length, k), compute_keys, select_groups, select
    )


def _can_pack(x: jax.Array) -> bool:
    return x.dtype.itemsize <= 4 and isinstance(x.size, int) and x.size > 0


def _choose_group_size(length: int, k: int) -> int:
    # XLA writes out the keys of longer groups, and the top 5 of 256 x 128256 take 7 times as long.
    size = min(reference.get_balanced_group_size(length, k), MAX_FUSED_LENGTH)
    # Sorting a candidate costs as much as about 32 reads, so smaller groups gain 1.3 times for the
    # top 50 of 256 x 32000.
    while k > MAX_ROUND_COUNT and size > 8 and 32 * k * size > length:
        size //= 2
    return size


def _select_by_counting(key: jax.Array, k: int) -> jax.Array:
    """The indices of the `k` greatest keys of each row, from comparing every pair.

    That has no branches, so all of it vectorises. It gains 2.5 times for the top 8 of 131072 x 8.
    """
    # The barriers keep the steps before and after from being redone for every pair.
    key = lax.optimization_barrier(key)
    index = reference.get_positions(key)
    own, other = key[..., :, None], key[..., None, :]
    earlier = index[..., None, :] < index[..., :, None]
    rank = jnp.where(earlier, other >= own, other > own).sum(-1, jnp.int32)
    has_rank = rank[..., None, :] == index[..., :k, None]
    return lax.optimization_barrier(jnp.where(has_rank, index[..., None, :], 0).sum(-1, jnp.int32))


def _select_by_packing(key: jax.Array, k: int, is_16_bit: bool) -> jax.Array:
    """The indices of the `k` greatest keys of each row, with each key and its index in one integer.

    No two of those are equal, and they are one array. `argsort` gains 4 times at 1024 x 1000.
    `is_16_bit` says that the keys fit into 16 bits.
    """
    half, dtype = (16, jnp.int32) if is_16_bit and key.shape[-1] <= 2**16 else (32, jnp.int64)
    with jax.enable_x64():
        # Only one row of indices: inside a loop, XLA would compute them for all rows and keep them.
        index = lax.broadcast_to_rank(jnp.arange(key.shape[-1], dtype=dtype), key.ndim)
        # The index is inverted, so that the lower one wins a tie.
        packed = (key.astype(dtype) << half) | (2**half - 1 - index)
        if k > MAX_ROUND_COUNT or (k > 1 and key.size < MIN_ROW_COUNT * key.shape[-1]):
            inverted = lax.sort(~packed, is_stable=False)[..., :k]
        else:
            maxima = [compute_integer_max(packed)]
            for _ in range(k - 1):
                others = jnp.where(packed < maxima[-1][..., None], packed, jnp.iinfo(dtype).min)
                maxima.append(compute_integer_max(others))
            inverted = ~jnp.stack(maxima, -1)
        return (inverted & (2**half - 1)).astype(jnp.int32)
