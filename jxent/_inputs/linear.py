"""From the arguments of a `linear_` function, however they are sharded, to the fused kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jxent._inputs import arrays, mesh, shapes, static
from jxent._inputs.targets import Layout, Targets, check, mask, resolve
from jxent._kernels.arithmetic import get_compute_dtype
from jxent._kernels.linear.matmul import Head, Matmul
from jxent._kernels.linear.problem import Call
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.types import Fields
from jxent._ops.cross_entropy import Options
from jxent._ops.examples import Examples, compute_mean


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Model:
    """The last hidden states of a model, and its output layer."""

    hidden: jax.Array
    head: Head
    transposed: bool = dataclasses.field(metadata={"static": True})

    @property
    def logits(self) -> shapes.Shape:
        """The shape that its logits would have."""
        return *self.hidden.shape[:-1], self.head.kernel.shape[0 if self.transposed else 1]


def model(hidden: Any, kernel: Any, bias: Any, transposed: Any, of: str = "") -> Model:
    """Takes in the arguments whose names start with `of`."""
    hidden, kernel = arrays.floats(f"{of}hidden", hidden), arrays.floats(f"{of}kernel", kernel)
    transposed = static.flag(f"{of}transposed", transposed)
    sizes = kernel.shape[::-1] if transposed else kernel.shape
    if not hidden.ndim or kernel.ndim != 2 or sizes[0] != hidden.shape[-1]:
        remedy = f"The order is hidden, kernel, {f'{of}hidden, {of}kernel' if of else 'labels'}."
        if kernel.ndim == 2 and sizes[1:] == hidden.shape[-1:]:
            remedy = f"Pass `{of}transposed={not transposed}`."
        raise ValueError(
            f"`{of}kernel` must have shape {'(V, H)' if transposed else '(H, V)'} for `{of}hidden` "
            f"of shape (..., H); got {kernel.shape} and {hidden.shape}. {remedy}"
        )
    if bias is not None:
        bias = arrays.floats(f"{of}bias", bias)
        shapes.shape(f"{of}bias", bias, sizes[1:], f"shape {sizes[1:]}", "Give one per class.")
    return Model(hidden, Head(kernel, bias), transposed)


def check_teacher(student: Model, teacher: Model) -> None:
    """Checks that the two would have logits of one shape."""
    (*tokens, classes), kernel = student.logits, teacher.head.kernel
    meaning = f"the leading axes {tuple(tokens)} of `hidden`"
    expected, remedy = (*tokens, None), "Give the teacher's states for the same tokens."
    shapes.shape("teacher_hidden", teacher.hidden, expected, meaning, remedy)
    expected = (None, classes)[:: -1 if teacher.transposed else 1]
    meaning = f"the {classes} classes of `kernel`"
    shapes.shape("teacher_kernel", kernel, expected, meaning, shapes.ONE_VOCABULARY)


def example_mask(where: Any, logits: shapes.Shape) -> Any:
    """Returns the `where` argument, which cannot mark classes here."""
    where = mask(where)
    by_class = where is not None and where.shape == logits[-1:] not in (logits[:-1], (1,))
    if where is not None and (where.ndim == len(logits) or by_class):
        remedy = "To remove classes, put `-inf` in `bias`."
        if where.shape[-1] == 1:
            remedy = "Pass `where.squeeze(-1)`."
        raise ValueError(
            f"`where` must mark examples, with the tokens' shape {logits[:-1]}; got shape "
            f"{where.shape}. {remedy}"
        )
    return where


class Operands(NamedTuple):
    """The arguments of a fused call. Those of each token have a last axis beyond the tokens'."""

    heads: tuple[Head, ...]
    logits: tuple[Logits, ...]
    """Their `values` are the hidden states."""
    labels: Any
    examples: Examples
    options: Any
    scale: jax.Array
    """Of the summed loss: for a `"mean"` the inverse of the total weight, and else 1."""


def run_on_shards[T](
    fn: Callable[[Call, Fields, Operands], T],
    models: Sequence[Model],
    targets: Targets,
    layout: Layout,
    options: Any = None,
    *,
    reduction: str = "none",
    candidate_count: int | None = None,
) -> T:
    """Calls `fn` on the devices that have the tokens. Its results must have the tokens' axes."""
    heads, batch_spec = tuple(x.head for x in models), mesh.spec_of(models[0].hidden)[:-1]
    logits = tuple(Logits(x.hidden) for x in models)
    dtype = get_compute_dtype(*jax.tree.leaves(models))
    labels, examples, options = _expand_to_tokens(models[0].logits, targets, layout, options)
    scale = jnp.ones((), dtype)
    if reduction == "mean":
        weights = jnp.broadcast_to(examples.get_weights(dtype), (*models[0].logits[:-1], 1))
        scale = compute_mean(scale, weights.sum())
    operands = Operands(heads, logits, labels, examples, options, scale)
    # Without labels, padding may be unmarked: a caller can leave its best classes unused.
    has_padding = targets.labels is None and candidate_count is not None
    has_padding |= examples.present is not None or examples.weights is not None
    matmuls = tuple(
        Matmul.create(x.hidden, x.head.kernel, dtype, x.transposed, has_padding) for x in models
    )
    kernel_specs: list[Any] = [mesh.spec_of(head.kernel) for head in heads]
    # If a mesh axis splits the tokens and a kernel too (FSDP), a device could work alone only by
    # gathering the whole kernel. The partitioner gathers it chunk by chunk.
    is_fsdp = bool(set(mesh.names_in(tuple(kernel_specs))) & set(mesh.names_in(batch_spec)))
    pairs = [(spec, matmul.class_axis) for spec, matmul in zip(kernel_specs, matmuls, strict=True)]
    class_specs = [(spec[axis],) for spec, axis in pairs]
    if not is_fsdp:
        kernel_specs = [mesh.without(spec, [1 - axis]) for spec, axis in pairs]
    bias_specs = map(mesh.fitted, class_specs, (head.bias for head in heads), strict=True)
    specs = jax.tree.map(lambda x: (*batch_spec, None)[: x.ndim], operands)
    specs = specs._replace(heads=tuple(map(Head, kernel_specs, bias_specs, strict=True)))
    if isinstance(options, Options) and options.class_weights is not None:
        spec = (None,) * len(batch_spec) + class_specs[0]
        specs = specs._replace(options=specs.options._replace(class_weights=spec))
    # With FSDP, a sum over all devices could not take the tokens' sharding.
    summed_axis_count = len(batch_spec) if reduction != "none" and not is_fsdp else 0
    has_local_tokens = False if is_fsdp else mesh.all_visible(operands)
    call = Call(matmuls, has_local_tokens, candidate_count, summed_axis_count)
    auto = None if is_fsdp else mesh.names_in(tuple(kernel_specs))
    run = functools.partial(fn, call, Fields(dtype))
    return mesh.on_shards(run, (operands,), (specs,), batch_spec, auto)


def _expand_to_tokens(
    logits: shapes.Shape, targets: Targets, layout: Layout, options: Any
) -> tuple[Any, Examples, Any]:
    check(logits, targets, layout)

    def add_last_axis(x: Any) -> Any:
        return x if x is None or x.ndim == len(logits) else x[..., None]

    def broadcast_to_tokens(x: jax.Array) -> jax.Array:
        return jnp.broadcast_to(x, (*logits[:-1], x.shape[-1]))

    if isinstance(options, Options) and (weights := options.class_weights) is not None:
        shapes.class_weights(weights, logits[-1])
        options = options._replace(class_weights=lax.broadcast_to_rank(weights, len(logits)))
    labels, where, weights = map(add_last_axis, targets[:3])
    resolved = resolve(Targets(labels, where, weights, targets.ignore_index), layout, logits[-1])
    labels, examples = jax.tree.map(broadcast_to_tokens, resolved)
    temperature: Any = options and options.temperature
    if np.ndim(temperature):
        shapes.per_example("temperature", temperature, logits[:-1])
        examples, temperature = examples.mask_temperature(temperature[..., None])
        options = options._replace(temperature=broadcast_to_tokens(temperature))
    return labels, examples, options
