"""Each public function, with the peer that gives the same answer."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

import jxent
from benchmarks import peers, targets
from benchmarks.harness import Function


def _values(fn: Function) -> Function:
    """Logits that are rounded differently may swap near ties, so indices are left out."""
    return lambda *args, **options: fn(*args, **options)[0]


def _f1(fn: Function, **fixed: Any) -> Function:
    return lambda *args, **options: fn(*args, **options, **fixed).f1


def _with_entropy(fn: Function) -> Function:
    def objective(*args: jax.Array, **options: Any) -> jax.Array:
        log_prob, entropy = fn(*args, **options)[:2]
        return log_prob + 0.01 * entropy

    return objective


def _unfused_divergence(*layers: jax.Array, **options: Any) -> jax.Array:
    dot = partial(jnp.dot, preferred_element_type=jnp.float32)
    return peers.divergence(dot(*layers[:2]), dot(*layers[2:]), **options)


def _dense_accuracy(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    return peers.dense_accuracy(logits.astype(jnp.float32), labels, k)  # As `peers.accuracy` does.


def gather(x: jax.Array, indices: jax.Array, fn: Function = jxent.gather) -> jax.Array:
    return fn(x, indices, batch_dims=x.ndim - 1)


PAIRS: dict[str, tuple[Function, Function, str]] = {
    "integer": (targets.integer, peers.softmax, "logits labels"),
    "dense": (jxent.softmax_cross_entropy, peers.softmax, "logits one_hot"),
    "sigmoid": (jxent.sigmoid_binary_cross_entropy, peers.sigmoid, "logits one_hot"),
    "top_k_accuracy": (jxent.top_k_accuracy, peers.accuracy, "logits labels"),
    "in_top_k": (jxent.in_top_k, peers.in_top_k, "logits labels"),
    "label_rank": (partial(jxent.label_rank, ties="optimistic"), peers.rank, "logits labels"),
    "evaluate": (targets.evaluate, peers.evaluate, "logits labels"),
    "top_k": (jxent.top_k, jax.lax.top_k, "logits"),
    "sort": (jxent.sort, jnp.sort, "logits"),
    "argsort": (jxent.argsort, jnp.argsort, "logits"),
    "gather": (gather, partial(jnp.take_along_axis, axis=-1), "logits indices"),
    "linear": (targets.linear, peers.unfused(peers.softmax), "hidden kernel labels"),
    "linear_evaluate": (
        targets.linear_evaluate,
        peers.unfused(peers.evaluate),
        "hidden kernel labels",
    ),
    "linear_top_k": (
        _values(jxent.linear_top_k),
        _values(peers.unfused(jax.lax.top_k)),
        "hidden kernel",
    ),
    "log_probs": (_with_entropy(jxent.log_probs), _with_entropy(peers.log_probs), "logits labels"),
    "top_log_probs": (_values(jxent.top_log_probs), _values(peers.top_log_probs), "logits"),
    "divergence": (jxent.softmax_divergence, peers.divergence, "logits teacher_logits"),
    "linear_log_probs": (
        _with_entropy(jxent.linear_log_probs),
        _with_entropy(peers.unfused(peers.log_probs)),
        "hidden kernel labels",
    ),
    "linear_top_log_probs": (
        _values(jxent.linear_top_log_probs),
        _values(peers.unfused(peers.top_log_probs)),
        "hidden kernel",
    ),
    "linear_divergence": (
        jxent.linear_softmax_divergence,
        _unfused_divergence,
        "hidden kernel teacher_hidden teacher_kernel",
    ),
    "sigmoid_focal": (jxent.sigmoid_focal_loss, peers.sigmoid_focal, "logits one_hot"),
    "softmax_focal": (jxent.softmax_focal_loss, peers.softmax_focal, "logits labels"),
    "evaluate_classes": (_f1(jxent.evaluate_classes), peers.f1, "logits labels"),
    "evaluate_binary": (_f1(jxent.evaluate_binary, axis=-1), peers.binary_f1, "logits one_hot"),
    "confusion_matrix": (jxent.confusion_matrix, peers.confusion_matrix, "logits labels"),
    "dense_accuracy": (jxent.top_k_accuracy, _dense_accuracy, "logits one_hot"),
}
"""jxent's function, the peer's, and the names of their arguments."""


def pair(name: str, **options: Any) -> tuple[Function, Function]:
    """One of `PAIRS`, with options."""
    ours, peer, _ = PAIRS[name]
    return partial(ours, **options), partial(peer, **options)
