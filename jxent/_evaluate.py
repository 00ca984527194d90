"""Loss and accuracy together, as sums."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jxent._accuracy import Ties, scores_for
from jxent._inputs import ArrayLike, arrays, static
from jxent._inputs.layout import over_rows
from jxent._inputs.options import of_softmax
from jxent._inputs.targets import Layout, Targets, ranked
from jxent._kernels.arithmetic import get_compute_dtype, is_float
from jxent._kernels.row_stats.api import apply_formula
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields
from jxent._metrics import Metrics
from jxent._ops import accuracy, total
from jxent._ops.cross_entropy import Options, Scores, compute_scores
from jxent._ops.examples import Examples


def evaluate(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    k: int | Sequence[int] = (1,),
    ties: Ties = "first",
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
) -> Metrics:
    """The loss, perplexity and top-k accuracies of a batch, as `Metrics` that add up.

    The options after `ties` are those of `softmax_cross_entropy_with_integer_labels`.

    Args:
        logits: Unnormalised log-probabilities.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`. Or dense ones, as
            `top_k_accuracy` takes them, for which the loss is `softmax_cross_entropy`.
        k: An int or a sequence of ints, all served by one pass.
        ties: As in `label_rank`. Ranks are taken before `soft_cap` and `temperature`.
        axis: The class axis.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label do not count.
        label_smoothing: The share of the label mass that is spread evenly.
        class_weights: One factor per class. It affects only the loss.
        z_loss: The weight of the penalty on the log-normaliser.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.
        temperature: Divides the logits, after the cap. A scalar, or one for each example.
        weights: One factor per example, for every member. None may be negative.

    Examples:
        >>> metrics = jxent.evaluate([[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]], [2, 1], k=(1, 2))
        >>> print(f"{metrics.loss:.4f}", metrics.accuracy[1], metrics.accuracy[2])
        0.8955 0.5 1.0
    """
    logits = arrays.array("logits", logits)
    targets, layout = ranked(logits.shape, labels, axis, ties, where, weights, ignore_index)
    options = of_softmax(label_smoothing, class_weights, z_loss, soft_cap, temperature)
    ks = static.ks(k)
    exact = scores_for(logits, targets, layout, ks)
    metrics = _evaluate(arrays.floats("logits", logits), targets, options, layout, ks, ties)
    if exact is logits:
        return metrics
    return metrics._replace(hit_sums=_hit_sums(exact, targets, Options(), layout, ks, ties))


def sum_scores(scores: Scores) -> Metrics:
    """The metrics of scored examples."""
    return Metrics(*jax.tree.map(lambda x: total.from_value(x.sum()), tuple(scores)))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _evaluate(
    logits: jax.Array,
    targets: Targets,
    options: Options,
    layout: Layout,
    ks: tuple[int, ...],
    ties: str,
) -> Metrics:
    def run(
        logits: Logits, labels: jax.Array, examples: Examples, options: Options, axis: int
    ) -> Scores:
        is_dense, dtype = is_float(labels), get_compute_dtype(logits.values, labels)
        if is_dense:
            examples = accuracy.validate_dense_labels(logits.allowed, labels, examples, axis)
        fields = Fields(dtype, axis, ties=ties if ks and not is_dense else None)
        operands = logits, labels, examples, options, ks, logits.values.shape[axis]
        scores = compute_scores(apply_formula, fields, *operands)
        if not is_dense or not ks:
            return scores
        hits = accuracy.compute_dense_hits(logits, labels, ks, axis)
        examples = examples.mask_invalid_padding()
        return scores._replace(hits={k: examples.apply_weights(hits[k].astype(dtype)) for k in ks})

    return sum_scores(over_rows(run, logits, targets, options, layout))


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _hit_sums(*arguments: Any) -> dict[int, total.Total]:
    return _evaluate(*arguments).hit_sums
