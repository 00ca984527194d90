"""Trains a Flax classifier on scikit-learn's handwritten digits, and scores it on held-out images.

Run it with `python examples/train_digits.py`. It needs the `examples` extra and no download.
"""

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

import jxent

EPOCHS = 40
BATCH_SIZE = 64


class Classifier(nn.Module):
    """From 64 pixels to the logits of the ten digits."""

    @nn.compact
    def __call__(self, pixels: jax.Array) -> jax.Array:
        x = nn.relu(nn.Dense(128)(pixels))
        x = nn.relu(nn.Dense(128)(x))
        return nn.Dense(10)(x)


@jax.jit
def train_step(
    state: TrainState, pixels: jax.Array, labels: jax.Array
) -> tuple[TrainState, jax.Array]:
    def loss_fn(params: optax.Params) -> jax.Array:
        logits = state.apply_fn(params, pixels)
        return jxent.softmax_cross_entropy_with_integer_labels(
            logits, labels, label_smoothing=0.05, reduction="mean"
        )

    loss, grads = jax.value_and_grad(loss_fn)(state.params)
    return state.apply_gradients(grads=grads), loss


@jax.jit
def eval_step(state: TrainState, pixels: jax.Array, labels: jax.Array) -> jxent.Metrics:
    return jxent.evaluate(state.apply_fn(state.params, pixels), labels, k=(1, 3, 5))


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        np.float32(pixels) / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )

    model = Classifier()
    steps = len(train_y) // BATCH_SIZE
    state = TrainState.create(
        apply_fn=model.apply,
        params=jax.jit(model.init)(jax.random.key(0), train_x[:1]),
        tx=optax.adamw(optax.cosine_decay_schedule(5e-3, EPOCHS * steps)),
    )

    rng = np.random.default_rng(0)
    with trange(EPOCHS, desc="Training", unit="epoch") as progress:
        for _ in progress:
            losses = []
            for batch in rng.choice(len(train_y), (steps, BATCH_SIZE), replace=False):
                state, loss = train_step(state, train_x[batch], train_y[batch])
                losses.append(loss)
            progress.set_postfix(loss=f"{np.mean(losses):.3f}", refresh=False)

    # Metrics hold sums, so the short last batch gets its right share.
    metrics = jxent.Metrics.zeros(k=(1, 3, 5))
    for start in range(0, len(test_y), BATCH_SIZE):
        batch = slice(start, start + BATCH_SIZE)
        metrics += eval_step(state, test_x[batch], test_y[batch])

    print(f"held-out images: {metrics.count:.0f}")
    print(f"held-out loss: {metrics.loss:.4f}")
    for k, accuracy in metrics.accuracy.items():
        print(f"top-{k} accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
