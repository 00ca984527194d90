"""The static description of a fused call, and of its sizes on one device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.linear.matmul import Layer, Matmul, Tokens, get_values, replace_values

SYMBOLIC_SIZE = 2**14


class Call(NamedTuple):
    """The static side of a call."""

    matmuls: tuple[Matmul, ...]
    has_local_tokens: bool | None
    """Whether each device has all the tokens of this call, or `None` if no mesh is visible."""
    candidate_count: int | None = None
    """How many of each row's best logits give its rank, or else are its labels."""
    summed_axis_count: int = 0
    """Over how many token axes to sum the formula's first result. They stay, with size 1."""
    fields: Any = None
    formula: Any = None


class Problem(NamedTuple):
    """All that a tiling depends on. Byte counts are summed over the heads."""

    context: LoweringContext
    matmuls: Sequence[Matmul]
    token_count: int
    hidden_size: int
    exact_class_count: Any
    """It may be symbolic."""
    is_local: bool
    """Each token has its own hidden state, and all are known to be on one device."""
    is_masked: bool
    candidate_count: int
    logits_grad_bytes: int
    """For each logit, of the rounded copy of its gradient, and of a scatter to several labels."""
    kernel_bytes: int
    """For each class, as are the next two."""
    kernel_copy_bytes: int
    """Of the kernels that are converted for their matmuls."""
    kernel_grad_size: int
    """The entries of the kernels that are differentiated."""
    kernel_grad_dtypes: frozenset[Any]
    hidden_grad_size: int
    """For each token, the entries of the hidden states that are differentiated."""

    @property
    def class_count(self) -> int:
        return get_static_size(self.exact_class_count)

    @property
    def vmap_size(self) -> int:
        return get_static_size(self.context.vmap_size)

    @property
    def logit_bytes(self) -> int:
        """For each logit of a chunk."""
        return sum(matmul.result_dtype.itemsize for matmul in self.matmuls)

    @property
    def unfused_bytes(self) -> int:
        """Of the unfused step's logits."""
        itemsize = sum(matmul.operand_dtype.itemsize for matmul in self.matmuls)
        return self.token_count * self.class_count * itemsize

    @property
    def chunk_size_range(self) -> tuple[int, int]:
        """In logits. Smaller chunks are not worth their loop, and larger ones are no faster."""
        return (2**20, 2**21) if self.context.platform == "cpu" else (2**22, 2**27)


def get_static_size(size: Any) -> int:
    """A size that may be symbolic, as a number to plan with."""
    return SYMBOLIC_SIZE if jax.export.is_symbolic_dim(size) else size


def get_token_shape(tree: Any) -> tuple[Any, ...]:
    """The token axes that a pytree of arrays broadcasts to."""
    return jnp.broadcast_shapes(*(x.shape[:-1] for x in jax.tree.leaves(tree)))


def broadcast_tokens[T](tree: T, shape: Any) -> T:
    """Gives each array the token axes `shape`."""
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (*shape, x.shape[-1])), tree)


def align_tokens(tokens: Tokens) -> Tokens:
    """Broadcasts the axes that `vmap` has added, but repeats no matmul that they do not need."""
    hidden = get_values(tokens.rows)
    tokens = broadcast_tokens(tokens, get_token_shape(tokens))
    hidden = broadcast_tokens(hidden, get_token_shape(hidden))
    return tokens._replace(rows=replace_values(tokens.rows, hidden))


def describe_problem(
    context: LoweringContext, call: Call, layer: Layer, tokens: Tokens, wrt: Any = None
) -> Problem:
    """`wrt` mirrors `(layer, tokens)`, with `None` for each constant."""
    wrt = wrt or jax.tree.map(lambda _: None, (layer, tokens))
    shape, matmuls = get_token_shape(get_values(tokens.rows)), call.matmuls
    is_local = context.device_count == 1 and call.has_local_tokens is not False
    is_local = is_local or (bool(call.has_local_tokens) and not context.has_vmap_axis)
    is_local = is_local and shape == get_token_shape(tokens) and isinstance(math.prod(shape), int)
    token_count = get_static_size(math.prod(shape))
    sizes = [get_static_size(x.shape[-1]) for x in get_values(tokens.rows)]
    kernels = [head.kernel for head in layer.heads]
    by_kernel = [i for i, head in enumerate(wrt[0].heads) if head.kernel is not None]
    by_hidden = [i for i, x in enumerate(get_values(wrt[1].rows)) if x is not None]
    converted = [i for i, x in enumerate(kernels) if x.dtype != matmuls[i].operand_dtype]
    rounded = [matmuls[i] for i in {*by_kernel, *by_hidden}]
    rounded_bytes = sum(
        x.operand_dtype.itemsize for x in rounded if x.operand_dtype != x.result_dtype
    )
    has_several_labels = tokens.rows.labels is not None and tokens.rows.labels.shape[-1] != 1
    scattered_bytes = matmuls[0].result_dtype.itemsize if has_several_labels and rounded else 0
    return Problem(
        context,
        matmuls,
        token_count if is_local else -(-token_count // context.device_count),
        max(sizes),
        kernels[0].shape[matmuls[0].class_axis],
        is_local,
        is_masked=tokens.rows.present is not None,
        candidate_count=call.candidate_count or 0,
        logits_grad_bytes=rounded_bytes + scattered_bytes,
        kernel_bytes=sum(size * x.dtype.itemsize for size, x in zip(sizes, kernels, strict=True)),
        kernel_copy_bytes=sum(sizes[i] * matmuls[i].operand_dtype.itemsize for i in converted),
        kernel_grad_size=sum(sizes[i] for i in by_kernel),
        kernel_grad_dtypes=frozenset(wrt[0].heads[i].kernel.dtype for i in by_kernel),
        hidden_grad_size=sum(sizes[i] for i in by_hidden),
    )
