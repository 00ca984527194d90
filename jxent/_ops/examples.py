"""Which examples count, and how their values are weighted and averaged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import apply_mask, combine_masks, propagate_nan
from jxent._kernels.autodiff import override_jvp


class Examples(NamedTuple):
    """What is known of each example before its logits are read. `None` means all, or 1."""

    present: jax.Array | None = None
    """Neither masked nor ignored."""
    weights: jax.Array | None = None
    valid: jax.Array | None = None
    """Its label and its mask are in range."""

    @property
    def invalid(self) -> jax.Array | None:
        """Marks the examples that are present but not valid."""
        return None if self.valid is None else combine_masks(self.present, ~self.valid)

    @property
    def zero_weight(self) -> jax.Array | None:
        """Marks the examples of weight 0."""
        return None if self.weights is None else self.weights == 0

    def mask_invalid_padding(self, loss_fn: Callable[[], jax.Array] | None = None) -> Examples:
        """Masks the examples of weight 0 that are not valid or whose `loss_fn()` is not finite.

        The others of weight 0 stay, since their loss is the derivative by their weight.
        """
        if self.weights is None:
            return self
        is_finite = None if loss_fn is None else jnp.isfinite(lax.stop_gradient(loss_fn()))
        is_usable = combine_masks(self.valid, is_finite)
        is_kept = None if is_usable is None else is_usable | (self.weights != 0)
        return self._replace(present=combine_masks(self.present, is_kept))

    def apply_weights(self, values: jax.Array) -> jax.Array:
        """`weights * values`: 0 if not present, else NaN if not valid, in the gradient too."""
        values = apply_mask(self.present, propagate_nan(self.invalid, values))
        return values if self.weights is None else values * self.get_weights(values.dtype)

    def mask_temperature(self, temperature: jax.Array) -> tuple[Examples, jax.Array]:
        """Replaces the temperature of padding, where it may be NaN for being out of range."""
        examples = self.mask_invalid_padding(lambda: temperature)
        return examples, apply_mask(examples.present, temperature, 1)

    def get_weights(self, dtype: Any) -> jax.Array:
        """Each example's term in a mean's denominator. It broadcasts against the examples."""
        weights = jnp.ones((), dtype) if self.weights is None else self.weights.astype(dtype)
        return apply_mask(self.present, weights)

    def broadcast_weights(self, like: jax.Array) -> jax.Array:
        """`get_weights`, with the shape and dtype of `like`."""
        return jnp.broadcast_to(self.get_weights(like.dtype), like.shape)


def compute_mean(total: jax.Array, count: jax.Array) -> jax.Array:
    """`total / count`, and 0 when nothing was counted."""
    is_empty = count == 0
    return jnp.where(is_empty, 0, total / jnp.where(is_empty, 1, count))


def reduce_losses(losses: jax.Array, weights: jax.Array, reduction: str) -> jax.Array:
    """Applies `reduction` to weighted losses, given the weight of each."""
    if reduction == "none":
        return losses
    return losses.sum() if reduction == "sum" else compute_mean(losses.sum(), weights.sum())


def sum_losses(losses: jax.Array, weights: jax.Array, reduction: str) -> jax.Array:
    """`reduce_losses`, for losses that a mean has already divided by the total weight."""
    if reduction != "mean":
        return reduce_losses(losses, weights, reduction)
    # The factor is 1, and has the denominator's derivatives by the weights that count.
    total = weights.sum()
    factor = override_jvp(jnp.ones_like(total), compute_mean(lax.stop_gradient(total), total))
    return losses.sum() * factor
