"""`RowStats` on a GPU from one read of the logits: an online softmax in one `lax.reduce`.

Each group of adjacent logits is two vector loads, and costs one rescaling of the running sums.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import UNDERFLOW_NATS, get_broadcast_shape, is_float
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.fusion import insert_cse_barrier
from jxent._kernels.row_stats import terms
from jxent._kernels.row_stats.logits import Normalizer
from jxent._kernels.row_stats.types import Fields, RowInputs, RowStats, WeightedSum

MIN_CLASS_COUNT = 4096
"""XLA keeps shorter rows in registers, and makes one kernel of the reference."""
GROUP_BYTES = 32
MIN_ROW_COUNT = 512
"""On each device. Fewer rows are split into tiles."""
GROUPS_PER_TILE = 128


class _Sums(NamedTuple):
    """Over some columns, with `shifted = (capped logits - row_max) / temperature`."""

    row_max: jax.Array
    inverse_temperature: jax.Array | None
    """The combiner cannot close over it."""
    rest: jax.Array
    """Of `exp(shifted)`, less the 1 of the maximum, which would absorb tiny terms."""
    entropy: jax.Array | None
    """Of `exp(shifted) * shifted`."""
    weighted: dict[str, WeightedSum]
    """With `shifted` in place of `log_p`."""
    rank_counts: Any


def supports(fields: Fields, inputs: RowInputs) -> bool:
    """Whether this implementation takes the inputs."""
    class_count = inputs.logits[0].values.shape[fields.axis]
    is_long = isinstance(class_count, int) and (class_count >= MIN_CLASS_COUNT or fields.is_chunk)
    return fields.softmax and fields.axis == -1 and is_long


def compute_row_stats(context: LoweringContext, fields: Fields, inputs: RowInputs) -> RowStats:
    """The statistics of local arrays. A divergence takes a second read, given both normalizers."""
    online_inputs, later_fields = inputs, ["divergence", "mixture_kls"]
    if inputs.logits[0].soft_cap is not None:  # With dense labels too, XLA would split the kernel.
        online_inputs = inputs._replace(dense_labels=None)
        later_fields += ["dense", "weighted_dense"]
    sums = _reduce_rows(context, fields, online_inputs)
    bare_fields = Fields(fields.dtype, is_chunk=fields.is_chunk)
    others = (_reduce_rows(context, bare_fields, RowInputs((x,))) for x in inputs.logits[1:])
    normalizers = tuple(map(_get_normalizer, (sums, *others)))
    log_sum_exp = normalizers[0].log_sum_exp
    weighted: dict[str, Any] = {
        name: WeightedSum(total - mass * log_sum_exp, mass)
        for name, (total, mass) in sums.weighted.items()
    }
    stats = RowStats(
        normalizers,
        terms.gather_label_logits(fields, inputs),
        entropy=None if sums.entropy is None else log_sum_exp - sums.entropy / (sums.rest + 1),
        rank_counts=sums.rank_counts,
        **weighted,
    )
    return terms.sum_fields(context, fields, inputs, stats, *later_fields)


def _get_normalizer(sums: _Sums) -> Normalizer:
    return Normalizer(jnp.where(sums.rest == -1, -jnp.inf, sums.row_max), jnp.log1p(sums.rest))


def _reduce_rows(context: LoweringContext, fields: Fields, inputs: RowInputs) -> _Sums:
    rank_operands = terms.get_rank_operands(fields, inputs) if fields.ties else None
    inputs = RowInputs(inputs.logits[:1], None, inputs.dense_labels, inputs.class_weights)
    values = inputs.logits[0].values
    # A group that spanned two shards of the class axis would make XLA gather the logits.
    class_count = values.shape[-1]
    shard_count = 1 if fields.is_chunk else context.get_shard_count(class_count)
    group_size = GROUP_BYTES // max(values.dtype.itemsize, 2)
    shard_size = class_count // shard_count
    # XLA gives each row one thread block, and writes out the groups' sums if those are too few.
    has_many_rows = context.exceeds_size(
        values.size, MIN_ROW_COUNT * class_count * context.device_count - 1
    )
    tile_count = 1 if has_many_rows else max(shard_size // (GROUPS_PER_TILE * group_size), 1)
    group_count, remainder = divmod(shard_size, tile_count * group_size)

    def slice_tiles(index: int | None, x: jax.Array) -> jax.Array:
        """The member `index` of each group, or with `None` the remainder of each shard."""
        if x.shape[-1] != class_count:
            return x[..., None]
        batch, tiled_size = x.shape[:-1], shard_size - remainder
        shards = x.reshape(*batch, shard_count, shard_size)
        if index is None:
            return shards[..., tiled_size:]
        shape = *batch, shard_count * tile_count, group_count, group_size
        return shards[..., :tiled_size].reshape(shape)[..., index]

    def sum_members(*indices: int | None) -> _Sums:
        operands = inputs, rank_operands
        members = [jax.tree.map(functools.partial(slice_tiles, i), operands) for i in indices]
        groups = _sum_groups_for_reduce(fields, members)
        if has_many_rows:
            return _reduce_sums(groups, (-2, -1))
        # The barrier keeps XLA from merging this reduction with the next.
        tiles = lax.optimization_barrier(_reduce_sums(groups, (-1,)))
        shape = *tiles.rest.shape[:-1], shard_count, tiles.rest.shape[-1] // shard_count
        return _reduce_sums(jax.tree.map(lambda x: x.reshape(shape), tiles), (-1,))

    sums = sum_members(*range(group_size))
    sums = _merge_sums(sums, sum_members(None)) if remainder else sums
    sums = sums if has_many_rows else _reduce_sums(sums, (-1,))
    return jax.tree.map(lambda x: x[..., None], sums)


def _reduce_sums(sums: _Sums, axes: tuple[int, ...]) -> _Sums:
    dtype = sums.rest.dtype
    initial = jax.tree.map(lambda x: jnp.zeros((), x.dtype), sums)
    initial = initial._replace(row_max=jnp.array(jnp.finfo(dtype).min), rest=jnp.array(-1, dtype))
    return lax.reduce(sums, initial, _merge_sums, [sums.rest.ndim + axis for axis in axes])


def _sum_groups_for_reduce(fields: Fields, members: list[Any]) -> _Sums:
    """`members` holds the operands at each position within the groups."""
    sum_groups = jax.jit(functools.partial(_sum_groups, fields))
    shapes, tree = jax.tree.flatten(jax.eval_shape(sum_groups, members))

    # XLA charges a subexpression once for each operand of `reduce` that uses it, and would rather
    # write it out. So each operand has its own copy, and LLVM merges them inside the kernel.
    def compute_operand(index: int) -> jax.Array:
        return jax.tree.leaves(sum_groups(insert_cse_barrier(members, str(index))))[index]

    return tree.unflatten(map(compute_operand, range(len(shapes))))


def _sum_groups(fields: Fields, members: list[Any]) -> _Sums:
    logits = [inputs.logits[0] for inputs, _ in members]
    capped = [x.apply_soft_cap(x.mask(fields.dtype)) for x in logits]
    # A finite maximum keeps `shifted` at `-inf`, not NaN, in a group whose classes are all removed.
    group_max = functools.reduce(jnp.maximum, capped, jnp.array(jnp.finfo(fields.dtype).min))
    temperature = logits[0].temperature

    def compute_terms(x: jax.Array, inputs: RowInputs, rank_operands: Any) -> Any:
        shifted = logits[0].apply_temperature(x - group_max)
        exp = jnp.exp(shifted)
        entropy = exp * jnp.maximum(shifted, -UNDERFLOW_NATS) if fields.entropy else None
        is_ahead = rank_operands and terms.compute_rank_terms(fields.ties, *rank_operands)
        return exp, entropy, terms.compute_weighted_terms(fields, inputs, shifted), is_ahead

    def add_terms(*members: jax.Array) -> jax.Array:
        return functools.reduce(
            jnp.add, (x if is_float(x) else x.astype(jnp.int32) for x in members)
        )

    all_terms = [compute_terms(x, *member) for x, member in zip(capped, members, strict=True)]
    total, entropy, weighted, rank_counts = jax.tree.map(add_terms, *all_terms)
    inverse = None if temperature is None else 1 / temperature
    groups = _Sums(
        group_max, inverse, total - 1, entropy, terms.convert_count(weighted), rank_counts
    )
    return jax.tree.map(lambda x: jnp.broadcast_to(x, get_broadcast_shape(groups)), groups)


def _merge_sums(left: _Sums, right: _Sums) -> _Sums:
    """Rescales the side with the lower maximum to the other's."""
    is_left_higher = left.row_max > right.row_max
    high, low = (
        jax.tree.map(functools.partial(jnp.where, is_left_higher), *pair)
        for pair in ((left, right), (right, left))
    )
    gap, inverse_temperature = -jnp.abs(left.row_max - right.row_max), None
    if left.inverse_temperature is not None and right.inverse_temperature is not None:
        inverse_temperature = jnp.maximum(left.inverse_temperature, right.inverse_temperature)
        gap = gap * inverse_temperature
    scale, low_total, entropy = jnp.exp(gap), low.rest + 1, None
    if high.entropy is not None:
        entropy = (
            high.entropy + (low.entropy + low_total * jnp.maximum(gap, -UNDERFLOW_NATS)) * scale
        )
    weighted = {}
    for name, part in low.weighted.items():
        part = terms.rescale_weighted_sum(name, part, gap)
        weighted[name] = jax.tree.map(jnp.add, high.weighted[name], part)
    return _Sums(
        jnp.maximum(left.row_max, right.row_max),
        inverse_temperature,
        high.rest + low_total * scale,
        entropy,
        weighted,
        jax.tree.map(jnp.add, left.rank_counts, right.rank_counts),
    )
