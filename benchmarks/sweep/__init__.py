"""Random functions, inputs and interfaces, to find the cases that nobody tuned for."""

import statistics
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
from jax.sharding import AxisType

from benchmarks import h100
from benchmarks.harness import Case, Result, print_row
from benchmarks.sweep import functions, steps
from benchmarks.sweep.draw import Dice, Job, Scale

FAMILIES = {
    "losses": ("integer", "dense", "sigmoid"),
    "accuracy": ("top_k_accuracy", "in_top_k", "label_rank", "evaluate"),
    "top-k": ("top_k",),
    "sort": ("sort", "argsort", "gather"),
    "fused": ("linear", "linear_evaluate", "linear_top_k"),
    "post-training": ("log_probs", "top_log_probs", "divergence"),
    "fused post-training": ("linear_log_probs", "linear_top_log_probs", "linear_divergence"),
    "classification": (
        *("sigmoid_focal", "softmax_focal", "dense_accuracy"),
        *("evaluate_classes", "evaluate_binary", "confusion_matrix"),
    ),
    "language-model steps": ("language model",),
    "fused steps": ("fused language model",),
    "other steps": ("image head", "tagging", "segmentation"),
}
CARD = Scale(logits=2**32, rows=2**25, features=16, devices=8)
"""With a gradient, the largest of these fill an H100."""
SHORTEST = 1e-4
"""Below so many seconds, the time is mostly that of the call."""


class Draw(NamedTuple):
    family: str
    interface: str
    job: Job


def draws(seed: int, count: int, scale: Scale, only: str) -> Iterator[Draw]:
    """`count` for each family, less those that have `only` in neither their name nor family."""
    for turn in range(count):
        for place, (family, names) in enumerate(FAMILIES.items()):
            dice, name = Dice(seed, place, turn), names[turn % len(names)]
            if name in steps.CLASSES:
                interface = dice.choice(steps.INTERFACES)
                job = steps.job(dice, name, interface, scale)
            else:
                interface = dice.choice(functions.interfaces(name))
                job = functions.through(interface, functions.job(dice, name, interface, scale))
            if only in family or only in job.name:
                yield Draw(family, interface, job)


def case(draw: Draw) -> Case:
    """With its arguments on the default devices."""
    family, interface, job = draw
    args = jax.jit(job.make)()
    if interface == "sharded":
        mesh = jax.make_mesh((jax.device_count(),), ("x",), (AxisType.Auto,))
        specs = (jax.P("x") if each else jax.P() for each in job.batched)
        args = jax.device_put(args, tuple(jax.NamedSharding(mesh, spec) for spec in specs))
    compiled = interface not in ("eager", "tf")
    return Case(family, job.name, args, job.ours, {"JAX": job.peer}, job.floor, None, compiled)


def typical_steps() -> Iterator[Case]:
    """Whole steps at fixed sizes."""
    return (case(Draw("steps", "jit", job)) for job in steps.typical())


def summarize(results: list[Result]) -> None:
    """Prints each family's geometric mean, also without the cases whose peer is near the floor."""
    means = "mean speed-up", "off the floor", "their mean speed-up"
    print_row("family", "cases", "over 0.1 ms and 1.1x the peer's time", *means)
    print_row(*["---"] * 6)
    for family in FAMILIES:
        own = [r for r in results if r.family == family]
        if not own:
            continue
        slow = sum(r.speedup < 1 / 1.1 and r.ours.seconds > SHORTEST for r in own)
        free = [r.speedup for r in own if r.floor and r.peer.seconds > 1.3 * r.floor.seconds]
        print_row(family, len(own), slow, _mean([r.speedup for r in own]), len(free), _mean(free))


def costs(draw: Draw) -> tuple[h100.Cost, h100.Cost]:
    """jxent's and the peer's, compiled for one H100, or for eight if the batch is sharded."""
    cards = CARD.devices if draw.interface == "sharded" else 1
    mesh = h100.mesh((cards,), axis_types=(AxisType.Auto,))

    def stand_in(batched: bool, x: Any) -> jax.ShapeDtypeStruct:
        return h100.array(x.shape, x.dtype, *["x"] * batched, on=mesh)

    shapes = zip(draw.job.batched, jax.eval_shape(draw.job.make), strict=True)
    args = [jax.tree.map(partial(stand_in, batched), tree) for batched, tree in shapes]
    return h100.estimate(draw.job.ours, *args), h100.estimate(draw.job.peer, *args)


def report_costs(draws: Iterator[Draw]) -> None:
    """Prints each draw's compiled costs as they come, and then each family's."""
    pairs = "MiB moved, jxent / peer", "ratio", "temporary MiB", "estimated ms"
    print_row("job", *pairs)
    print_row(*["---"] * 5)
    families: dict[str, list[tuple[h100.Cost, h100.Cost]]] = {}
    for draw in draws:
        if draw.job.name.startswith("top_k_accuracy, tf"):  # It returns floats, so has no program.
            continue
        pair = ours, peer = costs(draw)
        families.setdefault(draw.family, []).append(pair)
        print_row(
            draw.job.name,
            h100.side_by_side(*(cost.moved / 2**20 for cost in pair)),
            f"{ours.moved / peer.moved:.2f}",
            h100.side_by_side(*(cost.temporary / 2**20 for cost in pair)),
            h100.side_by_side(*(cost.seconds * 1e3 for cost in pair)),
        )
        jax.clear_caches()
    print()
    over = "over 1.1x the peer's bytes", "more memory than the peer"
    print_row("family", "cases", "mean share of the peer's bytes", *over, "estimated speed-up")
    print_row(*["---"] * 6)
    for family, own in families.items():
        shares = [ours.moved / peer.moved for ours, peer in own]
        print_row(
            family,
            len(own),
            _mean(shares),
            sum(share > 1.1 for share in shares),
            sum(ours.temporary > peer.temporary + 2**20 for ours, peer in own),
            _mean([peer.seconds / ours.seconds for ours, peer in own]),
        )


def _mean(ratios: list[float]) -> str:
    return f"{statistics.geometric_mean(ratios):.2f}" if ratios else "-"
