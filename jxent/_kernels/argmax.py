"""The class that each row predicts."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import apply_mask, get_column_indices, is_float, upcast_to_float32
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.reductions.api import max_terms
from jxent._kernels.reductions.cpu import MAX_FUSED_LENGTH

type Candidate = tuple[jax.Array, jax.Array]
"""A score and its class."""

_NO_CLASS = 2**31 - 1
_MAX_FLOAT32_INTEGER = 2**24


def compute_argmax(logits: jax.Array, allowed: jax.Array | None, axis: int) -> jax.Array:
    """The first class with the greatest score, or -1 if the row holds a NaN or has no class."""
    fn = functools.partial(_compute_argmax, axis=axis)
    return dispatch_at_lowering(fn, lax.stop_gradient(logits), allowed, shared_count=0)


def mask_scores(logits: jax.Array, allowed: jax.Array | None) -> jax.Array:
    """The logits, with the lowest value of their dtype for the classes that are not allowed."""
    scores = upcast_to_float32(logits)
    scores = scores.astype(jnp.int32) if scores.dtype.itemsize < 4 else scores
    return scores if allowed is None else jnp.where(allowed, scores, _get_lowest_score(scores))


def _compute_argmax(
    context: LoweringContext, logits: jax.Array, allowed: jax.Array | None, axis: int
) -> jax.Array:
    length, scores = logits.shape[axis], mask_scores(logits, allowed)
    classes = get_column_indices(logits, axis)
    is_tuned = context.platform == "cpu" and is_float(logits) and isinstance(length, int)
    if is_tuned and MAX_FUSED_LENGTH < length <= _MAX_FLOAT32_INTEGER:
        row_max = max_terms(context, mask_scores, logits, allowed, axis=axis)
        operands = logits, allowed, row_max, classes.astype(jnp.float32)
        key = max_terms(context, _compute_tie_break_key, *operands, axis=axis)
        best = row_max, (-key).astype(jnp.int32)
    elif is_tuned and length <= MAX_FUSED_LENGTH and context.device_count == 1:
        # Column by column, it fuses with its consumer and keeps no temporary.
        columns = (lax.index_in_dim(scores, i, scores.ndim + axis) for i in range(length))
        best = functools.reduce(_select_better, ((x, jnp.int32(i)) for i, x in enumerate(columns)))
    else:
        if not is_float(scores):  # An allowed class may have the lowest score too.
            classes = apply_mask(allowed, classes, _NO_CLASS)
        # `jnp.argmax` would need a second pass to tell whether its result is a NaN.
        candidates = scores, jnp.broadcast_to(classes, scores.shape)
        initial = _get_lowest_score(scores), jnp.int32(_NO_CLASS)
        best = lax.reduce(candidates, initial, _select_better, [scores.ndim + axis])
        best = [jnp.expand_dims(x, axis) for x in best]
    return apply_mask(best[0] > -jnp.inf, best[1], -1) if is_float(scores) else best[1]


def _get_lowest_score(scores: jax.Array) -> jax.Array:
    return jnp.array(-jnp.inf if is_float(scores) else jnp.iinfo(scores.dtype).min, scores.dtype)


def _select_better(left: Candidate, right: Candidate) -> Candidate:
    """The greater score, or the lower class if they tie. A NaN stays in the score."""
    is_left = (left[0] > right[0]) | (left[0] == right[0]) & (left[1] < right[1])
    return lax.max(left[0], right[0]), jnp.where(is_left, left[1], right[1])


def _compute_tie_break_key(
    logits: jax.Array, allowed: jax.Array | None, row_max: jax.Array, classes: jax.Array
) -> jax.Array:
    """Its maximum is minus the first class that has `row_max`, or 1 if the row holds a NaN."""
    scores = mask_scores(logits, allowed)
    key = jnp.where(scores == row_max, -classes, -_MAX_FLOAT32_INTEGER)
    return jnp.where(scores != scores, 1, key)
