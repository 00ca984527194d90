"""Chunks of tokens. Each holds whole rows, so one matmul serves its value and its gradient.

The tokens must be on one device. Those that are present go first, and empty chunks are skipped.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import combine_masks
from jxent._kernels.autodiff import map_tangents
from jxent._kernels.linear.loops import make_zeros, run_loop
from jxent._kernels.linear.matmul import (
    Layer,
    Matmul,
    Tokens,
    backpropagate_matmuls,
    differentiate_logits,
)


class TokenChunks(NamedTuple):
    """A tiling of the token axes, flattened."""

    size: int
    skips_padding: bool
    split_count: int = 1
    """A chunk's logits are computed in this many parts, as they outweigh their rounded gradient."""
    accumulates_in_place: bool = False
    """Whether a bfloat16 kernel's gradient is summed in bfloat16, and not in float32."""


def scan_chunks(
    chunks: TokenChunks, step: Callable[[Tokens, Any], Any], tokens: Tokens, carry: Any = None
) -> tuple[Any, Any]:
    """Applies `outputs, carry = step(chunk, carry)`. A skipped token's outputs are zeros."""
    batch, size = jax.tree.leaves(tokens)[0].shape[:-1], chunks.size
    token_count = math.prod(batch)
    tokens = jax.tree.map(lambda x: x.reshape(token_count, x.shape[-1]), tokens)
    chunk_count, order = -(-token_count // size), None
    if chunks.skips_padding and (present := tokens.rows.present) is not None:
        (order,) = jnp.nonzero(present[:, 0], size=chunk_count * size, fill_value=token_count)
        order = order.reshape(chunk_count, size)

    def take_chunk(index: jax.Array) -> tuple[Tokens, Callable[..., jax.Array]]:
        if order is None:  # A matmul reads a slice in place. The last one overlaps the one before.
            start = jnp.minimum(index * size, token_count - size)
            chunk = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tokens)
            is_new = start + jnp.arange(size, dtype=jnp.int32) >= index * size
            write_fn = lambda x, part: lax.dynamic_update_slice_in_dim(x, part, start, 0)  # noqa: E731
        else:
            indices = order[index]
            chunk = jax.tree.map(lambda x: jnp.take(x, indices, 0, mode="clip"), tokens)
            is_new = indices < token_count
            write_fn = lambda x, part: x.at[indices].set(part, mode="drop")  # noqa: E731
        if order is not None or token_count % size:
            present = combine_masks(chunk.rows.present, is_new[:, None])
            chunk = chunk._replace(rows=chunk.rows._replace(present=present))
        return chunk, write_fn

    def run_chunk(state: Any, index: jax.Array) -> Any:
        chunk, write_fn = take_chunk(index)
        outputs, carry = jitted_step(chunk, state[1])
        return jax.tree.map(write_fn, state[0], outputs), carry

    def run_unless_empty(state: Any, index: jax.Array) -> Any:
        assert order is not None
        return lax.cond(order[index, 0] < token_count, run_chunk, lambda x, _: x, state, index)

    jitted_step = jax.jit(step)  # So that it is traced once.
    shapes = jax.eval_shape(lambda: jitted_step(take_chunk(jnp.int32(0))[0], carry)[0])
    outputs = jax.tree.map(lambda x: jnp.zeros((token_count, x.shape[-1]), x.dtype), shapes)
    body = run_chunk if order is None else run_unless_empty
    outputs, carry = run_loop(body, (outputs, carry), chunk_count, reverse=True)
    return jax.tree.map(lambda x: x.reshape(*batch, x.shape[-1]), outputs), carry


def compute_gradients(
    chunks: TokenChunks,
    matmuls: Sequence[Matmul],
    scalar_fn: Callable[..., Any],
    layer: Layer,
    tokens: Tokens,
    like: tuple[Layer, Tokens],
) -> tuple[Any, tuple[Layer, Tokens]]:
    """The auxiliary results and the gradients of `differentiate_logits`'s `scalar_fn`."""

    def differentiate_chunk(chunk: Tokens) -> Any:
        fn = lambda part: differentiate_logits(matmuls, scalar_fn, layer, part, like)  # noqa: E731
        if chunks.split_count == 1:
            return fn(chunk)
        part_shape = chunks.split_count, chunks.size // chunks.split_count
        parts = jax.tree.map(lambda x: x.reshape(*part_shape, x.shape[-1]), chunk)
        auxiliary, layer_grads, tokens_grads = lax.map(fn, parts)
        joined = jax.tree.map(lambda x: lax.collapse(x, 0, 2), (auxiliary, tokens_grads))
        return joined[0], jax.tree.map(lambda x: x.sum(0), layer_grads), joined[1]

    def step(chunk: Tokens, totals: Layer) -> Any:
        auxiliary, *grads = differentiate_chunk(chunk)
        results = backpropagate_matmuls(matmuls, layer, chunk.rows, grads, (totals, like[1]))
        # With equal dtypes, XLA folds this sum into the matmul, which then updates in place.
        return (auxiliary, results[1]), jax.tree.map(jnp.add, totals, results[0])

    def make_accumulator(x: Any) -> jax.Array:
        is_in_place = chunks.accumulates_in_place and x.ndim == 2
        return make_zeros(x, None if is_in_place else matmuls[0].result_dtype)

    totals = jax.tree.map(make_accumulator, like[0])
    (auxiliary, tokens_grads), totals = scan_chunks(chunks, step, tokens, totals)
    return auxiliary, map_tangents(lambda x, y: y.astype(x.dtype), like, (totals, tokens_grads))
