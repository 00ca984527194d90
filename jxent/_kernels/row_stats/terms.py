"""The term that each class adds to each field of `RowStats`."""

import math
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.approximations import compute_exp
from jxent._kernels.arithmetic import (
    apply_mask,
    combine_masks,
    evaluate_polynomial,
    gather_columns,
    get_column_indices,
    multiply_no_nan,
    upcast_to_float32,
)
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.reductions.api import sum_terms
from jxent._kernels.row_stats.logits import Logits, Normalizer
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats, WeightedSum

UNIFORM_SCALE = 2.0**-24
"""Logits that are masked with `finfo.min` have a finite mean, but their sum would overflow."""


def compute_log_probs(
    fields: Fields, inputs: RowInputs, normalizers: tuple[Normalizer, ...]
) -> list[jax.Array]:
    """Of `P` and any `Q`."""
    pairs = zip(inputs.logits, normalizers, strict=False)
    return [logits.normalize(logits.mask(fields.dtype), normalizer) for logits, normalizer in pairs]


def compute_coefficients(fields: Fields, inputs: RowInputs, log_p: jax.Array) -> dict[str, Any]:
    """The `c` of each `WeightedSum`, by field name. `log_p` may be unnormalised."""
    coefficients = {}
    if fields.smoothing:
        coefficients["uniform"] = (log_p > -jnp.inf).astype(fields.dtype) * UNIFORM_SCALE
    if inputs.dense_labels is not None:
        labels = inputs.dense_labels.astype(fields.dtype)
        coefficients["dense"] = apply_mask(inputs.logits[0].allowed, labels)
    if (weights := inputs.class_weights) is not None:
        coefficients |= {f"weighted_{name}": weights * c for name, c in coefficients.items()}
    return coefficients


def compute_weighted_terms(
    fields: Fields, inputs: RowInputs, log_p: jax.Array
) -> dict[str, WeightedSum]:
    """The terms of each `WeightedSum`, by field name. Their sums need `convert_count`."""
    coefficients = compute_coefficients(fields, inputs, log_p)
    terms = {name: WeightedSum(multiply_no_nan(c, log_p), c) for name, c in coefficients.items()}
    if fields.smoothing:  # The CPU adds up a count in the same pass as a sum.
        is_used = log_p > -jnp.inf
        terms["uniform"] = WeightedSum(apply_mask(is_used, log_p) * UNIFORM_SCALE, is_used)
    return terms


def convert_count(sums: dict[str, Any]) -> dict[str, Any]:
    """The sums of `compute_weighted_terms`, with the count of classes as a mass."""
    if "uniform" not in sums:
        return sums
    total, count = sums["uniform"]
    return sums | {"uniform": WeightedSum(total, count.astype(total.dtype) * UNIFORM_SCALE)}


def rescale_weighted_sum(name: str, part: WeightedSum, shift: jax.Array) -> WeightedSum:
    """The field `name` of some classes, after `shift` is added to each of their `log_p`."""
    is_used = shift != -jnp.inf
    if "uniform" in name:  # A class whose `log_p` overflows counts as removed.
        total = part.log_prob_sum + part.mass * shift
        return WeightedSum(apply_mask(is_used, total), apply_mask(is_used, part.mass))
    total = apply_mask(is_used, part.log_prob_sum) + multiply_no_nan(part.mass, shift)
    return WeightedSum(total, part.mass)


def compute_terms(
    context: LoweringContext, fields: Fields, inputs: RowInputs, log_probs: list[jax.Array]
) -> dict[str, Any]:
    """The terms of all requested fields that are sums over log-probabilities, by field name."""
    terms: dict[str, Any] = compute_weighted_terms(fields, inputs, log_probs[0])
    probs = [compute_exp(context, log_p) for log_p in log_probs]
    sides = list(zip(probs, log_probs, strict=True))
    if fields.entropy:
        terms["entropy"] = probs[0] * apply_mask(probs[0] > 0, 0 - log_probs[0])
    if fields.divergence == "kl":
        terms["divergence"] = compute_kl_term(*sides[0], *sides[1])
    if fields.divergence == "jensen_shannon":
        assert inputs.beta is not None
        mixture = compute_mixture(probs, inputs.beta)
        kl_p, kl_q = (compute_kl_term(*side, *mixture) for side in sides)
        terms["divergence"] = (1 - inputs.beta) * kl_p + inputs.beta * kl_q
        terms["mixture_kls"] = tuple(p * compute_log_ratio(p, x, mixture[1]) for p, x in sides)
    return terms


def sum_fields(
    context: LoweringContext, fields: Fields, inputs: RowInputs, stats: RowStats, *names: str
) -> RowStats:
    """`stats`, with those of the fields `names` that are requested, from one pass each."""
    inputs = inputs._replace(labels=None, present=None, zero_weight=None)

    def compute_all_terms(inputs: RowInputs, normalizers: Any) -> dict[str, Any]:
        return compute_terms(
            context, fields, inputs, compute_log_probs(fields, inputs, normalizers)
        )

    def sum_field(name: str) -> Any:
        term_fn = lambda *operands: compute_all_terms(*operands)[name]  # noqa: E731
        has_exp = name in ("entropy", "divergence", "mixture_kls")
        operands = inputs, stats.normalizers
        return sum_terms(context, name, term_fn, *operands, axis=fields.axis, has_exp=has_exp)

    requested = jax.eval_shape(compute_all_terms, inputs, stats.normalizers)
    sums: dict[str, Any] = {
        name: sum_field(name) for name in names or requested if name in requested
    }
    return stats._replace(**convert_count(sums))


def compute_mixture(probs: list[jax.Array], beta: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Jensen-Shannon's mixture and its logarithm."""
    # This is the least that keeps the logarithm and its first two derivatives finite.
    floor = 8 * float(jnp.finfo(probs[0].dtype).tiny) ** 0.5
    mixture = (1 - beta) * probs[0] + beta * probs[1] + floor
    return mixture, jnp.log(mixture)


def compute_log_ratio(p: jax.Array, log_p: jax.Array, log_q: jax.Array) -> jax.Array:
    """`log(p / q)`, or 0 where `p` is 0."""
    return apply_mask(p != 0, log_p - log_q)


def compute_kl_term(p: jax.Array, log_p: jax.Array, q: jax.Array, log_q: jax.Array) -> jax.Array:
    """`p * log(p / q) - p + q`, whose last two terms cancel over a row.

    They make each class's term at least 0. Without them, the rounding of the two normalizers would
    outweigh the divergence of distributions that nearly agree.
    """
    ratio = compute_log_ratio(p, log_p, log_q)
    # The term is `p * (exp(-ratio) - 1 + ratio)`. Near 0, only its series keeps any digits.
    is_near = (p != 0) & (jnp.abs(ratio) < 7 * float(jnp.finfo(p.dtype).eps) ** (1 / 6))
    series = evaluate_polynomial([(-1) ** n / math.factorial(n) for n in range(7, 1, -1)], ratio)
    direct = p * ratio - p + q
    return override_jvp(jnp.where(is_near, p * ratio * ratio * series, direct), direct)


def gather_label_logits(fields: Fields, inputs: RowInputs) -> jax.Array | None:
    """The field `label_logit`."""
    if inputs.labels is None:
        return None
    logits = inputs.logits[0].gather(inputs.labels, fields.axis)
    return apply_mask(inputs.labels >= 0, logits.mask(fields.dtype))


def get_rank_operands(fields: Fields, inputs: RowInputs) -> tuple[Any, ...]:
    """The arguments of `compute_rank_terms` after `ties`. Integer scores keep their dtype."""
    assert inputs.labels is not None
    scores = Logits(*inputs.logits[0][:2])
    indices = get_column_indices(scores.values, fields.axis), inputs.labels
    label_score = gather_columns(scores.values, inputs.labels, fields.axis)
    return scores, label_score, None if fields.ties == "optimistic" else indices


def compute_rank_terms(
    ties: str | None, scores: Logits, label_score: jax.Array, indices: Any
) -> tuple[Any, Any]:
    """The terms of `rank_counts`. `indices` holds the class of each column, and the label."""
    x, label_score = upcast_to_float32(scores.values), upcast_to_float32(label_score)
    is_ahead = x > label_score
    if ties != "optimistic":
        wins_tie = jnp.less(*indices) if ties == "first" else jnp.not_equal(*indices)
        is_ahead = is_ahead | (x == label_score) & wins_tie
    return combine_masks(scores.allowed, is_ahead), combine_masks(scores.allowed, x != x)


def count_ranks(context: LoweringContext, fields: Fields, inputs: RowInputs) -> Any:
    """The field `rank_counts`, from a pass of its own."""
    if fields.ties is None:
        return None
    term_fn = lambda *operands: compute_rank_terms(fields.ties, *operands)  # noqa: E731
    return sum_terms(context, None, term_fn, *get_rank_operands(fields, inputs), axis=fields.axis)
