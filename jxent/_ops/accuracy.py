"""The rank of an integer label, and the top-k hits of integer and dense labels."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.argmax import mask_scores
from jxent._kernels.arithmetic import (
    apply_mask,
    combine_masks,
    gather_columns,
    get_column_indices,
    get_compute_dtype,
    upcast_to_float32,
)
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.reductions.api import sum_terms
from jxent._kernels.row_stats.api import compute_row_stats
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats
from jxent._kernels.selection import api as selection
from jxent._ops.examples import Examples
from jxent._ops.sigmoid import LABEL_ROUNDING

TIES = ("first", "optimistic", "pessimistic")
_MAX_K = 2**31 - 1


def count_candidates(ks: tuple[int, ...], class_count: Any) -> int:
    """From how many of the best scores every hit can be told, whatever the rule for ties."""
    is_symbolic = jax.export.is_symbolic_dim(class_count)
    return max((k + 1 for k in ks if is_symbolic or k < class_count), default=1)


def compute_ranks(
    logits: Logits, labels: jax.Array, examples: Examples, ties: str, axis: int
) -> jax.Array:
    """The rank of each label, from one pass that counts the scores before it."""
    fields = Fields(get_compute_dtype(logits.values), axis, softmax=False, ties=ties)
    stats = compute_row_stats(fields, RowInputs((lax.stop_gradient(logits),), labels))
    return convert_to_ranks(stats, examples, logits.values.shape[axis])


def convert_to_ranks(stats: RowStats, examples: Examples, class_count: Any) -> jax.Array:
    """The label's rank, or `class_count` where it cannot be a hit."""
    assert stats.rank_counts is not None
    ahead_count, nan_count = stats.rank_counts
    can_hit = (nan_count == 0) & (stats.label_logit > -jnp.inf)
    can_hit = combine_masks(combine_masks(examples.present, examples.valid), can_hit)
    return apply_mask(can_hit, ahead_count, class_count)


def is_in_top_k(ranks: jax.Array, k: int, class_count: Any) -> jax.Array:
    """A rank of `class_count`, which may be symbolic, is a miss at any `k`."""
    return (ranks < min(k, _MAX_K)) & (ranks < jnp.asarray(class_count).astype(ranks.dtype))


def validate_dense_labels(
    allowed: jax.Array | None, labels: jax.Array, examples: Examples, axis: int
) -> Examples:
    """Marks as invalid the examples with a negative or non-finite label on an allowed class."""

    def mark_invalid(allowed: jax.Array | None, labels: jax.Array) -> Any:
        y = upcast_to_float32(labels)
        return [combine_masks(allowed, x) for x in (y < -LABEL_ROUNDING, ~(y < jnp.inf))]

    def count_invalid(context: LoweringContext, *operands: Any) -> jax.Array:
        return jnp.add(*sum_terms(context, None, mark_invalid, *operands, axis=axis))

    count = dispatch_at_lowering(count_invalid, allowed, lax.stop_gradient(labels), shared_count=0)
    return examples._replace(valid=combine_masks(examples.valid, count == 0))


def compute_dense_hits(
    logits: Logits, labels: jax.Array, ks: tuple[int, ...], axis: int
) -> dict[int, jax.Array]:
    """The label mass on each row's `k` best classes, at most 1."""
    (scores, allowed, *_), labels = lax.stop_gradient((logits, labels))
    if allowed is not None:  # An unsigned score of 0 would tie with the removed classes.
        scores = mask_scores(scores.astype(float) if scores.dtype.kind == "u" else scores, allowed)
    scores = jnp.moveaxis(scores, axis, -1)
    best = selection.top_k(scores, min(max(ks, default=0), scores.shape[-1]), True)
    scores, classes = jnp.moveaxis(best[0].astype(float), -1, axis), jnp.moveaxis(best[1], -1, axis)
    # A removed class is never a hit, and nor is any class of a row that holds a NaN.
    can_hit = (scores > -jnp.inf) & (scores == scores).all(axis, keepdims=True)
    can_hit = combine_masks(can_hit, gather_columns(allowed, classes, axis))
    mass = apply_mask(can_hit, upcast_to_float32(gather_columns(labels, classes, axis)))
    ranks = get_column_indices(mass, axis)
    totals = {k: apply_mask(ranks < min(k, _MAX_K), mass).sum(axis, keepdims=True) for k in ks}
    return {k: jnp.clip(total, 0, 1) for k, total in totals.items()}
