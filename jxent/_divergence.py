"""Divergences between a student's and a teacher's softmax, for distillation."""

import functools
from typing import Any, Literal

import jax

from jxent._inputs import ArrayLike, arrays, linear, options, static, targets
from jxent._inputs.layout import over_rows
from jxent._inputs.linear import Model, Operands
from jxent._inputs.targets import Layout, Targets
from jxent._kernels.arithmetic import get_compute_dtype
from jxent._kernels.linear import api as fused
from jxent._kernels.linear.problem import Call
from jxent._kernels.row_stats.api import apply_formula
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields
from jxent._losses import REDUCTIONS, Reduction
from jxent._ops import examples, post_training
from jxent._ops.post_training import Options, compute_divergence

Kind = Literal["forward", "reverse", "jensen_shannon"]


def softmax_divergence(
    logits: ArrayLike,
    teacher_logits: ArrayLike,
    *,
    kind: Kind = "forward",
    beta: ArrayLike = 0.5,
    axis: int | tuple[int, ...] = -1,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
    teacher_soft_cap: ArrayLike | Literal["soft_cap"] | None = "soft_cap",
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
) -> jax.Array:
    """The KL or Jensen-Shannon divergence between a student and a teacher, from their logits.

    With `S` and `T` their softmaxes, both after the cap and the temperature:

    ```text
    "forward"         KL(T, S) = sum(T * log(T / S))
    "reverse"         KL(S, T)
    "jensen_shannon"  beta * KL(T, M) + (1 - beta) * KL(S, M),  M = beta * T + (1 - beta) * S
    ```

    It is never negative, and stays precise where the two nearly agree. Both sides are
    differentiable, so stop the gradient of a teacher that shares your parameters. Nothing is
    multiplied by the temperature's square.

    Args:
        logits: The student's unnormalised log-probabilities. `-inf` removes a class.
        teacher_logits: Of the same shape. For probabilities, pass their `jnp.log`.
        kind: `"forward"`, `"reverse"` or `"jensen_shannon"`.
        beta: The teacher's share of the mixture `M`, in (0, 1).
        axis: The class axis. A tuple is flattened in its order.
        where: Marks the allowed classes (the logits' rank) or the examples that count.
        temperature: Divides both sides' logits, after the cap. A scalar, or one for each example.
        soft_cap: Squashes the logits into `(-soft_cap, soft_cap)`.
        teacher_soft_cap: The teacher's cap, or `None` for none. By default it follows `soft_cap`.
        weights: One factor per example. For a mean, none may be negative.
        reduction: `"none"`, `"sum"` or `"mean"`.

    Returns:
        The divergence in nats, with the logits' shape less `axis` unless reduced, in float32 or
        float64. `KL(P, Q)` is `+inf` if a class is removed from `Q` alone, unless its
        probability under `P` rounds to 0.

    Examples:
        >>> print(f"{jxent.softmax_divergence([2.0, -1.0, 3.0], [1.0, 0.0, 1.0]):.4f}")
        0.3530
    """
    chosen = _options(kind, beta, soft_cap, teacher_soft_cap, temperature, reduction)
    logits = arrays.floats("logits", logits)
    teacher = arrays.floats("teacher_logits", teacher_logits)
    given = targets.teacher(logits.shape, teacher, axis, where, weights, reduction == "mean")
    return _divergence(logits, chosen, *given, kind, reduction)


def linear_softmax_divergence(
    hidden: ArrayLike,
    kernel: ArrayLike,
    teacher_hidden: ArrayLike,
    teacher_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    teacher_bias: ArrayLike | None = None,
    *,
    kind: Kind = "forward",
    beta: ArrayLike = 0.5,
    where: ArrayLike | None = None,
    temperature: ArrayLike = 1.0,
    soft_cap: ArrayLike | None = None,
    teacher_soft_cap: ArrayLike | Literal["soft_cap"] | None = "soft_cap",
    weights: ArrayLike | None = None,
    reduction: Reduction = "none",
    transposed: bool = False,
    teacher_transposed: bool | None = None,
) -> jax.Array:
    """`softmax_divergence` of two models' `hidden @ kernel + bias`, chunk by chunk.

    The two share their tokens and classes, and may differ in width and dtype. A teacher that is not
    differentiated costs no matmul for its gradient. Each layer's arguments and `where` are as in
    `linear_softmax_cross_entropy`, and the others as in `softmax_divergence`. `transposed` holds
    for both kernels, unless `teacher_transposed` is given.

    Examples:
        >>> student, teacher = [[2.0, -1.0, 3.0]], [[1.0, 0.0, 0.0], [0.0, 0.0, 1.0]]
        >>> print(f"{jxent.linear_softmax_divergence([1.0], student, [1.0, 1.0], teacher):.4f}")
        0.3530
    """
    chosen = _options(kind, beta, soft_cap, teacher_soft_cap, temperature, reduction)
    student = linear.model(hidden, kernel, bias, transposed)
    order = transposed if teacher_transposed is None else teacher_transposed
    teacher = linear.model(teacher_hidden, teacher_kernel, teacher_bias, order, of="teacher_")
    linear.check_teacher(student, teacher)
    where = linear.example_mask(where, student.logits)
    given = targets.teacher(student.logits, None, -1, where, weights, reduction == "mean")
    return _linear_divergence((student, teacher), chosen, *given, kind, reduction)


def _options(
    kind: Any, beta: Any, soft_cap: Any, teacher_soft_cap: Any, temperature: Any, reduction: Any
) -> Options:
    static.choice("kind", kind, post_training.KINDS)
    static.choice("reduction", reduction, REDUCTIONS)
    beta = options.beta(beta) if kind == "jensen_shannon" else None
    chosen = options.of_post_training(soft_cap, temperature, beta)
    teacher_soft_cap = options.check_teacher_soft_cap(teacher_soft_cap, chosen.soft_cap)
    return chosen._replace(teacher_soft_cap=teacher_soft_cap)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _divergence(
    logits: jax.Array, chosen: Options, given: Targets, layout: Layout, kind: str, reduction: str
) -> jax.Array:
    def run(student: Logits, teacher: jax.Array, state: Any, chosen: Options, axis: int) -> Any:
        fields = Fields(get_compute_dtype(student.values, teacher), axis)
        return compute_divergence(apply_formula, fields, student, teacher, state, chosen, kind)

    losses, weights = over_rows(run, logits, given, chosen, layout)
    return examples.reduce_losses(losses, weights, reduction)


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def _linear_divergence(
    models: tuple[Model, Model],
    chosen: Options,
    given: Targets,
    layout: Layout,
    kind: str,
    reduction: str,
) -> jax.Array:
    def run(call: Call, fields: Fields, operands: Operands) -> Any:
        heads, (student, teacher), _, state, chosen, scale = operands
        call = call._replace(matmuls=post_training.order_sides(call.matmuls, kind))
        heads = post_training.order_sides(heads, kind)
        kernel_fn = functools.partial(fused.apply_formula, call, heads, scale)
        return compute_divergence(kernel_fn, fields, student, teacher.values, state, chosen, kind)

    loss, weight = linear.run_on_shards(run, models, given, layout, chosen, reduction=reduction)
    return examples.sum_losses(loss[..., 0], weight, reduction)
