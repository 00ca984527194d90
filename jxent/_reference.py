"""The switch that turns the tuned implementations off."""

from contextlib import AbstractContextManager

from jxent._kernels.dispatch import platform_override


def force_reference() -> AbstractContextManager[None]:
    """A context in which every function runs its reference implementation, as it does on a TPU.

    Use it to tell whether a tuned implementation causes a problem. It holds for the current thread,
    and a jitted function that is called inside it is traced again.

    Examples:
        >>> with jxent.force_reference():
        ...     print(f"{jxent.softmax_cross_entropy_with_integer_labels([2.0, -1.0, 3.0], 2):.4f}")
        0.3266
    """
    return platform_override("reference")
