"""Identities that control how XLA fuses and shards operations."""

import zlib

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import is_float
from jxent._kernels.dispatch import LoweringContext

SMALL_ARRAY_SIZE = 2**15
"""Up to this many elements, the CPU is fastest with the fewest kernels."""


def insert_cse_barrier[T](tree: T, name: str = "") -> T:
    """`tree`, through a no-op that XLA can fuse, but does not merge across different `name`s.

    XLA writes out any subexpression that two passes share, and on the CPU any that it hands to its
    vector library. That library does not support this rounding to more bits than there are.
    """
    bits = 52 + zlib.crc32(name.encode()) % 2**20
    return jax.tree.map(lambda x: lax.reduce_precision(x, 11, bits) if is_float(x) else x, tree)


def prevent_fma_contraction(x: jax.Array) -> jax.Array:
    """`x`, rounded. A product fused into `x - max(x)` is not rounded, and so does not cancel."""
    return x + lax.optimization_barrier(jnp.array(-0.0, x.dtype))


def tie_gradient_sharding(x: jax.Array) -> jax.Array:
    """`x`, by a mask that always holds. Its gradient then depends on `x`, and is sharded alike."""
    return jnp.where((x == x) | (x != x), x, 0)


def share_gradient(context: LoweringContext, logits: jax.Array) -> jax.Array:
    """`logits`, whose gradient the CPU computes once.

    The matmul that made `(batch, sequence, classes)` logits needs their gradient twice, once
    transposed, and XLA would fuse a copy of the gradient's kernel into each use.
    """
    is_small = not isinstance(logits.size, int) or logits.size <= SMALL_ARRAY_SIZE
    is_matrix = sum(size != 1 for size in logits.shape) < 3
    if context.platform != "cpu" or is_matrix or logits.dtype.itemsize < 4 or is_small:
        return logits
    if context.device_count > 1:  # Reshaping sharded rows could gather them.
        return lax.optimization_barrier(logits)
    # XLA does not duplicate a kernel that ends in this select on a matrix.
    rows = lax.collapse(logits, 0, -1)
    is_first = lax.broadcasted_iota(jnp.int32, rows.shape, 0) == 0
    return jnp.where(is_first, insert_cse_barrier(rows), rows).reshape(logits.shape)
