"""The losses by name, for training that is driven by a config."""

import functools
import inspect
import types
from collections.abc import Callable, Mapping
from typing import Any

import jax

from jxent import _divergence, _focal, _losses
from jxent._inputs import ArrayLike, static
from jxent._inputs import options as _options
from jxent._ops import post_training

LOSSES: Mapping[str, Callable[..., jax.Array]] = types.MappingProxyType(
    {
        loss.__name__: loss
        for loss in (
            _losses.softmax_cross_entropy,
            _losses.softmax_cross_entropy_with_integer_labels,
            _losses.sigmoid_binary_cross_entropy,
            _focal.sigmoid_focal_loss,
            _focal.softmax_focal_loss,
            _divergence.softmax_divergence,
        )
    }
)
"""A read-only mapping from the name of each loss to its function."""


def get_loss(name: str, **options: Any) -> Callable[[ArrayLike, ArrayLike], jax.Array]:
    """Returns a loss as a function of `(logits, labels)`, with its options bound.

    For `softmax_divergence`, the teacher's logits take the place of the labels.

    Args:
        name: A key of `LOSSES`.
        **options: Keyword arguments of that loss.

    Raises:
        ValueError: The name is unknown, or an option's value is out of range.
        TypeError: An option is unknown.

    Examples:
        >>> loss = jxent.get_loss("sigmoid_binary_cross_entropy", reduction="mean")
        >>> print(f"{loss([0.0, 0.0], [0, 1]):.4f}")
        0.6931
    """
    static.choice("name", name, LOSSES)
    valid = list(inspect.signature(LOSSES[name]).parameters)[2:]
    for option, value in options.items():
        if option not in valid:
            raise TypeError(f"{name} has no option `{option}`. It has {', '.join(valid)}.")
        if option in _VALUE_CHECKS:
            _VALUE_CHECKS[option](value)
    return functools.partial(LOSSES[name], **options)


_VALUE_CHECKS: Mapping[str, Callable[[Any], Any]] = {
    "reduction": lambda value: static.choice("reduction", value, _losses.REDUCTIONS),
    "label_smoothing": _options.smoothing,
    "ignore_index": _options.ignore_index,
    "z_loss": _options.z_loss,
    "soft_cap": _options.soft_cap,
    "teacher_soft_cap": _options.check_teacher_soft_cap,
    "temperature": _options.temperature,
    "kind": lambda value: static.choice("kind", value, post_training.KINDS),
    "alpha": _options.alpha,
    "gamma": _options.gamma,
    "beta": _options.beta,
    "class_weights": functools.partial(_options.per_class, "class_weights"),
    "pos_weight": functools.partial(_options.per_class, "pos_weight"),
}
