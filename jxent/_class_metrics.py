"""`ClassMetrics`: the sums behind each class's precision and recall."""

import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp

from jxent._inputs import static
from jxent._ops import total
from jxent._ops.examples import compute_mean
from jxent._ops.total import Total
from jxent._sums import Sums

AVERAGES = ("macro", "micro", "weighted")


class _Fields(NamedTuple):
    true_positive_sum: Total
    false_positive_sum: Total
    false_negative_sum: Total
    weight_sum: Total
    invalid_sum: Total


class ClassMetrics(Sums, _Fields):  # pyright: ignore[reportIncompatibleMethodOverride]
    """Sums for each class: the result of `evaluate_classes` and `evaluate_binary`.

    It is combined, indexed, printed and stored as a `Metrics` is. Each member has any batch axes,
    and then one entry for each class. A ratio whose denominator is 0 is 0.

    Examples:
        >>> first = jxent.evaluate_classes([[0.0, 1.0]], [1])
        >>> rest = jxent.evaluate_classes([[0.0, 1.0]] * 3, [0, 0, 0])
        >>> print((first + rest).precision)
        [0.   0.25]
    """

    __slots__ = ()
    _PARAMETER = "classes"

    @classmethod
    def zeros(cls, classes: int | None, shape: int | Sequence[int] = ()) -> ClassMetrics:
        """The metrics of no examples, with batch axes `shape`. It starts a `scan` carry.

        `classes=None` stands for the one problem of `evaluate_binary` without an `axis`.
        """
        invalid = total.make_zeros(shape)
        own = () if classes is None else (static.integer("classes", classes, 0),)
        return cls._make([*(total.make_zeros(invalid.high.shape + own) for _ in range(4)), invalid])

    @property
    def support(self) -> jax.Array:
        """The weight of the examples that have each label."""
        return self.true_positive_sum.value + self.false_negative_sum.value

    @property
    def precision(self) -> jax.Array:
        """Of the examples that predict a class, the share that have its label."""
        return _ratios(self, None)["precision"]

    @property
    def recall(self) -> jax.Array:
        """Of the examples that have a label, the share that predict it."""
        return _ratios(self, None)["recall"]

    @property
    def f1(self) -> jax.Array:
        """The harmonic mean of precision and recall, also known as the Dice score."""
        return _ratios(self, None)["f1"]

    @property
    def iou(self) -> jax.Array:
        """Of the examples that have a label or predict it, the share that do both (Jaccard)."""
        return _ratios(self, None)["iou"]

    @property
    def accuracy(self) -> jax.Array:
        """The accuracy of telling each class from all the others."""
        return _ratios(self, None)["accuracy"]

    def average(self, kind: Literal["macro", "micro", "weighted"]) -> dict[str, jax.Array]:
        """`precision`, `recall`, `f1`, `iou` and `accuracy` over all classes.

        Args:
            kind: `"macro"` is the mean over the classes that were a label or a prediction,
                `"weighted"` the mean by `support`, and `"micro"` the ratio of all classes' sums.
        """
        static.choice("kind", kind, AVERAGES)
        return _ratios(self, kind)

    def as_dict(self) -> dict[str, jax.Array]:
        """The members under flat names, for a logger, with `macro_f1` and the like if classes."""
        macro = self.average("macro") if self._parameter is not None else {}
        return {
            **{f"macro_{name}": value for name, value in macro.items()},
            **_ratios(self, None),
            "support": self.support,
            "invalid_labels": self.invalid_labels,
        }

    @property
    def _parameter(self) -> int | None:
        shape = jnp.shape(self.weight_sum.high)
        return shape[-1] if len(shape) > len(self._batch_shape) else None


@functools.partial(jax.jit, static_argnums=1)
def _ratios(metrics: ClassMetrics, kind: str | None) -> dict[str, jax.Array]:
    """For each class, or one of `AVERAGES`."""
    axis = () if metrics._parameter is None else -1
    sums = (each.value.sum(axis) if kind == "micro" else each.value for each in tuple(metrics)[:4])
    hits, false, missed, weight = sums
    wrong = false + missed
    ratios = {
        "precision": compute_mean(hits, hits + false),
        "recall": compute_mean(hits, hits + missed),
        "f1": compute_mean(2 * hits, 2 * hits + wrong),
        "iou": compute_mean(hits, hits + wrong),
        "accuracy": compute_mean(jnp.maximum(weight - wrong, 0), weight),
    }
    if kind not in ("macro", "weighted"):
        return ratios
    shares = hits + missed if kind == "weighted" else (hits + wrong != 0).astype(hits.dtype)
    return {
        name: compute_mean((shares * x).sum(axis), shares.sum(axis)) for name, x in ratios.items()
    }
