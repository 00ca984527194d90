"""A Haiku training step that gets its loss and its metrics from one `jxent.evaluate` call.

Run it with `python examples/train_haiku.py`. It needs the `examples` extra and no download.
"""

import haiku as hk
import jax
import numpy as np
import optax
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jxent

model = hk.without_apply_rng(hk.transform(lambda pixels: hk.nets.MLP([128, 10])(pixels)))
optimiser = optax.adam(1e-2)


def loss_fn(
    params: hk.Params, pixels: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jxent.Metrics]:
    metrics = jxent.evaluate(model.apply(params, pixels), labels, label_smoothing=0.05)
    return metrics.loss, metrics


@jax.jit
def train_step(
    params: hk.Params, opt_state: optax.OptState, pixels: jax.Array, labels: jax.Array
) -> tuple[hk.Params, optax.OptState, jxent.Metrics]:
    grads, metrics = jax.grad(loss_fn, has_aux=True)(params, pixels, labels)
    updates, opt_state = optimiser.update(grads, opt_state, params)
    return optax.apply_updates(params, updates), opt_state, metrics


def main() -> None:
    pixels, labels = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(
        np.float32(pixels) / 16, labels, test_size=0.25, stratify=labels, random_state=0
    )
    params = jax.jit(model.init)(jax.random.key(0), train_x[:1])
    opt_state = optimiser.init(params)

    rng = np.random.default_rng(0)
    for epoch in range(1, 11):
        seen = jxent.Metrics.zeros()
        for batch in rng.choice(len(train_y), (len(train_y) // 64, 64), replace=False):
            params, opt_state, step = train_step(params, opt_state, train_x[batch], train_y[batch])
            seen += step
        print(f"epoch {epoch}: loss {seen.loss:.4f}, top-1 {seen.accuracy[1]:.2%}")

    accuracy = jxent.top_k_accuracy(model.apply(params, test_x), test_y)
    print(f"held-out top-1 accuracy: {accuracy:.2%}")


if __name__ == "__main__":
    main()
