"""For pyright, beside an installed jxent: a user's code gets real types, and wrong calls fail."""

# pyright: reportUnnecessaryTypeIgnoreComment=error

from typing import assert_type

import jax

import jxent
from jxent import tf


def calls(x: jax.Array, y: jax.Array) -> None:
    assert_type(jxent.softmax_cross_entropy(x, x), jax.Array)
    assert_type(jxent.linear_softmax_cross_entropy(x, x, y), jax.Array)
    assert_type(jxent.top_k(x, 2).indices, jax.Array)
    assert_type(jxent.top_k_accuracy(x, y), jax.Array)
    assert_type(jxent.top_k_accuracy(x, y, (1, 5)), tuple[jax.Array, ...])
    assert_type(jxent.evaluate(x, y) + jxent.Metrics.zeros(), jxent.Metrics)
    assert_type(jxent.evaluate(x, y).accuracy, dict[int, jax.Array])
    assert_type(jxent.evaluate(x, y).count, jax.Array)
    assert_type(jxent.get_loss("softmax_cross_entropy")(x, x), jax.Array)
    assert_type(tf.nn.top_k(x), jxent.TopK)
    assert_type(tf.accuracy(x, y), list[float])
    jxent.softmax_cross_entropy(x, x, reduction="avg")  # pyright: ignore[reportArgumentType]
