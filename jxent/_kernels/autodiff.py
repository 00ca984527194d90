"""Custom derivatives. A tree of tangents mirrors its primals, with `None` for a zero subtree."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, zero_from_primal


@jax.custom_jvp
def override_jvp(primal: jax.Array, surrogate: jax.Array) -> jax.Array:
    """Returns `primal`, with the derivatives of `surrogate`, whose own value is never computed."""
    return primal


override_jvp.defjvp(lambda primals, tangents: (override_jvp(*primals), tangents[1]))


def define_jvp[T](fn: Callable[..., T], rule: Callable[..., tuple[T, T]]) -> Callable[..., T]:
    """`fn(static, inputs)`, with `rule(static, inputs, tangents)` as its JVP."""
    wrapped = jax.custom_jvp(fn, nondiff_argnums=(0,))

    def filter_tangent(primal: jax.Array, tangent: Any) -> jax.Array | None:
        is_float = jnp.issubdtype(primal.dtype, jnp.floating)
        return tangent if is_float and not isinstance(tangent, SymbolicZero) else None

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def _(static: Any, primals: Any, tangents: Any) -> Any:
        nonzero_tangents = jax.tree.map(filter_tangent, primals, tangents)
        outputs, output_tangents = rule(static, *primals, *nonzero_tangents)
        return outputs, replace_leaves(
            zero_from_primal(outputs, symbolic_zeros=True), output_tangents
        )

    return wrapped


def map_tangents(fn: Callable[..., Any], tangents: Any, *trees: Any) -> Any:
    """`jax.tree.map` over the tangents that are not `None`."""
    return jax.tree.map(
        lambda x, *rest: None if x is None else fn(x, *rest),
        *(tangents, *trees),
        is_leaf=lambda x: x is None,
    )


def replace_leaves[T](tree: T, replacements: Any) -> T:
    """`tree`, with the leaves of `replacements` that are not `None`."""
    select_fn = lambda new, old: old if new is None else new  # noqa: E731
    return jax.tree.map(select_fn, replacements, tree, is_leaf=lambda x: x is None)


def select_primals(primals: Any, tangents: Any) -> Any:
    """The primals that have a tangent, broadcast against it, as `vmap` may have batched either."""
    return map_tangents(lambda tangent, x: jnp.broadcast_arrays(x, tangent)[0], tangents, primals)


def apply_jvp[T](fn: Callable[[Any], T], primals: Any, tangents: Any) -> tuple[T, T]:
    """`fn(primals)` and its tangent."""
    selected = select_primals(primals, tangents)
    tangents = select_primals(tangents, selected)
    return jax.jvp(lambda x: fn(replace_leaves(primals, x)), (selected,), (tangents,))


def sum_to_shape(gradient: jax.Array, x: Any) -> jax.Array:
    """The transpose of broadcasting and converting `x`."""
    axes = [i for i in range(x.ndim) if x.shape[i] != gradient.shape[i]]
    return (gradient.sum(axes, keepdims=True) if axes else gradient).astype(x.dtype)
