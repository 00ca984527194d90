"""Scores every member of an ensemble with one vmapped call, and then their joint prediction.

Run it with `python examples/evaluate_ensemble.py`. It needs the `examples` extra and no download.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jxent

MEMBERS = 5
BATCH_SIZE = 256
K = (1, 3)

model = nn.Sequential([nn.Dense(16), nn.relu, nn.Dense(10)])


def train(key: jax.Array, pixels: jax.Array, labels: jax.Array) -> optax.Params:
    """The parameters of one member, after full-batch training from its own random start."""

    def loss_fn(params: optax.Params) -> jax.Array:
        logits = model.apply(params, pixels)
        return jxent.softmax_cross_entropy_with_integer_labels(logits, labels, reduction="mean")

    def step(_: jax.Array, state: TrainState) -> TrainState:
        return state.apply_gradients(grads=jax.grad(loss_fn)(state.params))

    params = model.init(key, pixels)
    state = TrainState.create(apply_fn=model.apply, params=params, tx=optax.adam(2e-2))
    return jax.lax.fori_loop(0, 100, step, state).params


@jax.jit
def eval_step(
    ensemble: optax.Params, pixels: jax.Array, labels: jax.Array
) -> tuple[jxent.Metrics, jxent.Metrics]:
    """The members' metrics, with a leading axis, and those of their mean probabilities."""
    logits = jax.vmap(model.apply, in_axes=(0, None))(ensemble, pixels)
    members = jax.vmap(lambda each: jxent.evaluate(each, labels, k=K))(logits)
    # The log of the summed probabilities; the softmax inside `evaluate` makes it their mean.
    joint_logits = jax.nn.logsumexp(jax.nn.log_softmax(logits), axis=0)
    return members, jxent.evaluate(joint_logits, labels, k=K)


def report(name: str, metrics: jxent.Metrics) -> None:
    accuracies = ", ".join(f"top-{k} {value:.2%}" for k, value in metrics.accuracy.items())
    print(f"{name}: loss {metrics.loss:.4f}, {accuracies}")


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        np.float32(pixels) / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    keys = jax.random.split(jax.random.key(0), MEMBERS)
    ensemble = jax.jit(jax.vmap(train, in_axes=(0, None, None)))(keys, train_x, train_y)

    members, joint = jxent.Metrics.zeros(K, shape=(MEMBERS,)), jxent.Metrics.zeros(K)
    for start in range(0, len(test_y), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        batch_members, batch_joint = eval_step(ensemble, test_x[batch], test_y[batch])
        members, joint = members + batch_members, joint + batch_joint

    for i in range(MEMBERS):
        report(f"member {i}", jax.tree.map(lambda leaf, i=i: leaf[i], members))
    report("average member", members.sum(axis=0))
    report("ensemble", joint)


if __name__ == "__main__":
    main()
