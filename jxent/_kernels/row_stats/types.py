"""The inputs and the result of every implementation. The class axis is kept, with size 1."""

from typing import Any, Literal, NamedTuple

import jax

from jxent._kernels.row_stats.logits import Logits, Normalizer


class Fields(NamedTuple):
    """The static flags that select the fields of `RowStats`."""

    dtype: Any
    """float32 or float64."""
    axis: int = -1
    """The class axis. It is negative."""
    softmax: bool = True
    smoothing: bool = False
    entropy: bool = False
    divergence: Literal["kl", "jensen_shannon"] | None = None
    ties: str | None = None
    """Requests the label's rank, by this rule for ties."""
    is_chunk: bool = False
    """Whether the columns are a part of longer rows, and on one device."""


class RowInputs(NamedTuple):
    """Each array is a scalar, or broadcasts at the rank of the logits."""

    logits: tuple[Logits, ...]
    """One distribution `P`, and for a divergence a second, `Q`. They share their temperature."""
    labels: jax.Array | None = None
    """Any number of int32 classes in each row, or -1."""
    dense_labels: jax.Array | None = None
    class_weights: jax.Array | None = None
    beta: jax.Array | None = None
    """The share of `Q` in Jensen-Shannon's mixture `M`."""
    present: jax.Array | None = None
    """Marks rows. The others may hold anything: their statistics and derivatives are 0."""
    zero_weight: jax.Array | None = None
    """Marks rows whose derivatives are 0 if their statistics are not finite."""


class WeightedSum(NamedTuple):
    """For a coefficient `c` of each class, `sum(c * log_p)` and `sum(c)`."""

    log_prob_sum: jax.Array
    mass: jax.Array


class RowStats(NamedTuple):
    """One value for each row. A field that was not requested is `None`."""

    normalizers: tuple[Normalizer, ...] = ()
    """Of `P` and any `Q`."""
    label_logit: Any = None
    """The raw logit of each label: `-inf` if its class is not allowed, and 0 for a label of -1."""
    uniform: WeightedSum | None = None
    """For label smoothing. `c` is `terms.UNIFORM_SCALE` for each class that is not removed."""
    weighted_uniform: WeightedSum | None = None
    dense: WeightedSum | None = None
    """`c` is the dense label."""
    weighted_dense: WeightedSum | None = None
    """As in `weighted_uniform`, `c` includes the class weight."""
    entropy: Any = None
    divergence: Any = None
    """`KL(P, Q)`, or the Jensen-Shannon divergence."""
    mixture_kls: tuple[jax.Array, jax.Array] | None = None
    """`KL(P, M)` and `KL(Q, M)`, for Jensen-Shannon's gradient."""
    rank_counts: tuple[jax.Array, ...] | None = None
    """The allowed classes that rank before the label, and those that are NaN."""
