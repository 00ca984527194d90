"""Sorting along a negative axis, and top-k along the last. Among ties the lower index is first."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import upcast_to_float32
from jxent._kernels.selection import order

MIN_ENTRIES_PER_RESULT = 8
"""A row is selected from in groups if it has this many entries for each result."""


def sort(x: jax.Array, descending: bool, axis: int = -1) -> jax.Array:
    """Each row in order."""
    if jnp.issubdtype(x.dtype, jnp.floating):
        key = _compute_sort_keys(x, descending)
        return lax.sort(x, axis) if key is x else lax.sort((key, x), axis, num_keys=1)[1]
    # Equal integers cannot be told apart, so the sort need not be stable.
    unstable = functools.partial(lax.sort, dimension=axis, is_stable=False)
    return ~unstable(~x) if descending else unstable(x)


def argsort(x: jax.Array, descending: bool, axis: int = -1) -> jax.Array:
    """The indices that put each row in order."""
    return lax.sort((_compute_sort_keys(x, descending), get_positions(x, axis)), axis, num_keys=1)[
        1
    ]


def select_top_indices(x: jax.Array, k: int, largest: bool, is_partitioned: bool) -> jax.Array:
    """The indices of the `k` largest or smallest entries of each row, best first.

    `is_partitioned` says that the rows may be spread over devices.
    """

    def compute_keys(x: jax.Array) -> jax.Array:
        if is_partitioned or not jnp.issubdtype(x.dtype, jnp.floating):
            return _compute_keys(x, reverse=not largest)
        # XLA's top-k kernels take only bfloat16 and float32. They cannot be given `x` itself,
        # since they rank NaN and zero by their sign.
        return order.to_floats(
            _compute_keys(x if x.dtype == jnp.bfloat16 else upcast_to_float32(x), not largest)
        )

    def select(key: jax.Array) -> jax.Array:
        # On some platforms, such as the CPU, `lax.top_k` would gather all rows on every device.
        return argsort(~key, False)[..., :k] if is_partitioned else lax.top_k(key, k)[1]

    length = x.shape[-1]
    if k == 1:
        return lax.argmax(_compute_keys(x, reverse=not largest), x.ndim - 1, jnp.int32)[..., None]
    if jax.export.is_symbolic_dim(length) or length < MIN_ENTRIES_PER_RESULT * k:
        return select(compute_keys(x))
    # Compiled for an H100 by JAX 0.12.2, groups move 7 times fewer bytes for the top 50 of
    # 256 x 128256 in bfloat16, and 3 times fewer for the top 5.
    size = get_balanced_group_size(length, k)
    if not is_partitioned and k <= 16 and length >= 16 * 1024:
        # For such a `k`, XLA reads 1024 or more maxima in place, but copies a shorter row of them.
        size = min(size, 2 ** (length.bit_length() - 11))
    return select_top_indices_by_groups(
        x, size, compute_keys, lambda key: sort(select(key), False), select
    )


def select_top_indices_by_groups(
    x: jax.Array,
    size: int,
    compute_keys: Callable[[jax.Array], jax.Array],
    select_groups: Callable[[jax.Array], jax.Array],
    select_entries: Callable[[jax.Array], jax.Array],
) -> jax.Array:
    """`select_entries(compute_keys(x))`, from one read of `x` and without writing out its keys.

    Each row is split into groups of `size`. Its `k` best entries lie in the `k` groups with the
    greatest maxima, or in what is left over at its end, so only those are read again.

    Both `select` functions give the indices of the `k` greatest keys of each row. `select_groups`
    gives them in rising order, so that a tie among the groups' entries goes to the lower index.
    """
    *batch, length = x.shape
    count = length // size
    grouped, rest = x[..., : count * size].reshape(*batch, count, size), x[..., count * size :]
    starts = select_groups(compute_keys(grouped).max(-1)) * size
    candidates = jnp.concatenate([lax.collapse(_slice_windows(x, starts, size), -2), rest], -1)
    columns = select_entries(compute_keys(candidates))
    starts = jnp.concatenate([starts, jnp.full_like(starts[..., :1], count * size)], -1)
    return take(starts, columns // size) + columns % size


def get_balanced_group_size(length: int, k: int) -> int:
    """The power of two that leaves about as many groups as there are entries in `k` of them."""
    return 2 ** ((length // k).bit_length() // 2)


def take(x: jax.Array, indices: jax.Array, axis: int = -1) -> jax.Array:
    """The entries of each row at `indices`, which are in range."""
    return jnp.take_along_axis(
        x, indices, axis, mode="promise_in_bounds", wrap_negative_indices=False
    )


def get_positions(x: jax.Array, axis: int = -1) -> jax.Array:
    """The index of each entry in its row."""
    return lax.broadcasted_iota(jnp.int32, x.shape, x.ndim + axis)


def map_along_axis[T](fn: Callable[..., T], axis: int) -> Callable[..., T]:
    """A function of rows on the last axis, as one along `axis`."""

    def run(*operands: jax.Array) -> T:
        results = fn(*(jnp.moveaxis(x, axis, -1) for x in operands))
        return jax.tree.map(lambda y: jnp.moveaxis(y, -1, axis), results)

    return run


def _compute_keys(x: jax.Array, reverse: bool) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = jnp.where(x == 0, 0, x)  # Where `lax.sort` takes subnormals for 0, the keys must too.
    return order.compute_keys(x, reverse)


def _compute_sort_keys(x: jax.Array, descending: bool) -> jax.Array:
    """`x` itself or else unsigned keys, as the GPU has no radix sort of signed 16-bit ones."""
    if not descending and x.dtype.itemsize > 1:  # `lax.sort` puts some 8-bit floats' NaN first.
        return x
    key = _compute_keys(x, reverse=descending)
    return (key ^ jnp.iinfo(key.dtype).min).astype(f"u{key.dtype.itemsize}")


def _slice_windows(x: jax.Array, starts: jax.Array, size: int) -> jax.Array:
    """The `size` entries of each row from each of its `starts`."""
    slice_fn = functools.partial(
        lax.dynamic_slice_in_dim, slice_size=size, allow_negative_indices=False
    )
    slice_fn = jax.vmap(slice_fn, (None, 0))
    for _ in x.shape[:-1]:
        slice_fn = jax.vmap(slice_fn)
    return slice_fn(x, starts)
