"""The entry points of the fused layer, which mirror those of `row_stats.api`."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.linear.matmul import Head, Layer, Tokens, get_values
from jxent._kernels.linear.problem import Call, broadcast_tokens
from jxent._kernels.linear.saved_gradient import compute_loss
from jxent._kernels.linear.stats import compute_stats
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats


def compute_linear_stats(
    call: Call, heads: tuple[Head, ...], fields: Fields, rows: RowInputs
) -> tuple[RowStats, Any]:
    """The statistics, and the best classes if those are the labels."""
    return compute_stats(call._replace(fields=fields), _split_shared(heads, rows))


def apply_formula(
    call: Call,
    heads: tuple[Head, ...],
    scale: jax.Array,
    fields: Fields,
    rows: RowInputs,
    formula: Callable[..., tuple[jax.Array, Any]],
    extras: Any,
) -> tuple[jax.Array, Any]:
    """`row_stats.api.apply_formula`, with the first result summed as `call` says, times `scale`."""
    layer, tokens = _split_shared(heads, rows, extras)
    inputs = layer, jax.lax.stop_gradient(scale), tokens
    loss, stats = compute_loss(call._replace(fields=fields, formula=formula), inputs)
    return loss, formula(stats, tokens.rows, tokens.extras)[1]


def _split_shared(heads: Any, rows: RowInputs, extras: Any = None) -> tuple[Layer, Tokens]:
    """Gives every option the token axes, so that a `vmap` over it shares the kernel."""
    layer = Layer(heads, jax.tree.map(jnp.ravel, rows.class_weights))
    tokens = jax.tree.map(jnp.atleast_1d, Tokens(rows._replace(class_weights=None), extras))
    return layer, broadcast_tokens(tokens, get_values(rows)[0].shape[:-1])
