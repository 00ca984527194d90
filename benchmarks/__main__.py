"""Times jxent beside its peers on the default device, and prints Markdown tables."""

import argparse
import importlib

import jax
import numpy as np
from tqdm import tqdm

from benchmarks import (
    accelerator,
    classification,
    exchange,
    h100_fused,
    h100_suite,
    post_training,
    scale,
    sweep,
    targets,
)
from benchmarks.harness import measure, print_table

SUITES = {
    "steps": "whole training steps, with the layers before the loss",
    "losses": "the losses, accuracy and evaluate, against their targets",
    "sorting": "top_k, sort and argsort, against their targets",
    "fused": "the fused layer, against its targets",
    "post-training": "log-probabilities and divergences, plain and fused, against their targets",
    "classification": "focal losses and metrics for each class, against their targets",
    "sweep": "random functions, inputs and interfaces, worst first",
    "growth": "time and memory at ten times the usual size",
    "huge": "a fused step whose logits would take 31 GiB",
    "exchange": "bytes exchanged between 8 and 64 virtual CPU devices (run it alone)",
    "h100": "bytes, temporaries and estimated time, compiled for 1 and 8 H100s (needs no card)",
    "h100-fused": "the same for the fused layer, at the sizes of real models",
    "h100-post-training": "the same for log-probabilities and divergences",
    "h100-sweep": "the sweep's draws, compiled at sizes that fill an H100",
    "accelerator": "the jobs of the first three H100 suites, timed on a real card with 80 GB",
    "frameworks": "beside PyTorch and TensorFlow",
    "chart": "redraws docs/speed.svg from docs/performance.md",
}


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {name:18} {text}" for name, text in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", default=["steps", "losses", "sorting", "fused"])
    parser.add_argument("--only", default="", help="run the jobs whose name holds this text")
    parser.add_argument("--seconds", type=float, default=1.0, help="time spent on each job")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cases", type=int, default=18, help="in each family of a sweep")
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()!r}; choose from {', '.join(SUITES)}")
    if any(suite.startswith(("exchange", "h100")) for suite in args.suites):
        jax.config.update("jax_platforms", "cpu")
    jax.config.update(
        "jax_num_cpu_devices", max(exchange.DEVICES) if "exchange" in args.suites else 2
    )
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}")
    for suite in args.suites:
        print(f"\n{suite}\n")
        run(suite, args, np.random.default_rng(args.seed))


def run(suite: str, args: argparse.Namespace, rng: np.random.Generator) -> None:
    if suite == "chart":
        importlib.import_module("benchmarks.chart").draw()
    elif suite == "exchange":
        exchange.report()
    elif suite == "h100":
        h100_suite.report(args.only)
    elif suite == "h100-fused":
        h100_fused.report(args.only)
    elif suite == "h100-post-training":
        post_training.report(args.only)
    elif suite in ("growth", "huge"):
        getattr(scale, suite)(rng)
    elif suite == "h100-sweep":
        sweep.report_costs(sweep.draws(args.seed, args.cases, sweep.CARD, args.only))
    elif suite == "sweep":
        sizes = (
            sweep.Scale() if jax.default_backend() == "cpu" else sweep.CARD._replace(logits=2**30)
        )
        sizes = sizes._replace(devices=jax.device_count())
        draws = list(sweep.draws(args.seed, args.cases, sizes, args.only))
        results = [measure(sweep.case(draw), args.seconds) for draw in tqdm(draws, disable=None)]
        print_table(sorted(results, key=lambda result: result.speedup))
        print()
        sweep.summarize(results)
    else:
        if suite == "frameworks":  # It imports PyTorch and TensorFlow.
            draw = importlib.import_module("benchmarks.frameworks").cases
        elif suite == "steps":
            draw = lambda _: sweep.typical_steps()  # noqa: E731
        elif suite == "accelerator":
            draw = lambda _: accelerator.cases()  # noqa: E731
        else:
            own = {"post-training": post_training.cases, "classification": classification.cases}
            draw = own.get(suite) or getattr(targets, suite)
        print_table(measure(case, args.seconds) for case in draw(rng) if args.only in case.name)


if __name__ == "__main__":
    main()
