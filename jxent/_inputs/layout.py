"""From logits and targets of any layout and sharding to the rows that the formulas take."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jxent._inputs import mesh, shapes
from jxent._inputs.targets import Layout, Targets, check, resolve
from jxent._kernels.row_stats.logits import Logits
from jxent._ops import sigmoid
from jxent._ops.cross_entropy import Options


def over_rows[T](
    fn: Callable[..., T],
    logits: jax.Array,
    targets: Targets,
    options: Any,
    layout: Layout,
) -> T:
    """Calls `fn(logits, labels, examples, options, axis)`, and drops the class axis.

    With several labels for each example, that axis stays, and is moved to the end.
    """
    check(logits.shape, targets, layout)
    axes, classes = layout.axes, layout.classes(logits.shape)
    marks_classes = targets.where is not None and targets.where.ndim == logits.ndim

    def full_rank(x: jax.Array) -> jax.Array:
        if x.ndim == logits.ndim:
            return x
        return jnp.expand_dims(x, axes if x.ndim else tuple(range(logits.ndim)))

    targets = jax.tree.map(full_rank, targets._replace(ignore_index=None))._replace(
        ignore_index=targets.ignore_index
    )
    if options is not None and np.ndim(options.temperature):
        shapes.per_example(
            "temperature", options.temperature, shapes.without_axes(logits.shape, axes)
        )
        options = options._replace(temperature=full_rank(options.temperature))
    if isinstance(options, Options) and options.class_weights is not None:
        shapes.class_weights(options.class_weights, classes)
        weights = options.class_weights.reshape([logits.shape[a] for a in axes])
        weights = weights.transpose(np.argsort(axes).tolist())
        others = shapes.without_axes(tuple(range(logits.ndim)), axes)
        options = options._replace(class_weights=jnp.expand_dims(weights, others))

    def run(logits: jax.Array, targets: Targets, options: Any) -> T:
        flatten = functools.partial(_flatten, axes=axes, like=logits.shape)
        logits, targets, options = jax.tree.map(flatten, (logits, targets, options))
        axis = axes[0] - logits.ndim if len(axes) == 1 else -1
        allowed = None
        if targets.where is not None and marks_classes:
            allowed = targets.where.astype(bool)
            where = allowed.any(axis, keepdims=True)
            if targets.where.dtype.kind == "i":  # A negative entry is bad input, for its example.
                where = jnp.where(
                    (targets.where < 0).any(axis, keepdims=True), -1, where.astype(int)
                )
            targets = targets._replace(where=where)
        labels, examples = resolve(targets, layout, classes, axis)
        if options is not None and np.ndim(options.temperature):
            examples, temperature = examples.mask_temperature(options.temperature)
            options = options._replace(temperature=temperature)
        operands = Logits(logits, allowed), labels, examples, options
        results = fn(*operands, axis)
        if layout.labels == "indices":
            return jax.tree.map(lambda x: jnp.moveaxis(x, axis, -1), results)
        return jax.tree.map(lambda x: x.squeeze(axis), results)

    spec = mesh.spec_of(logits)
    args, auto = (logits, targets, options), mesh.names_in(tuple(spec[a] for a in axes))
    specs = mesh.fitted(spec, args)
    if layout.labels == "indices":
        labels_spec = mesh.fitted(mesh.without(spec, axes), targets.labels)
        specs = specs[0], specs[1]._replace(labels=labels_spec), specs[2]
    return mesh.on_shards(run, args, specs, shapes.without_axes(spec, axes), auto)


def as_elements(
    logits: jax.Array, targets: Targets, options: sigmoid.Options, layout: Layout
) -> sigmoid.Elements:
    """The arguments of a function that takes each logit for a binary problem of its own."""
    shape, targets = logits.shape, jax.tree.map(jnp.asarray, targets)
    check(shape, targets, layout)

    def by_class(name: str, x: jax.Array | None) -> jax.Array | None:
        if x is None:
            return None
        meaning = f"the trailing axes of the logits' shape {shape}, or be a scalar"
        trailing = shape[max(0, len(shape) - x.ndim) :]
        shapes.broadcasts(name, x, trailing, meaning, "Give one per class.")
        return jnp.expand_dims(x, range(len(shape) - x.ndim))

    options = options._replace(
        pos_weight=by_class("pos_weight", options.pos_weight),
        alpha=by_class("alpha", options.alpha),
    )
    labels, examples = resolve(targets, layout, 2)
    return sigmoid.Elements(logits, labels, options, examples, targets.ignore_index)


def _flatten(x: jax.Array, axes: tuple[int, ...], like: shapes.Shape) -> jax.Array:
    """Turns several class axes into one, the last."""
    if len(axes) == 1 or not x.ndim:
        return x
    if any(x.shape[a] != 1 for a in axes):
        x = jnp.broadcast_to(x, [like[i] if i in axes else n for i, n in enumerate(x.shape)])
    batch = shapes.without_axes(x.shape, axes)
    classes = math.prod(x.shape[a] for a in axes)
    return jnp.moveaxis(x, axes, range(-len(axes), 0)).reshape(*batch, classes)
