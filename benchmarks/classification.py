"""The focal losses and the metrics for each class, beside plain JAX and scikit-learn."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from sklearn import metrics

from benchmarks import peers, targets
from benchmarks.harness import Case, Function
from benchmarks.pairs import pair
from benchmarks.peers import with_gradient

SIZES = ((8, 512, 512, 21), -1), ((8, 21, 512, 512), 1), ((8192, 1000), -1)
"""The logits' shape and their class axis."""


def _trained(name: str, **options: Any) -> tuple[Function, Function]:
    ours, peer = pair(name, reduction="mean", **options)
    return with_gradient(ours), with_gradient(peer)


JOBS: dict[str, tuple[Function, Function]] = {
    "sigmoid focal, gradient": _trained("sigmoid_focal", alpha=0.25),
    "softmax focal, gradient": _trained("softmax_focal"),
    **{name: pair(name) for name in ("evaluate_classes", "confusion_matrix", "evaluate_binary")},
    "top-5 accuracy, dense": (pair("dense_accuracy", k=5)[0], partial(peers.dense_accuracy, k=5)),
}
"""jxent's function of the logits and labels, and the peer's."""
DENSE = "sigmoid focal, gradient", "evaluate_binary", "top-5 accuracy, dense"
"""The jobs that have a label for each logit."""
_SCIKIT_LEARN = {
    "evaluate_classes": partial(metrics.f1_score, average=None, zero_division=0),
    "confusion_matrix": metrics.confusion_matrix,
}


def cases(rng: np.random.Generator) -> Iterator[Case]:
    """The floor is one read of the logits, or for a gradient one write."""

    def case(name: str, shape: tuple[int, ...], target: float, axis: int = -1) -> Case:
        logits = jnp.asarray(rng.standard_normal(shape, np.float32))
        if name in DENSE:
            labels = np.float32(rng.random(shape) < 0.05)
        else:
            labels = rng.integers(0, shape[axis], np.delete(shape, axis))
        ours, peer = JOBS[name] if axis == -1 else (partial(f, axis=axis) for f in JOBS[name])
        floor = peers.write if "gradient" in name else lambda x, _: peers.read(x.reshape(64, -1))
        title, arguments = f"{name}, {targets.size(shape)}", (logits, jnp.asarray(labels))
        return Case("classification", title, arguments, ours, {"plain JAX": peer}, floor, target)

    for shape in ((8192, 1000), (1024, 32000), (131072, 80)):
        yield case("sigmoid focal, gradient", shape, 2)
    for name in ("softmax focal, gradient", *DENSE[1:]):
        yield case(name, (8192, 1000), 1)
    for name, score in _SCIKIT_LEARN.items():
        for shape, axis in SIZES:
            yield (each := case(name, shape, 2, axis))

            def on_host(x: Any, y: Any, axis: int = axis, score: Function = score) -> Any:
                predicted = np.asarray(x).argmax(axis).ravel()
                return score(np.ravel(y), predicted, labels=range(x.shape[axis]))

            host = {"scikit-learn": on_host}
            yield each._replace(peers=host, host=frozenset(host), target=10)
    yield case("evaluate_classes", (4096, 100_000), 1)
