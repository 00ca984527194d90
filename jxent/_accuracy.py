"""The label's rank, and top-k accuracy."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, overload

import jax

from jxent._inputs import ArrayLike, arrays, static, wide
from jxent._inputs.layout import over_rows
from jxent._inputs.targets import Layout, Targets, integer, ranked
from jxent._kernels.arithmetic import get_compute_dtype, is_float
from jxent._kernels.row_stats.logits import Logits
from jxent._ops import accuracy
from jxent._ops.examples import Examples, compute_mean

Ties = Literal["first", "optimistic", "pessimistic"]


def label_rank(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> jax.Array:
    """How many classes score above each example's label: 0 is best.

    An example that cannot be a hit has rank `C`, the number of classes: it is masked, its row holds
    a NaN, or its label is out of range or on a removed class.

    Args:
        logits: Logits, probabilities or any other scores. `-inf` removes a class.
        labels: Integers with the logits' shape less `axis`.
        axis: The class axis. A tuple is flattened in its order.
        ties: `"first"` ranks equal scores by index, as `top_k` and `argmax` do. `"optimistic"`
            puts the label before its equals, and `"pessimistic"` after them.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label are masked.

    Returns:
        int32 ranks with the labels' shape.

    Examples:
        >>> print(jxent.label_rank([[0.1, 0.2, 0.7], [0.2, 0.7, 0.1]], [2, 0]))
        [0 1]
    """
    return _rank(*_take_in(logits, labels, axis, ties, where, ignore_index), None)


def in_top_k(
    logits: ArrayLike,
    labels: ArrayLike,
    k: int,
    *,
    axis: int | tuple[int, ...] = -1,
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
) -> jax.Array:
    """Whether each label is among the `k` best classes: `label_rank(...) < min(k, C)`.

    Args:
        logits: Logits, probabilities or any other scores.
        labels: Integers with the logits' shape less `axis`.
        k: A static int of at least 1. It may exceed the number of classes.
        axis: The class axis.
        ties: As in `label_rank`.
        where: Marks the allowed classes or the examples that count; a masked example is a miss.
        ignore_index: Examples with this label are masked.

    Returns:
        Bools with the labels' shape.

    Examples:
        >>> print(jxent.in_top_k([[0.1, 0.2, 0.7], [0.2, 0.7, 0.1]], [2, 2], k=2))
        [ True False]
    """
    arguments = _take_in(logits, labels, axis, ties, where, ignore_index)
    return _rank(*arguments, static.integer("k", k, 1))


@overload
def top_k_accuracy(
    logits: ArrayLike,
    labels: ArrayLike,
    k: int = 1,
    *,
    axis: int | tuple[int, ...] = -1,
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array: ...
@overload
def top_k_accuracy(
    logits: ArrayLike,
    labels: ArrayLike,
    k: Sequence[int],
    *,
    axis: int | tuple[int, ...] = -1,
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> tuple[jax.Array, ...]: ...
def top_k_accuracy(
    logits: ArrayLike,
    labels: ArrayLike,
    k: int | Sequence[int] = 1,
    *,
    axis: int | tuple[int, ...] = -1,
    ties: Ties = "first",
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    weights: ArrayLike | None = None,
) -> jax.Array | tuple[jax.Array, ...]:
    """The weighted share of the examples that count whose label is among the `k` best classes.

    A row that holds a NaN is a miss. With no example that counts, the accuracy is 0.

    With dense labels, an example's hit is the label mass on its `k` best classes, at most 1. So
    one-hot labels agree with integer ones, and multi-hot labels score if any of them is found.

    Args:
        logits: Logits, probabilities or any other scores.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`. Or dense ones, with the
            logits' shape and none negative; these take neither `ties` nor `ignore_index`.
        k: An int or a sequence of ints, all served by one pass. It may exceed the class count.
        axis: The class axis.
        ties: As in `label_rank`.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: Examples with this label do not count.
        weights: One factor per example, not negative.

    Returns:
        A fraction in [0, 1], or a tuple of them in the order of `k`.

    Raises:
        ValueError: A label that counts is out of range, and the labels, example mask and weights
            are lists or NumPy arrays. With JAX arrays, the accuracy is NaN.

    Examples:
        >>> top1, top2 = jxent.top_k_accuracy([[0.1, 0.2, 0.7], [0.2, 0.7, 0.1]], [2, 0], (1, 2))
        >>> print(top1, top2)
        0.5 1.0
    """
    logits, ks = arrays.array("logits", logits), static.ks(k)
    given, layout = ranked(logits.shape, labels, axis, ties, where, weights, ignore_index)
    accuracies = _accuracy(scores_for(logits, given, layout, ks), given, layout, ks, ties)
    return accuracies if static.is_sequence(k) else accuracies[0]


def scores_for(logits: jax.Array, given: Targets, layout: Layout, ks: tuple[int, ...]) -> jax.Array:
    """`logits`, or scores that give the same hits and survive the transfer to the device."""
    if layout.labels == "dense":
        return wide.for_best(logits, layout.axes, max(ks, default=0), given.where)
    return wide.for_ranks(logits, given.labels, layout.axes)


def _take_in(
    logits: Any, labels: Any, axis: Any, ties: str, where: Any, ignore_index: Any
) -> tuple[jax.Array, Targets, Layout, str]:
    static.choice("ties", ties, accuracy.TIES)
    logits = arrays.array("logits", logits)
    given, layout = integer(
        logits.shape, labels, axis, where, None, ignore_index, refuse_bad_labels=False
    )
    return wide.for_ranks(logits, given.labels, layout.axes), given, layout, ties


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _rank(
    logits: jax.Array, targets: Targets, layout: Layout, ties: str, k: int | None
) -> jax.Array:
    def run(logits: Logits, labels: jax.Array, examples: Examples, _: None, axis: int) -> jax.Array:
        return accuracy.compute_ranks(logits, labels, examples, ties, axis)

    ranks = over_rows(run, logits, targets, None, layout)
    return ranks if k is None else accuracy.is_in_top_k(ranks, k, layout.classes(logits.shape))


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _accuracy(
    logits: jax.Array, targets: Targets, layout: Layout, ks: tuple[int, ...], ties: str
) -> tuple[jax.Array, ...]:
    dtype = get_compute_dtype(logits)

    def run(logits: Logits, labels: jax.Array, examples: Examples, _: None, axis: int) -> Any:
        if is_float(labels):
            examples = accuracy.validate_dense_labels(logits.allowed, labels, examples, axis)
            hits = accuracy.compute_dense_hits(logits, labels, ks, axis)
        else:
            ranks = accuracy.compute_ranks(logits, labels, examples, ties, axis)
            hits = {k: accuracy.is_in_top_k(ranks, k, logits.values.shape[axis]) for k in ks}
        examples = examples.mask_invalid_padding()
        weighted = (examples.apply_weights(hits[k].astype(dtype)) for k in ks)
        return [(x, examples.broadcast_weights(x)) for x in weighted]

    sums = over_rows(run, logits, targets, None, layout)
    return tuple(compute_mean(hits.sum(), weights.sum()) for hits, weights in sums)
