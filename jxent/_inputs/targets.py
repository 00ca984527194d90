"""Labels, masks and weights: what the caller says of each example.

The functions that take them in run on every call, and look at host values. `check` and `resolve`
run when the call is traced.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np

from jxent._inputs import arrays, options, ranges, shapes, static
from jxent._inputs.arrays import Array
from jxent._inputs.shapes import Shape
from jxent._kernels.arithmetic import apply_mask, combine_masks, propagate_nan
from jxent._kernels.dispatch import Tracer
from jxent._ops.accuracy import TIES
from jxent._ops.examples import Examples

_LABEL_CHECKS = {
    "index": shapes.integer_labels,
    "indices": shapes.several_labels,
    "dense": shapes.dense_labels,
    "teacher": shapes.teacher_logits,
}


class Targets(NamedTuple):
    """The labels, and what decides whether each example counts."""

    labels: Array
    where: Array | None
    weights: Array | None
    ignore_index: Any = None


class Layout(NamedTuple):
    """The static side of a call."""

    axes: tuple[int, ...]
    """The class axes. The sigmoid loss has none."""
    labels: Literal["index", "indices", "dense", "teacher"]
    """One class for each example, or several along the class axis; a label for each logit; or a
    teacher's logits, which the fused layer does without."""
    averaged: bool
    """Whether the weights are summed for a mean."""

    def classes(self, logits: Shape) -> int:
        """The number of classes."""
        return math.prod(logits[a] for a in self.axes)


def integer(
    logits: Shape,
    labels: Any,
    axis: Any,
    where: Any,
    weights: Any = None,
    ignore_index: Any = None,
    *,
    averaged: bool = False,
    refuse_bad_labels: bool = True,
    several: bool = False,
) -> tuple[Targets, Layout]:
    """Takes in class indices for logits of the given shape, perhaps `several` for each example."""
    axes, labels = static.class_axes(axis, logits, False), arrays.array("labels", labels)
    several = several and labels.ndim == len(logits) and len(axes) == 1
    layout = Layout(axes, "indices" if several else "index", averaged)
    classes = layout.classes(logits)
    targets, counted = _take_in(logits, labels, where, weights, ignore_index, layout)
    if refuse_bad_labels:
        ranges.class_indices(labels, classes, targets.ignore_index, counted)
    return _within_32_bits(targets, classes), layout


def dense(
    logits: Shape, labels: Array, axis: Any, where: Any, weights: Any, *, averaged: bool
) -> tuple[Targets, Layout]:
    """Takes in the dense labels of a softmax loss."""
    layout = Layout(static.class_axes(axis, logits, True), "dense", averaged)
    targets, counted = _take_in(logits, labels, where, weights, None, layout)
    ranges.one_logit(labels, layout.classes(logits), layout.axes, counted)
    return targets, layout


def ranked(
    logits: Shape, labels: Any, axis: Any, ties: str, where: Any, weights: Any, ignore_index: Any
) -> tuple[Targets, Layout]:
    """Takes in the labels of an accuracy: class indices, or dense ones of the logits' shape."""
    static.choice("ties", ties, TIES)
    labels = arrays.array("labels", labels)
    layout = Layout(static.class_axes(axis, logits, False), "dense", True)
    if labels.shape != logits or layout.classes(logits) == 1:
        return integer(logits, labels, axis, where, weights, ignore_index, averaged=True)
    shapes.not_one_logit(labels, layout.axes)
    if ties != "first":
        raise ValueError(
            f"`ties` must be 'first' for dense labels; got {ties!r}. For class indices, pass "
            f"`labels.argmax({axis})`."
        )
    if ignore_index is not None:
        raise ValueError(
            f"`ignore_index` must be None for dense labels, which have the logits' shape; got "
            f"{ignore_index}. Mark the examples that count with `where`."
        )
    labels = arrays.factors("labels", labels)
    targets, counted = _take_in(logits, labels, where, weights, None, layout)
    ranges.masses(labels, layout.axes, targets.where, counted)
    if labels.dtype.kind in "iu":  # Above 1 they are class indices, and bad labels here.
        library: Any = np if isinstance(labels, np.ndarray) else jnp
        targets = targets._replace(labels=library.where(labels > 1, -1, labels.astype(np.float32)))
    return targets, layout


def teacher(
    logits: Shape, given: Any, axis: Any, where: Any, weights: Any, averaged: bool
) -> tuple[Targets, Layout]:
    """Takes in a teacher's logits, or `None` in the fused layer."""
    layout = Layout(static.class_axes(axis, logits, True), "teacher", averaged)
    return _take_in(logits, given, where, weights, None, layout)[0], layout


def binary(
    logits: Shape,
    labels: Array,
    where: Any,
    weights: Any,
    ignore_index: Any,
    *,
    averaged: bool,
    refuse: Callable[..., None] = ranges.probabilities,
) -> tuple[Targets, Layout]:
    """Takes in a label for each logit. `refuse` raises for those that are out of range."""
    layout = Layout((), "dense", averaged)
    targets, counted = _take_in(logits, labels, where, weights, ignore_index, layout)
    refuse(labels, targets.ignore_index, counted)
    if isinstance(targets.ignore_index, int):  # These labels are compared as floats.
        targets = targets._replace(ignore_index=float(targets.ignore_index))
    return targets, layout


def mask(where: Any) -> Any:
    """Returns the `where` argument."""
    if where is None:
        return None
    where = arrays.array("where", where)
    if where.dtype.kind not in "biu" and where.size:
        raise TypeError(
            f"`where` must be bool or integer; got dtype {where.dtype}, which could be an additive "
            f"mask. Pass `mask > 0`, or `mask == 0` if it is additive. A loss or a mean takes "
            f"factors as `weights`."
        )
    ranges.mask(where)
    return where != 0 if isinstance(where, np.ndarray) else where


def check(logits: Shape, targets: Targets, layout: Layout) -> None:
    """Checks the shapes of the targets against the logits'."""
    examples = shapes.without_axes(logits, layout.axes)
    if not layout.axes:
        shapes.binary_labels(targets.labels, logits)
        shapes.per_example("where", targets.where, examples)
    else:
        _LABEL_CHECKS[layout.labels](targets.labels, logits, layout.axes)
        shapes.softmax_mask(targets.where, logits, layout.axes)
    shapes.weights(targets.weights, examples, layout.classes(logits) if layout.axes else None)


def resolve(
    targets: Targets, layout: Layout, classes: int, axis: int = -1
) -> tuple[jax.Array, Examples]:
    """The labels, as floats if dense and else int32, and the state of each example.

    `targets.where` must mark examples. Several labels for each lie along `axis`.
    """
    labels, where, weights, ignore_index = targets
    present = valid = None
    if where is not None:
        present, valid = where.astype(bool), where >= 0 if where.dtype.kind == "i" else None
    if layout.labels == "dense" and not jnp.issubdtype(labels.dtype, jnp.floating):
        labels = labels.astype(jnp.float32)
    if layout.labels == "dense" and layout.axes and classes == 1:  # A binary model with one logit.
        valid = combine_masks(valid, labels != 0)
    if layout.labels in ("index", "indices"):
        labels, used, is_class = _classes(labels, ignore_index, classes)
        if layout.labels == "indices":
            labels = apply_mask(used, labels, -1)
            is_class = apply_mask(used, is_class, True).all(axis, keepdims=True)
            used = None if used is None else used.any(axis, keepdims=True)
        present, valid = combine_masks(present, used), combine_masks(valid, is_class)
    if weights is not None and not jnp.issubdtype(weights.dtype, jnp.floating):
        # An integer weight has no derivative, so an example of weight 0 can be left out.
        present, weights = combine_masks(present, weights.astype(bool)), weights.astype(float)
    if weights is not None and layout.averaged:
        weights = propagate_nan(combine_masks(present, weights < 0), weights)
    return labels, Examples(present, weights, valid)


def _classes(labels: Any, ignore_index: Any, classes: int) -> tuple[jax.Array, Any, jax.Array]:
    """The labels as int32 or -1, those that are not ignored, and those that are in range."""
    used = None
    if labels.dtype.itemsize < 4 or labels.dtype.kind == "f":  # An empty list has floats.
        labels = labels.astype(jnp.int32)
    if ignore_index is not None:
        wide = jax.dtypes.canonicalize_dtype(np.uint64)
        same_bits = labels.astype(wide) == ignore_index.astype(wide)
        used = ~same_bits | ((labels < 0) != (ignore_index < 0))
    is_class = (labels >= 0) & (labels < classes)
    return jnp.where(is_class, labels.astype(jnp.int32), -1), used, is_class


def _take_in(
    logits: Shape, labels: Array, where: Any, weights: Any, ignore_index: Any, layout: Layout
) -> tuple[Targets, ranges.Counted]:
    weights = None if weights is None else arrays.factors("weights", weights)
    targets = Targets(labels, mask(where), weights, options.ignore_index(ignore_index))
    counted = functools.partial(_counted_on_host, logits, targets, layout)
    if layout.averaged:
        ranges.weights_of_a_mean(weights, counted)
    return targets, counted


def _counted_on_host(logits: Shape, targets: Targets, layout: Layout) -> Any:
    """The mask of the examples that count, if it can be had without reading device values."""
    check(logits, targets, layout)
    labels, where, weights, ignore_index = cast(Any, targets)
    if layout.axes and np.ndim(where) == len(logits) and not isinstance(where, Tracer):
        where = np.asarray(where).any(layout.axes)
    deciding = where, weights, ignore_index, None if ignore_index is None else labels
    if any(isinstance(x, jax.Array) for x in deciding):
        return None
    if layout.labels == "indices" and np.ndim(where):
        where = np.expand_dims(where, layout.axes)
    counts = np.True_ if ignore_index is None else _differs(labels, ignore_index)
    return np.asarray(counts & np.logical_and(where is None or where, np.not_equal(weights, 0)))


def _within_32_bits(targets: Targets, classes: int) -> Targets:
    """Integer labels and `ignore_index` in a form that no transfer to the device can wrap."""
    labels, ignored = targets.labels, targets.ignore_index
    traced = isinstance(ignored, Tracer)
    if arrays.would_wrap(labels):
        fits = labels == labels.astype(np.int32)
        narrow = np.where(fits, labels, classes).astype(np.int32)
        if not traced and ignored is not None:
            narrow = np.where(labels == ignored, -1, np.where(narrow < 0, classes, narrow))
            ignored = -1
        labels = cast(Array, narrow)
    if not traced and ignored is not None:
        ignored = _typed(ignored)
    return targets._replace(labels=labels, ignore_index=ignored)


def _typed(number: Any) -> Any:
    """`number` in a dtype that JAX keeps, or `None` if no label can have its value."""
    for dtype in (np.int32, np.uint32, np.int64, np.uint64):
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(dtype))
        if limits.min <= number <= limits.max:
            return dtype(number)
    return None


def _differs(labels: Any, number: int) -> Any:
    # NumPy would round the number to the dtype of 16-bit labels.
    return (labels if labels.dtype.kind in "iu" else labels.astype(np.float64)) != number
