"""Softmax cross-entropy with all its options, for dense and integer labels.

    t    = (1 - label_smoothing) * y + label_smoothing * sum(y) / K
    loss = -sum(class_weights * t * log_softmax(z)) + z_loss * logsumexp(z) ** 2

The loss is linear in `t`, so each of its two parts is summed alone, and `t` is never formed.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import (
    apply_mask,
    cast_tree,
    gather_columns,
    is_float,
    multiply_no_nan,
)
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats
from jxent._ops import accuracy, focal
from jxent._ops.examples import Examples


class Options(NamedTuple):
    """The options of the loss. One left at its default is `None`, and costs nothing."""

    label_smoothing: jax.Array | None = None
    class_weights: jax.Array | None = None
    """Has the logits' rank."""
    z_loss: jax.Array | None = None
    soft_cap: jax.Array | None = None
    temperature: jax.Array | None = None
    gamma: jax.Array | None = None
    """The focal loss's exponent."""


class Scores(NamedTuple):
    """For each example, in the order of the fields of `Metrics`. All are 0 if it does not count."""

    loss: jax.Array
    cross_entropy: Any
    """The loss without smoothing, class weights and z-loss."""
    weight: jax.Array
    invalid: jax.Array | None
    hits: dict[int, jax.Array]


def compute_scores(
    apply_formula: Callable[..., Any],
    fields: Fields,
    logits: Logits,
    labels: jax.Array,
    examples: Examples,
    options: Options,
    ks: tuple[int, ...] | None = None,
    class_count: Any = None,
) -> Scores:
    """The weighted losses. With `ks`, also the other scores; hits need `fields.ties`.

    `apply_formula` is that of `row_stats` or of `linear`. `labels` are floats if they are dense.
    """
    options, is_dense = cast_tree(options, fields.dtype), is_float(labels)
    fields = fields._replace(smoothing=options.label_smoothing is not None)
    inputs = RowInputs(
        (logits._replace(soft_cap=options.soft_cap, temperature=options.temperature),),
        labels=None if is_dense else labels,
        dense_labels=labels if is_dense else None,
        class_weights=options.class_weights if is_dense or fields.smoothing else None,
        present=examples.present,
        zero_weight=examples.zero_weight,
    )
    # From here on, `class_weights` holds the weight of each integer label.
    label_weight = None if is_dense else gather_columns(options.class_weights, labels, fields.axis)
    options = options._replace(class_weights=label_weight, soft_cap=None, temperature=None)
    formula = functools.partial(_compute_weighted_scores, ks, class_count)
    loss, rest = apply_formula(fields, inputs, formula, (examples, options))
    return Scores(loss, *rest)


def _compute_weighted_scores(
    ks: tuple[int, ...] | None, class_count: Any, stats: RowStats, inputs: RowInputs, extras: Any
) -> tuple[jax.Array, Any]:
    examples, options = extras
    logits = inputs.logits[0]
    examples = examples.mask_invalid_padding(lambda: _compute_losses(stats, logits, options)[0])
    # With a cotangent of 0, a statistic that is not finite would still make the gradient NaN.
    is_counted = None if examples.weights is None else examples.present
    counted_stats = jax.tree.map(functools.partial(apply_mask, is_counted), stats)
    loss, cross_entropy = _compute_losses(counted_stats, logits, options)
    weighted_loss, weight = examples.apply_weights(loss), examples.broadcast_weights(loss)
    if ks is None:
        return weighted_loss, (None, weight, None, {})
    # Smoothing or a class weight of 0 can leave the loss finite where the cross-entropy is not.
    plain = examples.mask_invalid_padding(lambda: cross_entropy).apply_weights(cross_entropy)
    invalid = jax.tree.map(lambda x: jnp.broadcast_to(x, loss.shape), examples.invalid)
    hits = {}
    if stats.rank_counts is not None:
        ranks = accuracy.convert_to_ranks(lax.stop_gradient(stats), examples, class_count)
        is_hit = functools.partial(accuracy.is_in_top_k, ranks, class_count=class_count)
        hits = {k: examples.apply_weights(is_hit(k).astype(loss.dtype)) for k in ks}
    return weighted_loss, (plain, weight, cast_tree(invalid, loss.dtype), hits)


def _compute_losses(stats: RowStats, logits: Logits, options: Options) -> tuple[Any, Any]:
    """The loss and the plain cross-entropy, before masks and example weights."""
    (normalizer,), label_weight = stats.normalizers, options.class_weights
    if stats.dense is None:
        cross_entropy, mass = 0 - logits.normalize(stats.label_logit, normalizer), 1
        loss = (
            cross_entropy if label_weight is None else multiply_no_nan(label_weight, cross_entropy)
        )
    else:
        cross_entropy, mass = 0 - stats.dense.log_prob_sum, stats.dense.mass
        loss = 0 - (stats.weighted_dense or stats.dense).log_prob_sum
    if options.gamma is not None:
        loss = loss * focal.compute_softmax_factor(cross_entropy, options.gamma)
    if (smoothing := options.label_smoothing) is not None and stats.uniform is not None:
        scaled_count = lax.stop_gradient(stats.uniform.mass)
        total = (stats.weighted_uniform or stats.uniform).log_prob_sum
        mean = total / jnp.where(scaled_count == 0, 1, scaled_count)
        loss = multiply_no_nan(1 - smoothing, loss) - multiply_no_nan(smoothing * mass, mean)
    if options.z_loss is not None:
        penalty = jnp.square(logits.compute_log_normalizer(normalizer))
        loss = loss + multiply_no_nan(options.z_loss, penalty)
    return loss, cross_entropy
