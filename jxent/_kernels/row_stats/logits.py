"""From raw logits to log-probabilities, one element at a time."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jxent._kernels.arithmetic import apply_mask, gather_columns, upcast_to_float32
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.fusion import prevent_fma_contraction


class Normalizer(NamedTuple):
    """The two parts of a row's `logsumexp`, whose sum would lose precision at a large offset."""

    row_max: jax.Array
    """At or near the greatest logit, after the soft cap and before the temperature. It is a
    constant to derivatives, and `-inf` if all classes are removed."""
    log_sum_exp: jax.Array
    """Of `(capped logits - row_max) / temperature`."""


class Logits(NamedTuple):
    """Logits and their options. Each array is a scalar, or broadcasts at the rank of `values`."""

    values: jax.Array
    allowed: jax.Array | None = None
    """Marks the classes that are not removed."""
    soft_cap: jax.Array | None = None
    temperature: jax.Array | None = None

    def mask(self, dtype: Any) -> jax.Array:
        """The values in `dtype`, with `-inf` for the classes that are not allowed."""
        x = upcast_to_float32(self.values).astype(dtype)
        if self.soft_cap is None and self.values.dtype == dtype:
            x = prevent_fma_contraction(x)
        return apply_mask(self.allowed, x, -jnp.inf)

    def gather(self, columns: jax.Array, axis: int) -> Logits:
        """The logits at `columns` of each row."""
        return jax.tree.map(lambda x: gather_columns(x, columns, axis), self)

    def apply_soft_cap(self, x: jax.Array) -> jax.Array:
        """Infinities and NaN pass, so that a removed class and a diverged model stay visible."""
        if (cap := self.soft_cap) is None:
            return x
        # From 20 on the slope of tanh is 0, and must not meet a tangent that overflows.
        unsaturated = jnp.where(jnp.abs(x) >= 20 * cap, 0, x)
        ratio = override_jvp(x * (1 / cap), unsaturated * (1 / cap))
        return jnp.where(jnp.abs(x) < jnp.inf, cap * jnp.tanh(ratio), x)

    def apply_temperature(self, x: jax.Array) -> jax.Array:
        """`x / temperature`. A removed class adds nothing to the derivative by the temperature."""
        if self.temperature is None:
            return x
        finite = override_jvp(apply_mask(jnp.abs(x) < jnp.inf, x), x)
        return override_jvp(x * (1 / self.temperature), finite * (1 / self.temperature))

    def shift(self, x: jax.Array, row_max: jax.Array) -> jax.Array:
        """The argument of the softmax's `exp`, for raw logits `x`."""
        return self.apply_temperature(self.apply_soft_cap(x) - row_max)

    def normalize(self, x: jax.Array, normalizer: Normalizer) -> jax.Array:
        """The log-probabilities of raw logits `x`."""
        return self.shift(x, normalizer.row_max) - normalizer.log_sum_exp

    def compute_log_normalizer(self, normalizer: Normalizer) -> jax.Array:
        """The `logsumexp` of each row, after the soft cap and the temperature."""
        return self.apply_temperature(normalizer.row_max) + normalizer.log_sum_exp
