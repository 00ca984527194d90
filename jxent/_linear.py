"""The fused output layer: from hidden states to the loss, without holding all the logits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jxent._accuracy import Ties
from jxent._evaluate import sum_scores
from jxent._inputs import ArrayLike, linear, static
from jxent._inputs.linear import Model, Operands
from jxent._inputs.options import of_softmax
from jxent._inputs.targets import Layout, Targets, integer, teacher
from jxent._kernels.linear.api import apply_formula, compute_linear_stats
from jxent._kernels.linear.problem import Call
from jxent._kernels.row_stats.types import Fields, RowInputs
from jxent._losses import REDUCTIONS, Reduction
from jxent._metrics import Metrics
from jxent._ops import accuracy
from jxent._ops.cross_entropy import Options, Scores, compute_scores
from jxent._ops.examples import sum_losses
from jxent._sorting import TopK


def linear_softmax_cross_entropy(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    transposed: bool = False,
) -> jax.Array:
    """`softmax_cross_entropy_with_integer_labels` of `hidden @ kernel + bias`, chunk by chunk.

    Matmuls take their operands in your precision, accumulate in float32 (float64 stays float64)
    and follow `jax.default_matmul_precision`. Gradients are exact. With `"sum"` or `"mean"` they
    mostly take the unfused step's three matmuls, and with `"none"` one more. The gradient of a
    large bfloat16 kernel may be added up in bfloat16, from at most four chunks.

    Args:
        hidden: Of shape `(..., H)`.
        kernel: Of shape `(H, V)`, as Flax and Haiku store it.
        labels: Integers in `[0, V)`, of shape `(...)`.
        bias: Of shape `(V,)`. `-inf` removes a class, such as vocabulary padding.
        where: Marks the examples that count. Most of the others' work is skipped, where each
            device's tokens are known.
        ignore_index: Examples with this label do not count, as with `where`.
        label_smoothing: The share of the label mass that is spread evenly.
        class_weights: One factor per class, of shape `(V,)`.
        z_loss: The weight of the penalty on the log-normaliser.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.
        temperature: Divides the logits, after the cap. A scalar, or one for each example.
        weights: One factor per example. For a mean, none may be negative.
        reduction: `"none"`, `"sum"` or `"mean"`.
        transposed: The kernel has shape `(V, H)`, as a tied embedding or a PyTorch weight has.

    Returns:
        The loss, with the labels' shape unless reduced, in float32 or float64.

    Examples:
        >>> kernel = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]]
        >>> losses = jxent.linear_softmax_cross_entropy(jnp.eye(2), kernel, [2, 0])
        >>> print(*(f"{loss:.4f}" for loss in losses))
        0.3266 0.4644
    """
    static.choice("reduction", reduction, REDUCTIONS)
    model = linear.model(hidden, kernel, bias, transposed)
    given = _targets(model, labels, where, weights, ignore_index, reduction == "mean")
    options = of_softmax(label_smoothing, class_weights, z_loss, soft_cap, temperature)
    return _loss(model, options, *given, reduction)


def linear_evaluate(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    k: int | Sequence[int] = (1,),
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
    transposed: bool = False,
) -> Metrics:
    """`evaluate` of `hidden @ kernel + bias`, chunk by chunk.

    `k` and `ties` are as in `evaluate`, and the other arguments as in
    `linear_softmax_cross_entropy`. The gradient of `.loss` or `.total_loss` costs the same as that
    function's mean, so one call serves a training step and its metrics.

    Examples:
        >>> kernel = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]]
        >>> metrics = jxent.linear_evaluate(jnp.eye(2), kernel, [2, 1], k=(1, 2))
        >>> print(f"{metrics.perplexity:.3f}", metrics.accuracy[1], metrics.accuracy[2])
        2.448 0.5 1.0
    """
    static.choice("ties", ties, accuracy.TIES)
    model = linear.model(hidden, kernel, bias, transposed)
    given = _targets(model, labels, where, weights, ignore_index, True)
    options = of_softmax(label_smoothing, class_weights, z_loss, soft_cap, temperature)
    return _evaluate(model, options, *given, static.ks(k), ties)


def linear_top_k(
    hidden: ArrayLike,
    kernel: ArrayLike,
    k: int,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    transposed: bool = False,
) -> TopK:
    """`top_k` of `hidden @ kernel + bias`, chunk by chunk. The values are differentiable.

    Args:
        hidden: Of shape `(..., H)`.
        kernel: Of shape `(H, V)`.
        k: A static int, at most `V`.
        bias: Of shape `(V,)`.
        where: Marks the examples that count. The others' values and indices are 0.
        transposed: The kernel has shape `(V, H)`.

    Returns:
        The best logits, in float32 or float64, and their int32 indices, both `(..., k)`.

    Examples:
        >>> kernel = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]]
        >>> jxent.linear_top_k(jnp.eye(2), kernel, 2).indices.tolist()
        [[2, 0], [0, 1]]
    """
    model = linear.model(hidden, kernel, bias, transposed)
    targets = teacher(model.logits, None, -1, linear.example_mask(where, model.logits), None, False)
    return _top_k(model, *targets, static.k_within(k, model.logits[-1]))


def _targets(
    model: Model, labels: Any, where: Any, weights: Any, ignore_index: Any, averaged: bool
) -> tuple[Targets, Layout]:
    where = linear.example_mask(where, model.logits)
    return integer(model.logits, labels, -1, where, weights, ignore_index, averaged=averaged)


def _compute_scores(
    model: Model,
    options: Options,
    targets: Targets,
    layout: Layout,
    reduction: str,
    ks: tuple[int, ...] | None = None,
    ties: str | None = None,
) -> Scores:
    class_count = model.logits[-1]

    def run(call: Call, fields: Fields, operands: Operands) -> Scores:
        heads, (logits,), labels, examples, options, scale = operands
        kernel_fn = functools.partial(apply_formula, call, heads, scale)
        fields = fields._replace(ties=ties if ks else None)
        return compute_scores(kernel_fn, fields, logits, labels, examples, options, ks, class_count)

    count = accuracy.count_candidates(ks, class_count) if ks else None
    return linear.run_on_shards(
        run, [model], targets, layout, options, reduction=reduction, candidate_count=count
    )


@functools.partial(jax.jit, static_argnums=(3, 4))
def _loss(
    model: Model, options: Options, targets: Targets, layout: Layout, reduction: str
) -> jax.Array:
    scores = _compute_scores(model, options, targets, layout, reduction)
    return sum_losses(scores.loss[..., 0], scores.weight, reduction)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _evaluate(
    model: Model, options: Options, targets: Targets, layout: Layout, ks: tuple[int, ...], ties: str
) -> Metrics:
    return sum_scores(_compute_scores(model, options, targets, layout, "sum", ks, ties))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _top_k(model: Model, targets: Targets, layout: Layout, k: int) -> TopK:
    def run(call: Call, fields: Fields, operands: Operands) -> TopK:
        rows = RowInputs(operands.logits, present=operands.examples.present)
        fields = fields._replace(softmax=False)
        stats, indices = compute_linear_stats(call, operands.heads, fields, rows)
        return TopK(operands.examples.apply_weights(stats.label_logit), indices)

    return linear.run_on_shards(run, [model], targets, layout, candidate_count=k)
