"""The definition of `RowStats`, on `jax.nn.log_softmax`. It supports every input."""

import jax
import jax.numpy as jnp

from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.row_stats import terms
from jxent._kernels.row_stats.logits import Normalizer
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats


def compute_row_stats(context: LoweringContext, fields: Fields, inputs: RowInputs) -> RowStats:
    """The statistics of local arrays."""
    axis, normalizers, log_probs, sums = fields.axis, [], [], {}
    for logits in inputs.logits if fields.softmax else ():
        capped = logits.apply_soft_cap(logits.mask(fields.dtype))
        row_max = capped.max(axis, keepdims=True)
        shifted = logits.apply_temperature(capped - row_max)
        normalizers.append(Normalizer(row_max, jnp.log(jnp.exp(shifted).sum(axis, keepdims=True))))
        # Given `capped`, `log_softmax` repeats the steps above, and XLA computes them once.
        log_probs.append(
            jax.nn.log_softmax(capped if logits.temperature is None else shifted, axis)
        )
    if fields.softmax:
        all_terms = terms.compute_terms(LoweringContext(), fields, inputs, log_probs)
        sums = terms.convert_count(jax.tree.map(lambda x: x.sum(axis, keepdims=True), all_terms))
    label_logit = terms.gather_label_logits(fields, inputs)
    rank_counts = terms.count_ranks(context, fields, inputs)
    return RowStats(tuple(normalizers), label_logit, rank_counts=rank_counts, **sums)
