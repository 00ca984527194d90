"""`RowStats` on the CPU, where `log_softmax` would write out arrays of the logits' size.

One or two passes give each row's normalizer. Each further field is a pass that recomputes the
log-probabilities from it.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.approximations import compute_exp
from jxent._kernels.arithmetic import combine_masks
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.reductions.api import max_terms, sum_terms
from jxent._kernels.row_stats import terms
from jxent._kernels.row_stats.logits import Logits, Normalizer
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats

# With fewer logits or classes than these, a pass costs less than the test for whether it is needed.
MIN_SIZE_FOR_ESTIMATE = 2**16
MIN_CLASS_COUNT_FOR_ESTIMATE = 48
MAX_ESTIMATE_ERROR = 64
"""In nats. Beyond it, rounding `logit - estimate` changes its exponential by over 2e-6."""


def supports(fields: Fields, inputs: RowInputs) -> bool:
    """Whether this implementation takes the inputs."""
    return fields.softmax and isinstance(inputs.logits[0].values.shape[fields.axis], int)


def compute_row_stats(context: LoweringContext, fields: Fields, inputs: RowInputs) -> RowStats:
    """The statistics of local arrays."""
    if _can_estimate_row_max(context, fields, inputs):
        normalizers = (_normalize_by_estimate(context, fields, inputs),)
    else:
        normalizers = tuple(_normalize_by_row_max(context, fields, x) for x in inputs.logits)
    stats = RowStats(
        normalizers,
        terms.gather_label_logits(fields, inputs),
        rank_counts=terms.count_ranks(context, fields, inputs),
    )
    return terms.sum_fields(context, fields, inputs, stats)


def _can_estimate_row_max(context: LoweringContext, fields: Fields, inputs: RowInputs) -> bool:
    values, labels = inputs.logits[0].values, inputs.labels
    return (
        labels is not None
        and labels.shape[fields.axis] > 0
        and not fields.entropy  # That of a nearly certain row needs the exact maximum.
        and values.shape[fields.axis] >= MIN_CLASS_COUNT_FOR_ESTIMATE
        and context.exceeds_size(values.size, MIN_SIZE_FOR_ESTIMATE)
        and context.device_count == context.vmap_size == 1  # A branch would run both its sides.
    )


def _normalize_by_row_max(context: LoweringContext, fields: Fields, logits: Logits) -> Normalizer:
    raw = Logits(logits.values, logits.allowed)
    row_max = max_terms(context, lambda x: x.mask(fields.dtype), raw, axis=fields.axis)
    row_max = logits.apply_soft_cap(row_max)
    return Normalizer(row_max, jnp.log(_sum_exp(context, fields, logits, row_max)))


def _normalize_by_estimate(
    context: LoweringContext, fields: Fields, inputs: RowInputs
) -> Normalizer:
    """One pass in place of two. The label's logit stands in for the greatest, which is seldom far.

    When the loss is small it is the greatest, so its term is the 1 that the sum keeps apart.
    """
    logits, axis = inputs.logits[0], fields.axis
    assert inputs.labels is not None
    label = lax.index_in_dim(inputs.labels, 0, inputs.labels.ndim + axis)
    # The middle column serves where the label's class is removed.
    columns = label, jnp.full_like(label, logits.values.shape[axis] // 2)
    candidates = (logits.gather(column, axis).mask(fields.dtype) for column in columns)
    estimate = logits.apply_soft_cap(jnp.maximum(*candidates))
    total = _sum_exp(context, fields, logits, estimate)
    # `row_max` moves near the true maximum, so that later passes round `logit - row_max` little.
    step = (jnp.frexp(total)[1] - 1).astype(fields.dtype) * math.log(2)
    row_max = estimate + (step if logits.temperature is None else step * logits.temperature)
    total_at_max = total * jnp.exp(logits.apply_temperature(estimate - row_max))
    estimated = Normalizer(row_max, jnp.log(total_at_max))
    has_failed = (estimate == -jnp.inf) | (total > math.exp(MAX_ESTIMATE_ERROR)) | (total < 0.5)
    has_failed = combine_masks(inputs.present, has_failed)
    assert has_failed is not None
    estimated = jax.tree.map(lambda x: jnp.broadcast_to(x, has_failed.shape), estimated)

    def recompute_failed_rows() -> Normalizer:
        # The other rows keep their estimate, so that no bit of a result depends on another row.
        exact = _normalize_by_row_max(context, fields, logits)
        return jax.tree.map(functools.partial(jnp.where, has_failed), exact, estimated)

    return lax.cond(has_failed.any(), recompute_failed_rows, lambda: estimated)


def _sum_exp(
    context: LoweringContext, fields: Fields, logits: Logits, row_max: jax.Array
) -> jax.Array:
    def compute_term(logits: Logits, row_max: jax.Array) -> jax.Array:
        return compute_exp(context, logits.shift(logits.mask(fields.dtype), row_max))

    return sum_terms(context, "exp", compute_term, logits, row_max, axis=fields.axis, has_exp=True)
