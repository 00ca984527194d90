"""A loss whose gradient comes from the forward pass's logits: three matmuls.

The backward pass only scales the saved gradient, so its cotangent must be one number for all that
the gradient sums over: all tokens for the kernel's, and each token alone with a frozen kernel and
one label. In every other case, the derivative is that of `stats.py`.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.arithmetic import apply_mask, multiply_no_nan
from jxent._kernels.autodiff import (
    apply_jvp,
    define_jvp,
    map_tangents,
    replace_leaves,
    sum_to_shape,
)
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.linear import tiling, token_chunks
from jxent._kernels.linear.matmul import Layer, Tokens
from jxent._kernels.linear.problem import (
    Call,
    align_tokens,
    broadcast_tokens,
    describe_problem,
    get_static_size,
    get_token_shape,
)
from jxent._kernels.linear.stats import compute_stats, compute_stats_tangents, get_stats_shapes
from jxent._kernels.row_stats import derivatives
from jxent._kernels.row_stats.api import compute_row_stats
from jxent._kernels.row_stats.types import RowStats

type Inputs = tuple[Layer, jax.Array, Tokens]
"""The scalar is a constant factor of the loss."""


def _sum_formula(call: Call, scale: jax.Array, stats: RowStats, tokens: Tokens) -> jax.Array:
    losses = call.formula(stats, tokens.rows, tokens.extras)[0]
    losses = broadcast_tokens(losses, get_token_shape((losses, tokens)))
    return scale * losses.sum(range(-1 - call.summed_axis_count, -1), keepdims=True)


def _compute_loss_from_stats(call: Call, inputs: Inputs) -> tuple[jax.Array, RowStats]:
    layer, scale, tokens = inputs
    stats = compute_stats(call, (layer, Tokens(tokens.rows)))[0]
    return _sum_formula(call, scale, stats, tokens), stats


def _compute_loss_jvp(call: Call, inputs: Inputs, tangents: Any) -> Any:
    (layer, scale, tokens), (layer_dot, _, tokens_dot) = inputs, tangents
    like = jax.tree.map(_get_saved_shape, (layer_dot, tokens_dot))
    is_frozen = not jax.tree.leaves(layer_dot)
    is_one_sum = call.summed_axis_count == len(get_token_shape(tokens))
    problem = describe_problem(LoweringContext(), call, layer, tokens, like)
    gradient_bytes = sum(get_static_size(x.size) * x.dtype.itemsize for x in jax.tree.leaves(like))
    if not (
        jax.tree.leaves((layer_dot, tokens_dot.rows))
        and (is_frozen or is_one_sum)
        and (tokens.rows.labels is None or tokens.rows.labels.shape[-1] == 1)
        and tiling.can_save_gradient(problem, gradient_bytes)
    ):
        return apply_jvp(functools.partial(_compute_loss_from_stats, call), inputs, tangents)
    stats, grads, factor = dispatch_at_lowering(
        functools.partial(_run_forward, call, like),
        *inputs,
        shared_count=2 if is_frozen else None,
        output_shapes=(get_stats_shapes(call, layer, tokens)[0], like, scale),
    )
    loss = _sum_formula(call, scale, stats, tokens)
    return (loss, stats), dispatch_at_lowering(
        functools.partial(_compute_tangents, call),
        *((layer, layer_dot, grads[0], scale), tokens, tokens_dot, (stats, grads[1], factor)),
        shared_count=1,
        output_shapes=(loss, derivatives.drop_constant_fields(stats)),
        transpose=functools.partial(_scale_saved_gradient, call, like),
    )


def _get_saved_shape(x: jax.Array) -> jax.ShapeDtypeStruct:
    """Unscaled, a gradient could overflow or underflow in float16. bfloat16 has float32's range."""
    keeps_dtype = x.dtype.itemsize >= 4 or x.dtype == jnp.bfloat16
    return jax.ShapeDtypeStruct(x.shape, x.dtype if keeps_dtype else jnp.float32)


def _choose_chunks(
    context: LoweringContext, call: Call, like: Any, layer: Layer, tokens: Tokens
) -> token_chunks.TokenChunks | None:
    # Under `vmap`, the gradient of the layer would be saved once for each element.
    if jax.tree.leaves(like[0]) and (context.vmap_size != 1 or context.has_vmap_axis):
        return None
    return tiling.choose_token_chunks(describe_problem(context, call, layer, tokens, like))


def _run_forward(
    call: Call, like: Any, context: LoweringContext, layer: Layer, scale: jax.Array, tokens: Tokens
) -> tuple[RowStats, Any, jax.Array]:
    """The statistics, the gradients, and the factor that those still lack."""
    chunks, tokens = _choose_chunks(context, call, like, layer, tokens), align_tokens(tokens)
    applied, remaining = jnp.ones_like(scale), scale
    if chunks is None:
        # The gradient was promised before the context was known. If it goes unused, XLA drops it.
        def compute_total(variables: Any) -> jax.Array:
            moved = replace_leaves((layer, tokens), variables)
            return _compute_loss_from_stats(call, (moved[0], applied, moved[1]))[0].sum()

        whole = layer, broadcast_tokens(tokens, get_token_shape(tokens))
        grads = jax.grad(compute_total)(map_tangents(lambda _, x: x, like, whole))
        stats = compute_stats(call, (layer, Tokens(tokens.rows)))[0]
        return stats, jax.tree.map(lambda x, y: y.astype(x.dtype), like, grads), remaining
    # Scaling afterwards takes a second array of the kernel's size, but scaling first makes a
    # 16-bit gradient of the logits round each label's -1.
    if chunks.accumulates_in_place or all(x.operand_dtype == scale.dtype for x in call.matmuls):
        applied, remaining = remaining, applied

    def compute_chunk_loss(_: Tokens, chunk: Tokens) -> tuple[jax.Array, RowStats]:
        stats = compute_row_stats(call.fields, chunk.rows)
        losses = call.formula(stats, chunk.rows, chunk.extras)[0]
        return applied * apply_mask(chunk.rows.present, losses).sum(), stats

    operands = compute_chunk_loss, layer, tokens, like
    return *token_chunks.compute_gradients(chunks, call.matmuls, *operands), remaining


def _compute_tangents(
    call: Call, _: LoweringContext, shared: Any, tokens: Tokens, tokens_dot: Any, saved: Any
) -> tuple[jax.Array, RowStats]:
    stats_dot = compute_stats_tangents(call, shared[:2], tokens.rows, tokens_dot.rows, saved[0])
    sum_fn = lambda x: _sum_formula(call, shared[3], *x)  # noqa: E731
    return apply_jvp(sum_fn, (saved[0], tokens), (stats_dot, tokens_dot))[1], stats_dot


def _scale_saved_gradient(
    call: Call, like: Any, context: LoweringContext, args: Any, cotangents: Any
) -> Any:
    """The transpose of `_compute_tangents`, if only the loss has a cotangent."""
    (layer, layer_dot, layer_grads, _), tokens, tokens_dot, (_, tokens_grads, factor) = args
    if jax.tree.leaves(cotangents[1]) or _choose_chunks(context, call, like, layer, tokens) is None:
        return None
    # `vmap` may have added axes to the factor.
    scale = cotangents[0] * factor.reshape(factor.shape + (1,) * (cotangents[0].ndim - factor.ndim))

    def scale_tokens(grad: jax.Array, tangent: jax.Array) -> jax.Array:
        token_scale = apply_mask(tokens.rows.present, scale)
        return sum_to_shape(multiply_no_nan(grad.astype(scale.dtype), token_scale), tangent)

    def scale_layer(grad: jax.Array, tangent: jax.Array) -> jax.Array:
        return (grad.astype(scale.dtype) * scale.reshape(())).astype(tangent.dtype)

    layer_grads = jax.tree.map(scale_layer, layer_grads, layer_dot)
    return (
        (None, layer_grads, None, None),
        None,
        jax.tree.map(scale_tokens, tokens_grads, tokens_dot),
        None,
    )


compute_loss = define_jvp(_compute_loss_from_stats, _compute_loss_jvp)
