"""Log-probabilities and divergences, with the rules for masks and bad labels.

`apply_formula` is that of `row_stats` or of `linear`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from jxent._kernels.arithmetic import apply_mask, cast_tree
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats
from jxent._ops.examples import Examples

KINDS = ("forward", "reverse", "jensen_shannon")


class Options(NamedTuple):
    """One left at its default is `None`, and costs nothing."""

    soft_cap: jax.Array | None = None
    temperature: jax.Array | None = None
    beta: jax.Array | None = None
    teacher_soft_cap: jax.Array | None = None


def attach_options(logits: Logits, options: Options, dtype: Any) -> Logits:
    """The logits with their soft cap and temperature."""
    soft_cap, temperature, *_ = cast_tree(options, dtype)
    return logits._replace(soft_cap=soft_cap, temperature=temperature)


def compute_log_probs(
    apply_formula: Callable[..., Any],
    fields: Fields,
    logits: Logits,
    labels: jax.Array,
    examples: Examples,
    options: Options,
) -> tuple[Any, ...]:
    """The log-probability of each label, any entropy that `fields` asks for, and `logsumexp`."""
    logits = attach_options(logits, options, fields.dtype)
    inputs = RowInputs((logits,), labels, present=examples.present)
    log_prob, rest = apply_formula(fields, inputs, _weigh_log_probs, examples)
    return log_prob, *rest


def _weigh_log_probs(stats: RowStats, inputs: RowInputs, examples: Examples) -> tuple[Any, Any]:
    logits, (normalizer,) = inputs.logits[0], stats.normalizers
    assert inputs.labels is not None
    log_prob = examples.apply_weights(logits.normalize(stats.label_logit, normalizer))
    # A label of -1 is ignored, unless its example is not valid.
    is_used = inputs.labels >= 0
    is_used = is_used if examples.valid is None else is_used | ~examples.valid
    rest = stats.entropy, logits.compute_log_normalizer(normalizer)
    return apply_mask(is_used, log_prob), jax.tree.map(examples.apply_weights, rest)


def order_sides[T](sides: tuple[T, ...], kind: str) -> tuple[T, ...]:
    """The student's and the teacher's, as `P` and `Q` of `RowInputs`."""
    return sides[::-1] if kind == "forward" else sides


def compute_divergence(
    apply_formula: Callable[..., Any],
    fields: Fields,
    student: Logits,
    teacher: jax.Array,
    examples: Examples,
    options: Options,
    kind: str,
) -> tuple[jax.Array, jax.Array]:
    """The weighted divergence, of one of `KINDS`, and each example's weight."""
    student, options = (
        attach_options(student, options, fields.dtype),
        cast_tree(options, fields.dtype),
    )
    sides = student, student._replace(values=teacher, soft_cap=options.teacher_soft_cap)
    inputs = RowInputs(
        order_sides(sides, kind),
        beta=options.beta,
        present=examples.present,
        zero_weight=examples.zero_weight,
    )
    fields = fields._replace(divergence="jensen_shannon" if kind == "jensen_shannon" else "kl")
    return apply_formula(fields, inputs, _weigh_divergence, examples)


def _weigh_divergence(stats: RowStats, _: RowInputs, examples: Examples) -> tuple[Any, Any]:
    examples = examples.mask_invalid_padding(lambda: stats.divergence)
    return examples.apply_weights(stats.divergence), examples.broadcast_weights(stats.divergence)
