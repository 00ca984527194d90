"""Defers the choice of an implementation until the program is lowered.

Tracing shows neither the platform, nor the device count (`jit(in_shardings=...)` hides even the
mesh), nor an enclosing `vmap`. This primitive carries a function through JAX's transformations and
calls it with those facts. It lowers to ordinary JAX operations.

This is the only module that uses JAX outside its stable API.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.core import Tracer as Tracer
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jxent._kernels.autodiff import replace_leaves

platform_override = jax.make_user_context(None)
"""A context manager that takes `"reference"`, `"cpu"` or `"cuda"`. It is in `jit`'s cache key."""


class LoweringContext(NamedTuple):
    """What a call is compiled for."""

    platform: str = "reference"
    """`"cpu"`, `"cuda"`, or `"reference"` for any other."""
    device_count: int = 1
    """The devices that the partitioner may shard an array over."""
    vmap_size: int = 1
    """The product of the sizes of the `vmap`s that the function cannot see."""
    has_vmap_axis: bool = False
    """Whether `vmap` has added a leading axis, whose sharding is unknown."""
    is_derivative: bool = False
    """Whether only the function's derivative is used."""

    def get_shard_count(self, length: Any) -> int:
        """A number of equal parts of an axis such that no part spans two devices."""
        return 1 if jax.export.is_symbolic_dim(length) else math.gcd(length, self.device_count)

    def exceeds_size(self, size: Any, limit: int) -> bool:
        """Whether `size * vmap_size` is above `limit`, or symbolic."""
        total = size * self.vmap_size
        return jax.export.is_symbolic_dim(total) or total > limit


def get_matmul_precision() -> Any:
    """The precision that `jnp.dot` would use in the current context."""
    return jax.config.values["jax_default_matmul_precision"] or "default"


def dispatch_at_lowering[T](
    fn: Callable[..., T],
    *args: Any,
    shared_count: int | None = None,
    output_shapes: Any = None,
    transpose: Callable[..., Any] | None = None,
) -> T:
    """Returns `fn(context, *args)`. Derivatives recompute `fn`, so `args` are the only residuals.

    Args:
        fn: Gives the same result in every `LoweringContext`, and closes over no tracer.
        *args: Pytrees of arrays.
        shared_count: Declares that `fn` broadcasts leading axes of `args[shared_count:]` into its
            outputs. A `vmap` over those alone adds such an axis, and leaves `vmap_size` unchanged.
        output_shapes: A pytree with the outputs' shapes and dtypes, which spares a trace of `fn`.
        transpose: For a linear `fn`, `transpose(context, args, cotangents)` gives the cotangents of
            `args`, or `None` for JAX's own rule. Linear `args` are zeros, and a zero cotangent is
            `None`.
    """
    leaves, tree = jax.tree.flatten(args)
    leaves = match_varying_axes([jnp.asarray(leaf) for leaf in leaves])
    if output_shapes is None:
        shapes = tree.unflatten(map(_get_shape, leaves))
        output_shapes = jax.eval_shape(functools.partial(fn, LoweringContext()), *shapes)
    outputs, output_tree = jax.tree.flatten(output_shapes)

    def flat_fn(context: LoweringContext, *leaves: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(fn(context, *tree.unflatten(leaves)))

    def flat_transpose(context: LoweringContext, leaves: Any, cotangents: Any) -> Any:
        assert transpose is not None
        args = tree.unflatten(leaves)
        result = transpose(context, args, output_tree.unflatten(cotangents))
        return None if result is None else jax.tree.leaves(replace_leaves(args, result))

    shared = None if shared_count is None else len(jax.tree.leaves(args[:shared_count]))
    # These scoped settings have ended by the time of lowering.
    settings = jax.config.values["jax_enable_x64"], platform_override.value
    results = _bind(flat_fn, leaves, outputs, settings, shared, transpose and flat_transpose)
    return output_tree.unflatten(results)


def match_varying_axes(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Makes all vary over the same `shard_map` axes. Its transpose is a `psum`, outside loops."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(sorted(union - own)), to="varying") if union - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def _get_shape(x: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _bind(
    fn: Any, args: Any, outputs: Any, settings: Any, shared: Any = None, transpose: Any = None
) -> Any:
    shapes = tuple(map(_get_shape, outputs))
    return _dispatch_p.bind(
        *args, fn=fn, shapes=shapes, settings=settings, shared=shared, transpose=transpose
    )


def _restrict(fn: Any, args: Sequence[Any], inputs: list[int], outputs: list[int]) -> Any:
    """`fn` as a function from the arguments at `inputs` to the results at `outputs`."""

    def restricted_fn(*selected: jax.Array) -> list[jax.Array]:
        replaced = dict(zip(inputs, selected, strict=True))
        results = fn(*(replaced.get(i, arg) for i, arg in enumerate(args)))
        return [results[i] for i in outputs]

    return restricted_fn


def _abstract_eval(*avals: Any, shapes: Sequence[Any], **_: Any) -> list[Any]:
    sharding = avals[0].sharding.update(spec=jax.P())
    return [
        avals[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=sharding)
        for x in shapes
    ]


def _jvp(primals: Any, tangents: Any, **params: Any) -> Any:
    results, count = _dispatch_p.bind(*primals, **params), len(primals)
    inputs = [i for i, x in enumerate(tangents) if not isinstance(x, ad.Zero)]
    outputs = [i for i, x in enumerate(results) if jnp.issubdtype(x.dtype, jnp.floating)]

    def tangent_fn(context: LoweringContext, *args: jax.Array) -> list[jax.Array]:
        fn = functools.partial(params["fn"], context._replace(is_derivative=True))
        selected = tuple(args[i] for i in inputs)
        return jax.jvp(_restrict(fn, args[:count], inputs, outputs), selected, args[count:])[1]

    args, shapes = [*primals, *(tangents[i] for i in inputs)], [results[i] for i in outputs]
    nonzero = dict(zip(outputs, _bind(tangent_fn, args, shapes, params["settings"]), strict=True))
    zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
    return results, [nonzero.get(i, zero) for i, zero in enumerate(zeros)]


def _transpose(cotangents: Any, *args: Any, fn: Any, transpose: Any, **params: Any) -> list[Any]:
    linear = {i: _get_shape(x.aval) for i, x in enumerate(args) if ad.is_undefined_primal(x)}
    known = [i for i in range(len(args)) if i not in linear]
    outputs = [i for i, x in enumerate(cotangents) if not isinstance(x, ad.Zero)]
    arg_count, output_count = len(args), len(cotangents)
    if not outputs:
        return [None] * arg_count

    def transposed_fn(context: LoweringContext, *flat: jax.Array) -> Any:
        zeros = {i: jnp.zeros(x.shape, x.dtype) for i, x in linear.items()}
        values, nonzero = dict(zip(known, flat, strict=False)) | zeros, flat[len(known) :]
        args = [values[i] for i in range(arg_count)]
        padded = map(dict(zip(outputs, nonzero, strict=True)).get, range(output_count))
        if results := transpose and transpose(context, args, list(padded)):
            return [results[i] for i in linear]
        linear_fn = _restrict(functools.partial(fn, context), args, list(linear), outputs)
        if transpose:  # Unlike `vjp`, this keeps the transposes of any nested calls.
            return jax.linear_transpose(linear_fn, *zeros.values())(list(nonzero))
        return jax.vjp(linear_fn, *zeros.values())[1](list(nonzero))

    operands = [*(args[i] for i in known), *(cotangents[i] for i in outputs)]
    results = _bind(transposed_fn, operands, linear.values(), params["settings"])
    return list(map(dict(zip(linear, results, strict=True)).get, range(arg_count)))


def _batch(axis: Any, args: Any, dims: Any, **params: Any) -> Any:
    fn, shapes, shared, transpose = map(params.get, ("fn", "shapes", "shared", "transpose"))
    assert fn and shapes is not None
    if all(dim is None for dim in dims):
        return _dispatch_p.bind(*args, **params), [None] * len(shapes)
    size, dims = axis.size, tuple(dims)
    outputs = [jax.ShapeDtypeStruct((size, *x.shape), x.dtype) for x in shapes]
    adds_axis = shared is not None and all(dim is None for dim in dims[:shared])

    def batched_fn(context: LoweringContext, *args: jax.Array) -> Any:
        if adds_axis:
            results = zip(fn(context._replace(has_vmap_axis=True), *args), outputs, strict=True)
            # An outer `vmap` may have added further axes.
            return [jnp.broadcast_to(x, (*x.shape[: -y.ndim], *y.shape)) for x, y in results]
        context = context._replace(vmap_size=context.vmap_size * size)
        return jax.vmap(functools.partial(fn, context), dims)(*args)

    def batched_transpose(context: LoweringContext, args: Any, cotangents: Any) -> Any:
        assert transpose
        if adds_axis:
            return transpose(context._replace(has_vmap_axis=True), args, cotangents)
        context = context._replace(vmap_size=context.vmap_size * size)
        results = jax.vmap(functools.partial(transpose, context), (list(dims), 0))(args, cotangents)
        return results and [
            x.sum(0) if dim is None else jnp.moveaxis(x, 0, dim)
            for x, dim in zip(results, dims, strict=True)
        ]

    if adds_axis:
        own = zip(args[shared:], dims[shared:], strict=True)
        args = [*args[:shared], *(x[None] if d is None else jnp.moveaxis(x, d, 0) for x, d in own)]
    rules = shared if adds_axis else None, transpose and batched_transpose
    return _bind(batched_fn, args, outputs, params["settings"], *rules), [0] * len(shapes)


def _lower(ctx: Any, *args: Any, fn: Any, platform: str, settings: Any, **_: Any) -> Any:
    axes, (x64, override) = ctx.module_context.axis_context, settings
    if isinstance(axes, mlir.SPMDAxisContext):
        count = math.prod(n for name, n in axes.mesh.shape.items() if name not in axes.manual_axes)
    else:
        count = axes.num_devices
    # All operands vary over the same axes, so `fn` need not track that, as in loop carries.
    avals = [aval.update(manual_axis_type=jax.sharding.ManualAxisType()) for aval in ctx.avals_in]
    fn = functools.partial(fn, LoweringContext(override or platform, count))
    with jax.enable_x64(x64), platform_override(override):
        return mlir.lower_fun(fn, multiple_results=True)(ctx.replace(avals_in=avals), *args)


def _evaluate(*args: Any, fn: Any, **_: Any) -> Any:
    with jax.debug_nans(False):  # As in any primitive, only a NaN in an output is an error.
        return fn(LoweringContext(), *args)


_dispatch_p = Primitive("jxent_dispatch")
_dispatch_p.multiple_results = True
_dispatch_p.def_impl(_evaluate)
_dispatch_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[_dispatch_p] = _jvp
ad.primitive_transposes[_dispatch_p] = _transpose
batching.fancy_primitive_batchers[_dispatch_p] = _batch
for _platform in (None, "cpu", "cuda"):
    _rule = functools.partial(_lower, platform=_platform or "reference")
    mlir.register_lowering(_dispatch_p, _rule, _platform)
