"""Chunks of classes. They leave the token axes alone, however those are sharded.

The class axis is viewed as `shard_count` equal shards, and a chunk takes the same columns from
each. So no chunk moves between devices, whether or not that axis is sharded. Within a chunk the
shards are one more row axis, so that devices exchange nothing until the loop has ended.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import apply_mask, cast_tree
from jxent._kernels.autodiff import map_tangents
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.linear import matmul, token_chunks
from jxent._kernels.linear.loops import make_zeros, run_loop
from jxent._kernels.linear.matmul import Head, Layer, Matmul, Tokens
from jxent._kernels.row_stats import terms
from jxent._kernels.row_stats.api import compute_partial_stats, finalize_stats
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.merge import merge_row_stats, reduce_row_stats
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats
from jxent._kernels.selection import api as selection


class ClassChunks(NamedTuple):
    """Each chunk has `width` adjacent classes of each shard. The last overlaps the one before."""

    matmuls: Sequence[Matmul]
    shard_size: Any
    width: Any
    shard_count: int = 1
    within: token_chunks.TokenChunks | None = None
    """Splits each chunk by token too, in order to skip padding."""

    @property
    def chunk_count(self) -> int:
        return 1 if self.width == self.shard_size else -(-self.shard_size // self.width)

    def get_start(self, index: jax.Array) -> jax.Array:
        """A chunk's first column in each shard."""
        return jnp.minimum(index * self.width, self.shard_size - self.width)

    def get_shard_starts(self, rank: int) -> jax.Array:
        """The first class of each shard, with shape `(..., shard_count, 1)`."""
        starts = jnp.arange(self.shard_count, dtype=jnp.int32)[:, None] * self.shard_size
        return lax.broadcast_to_rank(starts, rank)

    def take(self, layer: Layer, index: jax.Array) -> Layer:
        """A chunk's part of `layer`."""

        def take_array(axis: int, x: jax.Array) -> jax.Array:
            part = self._split_shards(x, axis), self.get_start(index), self.width, axis + 1
            return lax.collapse(lax.dynamic_slice_in_dim(*part), axis, axis + 2)

        return self._map_layer(take_array, layer) if self.chunk_count > 1 else layer

    def put(self, layer: Layer, part: Layer, index: jax.Array) -> Layer:
        """`layer`, with a chunk's `part` written into it."""

        def put_array(axis: int, x: jax.Array, part: jax.Array) -> jax.Array:
            x, part = self._split_shards(x, axis), self._split_shards(part.astype(x.dtype), axis)
            x = lax.dynamic_update_slice_in_dim(x, part, self.get_start(index), axis + 1)
            return lax.collapse(x, axis, axis + 2)

        return self._map_layer(put_array, layer, part) if self.chunk_count > 1 else part

    def localize(self, rows: RowInputs, index: jax.Array) -> RowInputs:
        """A chunk's projected rows, with an axis of shards, and labels that index its columns."""
        split_fn = lambda x: self._split_shards(x, x.ndim - 1)  # noqa: E731
        by_class = jax.tree.map(split_fn, (matmul.get_values(rows), rows.class_weights))
        rows = matmul.replace_values(_add_shard_axis(rows), by_class[0])
        rows, rank = rows._replace(class_weights=by_class[1]), by_class[0][0].ndim
        if self.chunk_count == 1:
            return rows
        start, first_new = self.get_start(index), index * self.width
        if self.shard_size % self.width:
            is_new = start + jnp.arange(self.width, dtype=jnp.int32) >= first_new
            allowed = lax.broadcast_to_rank(is_new, rank)
            rows = rows._replace(logits=tuple(x._replace(allowed=allowed) for x in rows.logits))
        if rows.labels is None:
            return rows
        columns = rows.labels - self.get_shard_starts(rank)
        is_inside = (columns >= first_new) & (columns < start + self.width)
        return rows._replace(labels=apply_mask(is_inside, columns - start, -1))

    def project(self, layer: Layer, rows: RowInputs, index: jax.Array) -> RowInputs:
        """The `localize`d logits of a chunk."""
        return self.localize(
            matmul.project_rows(self.matmuls, self.take(layer, index), rows), index
        )

    def _split_shards(self, x: jax.Array, axis: int) -> jax.Array:
        sizes = self.shard_count, x.shape[axis] // self.shard_count
        return x.reshape(*x.shape[:axis], *sizes, *x.shape[axis + 1 :])

    def _map_layer(self, fn: Callable[..., jax.Array], *layers: Layer) -> Layer:
        """Applies `fn(class_axis, *arrays)`."""
        heads = tuple(Head(each.class_axis, 0) for each in self.matmuls)
        axes = Layer(heads, 0)
        return map_tangents(lambda x, axis, *rest: fn(axis, x, *rest), layers[0], axes, *layers[1:])


def sum_over_chunks(chunks: ClassChunks, fn: Callable[..., Any], stats: Any, *inputs: Any) -> Any:
    """The sum of `fn(stats, *chunk_rows)`, for `inputs` that are pairs of a layer and rows."""

    @jax.jit
    def compute_term(index: jax.Array) -> Any:
        return fn(_add_shard_axis(stats), *(chunks.project(x, y, index) for x, y in inputs))

    add_term = lambda total, index: jax.tree.map(jnp.add, total, compute_term(index))  # noqa: E731
    zeros = make_zeros(jax.eval_shape(compute_term, jnp.int32(0)))
    return jax.tree.map(lambda x: x.sum(-2), run_loop(add_term, zeros, chunks.chunk_count))


def compute_stats(
    context: LoweringContext,
    chunks: ClassChunks,
    fields: Fields,
    candidate_count: int,
    layer: Layer,
    rows: RowInputs,
) -> tuple[RowStats, jax.Array | None]:
    """The statistics of whole rows. Without labels, the best classes are labels, and are returned.

    A chunk cannot count the classes that rank before a label, whose logit may come later. So ranks
    are counted among the best `candidate_count` classes.
    """
    is_jensen_shannon = fields.divergence == "jensen_shannon"
    divergence = None if is_jensen_shannon else fields.divergence
    chunk_fields = fields._replace(ties=None, divergence=divergence, is_chunk=True)
    temperature = _add_shard_axis(rows.logits[0].temperature)
    k = min(candidate_count, chunks.width)

    @jax.jit
    def compute_chunk(index: jax.Array) -> Any:
        inputs, candidates = chunks.project(layer, rows, index), None
        if k:
            scores = apply_mask(inputs.logits[0].allowed, inputs.logits[0].values, -jnp.inf)
            values, columns = selection.select_local_top_k(context, scores, k, True)
            start = chunks.get_start(index) + chunks.get_shard_starts(scores.ndim)
            candidates = values, columns + start
        return compute_partial_stats(context, chunk_fields, inputs), candidates

    def merge_chunk(carry: Any, index: jax.Array) -> Any:
        stats, candidates = chunk = compute_chunk(index)
        if k:  # A tie goes to the earlier candidate, which is the lower class.
            values, classes = jax.tree.map(lambda *x: jnp.concatenate(x, -1), carry[1], candidates)
            values, columns = selection.select_local_top_k(context, values, k, True)
            candidates = values, selection.take(classes, columns)
        merged = merge_row_stats(carry[0], stats, temperature), candidates
        return jax.tree.map(functools.partial(jnp.where, index == 0), chunk, merged)

    initial = make_zeros(jax.eval_shape(compute_chunk, jnp.int32(0)))
    stats, candidates = run_loop(merge_chunk, initial, chunks.chunk_count)
    stats, indices = reduce_row_stats(stats, temperature, -2), None
    if fields.ties is not None and rows.labels is not None:
        label, score = _add_shard_axis((rows.labels, stats.label_logit))
        operands = Logits(candidates[0]), score, (candidates[1], label)
        counts = (
            x.sum((-2, -1), jnp.int32) for x in terms.compute_rank_terms(fields.ties, *operands)
        )
        counts = tuple(jnp.broadcast_to(x[..., None], stats.label_logit.shape) for x in counts)
        stats = stats._replace(rank_counts=counts)
    elif k:
        values, indices = selection.merge_shards(candidates, candidate_count, True)
        stats = stats._replace(label_logit=values)
    if is_jensen_shannon:

        def sum_chunk(stats: RowStats, inputs: RowInputs) -> RowStats:
            return terms.sum_fields(context, fields, inputs, stats)._replace(normalizers=())

        sums = sum_over_chunks(chunks, sum_chunk, stats, (layer, rows))
        stats = sums._replace(normalizers=stats.normalizers)
    return finalize_stats(stats, rows.present), indices


def compute_gradients(
    chunks: ClassChunks,
    scalar_fn: Callable[..., Any],
    layer: Layer,
    tokens: Tokens,
    like: tuple[Layer, Tokens],
) -> tuple[Layer, Tokens]:
    """The gradients of `differentiate_logits`'s `scalar_fn`, which must be a sum over classes."""
    matmuls, (layer_grads, tokens_grads) = chunks.matmuls, make_zeros(like)
    if chunks.chunk_count > 1:
        # Once for all chunks. A NaN in a token that counts still shows in its normalizer.
        heads = zip(matmuls, like[0].heads, matmul.get_values(tokens.rows), strict=True)
        hidden = [x if head.kernel is None else each.zero_non_finite(x) for each, head, x in heads]
        tokens = tokens._replace(rows=matmul.replace_values(tokens.rows, hidden))
        matmuls = [each._replace(has_padding=False) for each in matmuls]
        # This chunk is overwritten. It makes the partitioner shard the gradient as the kernel is.
        layer_grads = chunks.put(layer_grads, chunks.take(layer, jnp.int32(0)), jnp.int32(0))
        tokens_grads = cast_tree(tokens_grads, matmuls[0].result_dtype)

    def add_chunk(totals: Any, index: jax.Array) -> Any:
        def compute_scalar(*pair: Tokens) -> Any:
            if chunks.chunk_count == 1:  # Reshaped logits could not share their gradient's buffer.
                return scalar_fn(*pair)
            return scalar_fn(
                *(Tokens(chunks.localize(x.rows, index), _add_shard_axis(x.extras)) for x in pair)
            )

        part = chunks.take(layer, index)
        if chunks.within is None:
            _, *grads = matmul.differentiate_logits(matmuls, compute_scalar, part, tokens, like)
            grads = matmul.backpropagate_matmuls(matmuls, part, tokens.rows, grads, totals)
        else:
            operands = compute_scalar, part, tokens, (chunks.take(totals[0], index), totals[1])
            _, grads = token_chunks.compute_gradients(chunks.within, matmuls, *operands)
        add_fn = lambda total, x: total + x.astype(total.dtype)  # noqa: E731
        return chunks.put(totals[0], grads[0], index), jax.tree.map(add_fn, totals[1], grads[1])

    grads = run_loop(add_chunk, (layer_grads, tokens_grads), chunks.chunk_count, reverse=True)
    return jax.tree.map(lambda x, y: y.astype(x.dtype), like, grads)


def _add_shard_axis[T](tree: T) -> T:
    return jax.tree.map(lambda x: x[..., None, :], tree)
