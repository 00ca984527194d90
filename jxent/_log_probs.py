"""Log-probabilities with their entropy, for reinforcement learning and decoding."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jxent._inputs import ArrayLike, arrays, linear, options, shapes, static, targets, wide
from jxent._inputs.layout import over_rows
from jxent._inputs.linear import Model, Operands
from jxent._inputs.targets import Layout, Targets
from jxent._kernels.arithmetic import apply_mask, get_compute_dtype
from jxent._kernels.linear import api as fused
from jxent._kernels.linear.problem import Call
from jxent._kernels.row_stats.api import apply_formula
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields, RowInputs
from jxent._ops.examples import Examples
from jxent._ops.post_training import Options, attach_options, compute_log_probs
from jxent._sorting import TopK, top_k


class LogProbs(NamedTuple):
    """The result of `log_probs`. Each member is differentiable, and 0 where nothing counts."""

    log_prob: jax.Array
    """`log_softmax(z)` at the labels, in their shape."""
    entropy: jax.Array
    """Of `softmax(z)`, in nats, for each example."""
    log_normalizer: jax.Array
    """`logsumexp(z)`, for each example."""


def log_probs(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
) -> LogProbs:
    """The log-probability of each label, with the entropy and the log-normaliser.

    ```text
    z = (soft_cap * tanh(x / soft_cap) if soft_cap is given, else x) / temperature
    ```

    Under `jit`, a member that is not used costs nothing.

    Args:
        logits: Unnormalised log-probabilities. `-inf` removes a class.
        labels: Integers in `[0, C)`, with the logits' shape less `axis`. For several labels for
            each example, give them the logits' rank, with any number in place of the classes.
        axis: The class axis. A tuple is flattened in its order, and takes one label.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        ignore_index: This label gives 0. An example counts if any of its labels is left.
        temperature: Positive: a scalar, or one for each example. It may be traced and learned.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.

    Returns:
        `LogProbs`, in float32 or float64. A label on a removed class has `-inf`.

    Raises:
        ValueError: A label that counts is out of range, and the labels and example mask are lists
            or NumPy arrays. With JAX arrays, all of that example's results are NaN.

    Examples:
        >>> result = jxent.log_probs([2.0, -1.0, 3.0], 2, temperature=0.5)
        >>> print(f"{result.log_prob:.4f} {result.entropy:.4f}")
        -0.1272 0.3679
    """
    logits = arrays.floats("logits", logits)
    given = targets.integer(logits.shape, labels, axis, where, None, ignore_index, several=True)
    return _log_probs(logits, options.of_post_training(soft_cap, temperature), *given)


def linear_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    ignore_index: int | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
    transposed: bool = False,
) -> LogProbs:
    """`log_probs` of `hidden @ kernel + bias`, chunk by chunk.

    `labels` has shape `(...)` or `(..., K)`. The layer's arguments and `where` are as in
    `linear_softmax_cross_entropy`, and the others as in `log_probs`.

    Examples:
        >>> kernel = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]]
        >>> print(*(f"{x:.4f}" for x in jxent.linear_log_probs(jnp.eye(2), kernel, [2, 0]).entropy))
        0.6448 0.9060
    """
    model = linear.model(hidden, kernel, bias, transposed)
    where = linear.example_mask(where, model.logits)
    given = targets.integer(model.logits, labels, -1, where, None, ignore_index, several=True)
    return _linear_log_probs(model, options.of_post_training(soft_cap, temperature), *given)


def top_log_probs(
    logits: ArrayLike,
    k: int,
    *,
    axis: int = -1,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
) -> TopK:
    """The `k` likeliest classes, with log-probabilities that are normalised over the whole row.

    The indices are those of `top_k`, among the allowed classes. The values are differentiable.

    Args:
        logits: Unnormalised log-probabilities. `-inf` removes a class.
        k: A static int, at most the number of classes.
        axis: The class axis.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        temperature: Divides the logits, after the cap. A scalar, or one for each example.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.

    Returns:
        The values, in float32 or float64, and their int32 indices, with `k` entries along `axis`.
        A removed class has `-inf`, and an example that does not count has 0.

    Examples:
        >>> values, indices = jxent.top_log_probs([2.0, -1.0, 3.0], 2)
        >>> print(*(f"{value:.4f}" for value in values), indices)
        -0.3266 -1.3266 [2 0]
    """
    logits, where = arrays.floats("logits", logits), targets.mask(where)
    axes = static.class_axes(static.integer("axis", axis), logits.shape, False)
    shapes.softmax_mask(where, logits.shape, axes)
    classes = logits.shape[axes[0]]
    k = static.k_within(k, classes)
    scores = wide.for_selection(logits, axes[0], k if where is None else classes, True)
    chosen = options.of_post_training(soft_cap, temperature)
    return _top_log_probs(logits, None if scores is logits else scores, where, chosen, k, axes[0])


def linear_top_log_probs(
    hidden: ArrayLike,
    kernel: ArrayLike,
    k: int,
    bias: ArrayLike | None = None,
    *,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
    transposed: bool = False,
) -> TopK:
    """`top_log_probs` of `hidden @ kernel + bias`, chunk by chunk.

    `temperature` and `soft_cap` are as in `top_log_probs`, and the others as in `linear_top_k`.

    Examples:
        >>> kernel = [[2.0, -1.0, 3.0], [1.0, 0.0, -0.5]]
        >>> print(f"{jxent.linear_top_log_probs(jnp.eye(2), kernel, 2).values[0, 0]:.4f}")
        -0.3266
    """
    model = linear.model(hidden, kernel, bias, transposed)
    chosen = options.of_post_training(soft_cap, temperature)
    where = linear.example_mask(where, model.logits)
    given = targets.teacher(model.logits, None, -1, where, None, False)
    return _linear_top_log_probs(model, chosen, *given, static.k_within(k, model.logits[-1]))


def _compute_rows(
    logits: Logits,
    labels: Any,
    examples: Examples,
    options: Options,
    axis: int,
    entropy: bool = True,
) -> tuple[jax.Array, ...]:
    fields = Fields(get_compute_dtype(logits.values), axis, entropy=entropy)
    return compute_log_probs(apply_formula, fields, logits, labels, examples, options)


@functools.partial(jax.jit, static_argnums=3)
def _log_probs(logits: jax.Array, chosen: Options, given: Targets, layout: Layout) -> LogProbs:
    log_prob, *rest = over_rows(_compute_rows, logits, given, chosen, layout)
    if layout.labels == "index":
        return LogProbs(log_prob, *rest)
    return LogProbs(jnp.moveaxis(log_prob, -1, layout.axes[0]), *(x[..., 0] for x in rest))


@functools.partial(jax.jit, static_argnums=3)
def _linear_log_probs(model: Model, chosen: Options, given: Targets, layout: Layout) -> LogProbs:
    def run(call: Call, fields: Fields, operands: Operands) -> Any:
        heads, (logits,), labels, examples, options, scale = operands
        kernel_fn = functools.partial(fused.apply_formula, call, heads, scale)
        return compute_log_probs(
            kernel_fn, fields._replace(entropy=True), logits, labels, examples, options
        )

    log_prob, *rest = linear.run_on_shards(run, [model], given, layout, chosen)
    return LogProbs(log_prob.reshape(given.labels.shape), *(x[..., 0] for x in rest))


@functools.partial(jax.jit, static_argnums=(4, 5))
def _top_log_probs(
    logits: jax.Array, scores: Any, where: Any, chosen: Options, k: int, axis: int
) -> TopK:
    scores = jax.lax.stop_gradient(logits if scores is None else scores)
    if where is not None and where.ndim == logits.ndim:
        floats = jnp.issubdtype(scores.dtype, jnp.floating)
        scores = apply_mask(
            where.astype(bool), scores if floats else scores.astype(float), -jnp.inf
        )
    indices = top_k(scores, k, axis=axis).indices
    given, layout = Targets(indices, where, None), Layout((axis,), "indices", False)
    of_rows = functools.partial(_compute_rows, entropy=False)
    values = over_rows(of_rows, logits, given, chosen, layout)[0]
    return TopK(jnp.moveaxis(values, -1, axis), indices)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _linear_top_log_probs(
    model: Model, chosen: Options, given: Targets, layout: Layout, k: int
) -> TopK:
    def run(call: Call, fields: Fields, operands: Operands) -> TopK:
        logits = attach_options(operands.logits[0], operands.options, fields.dtype)
        rows = RowInputs((logits,), present=operands.examples.present)
        stats, indices = fused.compute_linear_stats(call, operands.heads, fields, rows)
        # A NaN also shows in the normalizer. Here it would reach the gradient of an unused row.
        values = apply_mask(~jnp.isnan(stats.label_logit), stats.label_logit)
        log_probs = logits.normalize(values, stats.normalizers[0])
        return TopK(operands.examples.apply_weights(log_probs), indices)

    return linear.run_on_shards(run, [model], given, layout, chosen, candidate_count=k)
