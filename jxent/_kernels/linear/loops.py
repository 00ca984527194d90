"""The loop that both tilings use."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def run_loop[T](body: Callable[[T, Any], T], carry: T, count: int, reverse: bool = False) -> T:
    """Applies `carry = body(carry, index)`. In reverse, the earlier chunk wins an overlap."""
    if count == 1:
        return body(carry, jnp.int32(0))
    # A second derivative in reverse mode would otherwise keep the logits of every chunk.
    body = jax.checkpoint(body, prevent_cse=False)  # pyright: ignore[reportPrivateImportUsage]
    indices = jnp.arange(count, dtype=jnp.int32)
    return lax.scan(lambda carry, i: (body(carry, i), None), carry, indices, reverse=reverse)[0]


def make_zeros(shapes: Any, dtype: Any = None) -> Any:
    """An initial carry for a pytree of shapes, in their own dtypes or in `dtype`."""
    return jax.tree.map(lambda x: jnp.zeros(x.shape, dtype or x.dtype), shapes)
