"""The operands of the fused layer, and the matmuls of one chunk of it.

Throughout this package, the `values` of a call's `RowInputs` hold the hidden states.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jxent._kernels.arithmetic import apply_mask, cast_tree, is_float
from jxent._kernels.autodiff import map_tangents, override_jvp, replace_leaves
from jxent._kernels.dispatch import get_matmul_precision
from jxent._kernels.fusion import insert_cse_barrier
from jxent._kernels.row_stats.types import RowInputs


class Head(NamedTuple):
    """One model's output layer."""

    kernel: Any
    bias: Any


class Layer(NamedTuple):
    """What all tokens share. The heads have the same classes."""

    heads: tuple[Head, ...]
    class_weights: Any = None


class Tokens(NamedTuple):
    """Arrays of shape `(..., n)`, where `...` are the token axes."""

    rows: RowInputs
    extras: Any = None
    """Any pytree."""


class Matmul(NamedTuple):
    """How one head multiplies. It is fixed while tracing, as a scoped setting ends after that."""

    operand_dtype: Any
    """Of every matmul, the gradients' too."""
    result_dtype: Any
    precision: Any
    transposed: bool
    """The kernel is `(V, H)`."""
    has_padding: bool
    """Some tokens may not count. Their hidden states may then hold anything."""

    @classmethod
    def create(
        cls, hidden: jax.Array, kernel: jax.Array, dtype: Any, transposed: bool, has_padding: bool
    ) -> Matmul:
        """The matmul that `jnp.dot` would form in the current context, with results in `dtype`."""
        precision = get_matmul_precision()
        is_uniform = hidden.dtype == kernel.dtype and is_float(kernel)
        operand_dtype = kernel.dtype if is_uniform and kernel.dtype.itemsize > 1 else dtype
        if precision == "BF16_BF16_F32":
            # Left to `jnp.dot`, this would round a copy of the whole kernel, outside the loop.
            operand_dtype, precision = jnp.dtype(jnp.bfloat16), "default"
        return cls(operand_dtype, dtype, precision, transposed, has_padding)

    @property
    def class_axis(self) -> int:
        """Of the kernel."""
        return 0 if self.transposed else 1

    def compute_logits(self, hidden: jax.Array, head: Head) -> jax.Array:
        """`hidden @ kernel + bias`."""
        axes, dtype = (-1, 1 - self.class_axis), self.result_dtype
        logits = self._dot(hidden, head.kernel, axes, dtype)
        if self.has_padding:
            surrogate = self._dot(self.zero_non_finite(hidden), head.kernel, axes, dtype)
            logits = override_jvp(logits, surrogate)
        if head.bias is None:
            return logits
        return logits + lax.broadcast_to_rank(head.bias.astype(dtype), logits.ndim)

    def compute_gradients(
        self, hidden: jax.Array, kernel: jax.Array, logits_grad: jax.Array, dtypes: Sequence[Any]
    ) -> list[jax.Array]:
        """By `hidden` and `kernel`, in `dtypes`. JAX's own rule would upcast the operands."""
        hidden, token_axes = self.zero_non_finite(hidden), tuple(range(hidden.ndim - 1))

        def multiply(matmul: Matmul, grad: jax.Array, dtypes: Sequence[Any]) -> list[jax.Array]:
            pair = (grad, hidden) if self.transposed else (hidden, grad)
            hidden_grad = matmul._dot(grad, kernel, (-1, self.class_axis), dtypes[0])
            return [hidden_grad, matmul._dot(*pair, (token_axes, token_axes), dtypes[1])]

        if self.operand_dtype != jnp.float16:
            return multiply(self, logits_grad, dtypes)
        scale, wide = _choose_float16_scale(logits_grad), [self.result_dtype] * 2
        scaled = [x * scale for x in multiply(self, logits_grad / scale, wide)]
        # The scale suits this gradient, but not its derivatives.
        exact = multiply(self._replace(operand_dtype=self.result_dtype), logits_grad, wide)
        results = map(override_jvp, scaled, exact, strict=True)
        return [x.astype(dtype) for x, dtype in zip(results, dtypes, strict=True)]

    def zero_non_finite(self, hidden: jax.Array) -> jax.Array:
        """Otherwise `0 * NaN` from masked tokens would reach the kernel gradient."""
        is_finite = jnp.isfinite(hidden.astype(self.operand_dtype)) if self.has_padding else None
        return apply_mask(is_finite, hidden)

    def _dot(self, a: jax.Array, b: jax.Array, axes: Any, dtype: Any) -> jax.Array:
        # In a second derivative, XLA's CPU library would fuse several of JAX's own transposed
        # matmuls with a sum of their results, and compute it wrongly (JAX 0.12.2).
        a, b = (override_jvp(x, insert_cse_barrier(x)) for x in (a, b))
        a, b = a.astype(self.operand_dtype), b.astype(self.operand_dtype)
        result = dtype if dtype == self.operand_dtype else self.result_dtype
        product = jnp.tensordot(a, b, axes, precision=self.precision, preferred_element_type=result)
        return product.astype(dtype)


def _choose_float16_scale(x: jax.Array) -> jax.Array:
    """A power of two such that `x / scale` neither overflows nor underflows in float16."""
    largest = lax.stop_gradient(apply_mask(jnp.isfinite(x), jnp.abs(x))).max(initial=2.0**-100)
    return jnp.ldexp(jnp.ones_like(largest), jnp.frexp(largest)[1] - 15)


def get_values(rows: RowInputs) -> list[Any]:
    """The hidden states or logits of each head."""
    return [logits.values for logits in rows.logits]


def replace_values(rows: RowInputs, values: Any) -> RowInputs:
    """The inverse of `get_values`."""
    pairs = zip(rows.logits, values, strict=True)
    return rows._replace(logits=tuple(logits._replace(values=x) for logits, x in pairs))


def project_rows(matmuls: Sequence[Matmul], layer: Layer, rows: RowInputs) -> RowInputs:
    """`rows`, with the logits and the class weights of `layer`."""
    logits = list(map(Matmul.compute_logits, matmuls, get_values(rows), layer.heads, strict=True))
    broadcast = lambda x: lax.broadcast_to_rank(x, logits[0].ndim)  # noqa: E731
    class_weights = jax.tree.map(broadcast, layer.class_weights)
    return replace_values(rows, logits)._replace(class_weights=class_weights)


def differentiate_logits(
    matmuls: Sequence[Matmul], scalar_fn: Callable[..., Any], layer: Layer, tokens: Tokens, wrt: Any
) -> tuple[Any, Layer, Tokens]:
    """A chunk's backward pass up to its logits.

    `scalar_fn(point, variables)` takes projected tokens twice, is differentiated by the second, and
    also gives an auxiliary result. `wrt` mirrors `(layer, tokens)`, with `None` for each constant.

    Returns:
        The auxiliary result and the gradients, with the logits' in place of the hidden states' and
        with none for the kernels.
    """
    layer_wrt, tokens_wrt = wrt
    point = tokens._replace(rows=project_rows(matmuls, layer, tokens.rows))
    heads_wrt = zip(layer_wrt.heads, get_values(tokens_wrt.rows), strict=True)
    rows_wrt = replace_values(
        tokens_wrt.rows, [jax.tree.leaves(x) != [] or None for x in heads_wrt]
    )
    point_wrt = tokens_wrt._replace(rows=rows_wrt._replace(class_weights=layer_wrt.class_weights))
    variables = map_tangents(lambda _, x: x, point_wrt, point)
    grad_fn = jax.grad(lambda x: scalar_fn(point, replace_leaves(point, x)), has_aux=True)
    grads, auxiliary = grad_fn(variables)
    heads, logits_grads = [], []
    for matmul, head, grad in zip(matmuls, layer_wrt.heads, get_values(grads.rows), strict=True):
        heads.append(Head(None, None if head.bias is None else grad.sum(range(grad.ndim - 1))))
        is_scaled_first = matmul.operand_dtype == jnp.float16
        logits_grads.append(grad if is_scaled_first else cast_tree(grad, matmul.operand_dtype))
    layer_grads = Layer(tuple(heads), jax.tree.map(jnp.ravel, grads.rows.class_weights))
    rows_grads = replace_values(grads.rows, logits_grads)._replace(class_weights=None)
    return auxiliary, layer_grads, grads._replace(rows=rows_grads)


def backpropagate_matmuls(
    matmuls: Sequence[Matmul], layer: Layer, rows: RowInputs, grads: Any, like: Any
) -> tuple[Layer, Tokens]:
    """Completes the `grads` of `differentiate_logits`, for the leaves and dtypes of `like`."""
    (layer_grads, tokens_grads), heads, hidden_grads = grads, [], []
    for i, matmul in enumerate(matmuls):
        targets = get_values(like[1].rows)[i], like[0].heads[i].kernel
        results = None, None
        if jax.tree.leaves(targets):
            dtypes = [matmul.result_dtype if x is None else x.dtype for x in targets]
            operands = get_values(rows)[i], layer.heads[i].kernel, get_values(tokens_grads.rows)[i]
            results = tuple(matmul.compute_gradients(*operands, dtypes))
            results = map_tangents(lambda _, x: x, targets, results)
        hidden_grads.append(results[0])
        heads.append(layer_grads.heads[i]._replace(kernel=results[1]))
    rows_grads = replace_values(tokens_grads.rows, hidden_grads)
    return layer_grads._replace(heads=tuple(heads)), tokens_grads._replace(rows=rows_grads)
