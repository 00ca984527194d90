"""The options that must be known while tracing: strings, flags, `k` and axes."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jxent._inputs.shapes import Shape
from jxent._kernels.dispatch import Tracer


def choice(name: str, value: Any, valid: Collection[str]) -> None:
    """Checks that `value` is one of `valid`."""
    if not isinstance(value, str) or value not in valid:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, valid))}; got {value!r}.")


def integer(name: str, value: Any, least: int | None = None) -> int:
    """Returns a static integer option as an `int`."""
    if isinstance(value, Tracer):
        raise TypeError(
            f"`{name}` must be known when the function is traced; got a traced value. "
            f"Close over it, or list it in `jax.jit`'s `static_argnames`."
        )
    try:
        number = operator.index(None if isinstance(value, bool) else value)  # pyright: ignore
    except TypeError:
        raise TypeError(f"`{name}` must be an int; got {value!r}.") from None
    if least is not None and number < least:
        raise ValueError(f"`{name}` must be at least {least}; got {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Returns a static bool option."""
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"`{name}` must be True or False, known when tracing; got {value!r}.")
    return bool(value)


def k_within(k: Any, length: Any) -> int:
    """Returns the `k` of a selection from `length` entries."""
    k = integer("k", k, 0)
    if k > length:
        raise ValueError(
            f"`k` must be at most the {length} entries to select from; got {k}. "
            f"Pass `min(k, {length})`."
        )
    return k


def is_sequence(value: Any) -> bool:
    """Whether an option that takes an int or several was given several."""
    return isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0


def _several(value: Any) -> Any:
    return value if is_sequence(value) else (value,)


def ks(k: Any) -> tuple[int, ...]:
    """Returns one `k` or several as a tuple."""
    return tuple(integer("k", each, 1) for each in _several(k))


def axis(value: Any, name: str, shape: Shape) -> int:
    """Returns an axis of the array `name`, counted from the front."""
    number, rank = integer("axis", value), len(shape)
    if not -rank <= number < rank:
        remedy = f"Pass one in [{-rank}, {rank})." if rank else "Pass an array, not a scalar."
        raise ValueError(f"`axis` is {number}, but `{name}` has shape {shape}. {remedy}")
    return number % rank


def class_axes(value: Any, shape: Shape, dense: bool) -> tuple[int, ...]:
    """Returns the logits' class axes, counted from the front."""
    if value is None and dense:
        value = range(len(shape))
    axes = tuple(axis(a, "logits", shape) for a in _several(value))
    if not axes or len(set(axes)) < len(axes):
        raise ValueError(f"`axis` must name at least one axis, each once; got {value}.")
    if any(shape[a] == 0 for a in axes):
        raise ValueError(f"`logits` needs at least one class along axis {value}; got {shape}.")
    return axes
