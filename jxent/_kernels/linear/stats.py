"""`RowStats` in chunks, with a backward pass that computes the logits again: four matmuls."""

import functools
from typing import Any

import jax

from jxent._kernels.arithmetic import apply_mask, combine_masks
from jxent._kernels.autodiff import (
    define_jvp,
    map_tangents,
    replace_leaves,
    select_primals,
    sum_to_shape,
)
from jxent._kernels.dispatch import LoweringContext, dispatch_at_lowering
from jxent._kernels.linear import class_chunks, tiling, token_chunks
from jxent._kernels.linear.matmul import Layer, Tokens, get_values, project_rows
from jxent._kernels.linear.problem import Call, align_tokens, describe_problem
from jxent._kernels.linear.token_chunks import TokenChunks
from jxent._kernels.row_stats import derivatives
from jxent._kernels.row_stats.api import compute_partial_stats, finalize_stats
from jxent._kernels.row_stats.types import RowInputs, RowStats
from jxent._kernels.selection import api as selection


def _compute_whole_rows(
    context: LoweringContext, call: Call, layer: Layer, rows: RowInputs
) -> tuple[RowStats, Any]:
    rows, indices = project_rows(call.matmuls, layer, rows), None
    if rows.labels is None and call.candidate_count is not None:
        indices = selection.top_k(get_values(rows)[0], call.candidate_count, True)[1]
        rows = rows._replace(labels=indices)
    return finalize_stats(compute_partial_stats(context, call.fields, rows), rows.present), indices


def _compute_stats_in_chunks(call: Call, inputs: tuple[Layer, Tokens]) -> tuple[RowStats, Any]:
    def run(context: LoweringContext, layer: Layer, tokens: Tokens) -> Any:
        tokens = align_tokens(tokens)
        chunks = tiling.choose_forward_tiling(describe_problem(context, call, layer, tokens))
        by_token = chunks if isinstance(chunks, TokenChunks) else chunks.within

        def compute_rows(rows: RowInputs) -> Any:
            if (
                isinstance(chunks, TokenChunks)
                or chunks.chunk_count == 1
                or call.candidate_count == 0
            ):
                return _compute_whole_rows(context, call, layer, rows)
            options = call.fields, call.candidate_count or 0
            return class_chunks.compute_stats(context, chunks, *options, layer, rows)

        if by_token is None:
            stats, indices = compute_rows(tokens.rows)
        else:
            step = lambda chunk, _: (compute_rows(chunk.rows), None)  # noqa: E731
            stats, indices = token_chunks.scan_chunks(by_token, step, tokens)[0]
        return stats, jax.tree.map(functools.partial(apply_mask, tokens.rows.present), indices)

    shapes = get_stats_shapes(call, *inputs)
    return dispatch_at_lowering(run, *inputs, shared_count=1, output_shapes=shapes)


def get_stats_shapes(call: Call, layer: Layer, tokens: Tokens) -> tuple[RowStats, Any]:
    fn = functools.partial(_compute_whole_rows, LoweringContext(), call)
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (layer, tokens.rows))
    return jax.eval_shape(fn, *shapes)


def _compute_stats_jvp(call: Call, inputs: tuple[Layer, Tokens], tangents: Any) -> Any:
    (stats, indices), (layer, tokens) = compute_stats(call, inputs), inputs
    rows = tokens.rows if indices is None else tokens.rows._replace(labels=indices)
    stats_dot = compute_stats_tangents(call, (layer, tangents[0]), rows, tangents[1].rows, stats)
    return (stats, indices), (stats_dot, None)


def compute_stats_tangents(call: Call, *args: Any) -> RowStats:
    """Takes `(layer, layer_dot), rows, rows_dot, stats`. Its transpose is the backward pass."""

    def run(context: LoweringContext, shared: Any, rows: Any, rows_dot: Any, stats: Any) -> Any:
        layer, layer_dot = shared
        rows = align_tokens(Tokens(replace_leaves(rows, select_primals(rows, rows_dot)))).rows
        problem = describe_problem(
            context, call, layer, Tokens(rows), (layer_dot, Tokens(rows_dot))
        )
        sum_fn = functools.partial(
            class_chunks.sum_over_chunks, tiling.choose_class_chunks(problem)
        )
        operands = (layer, rows), stats, (layer_dot, rows_dot)
        return derivatives.compute_stats_tangents(context, call.fields, sum_fn, *operands)

    def transpose(context: LoweringContext, args: Any, cotangents: RowStats) -> Any:
        (layer, layer_dot), rows, rows_dot, stats = args
        if jax.tree.leaves(cotangents.mixture_kls):  # It is part of a higher derivative.
            return None
        rows = replace_leaves(rows, select_primals(rows, rows_dot))
        if call.candidate_count is not None and call.fields.ties is None:
            # There is no label to mark padding, so a caller may just leave its results unused.
            is_zero = ((x == 0).all(-1, keepdims=True) for x in jax.tree.leaves(cotangents))
            rows = rows._replace(zero_weight=functools.reduce(combine_masks, is_zero))
        tokens = align_tokens(Tokens(rows, (stats, cotangents)))
        like = layer_dot, map_tangents(lambda _, x: x, Tokens(rows_dot), tokens)

        def compute_scalar(point: Tokens, variables: Tokens) -> Any:
            stats, cotangents = point.extras
            operands = call.fields, stats, point.rows, variables.rows
            surrogate = derivatives.compute_surrogate(context, *operands)
            terms = map_tangents(
                lambda x, y: (x * y).sum(), cotangents._replace(mixture_kls=None), surrogate
            )
            return sum(jax.tree.leaves(terms)), None

        chunks = tiling.choose_backward_tiling(describe_problem(context, call, layer, tokens, like))
        operands = compute_scalar, layer, tokens, like
        if isinstance(chunks, TokenChunks):
            _, grads = token_chunks.compute_gradients(chunks, call.matmuls, *operands)
        else:
            grads = class_chunks.compute_gradients(chunks, *operands)
        rows_grads = jax.tree.map(sum_to_shape, grads[1].rows, rows_dot)
        return (None, grads[0]), None, rows_grads, None

    shapes = derivatives.drop_constant_fields(args[-1])
    return dispatch_at_lowering(
        run, *args, shared_count=1, output_shapes=shapes, transpose=transpose
    )


compute_stats = define_jvp(_compute_stats_in_chunks, _compute_stats_jvp)
