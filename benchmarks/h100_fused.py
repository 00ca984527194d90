"""The fused layer beside a product and optax, compiled for H100s. Nothing runs."""

import functools
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType

import jxent
from benchmarks import h100, peers, targets
from benchmarks.harness import Function, print_row

SIZES = (8192, 4096, 128256), (16384, 2048, 151936), (32768, 768, 50304)
"""Tokens for each card, features and classes."""
JOBS = "mean", "masked mean", "per token", "frozen kernel", "evaluate", "masked evaluate", "top 5"
KERNELS = "untied", "embedding.T", "transposed=True"
LAYOUTS = {
    "one card": (None, None, None),
    "data parallel": ("x", None, None),
    "FSDP": ("x", "x", None),
    "sharded vocabulary": (None, None, "x"),
}
"""The mesh axes of the tokens, and of the kernel's features and classes."""


class Case(NamedTuple):
    """One of `JOBS`, with one of `KERNELS`, in one of `LAYOUTS`."""

    job: str
    size: tuple[int, int, int]
    kernel: str = "untied"
    layout: str = "one card"
    explicit: bool = False
    dtype: str = "bfloat16"

    def __str__(self) -> str:
        mesh = "" if self.layout == "one card" else ", Explicit" if self.explicit else ", Auto"
        return f"{self.job}: {targets.size(self.size)}, {self.kernel}, {self.layout}{mesh}"

    def arguments(self) -> list[jax.ShapeDtypeStruct]:
        """Stand-ins for hidden states, kernel, labels and a factor for each token."""
        (tokens, *sizes), (rows, *spec) = self.size, LAYOUTS[self.layout]
        cards, order = 1 if self.layout == "one card" else 8, 1 if self.kernel == "untied" else -1
        kind = AxisType.Explicit if self.explicit else AxisType.Auto
        array = partial(h100.array, on=h100.mesh((cards,), axis_types=(kind,)))
        batch = cards * 2, tokens // 2
        return [
            array((*batch, sizes[0]), self.dtype, rows),
            array(sizes[::order], self.dtype, *spec[::order]),
            array(batch, "int32", rows),
            array(batch, "float32", rows),
        ]

    def step(self, fused: bool) -> Function:
        """jxent's function of `arguments`, or the peer's."""
        options: dict[str, Any] = {"ignore_index": -100} if "masked" in self.job else {}
        if "evaluate" in self.job:
            ours, peer = targets.linear_evaluate, peers.evaluate
        elif self.job == "top 5":
            ours, peer = (
                lambda *a, f=f, **options: f(*a[:-1], 5, **options)
                for f in (jxent.linear_top_k, jax.lax.top_k)
            )
        else:
            ours, peer = targets.linear, peers.softmax
            options["reduction"] = "none" if self.job == "per token" else "mean"

        def result(hidden: jax.Array, kernel: jax.Array, labels: jax.Array, factors: Any) -> Any:
            if fused and self.kernel == "transposed=True":
                result = ours(hidden, kernel, labels, transposed=True, **options)
            else:
                kernel = kernel if self.kernel == "untied" else kernel.T
                given = (hidden, kernel) if fused else (hidden @ kernel,)
                result = (ours if fused else peer)(*given, labels, **options)
            return result * factors if self.job == "per token" else result

        if "evaluate" in self.job or self.job == "top 5":
            return result
        return peers.with_gradient(result, 0 if self.job == "frozen kernel" else (0, 1))


def cases() -> Iterator[Case]:
    """Every job on one card, and those with both gradients on eight."""
    yield from itertools.starmap(Case, itertools.product(JOBS, SIZES, KERNELS))
    meshes = list(LAYOUTS)[1:], (False, True)
    yield from itertools.starmap(Case, itertools.product(JOBS[:3], SIZES, KERNELS[::2], *meshes))


def costs(case: Case) -> tuple[h100.Cost, h100.Cost]:
    """jxent's, and the peer's on an Auto mesh."""
    return _cost(case, True), _cost(case._replace(explicit=False), False)


@functools.cache
def _cost(case: Case, fused: bool) -> h100.Cost:
    arguments = case.arguments()
    both = None, tuple(x.sharding for x in arguments[:2])  # As an optimiser wants its gradients.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        placed = both if case.job in JOBS[:3] else None
        return h100.estimate(case.step(fused), *arguments, out_shardings=placed)


class Limits(NamedTuple):
    """What jxent may need, as multiples of what the peer needs."""

    seconds: float
    temporary: float = 1 / 10
    exchanged: float = 2
    flop_count: float = 1.02 * 4 / 3
    """The last chunk may overlap the one before it."""


def target(case: Case) -> Limits:
    """The limits that are wanted."""
    has_local_tokens = case.layout == "one card" or (case.explicit and case.layout != "FSDP")
    limits = Limits(1.35)
    if has_local_tokens and case.job != "per token":
        limits = Limits(1.1 if "mean" in case.job else 1.2, flop_count=1.01)
    if "mean" in case.job or case.layout != "one card":
        limits = limits._replace(temporary=1 / 8)
    if case.layout == "sharded vocabulary":
        return limits._replace(seconds=1.6, temporary=1 / 4)
    if case.layout == "data parallel":
        return limits._replace(exchanged=1.02)
    return limits._replace(seconds=1) if case.job == "frozen kernel" else limits


def misses(ours: h100.Cost, peer: h100.Cost, limits: Limits) -> list[str]:
    """The limits that are exceeded."""
    named = limits._asdict().items()
    return [name for name, limit in named if getattr(ours, name) > limit * getattr(peer, name)]


def report(only: str) -> None:
    """Prints a row for each case whose name holds `only`. Figures are for each card."""
    columns = (
        "estimated ms, jxent / peer",
        "ratio",
        "FLOP ratio",
        "temporary MiB",
        "saving",
        "MiB exchanged",
    )
    print_row("job", *columns, "missed")
    print_row(*["---"] * 8)
    for case in cases():
        if only in str(case):
            print_row(case, *row(case))
    if chunked := peers.chunked_mean():
        for case in (Case("mean", size) for size in SIZES):
            cost = h100.estimate(peers.with_gradient(chunked, (0, 1)), *case.arguments())
            print(f"\ntokamax's chunked_xla, {case}: {cost}")


def row(case: Case) -> list[str]:
    """A case's cells in the table."""
    pair = ours, peer = costs(case)
    return [
        " / ".join(f"{cost.seconds * 1e3:.1f}" for cost in pair),
        f"{ours.seconds / peer.seconds:.2f}",
        f"{ours.flop_count / peer.flop_count:.2f}",
        " / ".join(f"{cost.temporary / 2**20:.0f}" for cost in pair),
        f"{peer.temporary / max(ours.temporary, 1):.1f}",
        " / ".join(f"{cost.exchanged / 2**20:.0f}" for cost in pair),
        ", ".join(misses(ours, peer, target(case))) or "-",
    ]
