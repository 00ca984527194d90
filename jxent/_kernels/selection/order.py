"""The order of `lax.sort` as integer keys, for the algorithms that do not compare as it does.

NaN of either sign is the greatest value, and `-0.0` ties with `0.0`.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_FLOATS = {2: jnp.bfloat16, 4: np.float32, 8: np.float64}


def compute_keys(x: jax.Array, reverse: bool = False) -> jax.Array:
    """Signed integers that rise with `x`, or fall with it if `reverse`.

    They are as wide as `x`, but at least 16 bits. For floats, `to_floats` of them is never NaN.
    """
    if jnp.issubdtype(x.dtype, jnp.floating):
        x = x.astype(jnp.bfloat16) if x.dtype.itemsize < 2 else x
        signed = np.dtype(f"i{x.dtype.itemsize}")
        bits = lax.bitcast_convert_type(x, signed)
        magnitude = bits & np.iinfo(signed).max
        infinity = np.array(np.inf, x.dtype).view(signed)
        # Every number moves one step down, which frees the bits of infinity for NaN.
        key = jnp.where(bits < 0, -magnitude, magnitude) - 1
        key = jnp.where(magnitude > infinity, infinity, key)
    else:
        key = x.astype(f"i{max(2, x.dtype.itemsize)}")
        if x.dtype == np.dtype(f"u{key.dtype.itemsize}"):
            key = key ^ np.iinfo(key.dtype).min
    return ~key if reverse else key


def to_floats(key: jax.Array) -> jax.Array:
    """The floats that XLA's total order ranks like `key`."""
    return lax.bitcast_convert_type(_flip_negatives(key), _FLOATS[key.dtype.itemsize])


def from_floats(x: jax.Array) -> jax.Array:
    """The inverse of `to_floats`."""
    return _flip_negatives(lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}")))


def _flip_negatives(bits: jax.Array) -> jax.Array:
    """A negative float falls as its other bits rise, while a negative integer rises with them."""
    return bits ^ ((bits >> (8 * bits.dtype.itemsize - 1)) & np.iinfo(bits.dtype).max)
