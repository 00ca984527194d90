"""Turns lists and the arrays of NumPy, pandas, PyTorch and TensorFlow into what JAX takes."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jxent._inputs.shapes import SWAPPED
from jxent._kernels.dispatch import Tracer

type ArrayLike = jax.typing.ArrayLike | Sequence[Any]
type Array = jax.Array
"""A host value stays a NumPy array in its place until the compiled call takes it."""

_MASKED_BY_WHERE = ("logits", "labels", "weights")

_FOR_A_DICT = {
    "class_weights": "For keys 0 to C - 1, pass `[class_weights[c] for c in range(C)]`.",
    "pos_weight": "For the weights of labels 0 and 1, pass `pos_weight[1] / pos_weight[0]`.",
}


def array(name: str, x: Any, *, complex_too: bool = False) -> Array:
    """Returns `x` as an array of real numbers. Host values stay on the host."""
    values: Any = x if isinstance(x, jax.Array) else _on_host(name, x)
    kinds = "biufc" if complex_too else "biuf"
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in kinds:
        return values
    if jnp.issubdtype(values.dtype, jnp.floating):  # bfloat16 and the 8-bit floats.
        return values
    if jnp.issubdtype(values.dtype, jnp.integer):  # Integers of 4 bits and fewer.
        return values.astype(np.int8)
    came, remedy = _not_numbers(name, x, values)
    raise TypeError(f"`{name}` must be an array of real numbers; got {came}. {remedy}")


def factors(name: str, x: Any) -> Array:
    """`array`, for values that only multiply: integers too large to transfer become floats."""
    values: Any = array(name, x)
    return values.astype(float) if would_wrap(values) else values


def exact(name: str, x: Any, *, complex_too: bool = False) -> Array:
    """`array`, for values that are returned: integers must survive the transfer."""
    x = array(name, x, complex_too=complex_too)
    if would_wrap(x):
        raise ValueError(
            f"`{name}` must fit in 32 bits; got integers from {x.min()} to {x.max()}. "
            f"Turn on `jax_enable_x64` to keep them."
        )
    return x


def floats(name: str, x: Any) -> Array:
    """`array`, for values that are computed with. Python numbers do not widen the result."""
    if isinstance(x, int | float):
        return jnp.asarray(float(x))
    values: Any = array(name, x)
    on_host = not isinstance(values, jax.Array)
    return values.astype(float) if on_host and values.dtype.kind in "iu" else values


def dense_logits(given: Any, labels: Array) -> Array:
    """`floats`. An array of integers against float labels is a sign of swapped arguments."""
    if isinstance(given, Sequence | int | float):
        return floats("logits", given)
    logits = array("logits", given)
    if logits.dtype.kind in "biu" and logits.ndim and jnp.issubdtype(labels.dtype, jnp.floating):
        raise TypeError(
            f"`logits` must be floats; got {logits.dtype} logits with {labels.dtype} labels. "
            f"{SWAPPED} Otherwise pass `logits.astype(float)`."
        )
    return floats("logits", logits)


def would_wrap(x: Any) -> bool:
    """Whether `x` holds host integers that change when JAX narrows them to 32 bits."""
    if not isinstance(x, np.ndarray) or x.dtype.kind not in "iu" or not x.size:
        return False
    kept = jax.dtypes.canonicalize_dtype(x.dtype)
    return kept != x.dtype and bool(x.min() < np.iinfo(kept).min or x.max() > np.iinfo(kept).max)


def is_known(x: Array) -> bool:
    """Whether this process can read the values of `x` now."""
    return not isinstance(x, Tracer) and getattr(x, "is_fully_addressable", True)


def _on_host(name: str, x: Any) -> Any:
    _refuse_masked(name, x)
    try:
        values = np.asarray(x)
        if values.dtype == object and hasattr(x, "iloc"):
            # pandas gives objects for columns of different dtypes, and for a column of arrays.
            values = np.asarray(values.tolist())
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(x)
    except ValueError as error:
        raise ValueError(f"`{name}` must be rectangular; pad its rows. {error}") from None
    except (TypeError, RuntimeError) as error:
        remedy = "Convert it with `np.asarray`."
        if hasattr(x, "detach"):
            widen = ".float()" * x.is_floating_point()
            remedy = f"For a PyTorch tensor, pass `{name}.detach().cpu(){widen}.numpy()`."
        elif isinstance(x, Sequence):
            remedy = "Stack it into one array first."
        raise TypeError(
            f"`{name}` must be readable by NumPy; got a {type(x).__name__} that is not "
            f"({error}). {remedy}"
        ) from None
    if values.dtype == np.longdouble:
        return values.astype(np.float64)
    return values if values.dtype.isnative else values.astype(values.dtype.newbyteorder("="))


def _refuse_masked(name: str, x: Any) -> None:
    """`np.asarray` would drop the mask, and the values under it would count."""
    if isinstance(x, list | tuple) and any(
        issubclass(kind, np.ma.MaskedArray) for kind in set(map(type, x))
    ):
        x, given = np.ma.stack(x), f"np.ma.stack({name})"
    else:
        given = name
    if not isinstance(x, np.ma.MaskedArray) or not np.ma.is_masked(x):
        return
    remedy = f"Pass `{given}.filled(value)`, with the value that should stand in for them."
    if name in _MASKED_BY_WHERE:
        remedy = f"Pass `{given}.filled(0)` with `where=~{given}.mask`."
    elif name == "where":
        remedy = f"Pass `{given}.filled(False)`."
    raise ValueError(
        f"`{name}` must be a plain array; got a masked array with masked entries. {remedy}"
    )


def _not_numbers(name: str, given: Any, values: Any) -> tuple[str, str]:
    """What came in place of real numbers, and the remedy."""
    dtype = f"dtype {values.dtype}"
    if jnp.issubdtype(values.dtype, jax.dtypes.prng_key):
        return "PRNG keys", f"For the numbers that they hold, pass `jax.random.key_data({name})`."
    if isinstance(given, Mapping):
        return "a dict", _FOR_A_DICT.get(name, "Pass the entry that holds the array.")
    if hasattr(given, "toarray"):
        return "a sparse matrix", f"Pass `{name}.toarray()`."
    if values.dtype.kind == "c":
        return dtype, f"Pass `{name}.real` or `abs({name})`."
    if getattr(getattr(given, "dtype", values.dtype), "kind", None) in ("m", "M"):
        return dtype, f"Pass `{name}.astype('int64')`."
    if not values.ndim:
        return repr(given), "Pass a list, a NumPy array or a JAX array."
    if any(isinstance(each, str | bytes) for each in values.flat):
        if name != "labels":
            return "strings", f"If they spell numbers, pass `np.asarray({name}, float)`."
        return "strings", (
            "With the names in the order of the logits as `classes`, "
            "pass `[list(classes).index(label) for label in labels]`."
        )
    return dtype, (f"Replace any missing values, and pass `np.array(np.asarray({name}).tolist())`.")
