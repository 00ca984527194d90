"""Whole steps: a hidden layer, an output layer, the mean loss, and every parameter's gradient."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import peers, targets
from benchmarks.harness import Function
from benchmarks.sweep import draw
from benchmarks.sweep.draw import Dice, Job, Scale

CLASSES = {
    "language model": (1000, 2**17),
    "fused language model": (1000, 2**17),
    "image head": (10, 22000),
    "tagging": (2, 50),
    "segmentation": (2, 150),
}
INTERFACES = "jit", "jit", "jit", "sharded", "scan"
"""With `scan`, the gradients of two halves of the batch are added up."""


def typical() -> Iterator[Job]:
    """Steps of fixed sizes. Those with padding ignore a tenth of their labels."""
    padded = {"ignore_index": -100}
    for name in ("language model", "fused language model"):
        yield step(name, "jit", (4, 512, 128, 32000), jnp.float32, padded)
        yield step(name, "jit", (4, 512, 128, 32000), jnp.bfloat16, padded, tied=True)
        yield step(name, "jit", (3, 341, 64, 50257), jnp.float32, {"label_smoothing": 0.1})
    yield step("image head", "jit", (4096, 128, 1000), jnp.float32, {"label_smoothing": 0.1})
    yield step("tagging", "jit", (64, 512, 128, 9), jnp.float32, padded)
    yield step("segmentation", "jit", (4, 256, 256, 32, 21), jnp.float32, padded)


def job(dice: Dice, name: str, interface: str, scale: Scale) -> Job:
    """A random step of one of `CLASSES`."""
    dtype, classes = dice.choice((jnp.float32, jnp.bfloat16)), dice.between(*CLASSES[name])
    features, is_text = scale.features * dice.between(16, 128), "language" in name
    most = min(scale.rows, scale.logits // max(classes, features))
    rows = dice.between(most / 16 + 1, most)
    lead = dice.between(1, 8) * {"jit": 1, "scan": 2, "sharded": scale.devices}[interface]
    length = -(-rows // lead)
    sizes = {"image head": (lead * length,), "segmentation": (lead, *[round(length**0.5)] * 2)}
    batch = sizes.get(name, (lead, length))
    tied, channels_first = is_text and dice.chance(0.5), name == "segmentation" and dice.chance(0.3)
    options = dice.some(
        label_smoothing=0.1, **{"z_loss": 1e-4, "soft_cap": 30.0} if is_text else {}
    )
    options |= {"ignore_index": -100} if name != "image head" and dice.chance(0.5) else {}
    size = *batch, features, classes
    return step(name, interface, size, dtype, options, tied, channels_first)


def step(
    name: str,
    interface: str,
    size: tuple[int, ...],
    dtype: Any,
    options: dict[str, Any],
    tied: bool = False,
    channels_first: bool = False,
) -> Job:
    """`size` ends in features and classes. The floor's loss is the logits' mean square."""
    (*batch, features, classes), is_text = size, "language" in name

    def make() -> tuple[Any, ...]:
        params = {"layer": draw.kernel(0, (features, features), dtype)}
        if tied:
            params["embedding"] = draw.kernel(1, (features, classes), dtype).T
        else:
            params["kernel"] = draw.kernel(1, (features, classes), dtype)
        if not is_text:
            params["bias"] = draw.kernel(2, (classes,), dtype)
        labels = draw.padded(4, draw.integers(3, batch, classes), options)
        inputs = draw.normal(5, (*batch, features), dtype)
        return params, draw.integers(5, batch, classes) if tied else inputs, labels

    def hidden(params: Any, inputs: jax.Array) -> jax.Array:
        x = params["embedding"][inputs] * features**0.5 if tied else inputs
        return jnp.tanh(x @ params["layer"])

    def of_logits(loss: Function, params: Any, inputs: jax.Array, labels: jax.Array) -> Any:
        logits = hidden(params, inputs) @ (params["embedding"].T if tied else params["kernel"])
        logits = logits if is_text else logits + params["bias"]
        logits, axis = (jnp.moveaxis(logits, -1, 1), 1) if channels_first else (logits, -1)
        return loss(logits, labels, axis, reduction="mean", **options)

    def fused(params: Any, inputs: jax.Array, labels: jax.Array) -> jax.Array:
        layer = hidden(params, inputs), params["embedding" if tied else "kernel"]
        return targets.linear(*layer, labels, transposed=tied, reduction="mean", **options)

    def no_loss(logits: jax.Array, *_: Any, **__: Any) -> jax.Array:
        return jnp.square(logits).mean(dtype=jnp.float32)  # XLA would fold a constant gradient.

    losses = [partial(of_logits, loss) for loss in (targets.integer, peers.softmax, no_loss)]
    losses[0] = fused if name.startswith("fused") else losses[0]
    steps = map(_accumulated if interface == "scan" else jax.value_and_grad, losses)
    marks = ["tied"] * tied + ["channels first"] * channels_first + draw.shown(options)
    parts = name, interface, targets.size(size), np.dtype(dtype).name
    return Job(", ".join([*parts, *marks]), make, (False, True, True), *steps)


def _accumulated(loss: Function) -> Function:
    def run(params: Any, *batch: jax.Array) -> Any:
        def add(total: Any, half: Any) -> Any:
            return jax.tree.map(jnp.add, total, jax.value_and_grad(loss)(params, *half)), None

        halves = [x.reshape(2, -1, *x.shape[1:]) for x in batch]
        return jax.lax.scan(add, (0.0, jax.tree.map(jnp.zeros_like, params)), halves)[0]

    return run
