"""Combines the `RowStats` of disjoint sets of columns: vocabulary chunks or shards."""

from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.arithmetic import apply_mask
from jxent._kernels.row_stats.logits import Normalizer
from jxent._kernels.row_stats.terms import compute_kl_term, rescale_weighted_sum
from jxent._kernels.row_stats.types import RowStats, WeightedSum


def merge_row_stats(left: RowStats, right: RowStats, temperature: jax.Array | None) -> RowStats:
    """`reduce_row_stats` of two parts. It is associative."""
    parts = jax.tree.map(lambda *pair: jnp.stack(pair), left, right)
    return reduce_row_stats(parts, None if temperature is None else temperature[None], 0)


def reduce_row_stats(parts: RowStats, temperature: jax.Array | None, axis: int) -> RowStats:
    """The statistics of whole rows, from those of the parts along `axis`.

    A label must be -1 in all parts but its own. Rank counts must share their label's score.
    Jensen-Shannon's fields cannot be merged, as its terms depend on whole rows' normalizers.
    """
    normalizers, log_shares = [], []
    for row_max, log_sum_exp in parts.normalizers:
        is_used, total_max = row_max != -jnp.inf, row_max.max(axis, keepdims=True)
        gap = apply_mask(is_used, row_max) - apply_mask(is_used, total_max)
        log_sum = (gap if temperature is None else gap * (1 / temperature)) + log_sum_exp
        total = apply_mask(is_used, jnp.exp(log_sum)).sum(axis, keepdims=True)
        normalizers.append(Normalizer(total_max.squeeze(axis), jnp.log(total).squeeze(axis)))
        log_shares.append(apply_mask(is_used, log_sum - jnp.log(total), -jnp.inf))
    shares = [jnp.exp(x) for x in log_shares]
    terms: dict[str, Any] = {
        name: rescale_weighted_sum(name, part, log_shares[0])
        for name, part in parts._asdict().items()
        if isinstance(part, WeightedSum)
    }
    # Both follow the chain rule: the value between the parts, plus the mean of those within.
    if parts.entropy is not None:
        terms["entropy"] = shares[0] * apply_mask(shares[0] != 0, parts.entropy - log_shares[0])
    if parts.divergence is not None:
        between = compute_kl_term(shares[0], log_shares[0], shares[1], log_shares[1])
        has_both = (shares[0] != 0) & (log_shares[1] != -jnp.inf)
        terms["divergence"] = between + shares[0] * apply_mask(has_both, parts.divergence)
    sums = jax.tree.map(lambda x: x.sum(axis, x.dtype), parts._replace(normalizers=(), **terms))
    return sums._replace(normalizers=tuple(normalizers))
