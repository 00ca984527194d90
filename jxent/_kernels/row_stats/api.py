"""`compute_row_stats`: the choice of an implementation, and the JVP rule above all of them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.arithmetic import (
    apply_mask,
    broadcast_to_common_rank,
    get_broadcast_shape,
    select_nan,
)
from jxent._kernels.autodiff import define_jvp
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.row_stats import cpu, gpu, reference
from jxent._kernels.row_stats.derivatives import compute_stats_tangents, drop_constant_fields
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats

_IMPLEMENTATIONS: dict[str, Any] = {"cpu": cpu, "cuda": gpu}


def compute_row_stats(fields: Fields, inputs: RowInputs) -> RowStats:
    """The statistics of whole rows, differentiable to any order by every float input.

    Options, class weights and `beta` must have the dtype of `fields`.
    """
    return _compute_differentiably(fields, broadcast_to_common_rank(inputs))


def apply_formula[T](
    fields: Fields, inputs: RowInputs, formula: Callable[..., T], extras: Any
) -> T:
    """`formula(stats, inputs, extras)`: a loss of each row, and a pytree of other results.

    The fused layer has a function of this signature too. So `formula` must close over no array and
    read no logit, and `extras` must be a pytree of scalars and of arrays with a value for each row.
    """
    return formula(compute_row_stats(fields, inputs), inputs, extras)


def compute_partial_stats(context: LoweringContext, fields: Fields, inputs: RowInputs) -> RowStats:
    """The statistics of some columns, to merge. They are arbitrary in a row that is not present."""
    implementation = _IMPLEMENTATIONS.get(context.platform)
    if implementation is None or not implementation.supports(fields, inputs):
        implementation = reference
    stats = implementation.compute_row_stats(context, fields, inputs)
    rows = get_broadcast_shape(jax.tree.map(lambda x: _get_row_shape(fields, x), inputs))

    def broadcast_to_rows(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, jnp.broadcast_shapes(x.shape, rows))

    return jax.tree.map(broadcast_to_rows, stats)


def finalize_stats(stats: RowStats, present: jax.Array | None) -> RowStats:
    """Whole rows' statistics: 0 if a row is not present, else NaN if it has no class."""
    if stats.normalizers:
        has_no_class = (x.row_max == -jnp.inf for x in stats.normalizers)
        is_invalid = functools.reduce(jnp.logical_or, has_no_class)
        softmax = stats._replace(label_logit=None, rank_counts=None)
        softmax = jax.tree.map(functools.partial(select_nan, is_invalid), softmax)
        stats = softmax._replace(label_logit=stats.label_logit, rank_counts=stats.rank_counts)
    return jax.tree.map(functools.partial(apply_mask, present), stats)


def _get_row_shape(fields: Fields, x: jax.Array) -> Any:
    shape = [1 if i - x.ndim == fields.axis else n for i, n in enumerate(x.shape)]
    return jax.ShapeDtypeStruct(shape, x.dtype)


def _compute_stats(fields: Fields, inputs: RowInputs) -> RowStats:
    def run(context: LoweringContext, inputs: RowInputs) -> RowStats:
        return finalize_stats(compute_partial_stats(context, fields, inputs), inputs.present)

    return dispatch_at_lowering(run, inputs, shared_count=0)


def _compute_stats_jvp(fields: Fields, inputs: RowInputs, tangents: Any) -> Any:
    stats = _compute_differentiably(fields, inputs)
    shapes = drop_constant_fields(stats)

    def run(context: LoweringContext, inputs: RowInputs, stats: RowStats, tangents: Any) -> Any:
        call = lambda fn, *args: fn(*args)  # noqa: E731 (Whole rows are one chunk.)
        return compute_stats_tangents(context, fields, call, inputs, stats, tangents)

    args = inputs, stats, tangents
    return stats, dispatch_at_lowering(run, *args, shared_count=0, output_shapes=shapes)


_compute_differentiably = define_jvp(_compute_stats, _compute_stats_jvp)
