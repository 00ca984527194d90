"""Chooses between token chunks and class chunks, and sizes them to a memory budget.

Sizes are in bytes, for one device and one element of any `vmap`.
"""

import math

import jax
import jax.numpy as jnp

from jxent._kernels.linear.class_chunks import ClassChunks
from jxent._kernels.linear.problem import Problem
from jxent._kernels.linear.token_chunks import TokenChunks

TARGET_MEMORY_FRACTION = 0.093
"""Of the unfused step's temporary memory: a tenth, less a margin."""
MAX_MEMORY_FRACTION = 0.6
"""Of the unfused logits. The rest is for the copies that XLA makes."""
MEMORY_MARGIN_BYTES = 24 * 2**20
"""Allow this much above the unfused memory before choosing a slower tiling."""
MIN_CHUNK_COUNT, MAX_CHUNK_COUNT = 12, 22
MAX_IN_PLACE_CHUNK_COUNT = 4
"""A bfloat16 accumulator of `n` chunks has up to `sqrt((n + 1) / 2)` times one rounding's error."""
LANE_COUNT = 128
"""Of a TPU. Class chunks are a multiple of it."""
MULTIPLICATIONS_PER_CANDIDATE = 2**15
"""Selecting one of a chunk's best logits takes a quarter of the time of this many."""


def can_save_gradient(problem: Problem, gradient_bytes: int) -> bool:
    """Whether the forward pass may compute the gradient. A `scan` keeps it for each step."""
    fits = gradient_bytes <= 0.9 * problem.unfused_bytes
    return fits and not _is_small(problem) and (problem.is_local or not problem.kernel_grad_size)


def choose_forward_tiling(problem: Problem) -> TokenChunks | ClassChunks:
    """For the statistics."""
    by_token, by_class = choose_token_chunks(problem), choose_class_chunks(problem)
    if by_token is None or by_class.chunk_count == 1:
        return by_token or by_class
    # Class chunks can be smaller, but skip no padding, and select from each row many times.
    is_oversized = by_token.size * problem.class_count > 4 * problem.chunk_size_range[1]
    selection_cost = problem.candidate_count * by_class.chunk_count * MULTIPLICATIONS_PER_CANDIDATE
    is_cheap = selection_cost <= problem.hidden_size * problem.class_count
    prefers_classes = is_oversized and is_cheap and len(problem.matmuls) == 1
    return by_class if prefers_classes and not problem.is_masked else by_token


def choose_backward_tiling(problem: Problem) -> TokenChunks | ClassChunks:
    """For a gradient that recomputes the logits."""
    by_token, by_class = choose_token_chunks(problem), choose_class_chunks(problem)
    # Class chunks write each entry of the kernel's gradient once, but sum the hidden states'.
    prefers_classes = by_token is not None and by_token.accumulates_in_place
    return by_class if by_token is None or (prefers_classes and not problem.is_masked) else by_token


def choose_token_chunks(problem: Problem) -> TokenChunks | None:
    """Chunks of enough tokens to be fast, if they fit."""
    if not problem.is_local or _is_small(problem):
        return None
    token_count, class_count = problem.token_count, problem.class_count
    is_cpu, budget = problem.context.platform == "cpu", _get_memory_budget(problem)
    logit_bytes, grad_bytes = (
        class_count * problem.logit_bytes,
        class_count * problem.logits_grad_bytes,
    )
    wide_dtype, dtypes = problem.matmuls[0].result_dtype, problem.kernel_grad_dtypes
    sum_bytes = class_count * problem.kernel_grad_size * wide_dtype.itemsize
    in_place = not is_cpu and dtypes == {jnp.dtype(jnp.bfloat16)} and sum_bytes > budget / 2
    # An accumulator in the result's dtype is no temporary. The CPU writes out each chunk's term.
    fixed_bytes = sum_bytes * ((not in_place and dtypes != {wide_dtype}) + is_cpu)
    fixed_bytes += class_count * problem.kernel_copy_bytes
    split_count = 1
    if in_place:
        # The unfused divergence rounds two arrays of logits, and so has the larger error too.
        chunk_count = MAX_IN_PLACE_CHUNK_COUNT * len(problem.matmuls)
        # With under 512 tokens, reading and writing the accumulator outlasts the matmul.
        size = _round_up(max(-(-token_count // chunk_count), 512), 64)
        # Each part reads the whole kernel, so an eighth of the memory suffices here.
        budget *= 0.12 / TARGET_MEMORY_FRACTION
        while (
            size * (grad_bytes + logit_bytes / split_count) > budget and size >= 512 * split_count
        ):
            split_count = 2 * split_count
            size = _round_up(size, 8 * split_count)
    else:
        min_logits, max_logits = problem.chunk_size_range
        row_size = max(class_count, problem.hidden_size) * problem.vmap_size
        size = token_count // _choose_chunk_count(problem, fixed_bytes)
        size = max(min(size, max_logits // row_size), min_logits // row_size)
        size = _balance_chunks(token_count, max(size, _get_min_token_count(problem)), 8)
    used_bytes = fixed_bytes + size * (grad_bytes + logit_bytes / split_count)
    fraction = 0.75 if is_cpu and sum_bytes else MAX_MEMORY_FRACTION
    # On an accelerator, one more matmul is better than a copy of a large kernel.
    limit = (0.3 if problem.kernel_copy_bytes and not is_cpu else fraction) * problem.unfused_bytes
    if sum_bytes:  # The unfused gradient holds the logits twice.
        limit += min(problem.unfused_bytes, MEMORY_MARGIN_BYTES / problem.vmap_size)
    if size >= token_count or used_bytes > limit:
        return None
    # Under `vmap`, a branch runs both its sides.
    return TokenChunks(size, problem.context.vmap_size == 1, split_count, in_place)


def choose_class_chunks(problem: Problem) -> ClassChunks:
    """Chunks that fit the budget. A small problem is one chunk."""
    class_count, context = problem.class_count, problem.context
    whole = ClassChunks(problem.matmuls, problem.exact_class_count, problem.exact_class_count)
    is_symbolic = jax.export.is_symbolic_dim(problem.exact_class_count)
    if _is_small(problem) or is_symbolic or class_count <= problem.hidden_size:
        return whole
    row_count, (min_logits, max_logits) = (
        problem.token_count * problem.vmap_size,
        problem.chunk_size_range,
    )
    has_padding = problem.kernel_grad_size and problem.matmuls[0].has_padding
    fixed_bytes = 4 * problem.hidden_grad_size + 2 * problem.hidden_size * bool(has_padding)
    fixed_bytes *= problem.token_count
    limit = MAX_MEMORY_FRACTION * problem.unfused_bytes + MEMORY_MARGIN_BYTES / problem.vmap_size
    column_bytes = problem.token_count * (problem.logit_bytes + problem.logits_grad_bytes)
    column_bytes += problem.kernel_bytes / problem.vmap_size + 4 * problem.kernel_grad_size
    max_width = max(limit - fixed_bytes, limit / 4) // column_bytes
    if context.device_count > 1:  # XLA copies its shard of a tied FSDP kernel, and of the gradient.
        fixed_bytes += 2 * problem.kernel_bytes * class_count / context.device_count
    width = class_count // _choose_chunk_count(problem, fixed_bytes)
    width = max(width, min_logits // (row_count * context.device_count))
    if context.device_count == 1:  # On a mesh, each chunk may cost a round of collectives.
        width = min(width, max_logits // row_count)
    # In a narrow chunk, summing the hidden states' gradient or selecting would outlast the matmuls.
    summing_width = min(problem.hidden_grad_size // 2, class_count // MAX_CHUNK_COUNT)
    selecting_width = problem.candidate_count * MULTIPLICATIONS_PER_CANDIDATE // problem.hidden_size
    width = int(
        min(max(width, summing_width, min(selecting_width // 4, class_count // 3)), max_width)
    )
    shard_count = context.get_shard_count(class_count)
    shard_size, step = class_count // shard_count, LANE_COUNT // math.gcd(LANE_COUNT, shard_count)
    width = _balance_chunks(shard_size, max(width // shard_count, step), step)
    width = max(width, _round_up(problem.candidate_count, step))
    within, size = None, _get_min_token_count(problem)
    # A GPU is slow on the small matmuls that are left.
    is_cpu, can_skip = context.platform == "cpu", problem.is_local and problem.vmap_size == 1
    if is_cpu and can_skip and problem.is_masked and size < problem.token_count:
        within = TokenChunks(_balance_chunks(problem.token_count, size, 8), skips_padding=True)
    chunks = ClassChunks(problem.matmuls, shard_size, width, shard_count, within)
    return chunks if width < shard_size else whole


def _is_small(problem: Problem) -> bool:
    """Whether chunks would save no memory of note."""
    logit_count = problem.token_count * problem.class_count * problem.vmap_size
    extra_bytes = logit_count * (problem.logit_bytes + problem.logits_grad_bytes)
    extra_bytes -= problem.unfused_bytes * problem.vmap_size
    extra_bytes += problem.class_count * problem.kernel_copy_bytes
    # Fewer than four chunks would not repay the matmul that a gradient then repeats.
    has_few_logits = logit_count * problem.context.device_count <= 4 * problem.chunk_size_range[0]
    has_few_tokens = problem.token_count <= problem.hidden_size
    has_few_tokens &= problem.unfused_bytes * problem.vmap_size <= 64 * 2**20
    has_few_classes = problem.class_count <= max(problem.hidden_grad_size, LANE_COUNT // 8)
    is_small = has_few_logits or has_few_tokens or has_few_classes
    return (
        is_small and extra_bytes <= MEMORY_MARGIN_BYTES
    ) or not logit_count * problem.hidden_size


def _get_memory_budget(problem: Problem) -> float:
    """With optax, a gradient holds the logits and a float32 copy. A divergence may hold no copy."""
    has_copy = len(problem.matmuls) == 1 and problem.kernel_grad_size + problem.hidden_grad_size > 0
    copy_bytes = 4 * problem.token_count * problem.class_count * has_copy
    return TARGET_MEMORY_FRACTION * (problem.unfused_bytes + copy_bytes)


def _choose_chunk_count(problem: Problem, fixed_bytes: float) -> int:
    itemsize = problem.logit_bytes + problem.logits_grad_bytes
    available = max(_get_memory_budget(problem) - fixed_bytes, 1)
    count = problem.token_count * problem.class_count * itemsize / available
    return math.ceil(min(max(count, MIN_CHUNK_COUNT), MAX_CHUNK_COUNT * len(problem.matmuls)))


def _get_min_token_count(problem: Problem) -> int:
    """With fewer tokens in a chunk, the kernel's memory traffic outlasts the matmul."""
    if problem.context.platform != "cpu":
        return 1024 if problem.kernel_grad_size else 320
    return min(256 if problem.hidden_size <= 256 else 512, max(problem.token_count // 4, 128))


def _balance_chunks(length: int, size: int, step: int) -> int:
    """A multiple of `step` near `size`, whose chunks cover `length` with the least overlap."""
    min_count = -(-length // size)
    sizes = (_round_up(-(-length // count), step) for count in range(min_count, min_count + 3))
    return min(sizes, key=lambda size: -length % size)


def _round_up(size: int, step: int) -> int:
    return -(-size // step) * step
