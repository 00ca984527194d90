"""What users assemble today from optax and `jax.lax`, the floors, and the inputs."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks.harness import Function


def logits_and_labels(
    rng: np.random.Generator, shape: tuple[int, ...], dtype: Any, axis: int = -1
) -> tuple[jax.Array, jax.Array]:
    """Logits that mostly rank the label high, as a trained model's do."""
    logits = rng.standard_normal(shape, np.float32)
    labels = rng.integers(0, shape[axis], np.delete(shape, axis))
    at_label = np.expand_dims(labels, axis)
    np.put_along_axis(logits, at_label, rng.normal(4, 1, at_label.shape), axis)
    return jnp.asarray(logits, dtype), jnp.asarray(labels)


def layer(rng: np.random.Generator, shape: tuple[int, ...], dtype: Any) -> tuple[jax.Array, ...]:
    """Hidden states, a kernel and labels, for `shape = (*tokens, features, classes)`."""
    hidden = rng.standard_normal(shape[:-1], np.float32)
    kernel = rng.standard_normal(shape[-2:], np.float32) / shape[-2] ** 0.5
    labels = rng.integers(0, shape[-1], shape[:-2])
    return jnp.asarray(hidden, dtype), jnp.asarray(kernel, dtype), jnp.asarray(labels)


def along(per_class: Any, axis: int, rank: int) -> Any:
    """One value for each class, with size-1 axes for the batch."""
    return np.expand_dims(per_class, np.delete(np.arange(rank), axis).tolist())


def softmax(
    logits: jax.Array,
    labels: jax.Array,
    axis: int = -1,
    *,
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    class_weights: Any = None,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    where: Any = None,
    weights: Any = None,
    reduction: str = "none",
) -> jax.Array:
    """jxent's softmax losses, from optax on upcast logits. `where` marks classes."""
    x, dense = logits.astype(jnp.float32), labels.ndim == logits.ndim
    x = x if soft_cap is None else soft_cap * jnp.tanh(x / soft_cap)
    if ignore_index is not None:  # optax would give NaN for a label below minus the classes.
        weights = (labels != ignore_index) * (1 if weights is None else weights)
        labels = jnp.maximum(labels, 0)
    if dense or label_smoothing:
        t = labels if dense else jax.nn.one_hot(labels, x.shape[axis], axis=axis)
        if label_smoothing:
            t = (1 - label_smoothing) * t + label_smoothing / x.shape[axis]
        if class_weights is not None:
            t = t * along(class_weights, axis, x.ndim)
        loss = optax.softmax_cross_entropy(x, t, axis, where)
    else:
        loss = optax.softmax_cross_entropy_with_integer_labels(x, labels, axis, where)
        loss = loss if class_weights is None else loss * jnp.asarray(class_weights)[labels]
    if z_loss:
        loss = loss + z_loss * jax.nn.logsumexp(x, axis, where=where) ** 2
    return _reduce(loss, weights, reduction)


def sigmoid(
    logits: jax.Array,
    labels: jax.Array,
    *,
    label_smoothing: float = 0.0,
    pos_weight: float | None = None,
    weights: Any = None,
    reduction: str = "none",
) -> jax.Array:
    x = logits.astype(jnp.float32)
    t = (1 - label_smoothing) * labels + label_smoothing / 2 if label_smoothing else labels
    if pos_weight is None:
        loss = optax.sigmoid_binary_cross_entropy(x, t)
    else:
        loss = -pos_weight * t * jax.nn.log_sigmoid(x) - (1 - t) * jax.nn.log_sigmoid(-x)
    return _reduce(loss, weights, reduction)


def sigmoid_focal(
    logits: jax.Array, labels: jax.Array, reduction: str = "none", **options: Any
) -> jax.Array:
    loss = optax.losses.sigmoid_focal_loss(logits.astype(jnp.float32), labels, **options)
    return _reduce(loss, None, reduction)


def softmax_focal(
    logits: jax.Array, labels: jax.Array, axis: int = -1, gamma: float = 2, reduction: str = "none"
) -> jax.Array:
    loss = softmax(logits, labels, axis)
    return _reduce(loss * (1 - jnp.exp(-loss)) ** gamma, None, reduction)


def log_probs(logits: jax.Array, labels: jax.Array, temperature: float = 1, axis: int = -1) -> Any:
    """The labels' log-probabilities and the entropy."""
    log_p = jax.nn.log_softmax(logits.astype(jnp.float32) / temperature, axis)
    several = labels if labels.ndim == logits.ndim else jnp.expand_dims(labels, axis)
    picked = jnp.take_along_axis(log_p, several, axis).reshape(labels.shape)
    return picked, -(jnp.exp(log_p) * log_p).sum(axis)


def top_log_probs(logits: jax.Array, k: int, axis: int = -1) -> Any:
    return jax.lax.top_k(jax.nn.log_softmax(logits.astype(jnp.float32), axis), k, axis=axis)


def divergence(
    student: jax.Array, teacher: jax.Array, kind: str, temperature: float = 1, axis: int = -1
) -> Any:
    """For each example. Jensen-Shannon's has `beta = 0.5`."""
    s, t = (
        jax.nn.log_softmax(x.astype(jnp.float32) / temperature, axis) for x in (student, teacher)
    )

    def kl(log_p: jax.Array, log_q: jax.Array) -> jax.Array:
        return (jnp.exp(log_p) * (log_p - log_q)).sum(axis)

    if kind != "jensen_shannon":
        return kl(t, s) if kind == "forward" else kl(s, t)
    m = jnp.logaddexp(s, t) - np.log(2)
    return (kl(t, m) + kl(s, m)) / 2


def accuracy(
    logits: jax.Array, labels: jax.Array, k: tuple[int, ...], axis: int = -1, where: Any = None
) -> Any:
    """By `lax.top_k`, which is far faster on upcast logits, or by `argmax` for top-1 alone."""
    if k == (1,):
        return ((logits.argmax(axis) == labels).mean(where=where),)
    x = jnp.moveaxis(logits.astype(jnp.float32), axis, -1)
    found = jax.lax.top_k(x, min(max(k), x.shape[-1]))[1] == labels[..., None]
    return tuple(found[..., :each].any(-1).mean(where=where) for each in k)


def in_top_k(logits: jax.Array, labels: jax.Array, k: int, axis: int = -1) -> jax.Array:
    best = jax.lax.top_k(jnp.moveaxis(logits, axis, -1).astype(jnp.float32), k)[1]
    return (best == labels[..., None]).any(-1)


def rank(logits: jax.Array, labels: jax.Array, axis: int = -1) -> jax.Array:
    return (logits > jnp.take_along_axis(logits, jnp.expand_dims(labels, axis), axis)).sum(axis)


def dense_accuracy(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    mass = jnp.take_along_axis(labels, jax.lax.top_k(logits, k)[1], -1).sum(-1)
    return jnp.minimum(mass, 1).mean()


def confusion_matrix(logits: jax.Array, labels: jax.Array, axis: int = -1) -> jax.Array:
    return jnp.zeros((logits.shape[axis],) * 2).at[labels, logits.argmax(axis)].add(1)


def f1(logits: jax.Array, labels: jax.Array, axis: int = -1) -> jax.Array:
    predicted, zeros = logits.argmax(axis), jnp.zeros(logits.shape[axis])
    hits = zeros.at[labels].add((labels == predicted).astype(zeros.dtype))
    return 2 * hits / jnp.maximum(zeros.at[labels].add(1) + zeros.at[predicted].add(1), 1)


def binary_f1(logits: jax.Array, labels: jax.Array) -> jax.Array:
    predicted, positive = jax.nn.sigmoid(logits.astype(jnp.float32)) > 0.5, labels == 1
    count = partial(jnp.sum, axis=tuple(range(logits.ndim - 1)))
    return 2 * count(predicted & positive) / jnp.maximum(count(predicted) + count(positive), 1)


def evaluate(
    logits: jax.Array,
    labels: jax.Array,
    k: tuple[int, ...] = (1, 5),
    axis: int = -1,
    ignore_index: int | None = None,
) -> Any:
    loss = softmax(logits, labels, axis, ignore_index=ignore_index, reduction="mean")
    where = None if ignore_index is None else labels != ignore_index
    return loss, accuracy(logits, labels, k, axis, where)


def loss_and_accuracy(metrics: Any) -> Any:
    """A `jxent.Metrics` in the form that `evaluate` returns."""
    return metrics.loss, tuple(metrics.accuracy.values())


def unfused(fn: Function) -> Function:
    """A function of logits, as one of hidden states and a kernel."""

    def apply(hidden: jax.Array, kernel: jax.Array, *args: Any, **options: Any) -> Any:
        return fn(jnp.dot(hidden, kernel, preferred_element_type=jnp.float32), *args, **options)

    return apply


def rounded(fn: Function) -> Function:
    """`unfused`, with the logits in the operands' dtype, as a Flax layer gives them."""
    return lambda hidden, kernel, *args, **options: fn(hidden @ kernel, *args, **options)


def chunked_mean() -> Function | None:
    """tokamax's fused mean loss, if it is installed beside a JAX that it can import with."""
    try:
        from tokamax import linear_softmax_cross_entropy_loss as loss
    except ImportError:
        return None

    def mean(hidden: jax.Array, kernel: jax.Array, labels: jax.Array, *_: Any) -> jax.Array:
        hidden, labels = hidden.reshape(labels.size, -1), labels.ravel()
        return loss(hidden, labels, kernel, reduction="mean", implementation="chunked_xla")

    return mean


def with_gradient(fn: Function, argnums: int | tuple[int, ...] = 0) -> Function:
    """The value and gradient of the sum of `fn`'s first result."""
    return jax.value_and_grad(
        lambda *args: jax.tree.leaves(fn(*args))[0].sum(dtype=jnp.float32), argnums
    )


def read(x: jax.Array, *_: Any) -> Any:
    """The floor of a reduction: one pass, which counts signs. With two counts, XLA fuses it."""
    signs = tuple(
        test(x.astype(jnp.float32), 0).astype(jnp.int32) for test in (jnp.less, jnp.greater)
    )
    return jax.lax.reduce(signs, (0, 0), lambda a, b: (a[0] + b[0], a[1] + b[1]), [x.ndim - 1])


def write(x: jax.Array, *_: Any) -> jax.Array:
    """The floor of a gradient or a sort: one fresh array of the input's size."""
    return -x


def products(count: int) -> Function:
    """The floor of the fused layer: its first `count` matrix products, and nothing else."""

    def run(hidden: jax.Array, kernel: jax.Array, *_: Any) -> Any:
        hidden = hidden.reshape(-1, hidden.shape[-1])
        dot = partial(jnp.dot, preferred_element_type=jnp.float32)

        def block(total: jax.Array, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
            logits = rows @ kernel
            total = total + dot(rows.T, logits) if count > 2 else total
            return total, logits @ kernel.T if count > 1 else logits[:, 0] + logits.max(1)

        # In blocks where that divides, so that no time goes into mapping a huge array.
        size = 512 if len(hidden) % 512 == 0 else len(hidden)
        start = jnp.zeros(kernel.shape) if count > 2 else jnp.zeros(())
        return jax.lax.scan(block, start, hidden.reshape(-1, size, hidden.shape[-1]))

    return run


def _reduce(loss: jax.Array, weights: Any, reduction: str) -> jax.Array:
    if weights is None:
        return loss if reduction == "none" else loss.mean()
    loss = loss * weights
    total = jnp.broadcast_to(weights, loss.shape).sum()
    return loss if reduction == "none" else loss.sum() / jnp.where(total == 0, 1, total)
