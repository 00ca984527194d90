"""Sigmoid cross-entropy, and its focal form.

t    = (1 - label_smoothing) * y + label_smoothing / 2
loss = -pos_weight * t * log_sigmoid(x) - (1 - t) * log_sigmoid(-x)
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.approximations import compute_log_sigmoid
from jxent._kernels.arithmetic import (
    apply_mask,
    broadcast_to_common_rank,
    cast_tree,
    combine_masks,
    get_broadcast_shape,
    get_compute_dtype,
    multiply_no_nan,
    select_nan,
)
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.reductions.api import map_terms, sum_terms
from jxent._ops import focal
from jxent._ops.examples import Examples

LABEL_ROUNDING = 2.0**-7
"""How far a label may stray from [0, 1]. Mixup in bfloat16 can give `1 + 2**-7`."""


class Options(NamedTuple):
    """One left at its default is `None`, and costs nothing."""

    pos_weight: jax.Array | None = None
    label_smoothing: jax.Array | None = None
    alpha: jax.Array | None = None
    gamma: jax.Array | None = None
    """With `alpha`, it belongs to the focal loss, which has neither of the first two."""


class Elements(NamedTuple):
    """Scalars, and arrays of the logits' rank that broadcast against them."""

    logits: jax.Array
    labels: jax.Array
    options: Options
    examples: Examples
    ignore_index: jax.Array | None


def compute_losses(elements: Elements) -> jax.Array:
    """The weighted loss of each element."""
    dtype = get_compute_dtype(elements.logits, elements.labels)

    def run(context: LoweringContext, elements: Elements) -> jax.Array:
        loss_fn = functools.partial(_compute_weighted_losses, context, dtype)
        return map_terms(context, _get_pass_name(elements), loss_fn, elements)

    return dispatch_at_lowering(run, broadcast_to_common_rank(elements), shared_count=0)


def compute_row_totals(elements: Elements) -> tuple[jax.Array, jax.Array]:
    """The weighted loss and the weight, summed along the last axis, which is kept."""
    dtype = get_compute_dtype(elements.logits, elements.labels)

    def run(context: LoweringContext, elements: Elements) -> tuple[jax.Array, jax.Array]:
        loss_fn = functools.partial(_compute_weighted_losses, context, dtype)
        sum_fn = functools.partial(sum_terms, context, _get_pass_name(elements), axis=-1)
        present, weights, *_ = elements.examples
        if weights is None and (present is not None or elements.ignore_index is not None):
            loss, count = sum_fn(lambda x: (loss_fn(x), find_present(x)), elements, has_exp=True)
            return loss, count.astype(dtype)
        loss = sum_fn(loss_fn, elements, has_exp=True)
        is_by_row = get_broadcast_shape(elements.examples)[-1:] in ((), (1,))
        if is_by_row and elements.ignore_index is None and not context.is_derivative:
            length = jnp.asarray(elements.logits.shape[-1]).astype(dtype)
            return loss, elements.examples.broadcast_weights(loss) * length
        return loss, sum_fn(lambda x: _find_counted(dtype, x).get_weights(dtype), elements)

    return dispatch_at_lowering(run, broadcast_to_common_rank(elements), shared_count=0)


def find_present(elements: Elements) -> jax.Array | None:
    """Marks the elements that are neither masked nor ignored."""
    present, ignore_index = elements.examples.present, elements.ignore_index
    if ignore_index is None:
        return present
    return combine_masks(present, elements.labels.astype(float) != ignore_index.astype(float))


def _get_pass_name(elements: Elements) -> str | None:
    """A GPU computes the plain loss in its gradient's kernel, but would write out the focal one."""
    return None if elements.options.gamma is None else "focal"


def _compute_weighted_losses(context: LoweringContext, dtype: Any, elements: Elements) -> jax.Array:
    examples = _find_counted(dtype, elements)
    x, positive, negative = _compute_coefficients(dtype, elements, examples.present)
    # `log_sigmoid(-|x|)` is `log_sigmoid(|x|) - |x|`, so one call serves both terms. Each side of
    # this test is an analytic formula for the whole loss, so derivatives of every order are right
    # at 0, where `abs` and `maximum` would each pick their own side.
    is_positive = x > 0
    magnitude, opposed = jnp.where(is_positive, x, -x), jnp.where(is_positive, negative, positive)
    linear_part = multiply_no_nan(opposed, magnitude)
    *_, alpha, gamma = cast_tree(elements.options, dtype)
    magnitude = magnitude if gamma is None else focal.clip_nats(magnitude)
    log_sigmoid = compute_log_sigmoid(context, magnitude)
    loss = linear_part - (positive + negative) * log_sigmoid
    if gamma is not None:
        loss = loss * focal.compute_sigmoid_factor(context, magnitude, log_sigmoid, opposed, gamma)
    if alpha is not None:
        loss = multiply_no_nan(alpha * positive + (1 - alpha) * negative, loss)
    return examples.apply_weights(loss)


def _compute_coefficients(dtype: Any, elements: Elements, present: Any) -> tuple[jax.Array, ...]:
    """The logit, and the coefficients of `-log_sigmoid(x)` and of `-log_sigmoid(-x)`."""
    x, y, (pos_weight, smoothing, *_) = cast_tree(elements[:3], dtype)
    y = apply_mask(present, y)
    clipped = jnp.where(y < 0, 0, jnp.where(y > 1, 1, y))
    y = override_jvp(select_nan(~_is_label_valid(y), clipped), y)
    positive, negative = y, 1 - y
    if smoothing is not None:
        positive, negative = ((1 - smoothing) * t + smoothing / 2 for t in (positive, negative))
    positive = positive if pos_weight is None else pos_weight * positive
    return apply_mask(present, x), positive, negative


def _find_counted(dtype: Any, elements: Elements) -> Examples:
    examples = elements.examples._replace(present=find_present(elements))

    def compute_loss_bound() -> jax.Array:
        """It costs no `exp`. Where only it is not finite, the logit is infinite or nearly so."""
        x, y, (pos_weight, *_) = cast_tree(lax.stop_gradient(elements[:3]), dtype)
        return apply_mask(_is_label_valid(y), x if pos_weight is None else pos_weight * x, jnp.inf)

    return examples.mask_invalid_padding(compute_loss_bound)


def _is_label_valid(y: jax.Array) -> jax.Array:
    return jnp.abs(y - 0.5) <= 0.5 + LABEL_ROUNDING
