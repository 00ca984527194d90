"""The one JVP rule of `RowStats`, for every implementation and for the fused layer.

Given the statistics of whole rows, each field's tangent is a sum over the classes of a partial
derivative times the tangent of a logit. So chunks of classes add up, and JAX transposes the sums
into one elementwise kernel.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.approximations import compute_exp
from jxent._kernels.arithmetic import (
    UNDERFLOW_NATS,
    apply_mask,
    combine_masks,
    gather_columns,
    get_broadcast_shape,
    get_column_indices,
    is_float,
    multiply_no_nan,
    upcast_to_float32,
)
from jxent._kernels.autodiff import apply_jvp, select_primals
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.fusion import insert_cse_barrier, share_gradient, tie_gradient_sharding
from jxent._kernels.row_stats import terms
from jxent._kernels.row_stats.logits import Normalizer
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats, WeightedSum


def drop_constant_fields(stats: RowStats) -> RowStats:
    """The fields that have tangents."""
    no_max: Any = None
    normalizers = tuple(x._replace(row_max=no_max) for x in stats.normalizers)
    return stats._replace(normalizers=normalizers, rank_counts=None)


def compute_stats_tangents(
    context: LoweringContext,
    fields: Fields,
    sum_over_chunks: Callable[..., Any],
    primals: Any,
    stats: RowStats,
    tangents: Any,
) -> RowStats:
    """The tangents of `stats`, for `tangents` of the `primals` that they were computed from.

    `sum_over_chunks(fn, stats, *primals)` sums `fn(stats, *row_inputs)` over chunks of classes.
    """
    surrogate = functools.partial(compute_surrogate, context, fields)
    _, result = apply_jvp(
        lambda x: sum_over_chunks(surrogate, stats, primals, x), primals, tangents
    )
    result = select_primals(result, drop_constant_fields(stats)._replace(mixture_kls=None))
    if stats.mixture_kls is None:
        return result
    # Only higher derivatives use these. They follow from the definition, by way of the normalizers.
    sum_kls = functools.partial(_sum_mixture_kls, context, fields)
    stats_tangents = RowStats(result.normalizers)
    arguments = (stats, primals), (stats_tangents, tangents)
    _, kls = apply_jvp(lambda x: sum_over_chunks(sum_kls, *x), *arguments)
    return result._replace(mixture_kls=kls)


def compute_surrogate(
    context: LoweringContext, fields: Fields, stats: RowStats, point: RowInputs, inputs: RowInputs
) -> RowStats:
    """A function whose derivative by `inputs`, where they equal `point`, is that of `stats`.

    Below, `z` is a log-probability with its normalizer held constant.
    """
    counted = _find_counted_rows(fields, stats, point)
    stats = jax.tree.map(functools.partial(apply_mask, counted), stats)
    point, inputs = (_prepare_inputs(context, counted, x) for x in (point, inputs))
    log_probs, probs = _compute_probs(context, fields, point, stats)
    zs = terms.compute_log_probs(fields, inputs, stats.normalizers)
    shape = get_broadcast_shape((point.logits, counted))

    def sum_row(x: jax.Array) -> jax.Array:
        x = jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, shape))
        return x.sum(fields.axis, keepdims=True)

    def mask_overflow(is_used: jax.Array, z: jax.Array) -> jax.Array:
        """By the temperature, the tangent of a very low logit overflows."""
        return z if point.logits[0].temperature is None else apply_mask(is_used, z)

    def dot(partial_derivative: jax.Array, z: jax.Array, is_used: jax.Array) -> jax.Array:
        return sum_row(partial_derivative * mask_overflow(is_used, z))

    def dot_centered(side: int, values: jax.Array, mean: jax.Array) -> jax.Array:
        return dot(probs[side] * (values - mean), zs[side], probs[side] != 0)

    log_sum_exps = [dot(p, z, p != 0) for p, z in zip(probs, zs, strict=True)]
    result: dict[str, Any] = {}
    if fields.softmax:
        for name, c in terms.compute_coefficients(fields, inputs, log_probs[0]).items():
            through_normalizer = getattr(stats, name).mass * log_sum_exps[0]
            z = mask_overflow((c != 0) | (log_probs[0] != -jnp.inf), zs[0])
            total = sum_row(multiply_no_nan(c, z)) - through_normalizer
            result[name] = WeightedSum(total, sum_row(c))
    if inputs.labels is not None:
        result["label_logit"] = _select_label_logits(context, fields, inputs)
    if fields.entropy:
        result["entropy"] = dot_centered(0, apply_mask(probs[0] != 0, -log_probs[0]), stats.entropy)
    if fields.divergence == "kl":
        log_ratio = terms.compute_log_ratio(probs[0], *log_probs)
        by_q = dot(probs[1] - probs[0], zs[1], (probs[0] != 0) | (probs[1] != 0))
        result["divergence"] = dot_centered(0, log_ratio, stats.divergence) + by_q
    if fields.divergence == "jensen_shannon":
        assert point.beta is not None and inputs.beta is not None and stats.mixture_kls
        # The mixture minimises the divergence, so the partial derivative by it is 0.
        log_mixture = terms.compute_mixture(probs, point.beta)[1]
        ratios = [terms.compute_log_ratio(probs[i], log_probs[i], log_mixture) for i in (0, 1)]
        by_p, by_q = map(dot_centered, (0, 1), ratios, stats.mixture_kls, strict=True)
        by_beta = inputs.beta * sum_row(probs[1] * ratios[1] - probs[0] * ratios[0])
        result["divergence"] = (1 - point.beta) * by_p + point.beta * by_q + by_beta
    no_max: Any = None
    surrogate = RowStats(tuple(Normalizer(no_max, x) for x in log_sum_exps), **result)
    surrogate = jax.tree.map(functools.partial(apply_mask, counted), surrogate)
    # On the CPU, a library call for the cotangents would grow into the gradient's kernel.
    return insert_cse_barrier(surrogate) if context.platform == "cpu" else surrogate


def _find_counted_rows(fields: Fields, stats: RowStats, inputs: RowInputs) -> jax.Array | None:
    """The others have a cotangent of 0, but `0 * NaN` would still reach the gradient."""
    if inputs.zero_weight is None:
        return inputs.present
    used = stats._replace(mixture_kls=None, rank_counts=None)
    is_finite = (jnp.isfinite(x).all(fields.axis, keepdims=True) for x in jax.tree.leaves(used))
    is_counted = functools.reduce(jnp.logical_and, is_finite) | ~inputs.zero_weight
    return combine_masks(inputs.present, is_counted)


def _prepare_inputs(
    context: LoweringContext, counted: jax.Array | None, inputs: RowInputs
) -> RowInputs:
    """Replaces the rows that are not counted, and shares no subexpression with the forward pass."""

    def prepare_array(x: jax.Array | None) -> Any:
        if x is None or not is_float(x):
            return x
        x = upcast_to_float32(share_gradient(context, x))
        x = x if context.platform == "reference" else insert_cse_barrier(x, "gradient")
        return apply_mask(counted, x)

    logits = tuple(
        x._replace(
            values=prepare_array(x.values),
            temperature=None if x.temperature is None else apply_mask(counted, x.temperature, 1),
        )
        for x in inputs.logits
    )
    return inputs._replace(logits=logits, dense_labels=prepare_array(inputs.dense_labels))


def _compute_probs(
    context: LoweringContext, fields: Fields, inputs: RowInputs, stats: RowStats
) -> tuple[list[jax.Array], list[jax.Array]]:
    log_probs = terms.compute_log_probs(fields, inputs, stats.normalizers)
    return log_probs, [compute_exp(context, _clip_log_probs(inputs, x)) for x in log_probs]


def _clip_log_probs(inputs: RowInputs, log_p: jax.Array) -> jax.Array:
    """Where `p` is 0 anyway, so that no tangent by the temperature overflows."""
    if inputs.logits[0].temperature is None:
        return log_p
    return jnp.where(log_p < -UNDERFLOW_NATS, -UNDERFLOW_NATS, log_p)


def _select_label_logits(context: LoweringContext, fields: Fields, inputs: RowInputs) -> jax.Array:
    x, labels, axis = inputs.logits[0].mask(fields.dtype), inputs.labels, fields.axis
    assert labels is not None
    if context.device_count > 1 and not fields.softmax:
        x = tie_gradient_sharding(x)
    if labels.shape[axis] != 1:
        return apply_mask(labels >= 0, gather_columns(x, labels, axis))
    # The transpose of a gather is a scatter, which XLA would not fuse.
    return apply_mask(get_column_indices(x, axis) == labels, x).sum(axis, keepdims=True)


def _sum_mixture_kls(
    context: LoweringContext, fields: Fields, stats: RowStats, inputs: RowInputs
) -> tuple[jax.Array, jax.Array]:
    counted = _find_counted_rows(fields, stats, inputs)
    stats = jax.tree.map(functools.partial(apply_mask, counted), stats)
    inputs = _prepare_inputs(context, counted, inputs)
    log_probs = terms.compute_log_probs(fields, inputs, stats.normalizers)
    log_probs = [_clip_log_probs(inputs, x) for x in log_probs]
    kls = terms.compute_terms(context, fields, inputs, log_probs)["mixture_kls"]
    return jax.tree.map(lambda x: apply_mask(counted, x.sum(fields.axis, keepdims=True)), kls)
