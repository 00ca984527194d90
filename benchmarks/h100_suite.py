"""jxent beside its peers, compiled for H100s: the jobs, their targets and a table. Nothing runs."""

import functools
import itertools
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import AxisType

import jxent
from benchmarks import h100, peers, targets
from benchmarks.harness import Function, print_row
from benchmarks.pairs import pair

SHAPES = (1024, 1000), (256, 128256), (4096, 50257), (8192, 256000)
DTYPES = "bfloat16", "float32"
LAYOUTS = {
    "one card": ((1, 1), AxisType.Auto),
    "Auto batch": ((8, 1), AxisType.Auto),
    "Explicit batch": ((8, 1), AxisType.Explicit),
    "Auto both": ((2, 4), AxisType.Auto),
    "Explicit both": ((2, 4), AxisType.Explicit),
}
"""Into how many shards the batch and the vocabulary are cut, and the kind of mesh."""

PER_ROW = 256
"""The bytes for each row that no target counts: labels, masks, normalisers and results."""
VOCABULARY = 32000
"""The fewest classes that count as a vocabulary."""


class Job(NamedTuple):
    """Two functions of the logits and of `others`, which are named in `shapes`."""

    ours: Function
    peer: Function
    others: tuple[str, ...] = ()
    halved: bool = False
    """Whether it must move half the peer's bytes in bfloat16."""
    whole_rows: bool = False
    """Whether an Explicit mesh gives each card whole rows of the result, as the peer then must."""
    k: int | None = None
    """For `top_k`."""


def _jobs() -> Iterator[tuple[str, Job]]:
    options = {
        "": {},
        ", ignore_index": {"ignore_index": -100},
        ", weights": {},
        ", smoothing and z_loss": {"label_smoothing": 0.1, "z_loss": 1e-4},
        ", soft_cap": {"soft_cap": 30.0},
    }
    losses = {
        "softmax": (*pair("integer"), "labels", options),
        "dense softmax": (
            *pair("dense"),
            "dense labels",
            {name: each for name, each in options.items() if "ignore_index" not in each},
        ),
        "sigmoid": (
            jxent.sigmoid_binary_cross_entropy,
            _sigmoid,
            "dense labels",
            {name: options[name] for name in ("", ", ignore_index", ", weights")}
            | {", smoothing": {"label_smoothing": 0.1}},
        ),
    }
    for loss, (ours, peer, labels, variants) in losses.items():
        for variant, given in variants.items():
            weights = "column of weights" if loss == "sigmoid" else "weights"
            others = (labels, weights) if variant == ", weights" else (labels,)
            means = _mean(ours, given), _mean(peer, given)
            yield loss + variant, Job(*means, others)
            halved = loss != "dense softmax" and not variant
            trained = peers.with_gradient(means[0]), peers.with_gradient(means[1])
            yield f"{loss}{variant}, gradient", Job(*trained, others, halved)
    ranks = {
        "top_k_accuracy": pair("top_k_accuracy", k=(1, 5)),
        "top_k_accuracy, k = 1": pair("top_k_accuracy", k=(1,)),
        "in_top_k": (partial(jxent.in_top_k, k=5), partial(_in_top_k, k=5)),
        "label_rank": pair("label_rank"),
        "evaluate": pair("evaluate"),
    }
    for name, (ours, peer) in ranks.items():
        yield name, Job(ours, peer, ("labels",))
    for name in ("sort", "argsort"):
        yield name, Job(*pair(name), whole_rows=True)
        yield f"{name}, descending", Job(*pair(name, descending=True), whole_rows=True)
    yield "gather", Job(*pair("gather"), ("indices",))
    for k in (1, 5, 16, 50, 100):
        yield f"top_k, k = {k}", Job(*pair("top_k", k=k), k=k)


def _mean(loss: Function, options: dict[str, Any]) -> Function:
    def mean(logits: jax.Array, labels: jax.Array, weights: Any = None) -> jax.Array:
        return loss(logits, labels, weights=weights, reduction="mean", **options)

    return mean


def _sigmoid(
    logits: jax.Array, labels: jax.Array, weights: Any, ignore_index: Any = None, **options: Any
) -> jax.Array:
    weights = weights if ignore_index is None else labels != ignore_index
    return peers.sigmoid(logits, labels, weights=weights, **options)


def _in_top_k(logits: jax.Array, labels: jax.Array, k: int) -> jax.Array:
    return (jax.lax.top_k(logits, k)[1] == labels[:, None]).any(-1)


JOBS = dict(_jobs())


def shapes(rows: int, classes: int) -> dict[str, tuple[int, ...]]:
    """Of each argument that a job can name."""
    whole = dict.fromkeys(("logits", "dense labels"), (rows, classes))
    per_row = dict.fromkeys(("labels", "weights"), (rows,))
    return whole | per_row | {"indices": (rows, 8), "column of weights": (rows, 1)}


class Case(NamedTuple):
    """One of `JOBS`, on logits of one shape and dtype, in one of `LAYOUTS`."""

    job: str
    shape: tuple[int, int]
    dtype: str
    layout: str

    def __str__(self) -> str:
        return f"{self.job}: {targets.size(self.shape)}, {self.dtype}, {self.layout}"

    @property
    def shard(self) -> tuple[int, int]:
        """The shape of the logits on one card."""
        (rows, classes), (ways, _) = self.shape, LAYOUTS[self.layout]
        return rows // ways[0], classes // ways[1]

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        """Stand-ins for the logits and the job's other arguments."""
        ways, kind = LAYOUTS[self.layout]
        mesh = h100.mesh(ways, ("data", "model"), axis_types=(kind, kind))
        spec, sizes = ("data", "model" if ways[1] > 1 else None), shapes(*self.shape)

        def array(name: str) -> jax.ShapeDtypeStruct:
            if name in ("logits", "dense labels"):
                return h100.array(self.shape, self.dtype, *spec, on=mesh)
            dtype = "float32" if "weights" in name else "int32"
            return h100.array(sizes[name], dtype, "data", on=mesh)

        return [array(name) for name in ("logits", *JOBS[self.job].others)]


def cases() -> Iterator[Case]:
    """The whole grid, without the vocabularies that their mesh does not divide."""
    for case in itertools.starmap(Case, itertools.product(JOBS, SHAPES, DTYPES, LAYOUTS)):
        if case.shape[1] % LAYOUTS[case.layout][0][1] == 0:
            yield case


def costs(case: Case) -> tuple[h100.Cost, h100.Cost]:
    """jxent's and the peer's. Not every peer runs on an Explicit mesh, so each has an Auto one."""
    job, on_auto = JOBS[case.job], case._replace(layout=case.layout.replace("Explicit", "Auto"))
    whole_rows = job.whole_rows and case.layout == "Explicit both"
    return h100.estimate(job.ours, *case.arguments()), _peer_cost(on_auto, whole_rows)


@functools.cache
def _peer_cost(case: Case, whole_rows: bool) -> h100.Cost:
    arguments = case.arguments()
    result = arguments[0].sharding.update(spec=jax.P("data")) if whole_rows else None
    with jax.numpy_dtype_promotion("standard"):  # The tests' strict setting is only for jxent.
        return h100.estimate(JOBS[case.job].peer, *arguments, out_shardings=result)


class Limits(NamedTuple):
    """What jxent may need, as multiples of what the peer needs."""

    moved: float = 1.1
    temporary: float = 1.1
    exchanged: float = 1.1
    """It applies only if as many bytes are exchanged as one card's logits have."""
    spare: float = 1 / 32
    """Further temporaries, as a share of the logits: XLA reduces a long row in two steps."""


def target(case: Case) -> Limits:
    """The limits that are wanted."""
    job = JOBS[case.job]
    if job.halved and case.dtype == "bfloat16":
        return Limits(moved=1 / 2)
    if job.k is not None and job.k <= 16:
        return Limits(moved=1.2)
    return Limits(moved=1 / 3) if job.k is not None and case.shape[1] >= VOCABULARY else Limits()


def misses(case: Case, ours: h100.Cost, peer: h100.Cost, limits: Limits) -> list[str]:
    """The limits that a case exceeds. A `top_k` of at most 16 must also sort no whole row."""
    k, free = JOBS[case.job].k, PER_ROW * case.shard[0]
    logits = math.prod(case.shard) * jnp.dtype(case.dtype).itemsize
    temporary = ours.temporary - free - limits.spare * logits
    met = {
        "moved": ours.moved - free <= limits.moved * peer.moved,
        "temporary": temporary <= limits.temporary * peer.temporary,
        "exchanged": ours.exchanged < logits or ours.exchanged <= limits.exchanged * peer.exchanged,
        "full sort": k is None or k > 16 or ours.longest_sort < case.shard[1],
    }
    return [name for name, holds in met.items() if not holds]


def report(only: str) -> None:
    """Prints a row for each case whose name holds `only`. Figures are for each card."""
    columns = "MiB moved, jxent / peer", "ratio", "target", "temporary MiB", "estimated ms"
    print_row("job", *columns, "MiB exchanged", "missed")
    print_row(*["---"] * 8)
    for case in cases():
        if only in str(case):
            both = ours, peer = costs(case)
            print_row(
                case,
                h100.side_by_side(*(cost.moved / 2**20 for cost in both)),
                f"{ours.moved / peer.moved:.2f}",
                f"{target(case).moved:.2f}",
                h100.side_by_side(*(cost.temporary / 2**20 for cost in both)),
                h100.side_by_side(*(cost.seconds * 1e3 for cost in both)),
                h100.side_by_side(*(cost.exchanged / 2**20 for cost in both)),
                ", ".join(misses(case, ours, peer, target(case))) or "-",
            )
