"""Metrics for each class, and the confusion matrix."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from jxent._class_metrics import ClassMetrics
from jxent._inputs import ArrayLike, arrays, mesh, options, ranges, static, targets, wide
from jxent._inputs.layout import as_elements, over_rows
from jxent._inputs.targets import Layout, Targets
from jxent._kernels.arithmetic import get_compute_dtype
from jxent._kernels.dispatch import dispatch_at_lowering
from jxent._ops import confusion, sigmoid

MOST_CLASSES = math.isqrt(2**31) - 1
"""The cells of a larger confusion matrix could not be numbered in int32."""


def evaluate_classes(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> ClassMetrics:
    """The precision, recall, F1 and IoU of each class, as `ClassMetrics` that add up.

    Each example predicts its first class with the greatest score. A row that holds a NaN, or whose
    classes are all removed, predicts none and misses its label.

    Args:
        logits: Logits, probabilities or any other scores. `-inf` removes a class.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`.
        axis: The class axis.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label do not count.
        weights: One factor per example, not negative.

    Raises:
        ValueError: A label that counts is out of range, and the labels, example mask and weights
            are lists or NumPy arrays. With JAX arrays, the members are NaN.

    Examples:
        >>> metrics = jxent.evaluate_classes([[2.0, 1.0], [0.0, 3.0], [1.0, 0.0]], [0, 1, 1])
        >>> print(metrics.precision, metrics.recall, metrics.average("macro")["iou"])
        [0.5 1. ] [1.  0.5] 0.5
    """
    given = _take_in(logits, labels, axis, where, weights, ignore_index)
    return ClassMetrics(*_of_outcomes(*given, confusion.count_by_class))


def confusion_matrix(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array:
    """How many examples of each label (by row) predict each class (by column).

    The arguments are those of `evaluate_classes`. An example that predicts no class is in no cell.

    Returns:
        Floats of shape `(C, C)`, so that a bad label in a JAX array can make them NaN. Without
        weights, each cell is counted exactly and then rounded, which changes none up to 2^24.

    Examples:
        >>> print(jxent.confusion_matrix([[2.0, 1.0], [0.0, 3.0], [1.0, 0.0]], [0, 1, 1]))
        [[1. 0.]
         [1. 1.]]
    """
    logits, given, layout = _take_in(logits, labels, axis, where, weights, ignore_index)
    classes = layout.classes(logits.shape)
    if isinstance(classes, int) and classes > MOST_CLASSES:
        raise ValueError(
            f"`logits` must have at most {MOST_CLASSES} classes for a confusion matrix; got "
            f"{classes}. Use `evaluate_classes`, whose size is linear in the classes."
        )
    return _of_outcomes(logits, given, layout, confusion.compute_matrix)


def evaluate_binary(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    threshold: ArrayLike = 0.5,
    axis: int | None = None,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> ClassMetrics:
    """The `ClassMetrics` of binary or multi-label predictions `sigmoid(logit) > threshold`.

    A NaN logit is wrong: a false negative if its label is 1, and else a false positive.

    Args:
        logits: Log-odds, of any shape. For probabilities `p`, pass `jax.scipy.special.logit(p)`.
        labels: 0 or 1, as integers, bools or floats, of the logits' shape.
        threshold: A probability, in [0, 1].
        axis: Each position along it is a class. With `None`, all elements are one problem, and the
            members are scalars.
        where: A mask of the elements that count, with the logits' rank.
        ignore_index: Elements with this label do not count.
        weights: One factor per element, not negative: a scalar, or an array of the logits' rank.

    Raises:
        ValueError: A label that counts is neither 0 nor 1, and the labels, mask and weights are
            lists or NumPy arrays. With JAX arrays, the members are NaN.

    Examples:
        >>> metrics = jxent.evaluate_binary([2.0, -1.0, 3.0, -2.0], [1, 1, 1, 0])
        >>> print(metrics.precision, metrics.f1, metrics.accuracy)
        1.0 0.8 0.75
    """
    labels = arrays.factors("labels", labels)
    logits = arrays.dense_logits(logits, labels)
    axis = None if axis is None else static.axis(axis, "logits", logits.shape)
    given, layout = targets.binary(
        logits.shape, labels, where, weights, ignore_index, averaged=True, refuse=ranges.zero_or_one
    )
    logits, cutoff = wide.for_cutoff(logits, options.cutoff(threshold))
    return ClassMetrics(*_binary(logits, given, cutoff, layout, axis))


def _take_in(logits: Any, labels: Any, axis: Any, *rest: Any) -> tuple[jax.Array, Targets, Layout]:
    logits = arrays.array("logits", logits)
    given, layout = targets.integer(logits.shape, labels, axis, *rest, averaged=True)
    return wide.for_best(logits, layout.axes, 1, given.where), given, layout


@functools.partial(jax.jit, static_argnums=(2, 3))
def _of_outcomes[T](
    logits: jax.Array, given: Targets, layout: Layout, count: Callable[..., T]
) -> T:
    found = over_rows(confusion.compute_outcomes, logits, given, None, layout)
    fn = functools.partial(
        count, class_count=layout.classes(logits.shape), dtype=get_compute_dtype(logits)
    )
    return mesh.across_shards(fn, (found,), mesh.spec_of(found.predictions))


@functools.partial(jax.jit, static_argnums=(3, 4))
def _binary(
    logits: jax.Array, given: Targets, cutoff: jax.Array, layout: Layout, axis: int | None
) -> Any:
    elements = as_elements(logits, given, sigmoid.Options(), layout)
    fn = functools.partial(
        dispatch_at_lowering, functools.partial(confusion.count_binary, axis=axis)
    )
    arguments = elements, cutoff.astype(get_compute_dtype(logits))
    return mesh.across_shards(fn, arguments, mesh.spec_of(logits))
