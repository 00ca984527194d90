"""How time and memory grow, and a step whose logits would not fit in memory."""

import resource
import sys
import time
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jxent
from benchmarks import peers, targets
from benchmarks.harness import Function, prepare, print_row

_STEP = peers.with_gradient(partial(targets.linear, reduction="mean"), (0, 1))


def growth(rng: np.random.Generator) -> None:
    """Prints each job at a usual size and at ten times that."""
    logits = peers.logits_and_labels

    def twice(*size: Any) -> tuple[jax.Array, ...]:
        return logits(*size)[0], logits(*size)[0]

    def with_teacher(*size: Any) -> tuple[jax.Array, ...]:
        return *peers.layer(*size)[:2], *peers.layer(*size)[:2]

    entropy = peers.with_gradient(lambda x, y: jxent.log_probs(x, y).entropy)
    distilled = peers.with_gradient(
        partial(jxent.linear_softmax_divergence, reduction="mean"), (0, 1)
    )
    jobs = [
        ("softmax, gradient", peers.with_gradient(targets.integer), logits, (512, 32000), 0),
        ("evaluate", targets.evaluate, logits, (256, 50257), 1),
        ("top_k, k = 10", lambda x, _: jxent.top_k(x, 10), logits, (16, 1000000), 1),
        ("top_k, k = 8", lambda x, _: jxent.top_k(x, 8), logits, (10000, 1000), 0),
        ("argsort", lambda x, _: jxent.argsort(x), logits, (1, 1000000), 1),
        ("entropy, gradient", entropy, logits, (512, 32000), 1),
        (
            "divergence, gradient",
            peers.with_gradient(jxent.softmax_divergence),
            twice,
            (512, 32000),
            0,
        ),
        ("top_log_probs, k = 50", lambda x, _: jxent.top_log_probs(x, 50), logits, (256, 50257), 1),
        ("evaluate_classes", jxent.evaluate_classes, logits, (1000000, 21), 0),
        ("fused mean, gradients", _STEP, peers.layer, (4096, 256, 32000), 0),
        ("fused divergence, gradients", distilled, with_teacher, (2048, 128, 16000), 2),
    ]
    print_row("job", "size", "ms", "temporary MiB", "compile s")
    print_row(*["---"] * 5)
    for name, fn, draw, usual, axis in jobs:
        for shape in (usual, tuple(n * 10 if i == axis else n for i, n in enumerate(usual))):
            print_row(name, targets.size(shape), *_run(fn, draw(rng, shape, jnp.float32), 3))


def huge(rng: np.random.Generator) -> None:
    """Runs one fused step whose logits alone would take 31 GiB."""
    shape = (65536, 128, 128256)
    figures = _run(_STEP, peers.layer(rng, shape, jnp.float32), 1)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak /= 2**20 if sys.platform == "darwin" else 2**10
    print_row("size", "ms", "temporary MiB", "compile s", "peak MiB of the process")
    print_row(*["---"] * 5)
    print_row(targets.size(shape), *figures, f"{peak:.0f}")


def _run(fn: Function, args: tuple[Any, ...], repeats: int) -> tuple[str, str, str]:
    program, figures = prepare(fn, args, compiled=True)
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        first = jax.tree.leaves(jax.block_until_ready(program(*args)))[0]
        times.append(time.perf_counter() - start)
        assert jnp.isfinite(first).all()
    memory = (figures.temporary or 0) / 2**20
    return f"{np.median(times) * 1e3:.0f}", f"{memory:.0f}", f"{figures.compile_seconds:.1f}"
