"""Runs code that knows nothing of sharding on the arrays of an Explicit mesh."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

Spec = tuple[Any, ...]
"""One `PartitionSpec` entry for each axis of an array."""


def spec_of(x: jax.Array) -> Spec:
    """The visible sharding of `x`: all `None` except on an Explicit mesh."""
    spec = tuple(jax.typeof(x).sharding.spec)
    return spec + (None,) * (x.ndim - len(spec))


def names_in(spec: Spec) -> tuple[Any, ...]:
    """The mesh axes that `spec` uses."""
    return tuple(jax.tree.leaves(spec))


def ways(x: jax.Array, entry: Any) -> int:
    """Into how many shards a `PartitionSpec` entry cuts an axis of `x`."""
    return math.prod(jax.typeof(x).sharding.mesh.shape[name] for name in names_in((entry,)))


def without(spec: Spec, axes: Sequence[int]) -> Spec:
    """`spec` with `axes` not sharded."""
    return tuple(None if i in axes else entry for i, entry in enumerate(spec))


def distinct(spec: Spec) -> Spec:
    """`spec` without the entries that use a mesh axis again."""
    return tuple(
        None if set(names_in((entry,))) & set(names_in(spec[:i])) else entry
        for i, entry in enumerate(spec)
    )


def fitted(spec: Spec, arrays: Any) -> Any:
    """`spec` for each of a pytree of arrays, which may be scalars or have size-1 axes."""
    return jax.tree.map(
        lambda x: tuple(None if n == 1 else entry for n, entry in zip(x.shape, spec, strict=False)),
        arrays,
    )


def all_visible(arrays: Any) -> bool | None:
    """Whether `spec_of` tells all of how `arrays` are sharded, or `None` if they show no mesh."""
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    mesh = next((mesh for mesh in meshes if not mesh.empty), None)
    return None if mesh is None else all(mesh.shape[name] == 1 for name in mesh.auto_axes)


def on_shards[T](
    fn: Callable[..., T],
    args: tuple[Any, ...],
    specs: Any,
    out_spec: Spec,
    auto: tuple[Any, ...] | None = (),
) -> T:
    """Returns `fn(*args)`, computed shard by shard where the sharding is visible.

    Args:
        fn: Treats the positions along each sharded axis independently, except those in `auto`.
        args: Pytrees of arrays.
        specs: Like `args`, with the sharding that each array is brought to.
        out_spec: The sharding of the leading axes of every result.
        auto: Mesh axes that `fn` does not split along, left to the partitioner; `None` for all.
    """
    mesh = _explicit_mesh(args)
    # JAX cannot differentiate `auto_axes` inside a `shard_map`, so there it is used only if needed.
    if mesh is None or (mesh.manual_axes and not jax.tree.leaves(specs)):
        return fn(*args)
    if auto is None:
        manual = set()
    else:
        manual = set(names_in((*jax.tree.leaves(specs), *out_spec))) - set(auto)
    if all(mesh.shape[name] == 1 for name in manual):
        manual = set()  # XLA's partitioner fails on a `psum` over partly manual axes of size 1.

    def manual_part(_: jax.Array, spec: Spec) -> PartitionSpec:
        return PartitionSpec(*(each if set(names_in((each,))) <= manual else None for each in spec))

    in_specs, out_specs = jax.tree.map(manual_part, args, specs), PartitionSpec(*out_spec)
    # Where nothing is left to the partitioner, all axes go manual, so that `fn` knows that its data
    # are local. They go unnamed, since `vmap` may have taken one.
    named = manual if auto or mesh.auto_axes else frozenset()
    with jax.sharding.use_abstract_mesh(mesh):
        run: Any = fn
        if manual:
            run = jax.shard_map(fn, in_specs=in_specs, out_specs=out_specs, axis_names=named)
        run = jax.sharding.auto_axes(run, axes=mesh.explicit_axes, out_sharding=out_specs)
        return run(*jax.tree.map(_reshard, args, specs))


def _reshard(x: jax.Array, spec: Spec) -> jax.Array:
    if jax.typeof(x).sharding.mesh.empty and jnp.issubdtype(x.dtype, jnp.floating):
        # A host array has no mesh, so `vmap` could not reshard its gradient back. A product has.
        x = x * 1
    return jax.reshard(x, PartitionSpec(*spec))


def across_shards[T](fn: Callable[..., T], args: tuple[Any, ...], spec: Spec) -> T:
    """`fn(*args)`, which sums over arrays that are sharded as `spec`. All devices get the sums."""
    return on_shards(fn, args, fitted(spec, args), (), auto=None)


def _explicit_mesh(arrays: Any) -> Any:
    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(arrays))
    return next((mesh for mesh in meshes if mesh.explicit_axes), None)
