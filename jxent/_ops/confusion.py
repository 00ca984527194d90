"""How often each class was the label, the prediction or both."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.argmax import compute_argmax
from jxent._kernels.arithmetic import apply_mask, combine_masks, propagate_nan, upcast_to_float32
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.reductions.api import sum_terms
from jxent._kernels.row_stats.logits import Logits
from jxent._ops import sigmoid, total
from jxent._ops.examples import Examples
from jxent._ops.total import Total

MAX_MATRIX_CLASS_COUNT = 128
"""Up to so many, one scatter into the whole matrix is cheaper than one for each of its margins."""


class Outcomes(NamedTuple):
    """For each example."""

    labels: jax.Array
    predictions: jax.Array
    """-1 where no class is predicted."""
    examples: Examples


def compute_outcomes(
    logits: Logits, labels: jax.Array, examples: Examples, _: Any, axis: int
) -> Outcomes:
    """The outcomes of whole rows."""
    examples = examples.mask_invalid_padding()
    broadcast_fn = functools.partial(jnp.broadcast_to, shape=labels.shape)
    return Outcomes(
        labels,
        compute_argmax(logits.values, logits.allowed, axis),
        jax.tree.map(broadcast_fn, examples),
    )


def compute_matrix(outcomes: Outcomes, class_count: int, dtype: Any) -> jax.Array:
    """The weight of the examples with each label (by row) and prediction (by column)."""
    labels, predictions, examples = outcomes
    indices = apply_mask(predictions >= 0, labels * class_count + predictions, -1)
    sum_fn = functools.partial(_compute_histogram, indices, size=class_count * class_count)
    start = propagate_nan(_count_invalid(outcomes) > 0, jnp.zeros((), dtype))
    if examples.weights is None and _is_exact_in_float32(labels.size):
        # Counting in floats spares a large matrix a second pass.
        cells = sum_fn(examples.broadcast_weights(labels).astype(dtype), start=start)
    else:
        cells = (
            start + _sum_example_weights(lambda values: [sum_fn(values)], outcomes, dtype)[0].value
        )
    return cells.reshape(class_count, class_count)


def count_by_class(outcomes: Outcomes, class_count: int, dtype: Any) -> tuple[Total, ...]:
    """The fields of `ClassMetrics`."""
    labels, predictions, _ = outcomes
    by_matrix = isinstance(class_count, int) and class_count <= MAX_MATRIX_CLASS_COUNT
    if isinstance(labels.size, int):  # Under `vmap`, each example may be a call of its own.
        by_matrix = by_matrix and labels.size >= class_count

    def sum_fn(values: jax.Array) -> list[jax.Array]:
        if by_matrix:
            # The first column is for the examples that predict no class.
            indices = labels * (class_count + 1) + predictions + 1
            cells = _compute_histogram(indices, values, class_count * (class_count + 1)).reshape(
                class_count, -1
            )
            wrong = apply_mask(~jnp.eye(class_count, class_count + 1, 1, bool), cells)
            hits, missed = cells.diagonal(1), wrong.sum(1, values.dtype)
            false_positives = wrong[:, 1:].sum(0, values.dtype)
        else:
            hit = labels == predictions
            by_label = _compute_histogram(
                2 * labels + hit.astype(jnp.int32), values, 2 * class_count
            )
            missed, hits = by_label.reshape(class_count, 2).T
            false_positives = _compute_histogram(
                apply_mask(~hit, predictions, -1), values, class_count
            )
        counted = jnp.broadcast_to((hits + missed).sum(dtype=values.dtype), class_count)
        return [hits, false_positives, missed, counted]

    return _build_fields(_sum_example_weights(sum_fn, outcomes, dtype), _count_invalid(outcomes))


def count_binary(
    context: LoweringContext, elements: sigmoid.Elements, cutoff: jax.Array, axis: int | None
) -> tuple[Total, ...]:
    """The fields of `ClassMetrics`, where a logit above `cutoff` predicts the class."""
    # With an axis in front, there is one to sum along whatever the shape.
    elements = jax.tree.map(lambda x: x[None] if x.ndim else x, lax.stop_gradient(elements))
    elements, dtype = elements._replace(logits=jnp.atleast_1d(elements.logits)), cutoff.dtype
    shape, rank = elements.logits.shape, elements.logits.ndim
    others = tuple(i for i in range(rank) if i - 1 != axis)
    size = math.prod(shape[i] for i in others)

    def sum_elements(name: str, term: Callable[..., Any], *operands: Any) -> Any:
        by_row = sum_terms(context, name, term, elements, cutoff, *operands, axis=others[-1] - rank)
        return jax.tree.map(lambda x: x.sum(others, x.dtype), by_row)

    hits, predicted, positive, present, invalid = sum_elements("marks", _mark_binary_outcomes)
    if elements.examples.weights is None:
        cells = hits, predicted - hits, positive - hits, present
        return _build_fields([total.from_count(each, dtype) for each in cells], invalid)

    def sum_fn(values: jax.Array) -> list[jax.Array]:
        return [
            sum_elements(f"cell {i}", functools.partial(_weigh_cell, i), values) for i in range(4)
        ]

    weights = elements.examples.weights.astype(dtype)
    if _is_exact_in_float32(
        size
    ):  # Unlike a scatter, a reduction adds in a tree, and loses little.
        cells = sum_fn(weights)
        return _build_fields(
            [total.from_value(propagate_nan(~jnp.isfinite(cells[-1]), x)) for x in cells], invalid
        )
    weights = apply_mask(_mark_binary_outcomes(elements, cutoff)[3], weights)
    return _build_fields(total.sum_weights(sum_fn, weights), invalid)


def _weigh_cell(field: int, elements: Any, cutoff: jax.Array, values: jax.Array) -> jax.Array:
    # Differences of weighted sums would not come out at exactly 0.
    hits, predicted, positive, present, _ = _mark_binary_outcomes(elements, cutoff)
    return apply_mask((hits, predicted & ~hits, positive & ~hits, present)[field], values)


def _mark_binary_outcomes(elements: sigmoid.Elements, cutoff: jax.Array) -> list[Any]:
    """Of the elements that count: the hits, the predicted, the positive, all, and the invalid."""
    x, y = (
        upcast_to_float32(elements.logits).astype(cutoff.dtype),
        upcast_to_float32(elements.labels),
    )
    valid = combine_masks(elements.examples.valid, ((y == 0) | (y == 1)) & (cutoff == cutoff))
    examples = elements.examples._replace(present=sigmoid.find_present(elements), valid=valid)
    examples, positive = examples.mask_invalid_padding(), y == 1
    predicted = (x > cutoff) | (x != x) & ~positive  # A NaN is wrong, whatever its label.
    marks = predicted & positive, predicted, positive, jnp.ones_like(predicted)
    return [*(combine_masks(examples.present, mark) for mark in marks), examples.invalid]


def _is_exact_in_float32(count: Any) -> bool:
    """Whether so many ones add up exactly in float32."""
    return isinstance(count, int) and count <= 2**24


def _sum_example_weights(sum_fn: total.SumFn, outcomes: Outcomes, dtype: Any) -> list[Total]:
    """`sum_fn` of the examples' weights."""
    if outcomes.examples.weights is None:
        return [
            total.from_count(x, dtype)
            for x in sum_fn(outcomes.examples.broadcast_weights(outcomes.labels))
        ]
    weights = outcomes.examples.broadcast_weights(outcomes.labels.astype(dtype))
    return total.sum_weights(sum_fn, lax.stop_gradient(weights))


def _count_invalid(outcomes: Outcomes) -> jax.Array:
    return apply_mask(outcomes.examples.invalid, jnp.ones_like(outcomes.labels)).sum(
        dtype=jnp.int32
    )


def _build_fields(sums: list[Total], invalid: jax.Array) -> tuple[Total, ...]:
    """The sums, which any of the counts in `invalid` makes NaN, and the total of those counts."""
    count = total.sum_totals(total.from_count(invalid, sums[0].high.dtype), None)
    return *(Total(propagate_nan(invalid.any(), high), low) for high, low in sums), count


def _compute_histogram(
    indices: jax.Array, values: jax.Array, size: int, start: Any = 0
) -> jax.Array:
    """`start`, plus the values at each index. Those at a negative one are left out."""
    sums = jnp.full(size, start, values.dtype)
    if indices.size == 1:  # Under `vmap`, a scatter would write out each example's sums.
        return sums + apply_mask(
            jnp.arange(size, dtype=jnp.int32) == indices.ravel(), values.ravel()
        )
    return sums.at[indices].add(values, mode="drop", wrap_negative_indices=False)
