"""The options that are numbers: smoothing, z-loss, temperature and factors per class."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jxent._inputs import arrays, shapes, static
from jxent._inputs.arrays import Array
from jxent._kernels.arithmetic import propagate_nan
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.dispatch import Tracer
from jxent._ops import post_training
from jxent._ops.cross_entropy import Options


def _is_share(value: Any) -> Any:
    return (value >= 0) & (value <= 1)


def _is_factor(value: Any) -> Any:
    return (value >= 0) & (value < math.inf)


def of_softmax(
    label_smoothing: Any, class_weights: Any, z_loss_: Any, soft_cap_: Any, temperature_: Any
) -> Options:
    """Takes in the softmax loss's options."""
    given = smoothing(label_smoothing), per_class("class_weights", class_weights), z_loss(z_loss_)
    return Options(*given, soft_cap(soft_cap_), temperature(temperature_))


def of_post_training(soft_cap_: Any, temperature_: Any, beta_: Any = None) -> post_training.Options:
    """Takes in the options of log-probabilities and divergences."""
    return post_training.Options(soft_cap(soft_cap_), temperature(temperature_), beta_)


def smoothing(value: Any) -> Any:
    """Returns the `label_smoothing` option."""
    return _number("label_smoothing", value, "in [0, 1]", _is_share)


def z_loss(value: Any) -> Any:
    """Returns the `z_loss` option."""
    return _number("z_loss", value, "finite and at least 0", _is_factor)


def soft_cap(value: Any, name: str = "soft_cap") -> Any:
    """Returns the `soft_cap` option."""
    return _number(name, value, "in (0, 1e30], or None", lambda v: (v > 0) & (v <= 1e30))


def check_teacher_soft_cap(value: Any, student_soft_cap: Any = None) -> Any:
    """Returns the `teacher_soft_cap` option."""
    follows_student = isinstance(value, str) and value == "soft_cap"
    return student_soft_cap if follows_student else soft_cap(value, "teacher_soft_cap")


def temperature(value: Any) -> Any:
    """Returns the `temperature` option: a number, or an array with one for each example."""
    expected = "positive, in [1e-30, 1e30]"
    remedy = " For greedy decoding, take `top_k(logits, 1)`."
    holds = lambda v: (v >= 1e-30) & (v <= 1e30)  # noqa: E731
    is_number = value is None or isinstance(value, int | float)
    if not is_number and (array := arrays.factors("temperature", value)).ndim:
        checked = _check_range("temperature", array, expected, holds, remedy.strip())
        # In an example that does not count, the derivative stays 0 even if the value is NaN.
        return array if checked is array else override_jvp(checked, array.astype(checked.dtype))
    return _number("temperature", value, expected, holds, off=1, remedy=remedy)


def beta(value: Any) -> Any:
    """Returns the `beta` option."""
    remedy = ' For 0, pass `kind="forward"`, and for 1 `kind="reverse"`.'
    return _needed("beta", value, "in (0, 1)", lambda v: (v > 0) & (v < 1), remedy=remedy)


def gamma(value: Any) -> Any:
    """Returns the focal losses' `gamma` option."""
    return _needed("gamma", value, "finite and at least 0", _is_factor)


def alpha(given: Any) -> Array | None:
    """Returns the sigmoid focal loss's `alpha` option."""
    return per_class("alpha", given, "in [0, 1]", _is_share, "For no weighting, pass `alpha=None`.")


def cutoff(threshold: Any) -> Any:
    """Returns the logit of the `threshold` option."""
    remedy = " It is a probability: for a logit `z`, pass `jax.nn.sigmoid(z)`."
    p = _needed("threshold", threshold, "in [0, 1]", _is_share, remedy=remedy)
    library: Any = jnp if isinstance(p, jax.Array) else np
    with np.errstate(divide="ignore"):
        return library.log(p / (1 - p))


def per_class(
    name: str,
    given: Any,
    expected: str = "finite and at least 0",
    holds: Callable[[Any], Any] = _is_factor,
    remedy: str = "Give 0 to a class that has no examples.",
) -> Array | None:
    """Returns `class_weights`, `pos_weight` or the like."""
    if given is None:
        return None
    value = arrays.factors(name, given)
    if hasattr(given, "sort_index") and value.ndim == 1:
        # `value_counts` lists the classes by frequency, and only positions are passed on.
        index = np.asarray(given.index.get_level_values(0).tolist())
        # Names in the index of `pos_weight` are those of the labels' columns, in their order.
        if (
            index.dtype.kind in ("biufU" if name == "class_weights" else "biuf")
            and (index[1:] < index[:-1]).any()
        ):
            raise ValueError(
                f"`{name}` must be in the order of the classes; got a Series whose index starts "
                f"{index[:5].tolist()}. Pass `{name}.sort_index()`, or `{name}.to_numpy()` if "
                f"it is in the order of the logits already."
            )
    return _check_range(name, value, expected, holds, remedy)


def _check_range(
    name: str, value: Array, expected: str, holds: Callable[[Any], Any], remedy: str
) -> Array:
    if not arrays.is_known(value):
        return _nan_unless(holds, value)
    known = np.asarray(value, float)
    if (wrong := known[~holds(known)]).size:
        raise ValueError(f"`{name}` must be {expected}; got {wrong[0]}. {remedy}")
    return value


def ignore_index(value: Any) -> Any:
    """Returns the `ignore_index` option: `None`, an int or a traced int."""
    if not isinstance(value, Tracer):
        return None if value is None else static.integer("ignore_index", value)
    if value.ndim or value.dtype.kind not in "iu":
        raise TypeError(f"`ignore_index` must be an int; got {value}.")
    return value


def _nan_unless(holds: Callable[[Any], Any], value: Array) -> Array:
    """A traced value cannot raise an error, so one out of range makes the result NaN."""
    if not jnp.issubdtype(value.dtype, jnp.floating) or value.dtype.itemsize < 4:
        value = value.astype(jnp.float32)
    return propagate_nan(~holds(value), value)


def _needed(
    name: str, value: Any, expected: str, holds: Callable[[Any], Any], remedy: str = ""
) -> Any:
    """A float option that cannot be turned off."""
    if value is None:
        raise ValueError(f"`{name}` must be {expected}; got None.")
    return _number(name, value, expected, holds, None, remedy)


def _number(
    name: str,
    value: Any,
    expected: str,
    holds: Callable[[Any], Any],
    off: int | None = 0,
    remedy: str = "",
) -> Any:
    """A float option, or `None` if it is `off`."""
    if value is None:
        return None
    if not isinstance(value, int | float):
        value = arrays.array(name, value)
        shapes.shape(name, value, (), "shape ()", "Pass one number.")
        if not arrays.is_known(value):
            return _nan_unless(holds, value)
    if not holds(float(value)):
        raise ValueError(f"`{name}` must be {expected}; got {value}.{remedy}")
    return None if value == off else np.float64(value)
