"""Elementwise rules that every loss shares: dtypes, masks, NaN and zero coefficients."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jxent._kernels.autodiff import override_jvp

UNDERFLOW_NATS = 1000.0
"""From this `x` on, `exp(-x)` is 0 even in float64."""


def is_float(x: Any) -> bool:
    """Whether `x` has a floating-point dtype."""
    return jnp.issubdtype(x.dtype, jnp.floating)


def get_compute_dtype(*arrays: Any) -> np.dtype:
    """float64 if one of `arrays` is, else float32. A weak type counts only if all floats are."""
    floats = [x for x in arrays if x is not None and is_float(x)]
    strong = [x for x in floats if not jax.typeof(x).weak_type] or floats
    has_float64 = any(x.dtype == np.float64 for x in strong)
    return np.dtype(jax.dtypes.canonicalize_dtype(np.float64 if has_float64 else np.float32))


def cast_tree[T](tree: T, dtype: Any) -> T:
    """Converts every array in `tree`."""
    return jax.tree.map(lambda x: x.astype(dtype), tree)


def get_broadcast_shape(tree: Any) -> tuple[Any, ...]:
    """The shape that a pytree of arrays broadcasts to."""
    return lax.broadcast_shapes((), *(jnp.shape(x) for x in jax.tree.leaves(tree)))


def broadcast_to_common_rank[T](tree: T) -> T:
    """Gives scalars the rank of the arrays, so that `vmap` can add a leading axis to all."""
    rank = max(map(jnp.ndim, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.broadcast_to_rank(jnp.asarray(x), rank), tree)


def upcast_to_float32(x: jax.Array) -> jax.Array:
    """A narrower float as float32, which holds it exactly. Any other array is unchanged."""
    if not is_float(x) or x.dtype.itemsize >= 4:
        return x
    if x.dtype.itemsize == 2:
        # XLA skips the rounding of a 16-bit result that is upcast at once, but only in some
        # kernels. A label's logit would then differ from itself.
        info = jnp.finfo(x.dtype)
        x = override_jvp(lax.reduce_precision(x, info.nexp, info.nmant), x)
    return x.astype(jnp.float32)


def multiply_no_nan(coefficient: jax.Array, value: jax.Array) -> jax.Array:
    """The product, with `0 * inf = 0` and the true derivatives wherever `value` is finite."""
    finite = jnp.where((coefficient == 0) & (jnp.abs(value) == jnp.inf), 0, value)
    return coefficient * override_jvp(finite, jnp.broadcast_to(value, finite.shape))


def evaluate_polynomial(coefficients: Sequence[float], x: jax.Array) -> jax.Array:
    """By Horner's rule, with the highest power first. A GPU would not fuse `a * x + b` itself."""
    value = jnp.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        value = lax.fmuladd(value, x, jnp.full_like(x, coefficient))
    return value


def propagate_nan(is_invalid: jax.Array | None, x: jax.Array) -> jax.Array:
    """`x`, with NaN in it and in its derivatives where `is_invalid` holds."""
    if is_invalid is None:
        return x
    nan = select_nan(is_invalid, jnp.zeros_like(is_invalid, x.dtype))
    return x * (1 + nan) + nan  # XLA turns a product with a converted bool into a select.


def select_nan(is_invalid: jax.Array, x: jax.Array) -> jax.Array:
    """NaN or `x`. It selects bits, as `jax_debug_nans` would stop at an unused NaN constant."""
    bits = np.dtype(f"i{x.dtype.itemsize}")
    nan = np.array(np.nan, x.dtype).view(bits)
    selected = jnp.where(is_invalid, nan, lax.bitcast_convert_type(x, bits))
    return lax.bitcast_convert_type(selected, x.dtype)


def apply_mask(mask: jax.Array | None, x: jax.Array, fill: float = 0) -> jax.Array:
    """`x` where `mask` holds and `fill` elsewhere. A mask of `None` holds everywhere."""
    return x if mask is None else jnp.where(mask, x, fill)


def combine_masks(left: jax.Array | None, right: jax.Array | None) -> jax.Array | None:
    """The conjunction of two optional masks."""
    return right if left is None else left if right is None else left & right


def get_column_indices(x: jax.Array, axis: int) -> jax.Array:
    """The int32 index of each column of `x`, with size 1 along the other axes."""
    shape = [1] * x.ndim
    shape[axis] = x.shape[axis]
    return lax.broadcasted_iota(jnp.int32, shape, x.ndim + axis)


def gather_columns(x: Any, columns: jax.Array, axis: int) -> Any:
    """The entries of each row of an optional `x` at `columns`. An index of -1 reads column 0."""
    if x is None or not x.ndim or x.shape[axis] == 1:
        return x
    return jnp.take_along_axis(x, jnp.maximum(columns, 0), axis, mode="promise_in_bounds")
