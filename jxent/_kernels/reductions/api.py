"""One pass over rows, for implementations that have a `LoweringContext`.

`term_fn(*operands)` is elementwise, and closes over no array. Operands are pytrees of arrays that
broadcast together. `axis` is negative, and is kept with size 1.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jxent._kernels.arithmetic import get_broadcast_shape
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.fusion import insert_cse_barrier
from jxent._kernels.reductions import cpu


def sum_terms(
    context: LoweringContext,
    name: str | None,
    term_fn: Callable[..., Any],
    *operands: Any,
    axis: int,
    has_exp: bool = False,
) -> Any:
    """The sum of each array in the pytree `term_fn(*operands)`. Bools are counted.

    Args:
        context: Selects the implementation.
        name: Passes with different names share no subexpression. With `None`, a GPU may share.
        term_fn: Gives the terms.
        *operands: Its arguments.
        axis: The axis to sum.
        has_exp: Whether the terms hold an `exp`, and so may be tiny beside a 1.
    """
    shape = get_broadcast_shape(operands)

    def compute_terms(*operands: Any) -> Any:
        def broadcast_term(x: jax.Array) -> jax.Array:
            x = x.astype(jnp.int32) if x.dtype == bool else x
            return jnp.broadcast_to(x, get_broadcast_shape(operands))

        return jax.tree.map(broadcast_term, term_fn(*operands))

    if cpu.supports(context, shape[axis]):
        monoid = cpu.EXP_SUM if has_exp else cpu.SUM
        return cpu.reduce_terms(context, name or "", compute_terms, operands, axis, monoid)
    terms, tree = jax.tree.flatten(compute_terms(*operands))
    is_isolated = _is_isolated(context, name)

    def sum_leaf(index: int) -> jax.Array:
        term = terms[index]
        if is_isolated:
            own_operands = insert_cse_barrier(operands, f"{name} {index} {context.is_derivative}")
            term = jax.tree.leaves(compute_terms(*own_operands))[index]
        # A GPU takes sums in one kernel only if they have one dtype.
        total = term.astype(terms[0].dtype).sum(axis, terms[0].dtype, keepdims=True)
        # XLA would turn a later mean over the rows into a second sum of the terms.
        return insert_cse_barrier(total) if is_isolated else total

    return tree.unflatten(map(sum_leaf, range(len(terms))))


def map_terms(
    context: LoweringContext, name: str | None, term_fn: Callable[..., jax.Array], *operands: Any
) -> jax.Array:
    """`term_fn(*operands)` from one kernel. `name` is as in `sum_terms`."""
    if context.is_derivative or not _is_isolated(context, name):
        return term_fn(*operands)
    return insert_cse_barrier(term_fn(*insert_cse_barrier(operands, f"{name}")))


def max_terms(
    context: LoweringContext, term_fn: Callable[..., jax.Array], *operands: Any, axis: int
) -> jax.Array:
    """The maximum of the floats `term_fn(*operands)`. It may skip a NaN, and has no derivative."""
    if cpu.supports(context, get_broadcast_shape(operands)[axis]):
        return cpu.reduce_terms(context, "max", term_fn, operands, axis, cpu.MAX)
    return term_fn(*operands).max(axis, keepdims=True)


def _is_isolated(context: LoweringContext, name: str | None) -> bool:
    return context.platform == "cpu" or (context.platform == "cuda" and name is not None)
