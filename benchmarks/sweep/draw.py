"""What a random case is made of. Its arrays are described, so that it can be compiled unmade."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.harness import Function


class Scale(NamedTuple):
    """How large the cases are. A seed draws the same functions and options at every scale."""

    logits: int = 2**24
    rows: int = 10**6
    features: int = 1
    """Multiplies the widths of the models."""
    devices: int = 2


class Job(NamedTuple):
    """Two functions of the same arguments."""

    name: str
    make: Callable[[], tuple[Any, ...]]
    """Gives the arguments, in JAX."""
    batched: tuple[bool, ...]
    """Which of them have the batch as their first axis."""
    ours: Function
    peer: Function
    floor: Function


class Dice:
    """The choices of one case."""

    def __init__(self, *seed: int) -> None:
        self.rng = np.random.default_rng(seed)

    def chance(self, probability: float) -> bool:
        return self.rng.random() < probability

    def choice[T](self, options: Sequence[T]) -> T:
        return options[self.rng.integers(len(options))]

    def some(self, **options: Any) -> dict[str, Any]:
        """Each option one time in five."""
        return {name: value for name, value in options.items() if self.chance(0.2)}

    def between(self, low: float, high: float) -> int:
        """Log-uniform. One in four is lowered to a prime."""
        n = round(low * (max(low, high) / low) ** self.rng.random())
        if self.chance(0.25):
            while any(n % d == 0 for d in range(2, math.isqrt(n) + 1)):
                n -= 1
        return n


def normal(seed: int, shape: Sequence[int], dtype: Any, scale: float = 1) -> jax.Array:
    """Without zeros, since `lax.top_k` puts `-0.0` after `0.0`."""
    x = (scale * jax.random.normal(jax.random.key(seed, impl="rbg"), shape)).astype(dtype)
    return jnp.where(x == 0, scale, x)


def kernel(seed: int, shape: Sequence[int], dtype: Any) -> jax.Array:
    return normal(seed, shape, dtype, shape[0] ** -0.5)


def integers(seed: int, shape: Sequence[int], limit: int) -> jax.Array:
    return jax.random.randint(jax.random.key(seed, impl="rbg"), shape, 0, limit)


def padded(seed: int, labels: jax.Array, options: dict[str, Any]) -> jax.Array:
    """If the options have an `ignore_index`, it replaces a tenth of the labels."""
    if "ignore_index" not in options:
        return labels
    return jnp.where(integers(seed, labels.shape, 10) == 0, options["ignore_index"], labels)


def shown(options: dict[str, Any]) -> list[str]:
    return [name if np.ndim(x) and name != "k" else f"{name}={x}" for name, x in options.items()]
