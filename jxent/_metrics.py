"""`Metrics`: sums that combine over batches, microbatches and devices."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jxent._inputs import static
from jxent._ops import total
from jxent._ops.examples import compute_mean
from jxent._ops.total import Total
from jxent._sums import Sums


class _Fields(NamedTuple):
    loss_sum: Total
    cross_entropy_sum: Total
    weight_sum: Total
    invalid_sum: Total
    hit_sums: dict[int, Total]


class Metrics(Sums, _Fields):  # pyright: ignore[reportIncompatibleMethodOverride]
    """The sums behind a loss and its accuracies: the result of `evaluate`.

    Combine them with `a + b`, `sum(many)`, `.sum(axis)` or `jax.lax.psum`, and the members are
    those of the whole set, whatever the sizes of its parts. A `Metrics` with batch axes, as `vmap`
    and `scan` make, has batched members, and `metrics[i]` indexes those axes.

    It is a pytree, and its fields are its stored format: each is a pair of floats `high + low`, so
    that sums neither stall at 2^24 nor wrap at 2^31.

    Examples:
        >>> first = jxent.evaluate([[0.0, 1.0]], [1])
        >>> rest = jxent.evaluate([[0.0, 1.0]] * 3, [0, 0, 0])
        >>> print((first + rest).accuracy[1])
        0.25
    """

    __slots__ = ()
    _PARAMETER = "k"

    @classmethod
    def zeros(cls, k: int | Sequence[int] = (1,), shape: int | Sequence[int] = ()) -> Metrics:
        """The metrics of no examples, with batch axes `shape`. It starts a `scan` carry."""
        hits = {each: total.make_zeros(shape) for each in static.ks(k)}
        return cls._make([*(total.make_zeros(shape) for _ in range(4)), hits])

    @property
    def loss(self) -> jax.Array:
        """The mean loss, with all its options. Differentiable."""
        return _mean(self.loss_sum, self.weight_sum)

    @property
    def total_loss(self) -> jax.Array:
        """The summed loss. To accumulate gradients, add this one's and divide once by `count`."""
        return self.loss_sum.value

    @property
    def cross_entropy(self) -> jax.Array:
        """The mean plain loss: with `soft_cap`, but no smoothing, class weights or z-loss."""
        return _mean(self.cross_entropy_sum, self.weight_sum)

    @property
    def perplexity(self) -> jax.Array:
        """`exp(cross_entropy)`."""
        return jnp.exp(self.cross_entropy)

    @property
    def accuracy(self) -> dict[int, jax.Array]:
        """The top-k accuracy for each `k`, as a fraction."""
        return {k: _mean(hits, self.weight_sum) for k, hits in self.hit_sums.items()}

    @property
    def count(self) -> jax.Array:  # pyright: ignore[reportIncompatibleMethodOverride]
        """The total weight of the examples counted."""
        return self.weight_sum.value

    def as_dict(self) -> dict[str, jax.Array]:
        """The members under flat names, for a logger. Accuracies are `top_1_accuracy` and so on."""
        return {
            "loss": self.loss,
            "cross_entropy": self.cross_entropy,
            "perplexity": self.perplexity,
            **{f"top_{k}_accuracy": value for k, value in self.accuracy.items()},
            "count": self.count,
            "invalid_labels": self.invalid_labels,
        }

    def _outline(self) -> str:
        return f"k={self._parameter}, count={self.weight_sum}"

    @property
    def _parameter(self) -> tuple[int, ...]:
        return tuple(sorted(self.hit_sums))


@jax.jit
def _mean(numerator: Total, denominator: Total) -> jax.Array:
    return compute_mean(numerator.value, denominator.value)
