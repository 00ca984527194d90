"""What `Metrics` and `ClassMetrics` share: combining, indexing and printing."""

from typing import Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np

from jxent._inputs import static
from jxent._kernels.dispatch import Tracer
from jxent._ops import total
from jxent._ops.total import Total


class Sums:
    """Comes before a `NamedTuple` of `Total`s, whose axes all start with the same batch axes."""

    __slots__ = ()
    _PARAMETER: ClassVar[str]
    """The name of the first argument of `zeros`. Two that are added must agree on it."""
    weight_sum: Total
    invalid_sum: Total

    @property
    def invalid_labels(self) -> jax.Array:
        """How many examples that count had a label out of range: the reason for a NaN."""
        return self.invalid_sum.value

    def as_dict(self) -> dict[str, jax.Array]:
        """The members under flat names."""
        raise NotImplementedError

    def sum(self, axis: int | tuple[int, ...] | None = 0) -> Self:
        """Combines along batch axes; all of them if `axis` is `None`."""
        shape = self._batch_shape
        axes = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        if axes and not shape:
            raise ValueError(
                f"`axis` is {axis}, but this `{self._name}` has no batch axes. Read its members "
                "as they are, or pass `axis=None` to combine whatever axes there are."
            )
        return _sum(self, tuple(static.axis(each, self._name, shape) for each in axes))

    def __getitem__(self, index: Any) -> Self:
        """Indexes the batch axes, as an array's. A traced index out of range gives NaN."""
        parts, shape = index if isinstance(index, tuple) else (index,), self._batch_shape
        remedy = "Read a member such as `.accuracy`, or look a name up in `as_dict()`."
        if any(isinstance(part, str) for part in parts):
            raise TypeError(f"`{self._name}` cannot be indexed by name; got {index!r}. {remedy}")
        if not shape:
            raise IndexError(f"This `{self._name}` has no batch axes to index. {remedy}")
        parts = tuple(_index_array(part) if isinstance(part, list) else part for part in parts)
        _check_index(self._name, parts, shape)
        mode = "fill" if any(isinstance(part, Tracer) for part in parts) else None

        def indexed(x: jax.Array) -> jax.Array:
            # After an ellipsis, the index would otherwise reach the class axis.
            whole = [slice(None)] * (jnp.ndim(x) - len(shape))
            return jnp.asarray(x).at[*parts, *whole].get(mode=mode)

        return jax.tree.map(indexed, self)

    def __add__(self, other: Self) -> Self:
        name, parameter = self._name, self._PARAMETER
        if not isinstance(other, type(self)):
            raise TypeError(
                f"Only a `{name}` can be added to one; got {type(other).__name__}. Add a penalty "
                f"to a member, and start a running total at `{name}.zeros({parameter})`."
            )
        if self._parameter != other._parameter:
            raise ValueError(
                f"`{name}` must have the same `{parameter}` to be added; got {self._parameter} and "
                f"{other._parameter}. Use one `{parameter}` for each batch and for `{name}.zeros`."
            )
        return _add(self, other)

    def __radd__(self, other: Any) -> Self:
        start = isinstance(other, int) and other == 0  # What `sum` begins with.
        return self if start else self.__add__(cast(Any, other))

    def __mul__(self, other: Any) -> Any:
        # A tuple would repeat itself.
        raise TypeError(f"`{self._name}` cannot be multiplied. Pass `weights` when you evaluate.")

    __rmul__ = __mul__

    def __repr__(self) -> str:
        leaves = jax.tree.leaves(self)
        known = (isinstance(x, jax.Array | np.ndarray | np.generic) for x in leaves)
        if not leaves or not all(known) or any(isinstance(x, Tracer) for x in leaves):
            return f"{self._name}({self._outline()})"
        members = (
            f"{name}={np.array2string(np.asarray(value), formatter={'all': '{:.7g}'.format})}"
            for name, value in self.as_dict().items()
        )
        return f"{self._name}({', '.join(members)})"

    def _outline(self) -> str:
        """What is printed if the leaves are not numbers, but tracers, shapes or shardings."""
        return f"weight_sum={self.weight_sum}"

    @property
    def _parameter(self) -> Any:
        raise NotImplementedError

    @property
    def _name(self) -> str:
        return type(self).__name__

    @property
    def _batch_shape(self) -> tuple[int, ...]:
        return jnp.shape(self.invalid_sum.high)


def _index_array(entries: list[Any]) -> Any:
    """JAX refuses a list as an index. Concrete entries stay concrete, so they can be checked."""
    if any(isinstance(x, Tracer) for x in jax.tree.leaves(entries)):
        return jnp.asarray(entries)
    return np.asarray(entries, dtype=None if entries else np.int32)


def _check_index(name: str, parts: tuple[Any, ...], shape: tuple[int, ...]) -> None:
    """Raises where NumPy does. JAX would clamp, and return the metrics of another batch."""
    if not all(isinstance(size, int) for size in shape):  # Symbolic sizes are not known yet.
        return
    known = tuple(np.zeros(x.shape, x.dtype) if isinstance(x, Tracer) else x for x in parts)
    try:
        np.broadcast_to(False, shape)[known]
    except IndexError as error:
        raise IndexError(f"This `{name}` has batch shape {shape}: {error}.") from None


@jax.jit
def _add[T](a: T, b: T) -> T:
    return jax.tree.map(total.add_totals, a, b, is_leaf=_is_total)


@jax.jit(static_argnums=1)
def _sum[T](sums: T, axis: tuple[int, ...]) -> T:
    return jax.tree.map(lambda each: total.sum_totals(each, axis), sums, is_leaf=_is_total)


def _is_total(node: Any) -> bool:
    return isinstance(node, Total)
