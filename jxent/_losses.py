"""The three cross-entropy losses."""

import functools
from typing import Any, Literal, cast

import jax

from jxent._inputs import ArrayLike, arrays, mesh, options, static, targets
from jxent._inputs.layout import as_elements, over_rows
from jxent._kernels.arithmetic import get_compute_dtype
from jxent._kernels.row_stats.api import apply_formula
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields
from jxent._ops import examples, sigmoid
from jxent._ops.cross_entropy import Options, compute_scores

Reduction = Literal["none", "sum", "mean"]
REDUCTIONS = ("none", "sum", "mean")


def softmax_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] | None = -1,
    where: ArrayLike | None = None,
    *,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """Softmax cross-entropy against dense labels, such as one-hot vectors or probabilities.

    For one example with logits `x`, labels `y` and `K` classes that are not removed:

    ```text
    z    = (soft_cap * tanh(x / soft_cap) if soft_cap is given, else x) / temperature
    t    = (1 - label_smoothing) * y + label_smoothing * sum(y) / K
    loss = -sum(class_weights * t * log_softmax(z)) + z_loss * logsumexp(z) ** 2
    ```

    A term whose coefficient is 0 is 0. An example that does not count (masked, or of weight 0)
    gives loss 0 and gradient 0, whatever it holds. In one that counts, NaN, `+inf` or a row that is
    all `-inf` gives NaN.

    Args:
        logits: Unnormalised log-probabilities. `-inf` removes a class.
        labels: Of the logits' shape. They need not sum to 1, and may be signed.
        axis: The class axis. A tuple is flattened in its order, and `None` means all axes.
        where: A bool or integer mask whose size-1 axes broadcast. With the logits' rank it marks
            the allowed classes; with the loss's rank, the examples that count.
        label_smoothing: The share of the label mass that is spread evenly, in [0, 1].
        class_weights: One factor per class, of shape `(C,)`. Not part of a mean's denominator.
        z_loss: The weight of the penalty on the log-normaliser.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.
        temperature: Divides the logits, after the cap. A scalar, or one for each example.
        weights: One factor per example: a scalar, or an array of the loss's rank. For a mean,
            none may be negative.
        reduction: `"none"` gives `weights * loss`, `"sum"` its sum, and `"mean"` that sum over the
            total weight of the examples that count (0 if none does).

    Returns:
        The loss, with the logits' shape less `axis` unless reduced. It is float32, or float64 if
        the logits or labels are.

    Examples:
        >>> loss = jxent.softmax_cross_entropy([2.0, -1.0, 3.0], [0.0, 0.0, 1.0])
        >>> print(f"{loss:.4f}")
        0.3266
    """
    static.choice("reduction", reduction, REDUCTIONS)
    labels = arrays.factors("labels", labels)
    logits = arrays.dense_logits(logits, labels)
    given, layout = targets.dense(
        logits.shape, labels, axis, where, weights, averaged=reduction == "mean"
    )
    chosen = options.of_softmax(label_smoothing, class_weights, z_loss, soft_cap, temperature)
    return softmax_loss(logits, given, chosen, layout, reduction)


def softmax_cross_entropy_with_integer_labels(
    logits: ArrayLike,
    labels: ArrayLike,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    *,
    ignore_index: int | None = None,
    label_smoothing: ArrayLike = 0.0,
    class_weights: ArrayLike | None = None,
    z_loss: ArrayLike = 0.0,
    soft_cap: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """Softmax cross-entropy against class indices.

    It equals `softmax_cross_entropy` on one-hot labels, which describes the shared options. A
    label on a removed class gives `+inf`.

    Args:
        logits: Unnormalised log-probabilities. `-inf` removes a class.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`.
        axis: The class axis. A tuple is flattened in its order.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label do not count.
        label_smoothing: The share of the label mass that is spread evenly, in [0, 1].
        class_weights: One factor per class, of shape `(C,)`.
        z_loss: The weight of the penalty on the log-normaliser.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.
        temperature: Divides the logits, after the cap. A scalar, or one for each example.
        weights: One factor per example.
        reduction: `"none"`, `"sum"` or `"mean"`.

    Returns:
        The loss, with the labels' shape unless reduced, in float32 or float64.

    Raises:
        ValueError: A label that counts is out of range, and the labels, example mask and weights
            are lists or NumPy arrays. With JAX arrays, the loss and its gradient are NaN.

    Examples:
        >>> logits = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5], [0.0, 0.0, 0.0]]
        >>> loss = jxent.softmax_cross_entropy_with_integer_labels(
        ...     logits, [2, 0, -100], ignore_index=-100, reduction="mean"
        ... )
        >>> print(f"{loss:.4f}")
        0.3955
    """
    chosen = options.of_softmax(label_smoothing, class_weights, z_loss, soft_cap, temperature)
    return integer_loss(logits, labels, chosen, axis, where, ignore_index, weights, reduction)


def sigmoid_binary_cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    pos_weight: ArrayLike | None = None,
    label_smoothing: ArrayLike = 0.0,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """Binary cross-entropy of each logit, for binary and multi-label problems.

    ```text
    t    = (1 - label_smoothing) * y + label_smoothing / 2
    loss = -pos_weight * t * log_sigmoid(x) - (1 - t) * log_sigmoid(-x)
    ```

    The loss and its gradient keep their relative precision in both tails, and take their limits
    at `±inf`.

    Args:
        logits: Log-odds, of any shape.
        labels: Probabilities, integers or bools in [0, 1], of the logits' shape, or a scalar.
        pos_weight: Scales the positive term. A scalar, or it broadcasts along the trailing axes.
        label_smoothing: Moves the labels towards 1/2, in [0, 1].
        where: A bool or integer mask of the elements that count, with the logits' rank. Size-1
            axes broadcast, so a mask of rows has shape `(B, 1)`.
        ignore_index: Elements with this label do not count.
        weights: One factor per element: a scalar, or an array of the logits' rank. For a mean,
            none may be negative.
        reduction: `"none"`, `"sum"`, or `"mean"` over the weight of the elements that count.

    Returns:
        The loss, with the logits' shape unless reduced, in float32 or float64.

    Raises:
        ValueError: A label that counts is outside [0, 1], and the labels, mask and weights are
            lists or NumPy arrays. With JAX arrays, the loss and its gradient are NaN.

    Examples:
        >>> loss = jxent.sigmoid_binary_cross_entropy([2.0, -1.0, 3.0], [0, 0, 1], pos_weight=2)
        >>> print(*(f"{each:.4f}" for each in loss))
        2.1269 0.3133 0.0972
    """
    pos_weight = options.per_class("pos_weight", pos_weight)
    chosen = sigmoid.Options(pos_weight, options.smoothing(label_smoothing))
    return sigmoid_loss(logits, labels, chosen, where, ignore_index, weights, reduction)


def integer_loss(
    logits: Any,
    labels: Any,
    chosen: Options,
    axis: Any,
    where: Any,
    ignore_index: Any,
    weights: Any,
    reduction: str,
) -> jax.Array:
    """Any softmax loss of class indices, from the caller's arguments and options taken in."""
    static.choice("reduction", reduction, REDUCTIONS)
    logits = arrays.floats("logits", logits)
    given, layout = targets.integer(
        logits.shape, labels, axis, where, weights, ignore_index, averaged=reduction == "mean"
    )
    return softmax_loss(logits, given, chosen, layout, reduction)


def sigmoid_loss(
    logits: Any,
    labels: Any,
    chosen: sigmoid.Options,
    where: Any,
    ignore_index: Any,
    weights: Any,
    reduction: str,
) -> jax.Array:
    """Any sigmoid loss, from the caller's arguments and options that have been taken in."""
    static.choice("reduction", reduction, REDUCTIONS)
    is_number = isinstance(labels, int | float)
    labels = arrays.factors("labels", labels)
    logits = arrays.floats("logits", logits) if is_number else arrays.dense_logits(logits, labels)
    given, layout = targets.binary(
        logits.shape, labels, where, weights, ignore_index, averaged=reduction == "mean"
    )
    if is_number:  # A Python number yields to the logits' dtype.
        given = given._replace(labels=cast(jax.Array, float(labels)))
    return _sigmoid(logits, given, chosen, layout, reduction)


@functools.partial(jax.jit, static_argnums=(3, 4))
def softmax_loss(
    logits: jax.Array,
    given: targets.Targets,
    chosen: Options,
    layout: targets.Layout,
    reduction: str,
) -> jax.Array:
    """Any softmax loss, from arguments that have been taken in."""

    def run(logits: Logits, labels: jax.Array, state: Any, options: Options, axis: int) -> Any:
        fields = Fields(get_compute_dtype(logits.values, labels), axis)
        return compute_scores(apply_formula, fields, logits, labels, state, options)

    losses = over_rows(run, logits, given, chosen, layout)
    return examples.reduce_losses(losses.loss, losses.weight, reduction)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _sigmoid(
    logits: jax.Array,
    given: targets.Targets,
    chosen: sigmoid.Options,
    layout: targets.Layout,
    reduction: str,
) -> jax.Array:
    elements = as_elements(logits, given, chosen, layout)
    if reduction != "none" and not logits.ndim:
        elements = elements._replace(logits=logits[None])
    spec = mesh.spec_of(elements.logits)
    fn = sigmoid.compute_losses if reduction == "none" else sigmoid.compute_row_totals
    result: Any = mesh.on_shards(fn, (elements,), mesh.fitted(spec, (elements,)), spec)
    return (
        result if reduction == "none" else examples.reduce_losses(result[0], result[1], reduction)
    )
