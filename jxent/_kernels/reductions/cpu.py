"""Reductions in the forms that XLA's CPU compiler fuses with their operand and vectorises.

There are two: a reduction along at most 32 entries, and one with several results of which at most
one is a float. Before any other, XLA writes out the operand, which costs as much as ten reads. So
rows are reshaped into tiles that have those forms. There is no loop to hinder the partitioner.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jxent._kernels.arithmetic import (
    broadcast_to_common_rank,
    get_broadcast_shape,
    is_float,
    upcast_to_float32,
)
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.fusion import SMALL_ARRAY_SIZE, insert_cse_barrier
from jxent._kernels.selection import order

LANE_COUNT = 8  # Of float32. It is also the longest loop that LLVM always unrolls.
MAX_FUSED_LENGTH = 32
MAX_TILE_SIZE = 1024  # Each lane adds 128 floats, and so loses at most 8e-6 of their sum.


class Monoid(NamedTuple):
    """One kind of reduction."""

    identity: float
    combine: Callable[..., jax.Array]
    reduce: Callable[..., jax.Array]
    max_unrolled_length: int = MAX_FUSED_LENGTH
    """LLVM unrolls rows up to this length and vectorises across them, and longer ones along."""


SUM = Monoid(0, lax.add, jnp.sum)
EXP_SUM = SUM._replace(max_unrolled_length=15)
MAX = Monoid(-math.inf, lax.max, jnp.max)


def supports(context: LoweringContext, length: Any) -> bool:
    """Whether `reduce_terms` takes rows of this length."""
    is_cpu = context.platform == "cpu" and not context.is_derivative
    return is_cpu and isinstance(length, int) and length > 1


def reduce_terms(
    context: LoweringContext,
    name: str,
    term_fn: Callable[..., Any],
    operands: tuple[Any, ...],
    axis: int,
    monoid: Monoid,
) -> Any:
    """Reduces a pytree of float and int32 terms. Each float but the first takes its own pass."""
    terms, tree = jax.tree.flatten(jax.eval_shape(term_fn, *operands))
    if any(map(is_float, terms[1:])):

        def reduce_leaf(index: int) -> jax.Array:
            leaf_fn = lambda *operands: jax.tree.leaves(term_fn(*operands))[index]  # noqa: E731
            return reduce_terms(context, f"{name} {index}", leaf_fn, operands, axis, monoid)

        return tree.unflatten(map(reduce_leaf, range(len(terms))))

    def prepare_operand(x: jax.Array) -> jax.Array:
        # XLA would compute column indices in 64 bits. Reading them from memory is faster.
        return upcast_to_float32(lax.optimization_barrier(x) if x.dtype == jnp.int32 else x)

    operands = jax.tree.map(prepare_operand, broadcast_to_common_rank(operands))
    operands = insert_cse_barrier(operands, name)
    *batch, _ = get_broadcast_shape(operands)
    is_static = isinstance(math.prod(batch), int)
    if axis != -1 or len(batch) < 2 or context.device_count > 1 or not is_static:
        return _reduce_in_tiles(context, term_fn, operands, axis, monoid)

    def flatten_rows(x: jax.Array) -> jax.Array:
        is_shared = all(n == 1 for n in x.shape[:-1])
        return lax.collapse(x if is_shared else jnp.broadcast_to(x, (*batch, x.shape[-1])), 0, -1)

    # Threads divide only the first axis, which may be short or odd.
    results = _reduce_in_tiles(context, term_fn, jax.tree.map(flatten_rows, operands), axis, monoid)
    return jax.tree.map(lambda x: x.reshape(*batch, 1), results)


def compute_integer_max(keys: jax.Array) -> jax.Array:
    """The maximum along the last axis, from one kernel."""
    largest, zero = _reduce_max_and_count(keys, jnp.zeros_like(keys, bool), keys.ndim - 1)
    return largest + zero.astype(largest.dtype)  # XLA would drop an unused second result.


def _reduce_in_tiles(
    context: LoweringContext, term_fn: Any, operands: Any, axis: int, monoid: Monoid
) -> Any:
    shape, is_last = get_broadcast_shape(operands), axis == -1
    axis += len(shape)
    shard_count = context.get_shard_count(shape[axis])
    length = shape[axis] // shard_count
    terms, tree = jax.tree.flatten(jax.eval_shape(term_fn, *operands))
    is_large = context.exceeds_size(math.prod(shape), SMALL_ARRAY_SIZE)
    tile_size = _choose_tile_size(length, monoid, is_float(terms[0]), is_last, is_large)
    tile_count, remainder = divmod(length, tile_size)

    def reduce_tiles(start: int, count: int, size: int) -> Sequence[jax.Array]:
        def split_operand(x: jax.Array) -> jax.Array:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            if x.shape[axis] == 1:
                return x.reshape(*before, 1, 1, 1, *after)
            x = x.reshape(*before, shard_count, length, *after)
            x = lax.slice_in_dim(x, start, start + count * size, axis=axis + 1)
            return x.reshape(*before, shard_count, count, size, *after)

        tiles = term_fn(*jax.tree.map(split_operand, operands))
        return _reduce_in_one_kernel(jax.tree.leaves(tiles), axis + 2, monoid)

    def combine_tiles(*parts: jax.Array) -> jax.Array:
        dtype = parts[0].dtype
        # In float32, each tile that is added to the one that holds a 1 could lose 6e-8.
        is_precise = monoid is EXP_SUM and tile_count > 1 and is_float(parts[0])
        sum_dtype = np.dtype(np.float64) if is_precise else dtype
        with jax.enable_x64(sum_dtype.itemsize == 8):  # Off for counts, which `sum` would upcast.
            totals = (monoid.reduce(x.astype(sum_dtype), axis + 1) for x in parts)
            by_shard = functools.reduce(monoid.combine, totals).astype(dtype)
        # A library call for these sums would grow into the next pass, and write out its steps.
        return insert_cse_barrier(monoid.reduce(by_shard, axis, keepdims=True).astype(dtype))

    parts = [reduce_tiles(0, tile_count, tile_size)]
    parts += [reduce_tiles(length - remainder, 1, remainder)] if remainder else []
    return tree.unflatten(map(combine_tiles, *parts, strict=True))


def _choose_tile_size(
    length: int, monoid: Monoid, has_float: bool, is_last: bool, is_large: bool
) -> int:
    if not is_last:
        return min(length, LANE_COUNT) if monoid is EXP_SUM or length > MAX_FUSED_LENGTH else length
    if monoid is EXP_SUM and is_large and monoid.max_unrolled_length < length < 32 * LANE_COUNT:
        # In the same kernel, the last few entries of each row would not be vectorised.
        return length // LANE_COUNT * LANE_COUNT
    if monoid is MAX or not has_float:
        return length
    sizes = range(MAX_TILE_SIZE, MAX_TILE_SIZE // 4, -LANE_COUNT)  # A divisor saves a kernel.
    return min(length, next((size for size in sizes if length % size == 0), MAX_TILE_SIZE))


def _reduce_in_one_kernel(
    terms: Sequence[jax.Array], axis: int, monoid: Monoid
) -> Sequence[jax.Array]:
    first, *counts = terms
    if not is_float(first) or first.shape[axis] <= monoid.max_unrolled_length:
        # XLA hands a bare sum or maximum to its vector library, and writes out the term for that.
        reducer = monoid.identity, lambda a, b: monoid.combine(insert_cse_barrier(a), b)
        return _reduce(terms, axis, [reducer] * len(terms))
    if monoid is MAX:
        largest, nan_count = _reduce_max_and_count(order.from_floats(first), first != first, axis)
        return [jnp.where(nan_count == 0, order.to_floats(largest), jnp.nan)]
    # Counting the ones provides the second result, and keeps them from absorbing tiny terms.
    is_one = first == 1
    terms = [jnp.where(is_one, 0, first), is_one.astype(jnp.int32), *counts]
    rest, one_count, *counts = _reduce(terms, axis, [(0, lax.add)] * len(terms))
    return [rest + one_count.astype(rest.dtype), *counts]


def _reduce_max_and_count(keys: jax.Array, flags: jax.Array, axis: int) -> Sequence[jax.Array]:
    reducers = [(np.iinfo(keys.dtype).min, lax.max), (0, lax.add)]
    return _reduce([keys, flags.astype(jnp.int32)], axis, reducers)


def _reduce(terms: Sequence[jax.Array], axis: int, reducers: Any) -> Sequence[jax.Array]:
    initial = [jnp.array(value, x.dtype) for x, (value, _) in zip(terms, reducers, strict=True)]

    def combine(left: Any, right: Any) -> list[jax.Array]:
        return [fn(*pair) for (_, fn), *pair in zip(reducers, left, right, strict=True)]

    # Without the first barrier XLA folds constant terms while compiling, at a microsecond apiece.
    # Without the second it merges the kernel into one that is too large to vectorise.
    results = lax.reduce(list(terms), lax.optimization_barrier(initial), combine, [axis])
    return lax.optimization_barrier(results)
