"""A running sum that keeps what rounding would lose."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import propagate_nan

type SumFn = Callable[[jax.Array], list[jax.Array]]


class Total(NamedTuple):
    """The number `high + low`. In float32 it counts exactly up to 2^48.

    Adding the two leaves separately, as `psum` does, also gives the sum, up to rounding.
    """

    high: jax.Array
    low: jax.Array

    @property
    def value(self) -> jax.Array:
        """The sum, rounded to one float."""
        return self.high + self.low


def from_value(x: jax.Array) -> Total:
    """A total that starts at `x`."""
    return Total(x, jnp.zeros_like(x))


def make_zeros(shape: Any) -> Total:
    """Weakly typed, to take the dtype of what is added. Each leaf can be donated alone."""
    return Total(jnp.full(shape, 0.0), jnp.full(shape, 0.0))


def from_count(count: jax.Array, dtype: Any) -> Total:
    """An int32, exactly."""
    low = count & 255  # What is left has at most the 24 bits of a float32.
    return Total(*_add_with_error((count - low).astype(dtype), low.astype(dtype)))


def sum_weights(sum_fn: SumFn, weights: jax.Array) -> list[Total]:
    """`sum_fn(weights)`, for a function that sums subsets of them, in any order and dtype.

    A scatter adds floats one by one, and its sums would stall. So the weights' leading digits are
    added as integers, which is exact, and only what is left as floats. With more weights, fewer
    digits fit into an int32 at a time.
    """
    size = weights.size if isinstance(weights.size, int) else 2**31
    is_invalid, parts = ~jnp.isfinite(weights.sum()), []
    for _ in range(1 + (size > 2**19) + (size > 2**23)):
        exponent = jnp.maximum(jnp.frexp(jnp.abs(weights).sum())[1] - 29, -120)
        unit = jnp.ldexp(jnp.ones((), weights.dtype), exponent)
        digits = jnp.round(weights * jnp.ldexp(jnp.ones_like(unit), -exponent))
        counts = (from_count(x, weights.dtype) for x in sum_fn(digits.astype(jnp.int32)))
        parts.append([Total(high * unit, low * unit) for high, low in counts])
        weights = weights - digits * unit
    remainders = (from_value(propagate_nan(is_invalid, x)) for x in sum_fn(weights))
    return [functools.reduce(add_totals, each) for each in zip(remainders, *parts, strict=True)]


def add_totals(a: Total, b: Total) -> Total:
    """The sum of two totals."""
    high, error = _add_with_error(a.high, b.high)
    return Total(*_add_with_error(high, a.low + b.low + error))


def sum_totals(total: Total, axis: int | tuple[int, ...] | None) -> Total:
    """The sum of a batch of totals."""
    # Adding and removing a bound on the sum rounds each entry to a grid on which sums are exact.
    high = lax.stop_gradient(total.high)
    bound = 2 * jnp.abs(high).sum(axis, keepdims=True)
    shifted, high, bound = _zero_unless_finite(high + bound, high, bound)
    fine = high - (shifted - bound)
    return Total(*_add_with_error((total.high - fine).sum(axis), (total.low + fine).sum(axis)))


def _add_with_error(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The rounded sum and its exact error, by Dekker's identity."""
    total = a + b
    rounded, a, b = _zero_unless_finite(total, a, b)
    # Removing the smaller term first would round, and could overflow.
    ordered = jnp.abs(a) >= jnp.abs(b)
    larger, smaller = jnp.where(ordered, a, b), jnp.where(ordered, b, a)
    return total, lax.stop_gradient(smaller - (rounded - larger))


def _zero_unless_finite(total: jax.Array, *terms: jax.Array) -> list[jax.Array]:
    """A sum and its terms, all zero where the sum is not finite, so that no difference is NaN.

    The selection also hides the sum from XLA, which would turn `(x + c) - c` into `x` for a
    constant `c`, and so lose the rounding error.
    """
    finite = jnp.isfinite(total)
    return [jnp.where(finite, x, 0) for x in (total, *terms)]
