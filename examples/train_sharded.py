"""Trains a small next-token model with the batch and the vocabulary split over all devices.

On a laptop:                python examples/train_sharded.py --virtual-devices 8
On each host of a TPU pod:  python examples/train_sharded.py --distributed
On each of two other hosts: python examples/train_sharded.py --coordinator HOST:PORT
                                --processes 2 --process-id 0        (or 1)
"""

import argparse
from collections.abc import Iterator

import jax
import numpy as np
import optax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jxent

VOCABULARY, FEATURES, BATCH, LENGTH, PADDING = 4096, 32, 64, 64, -100
Params = dict[str, jax.Array]


def sequences(count: int, seed: int) -> np.ndarray:
    """Made-up text, in which each token is followed by one of two others."""
    rng = np.random.default_rng(seed)
    steps = rng.choice([1, 7], (count, LENGTH + 1), p=[0.8, 0.2])
    return (rng.integers(0, VOCABULARY, (count, 1)) + steps.cumsum(1)) % VOCABULARY


def batches(text: np.ndarray, sharding: NamedSharding) -> Iterator[tuple[jax.Array, ...]]:
    """Inputs and labels. Every host walks the same data and keeps its own devices' rows."""
    for start in range(0, len(text), BATCH):
        rows = text[start : start + BATCH]
        missing = ((0, BATCH - len(rows)), (0, 0))  # The last batch is filled up with padding.
        pair = np.pad(rows[:, :-1], missing), np.pad(rows[:, 1:], missing, constant_values=PADDING)
        yield tuple(jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in pair)


def measure(params: Params, inputs: jax.Array, labels: jax.Array) -> jxent.Metrics:
    hidden = params["embedding"].at[inputs].get(out_sharding=P("data"))
    return jxent.linear_evaluate(hidden, params["kernel"], labels, k=(1, 2), ignore_index=PADDING)


def train(steps: int, held_out: int) -> jxent.Metrics:
    ways = 2 if jax.device_count() % 2 == 0 else 1
    shape = (jax.device_count() // ways, ways)
    mesh = jax.make_mesh(shape, ("data", "model"), (AxisType.Explicit,) * 2)
    jax.set_mesh(mesh)
    by_rows, optimiser = NamedSharding(mesh, P("data")), optax.adam(0.1)

    @jax.jit
    def start() -> tuple[Params, optax.OptState]:
        params = {
            "embedding": jax.random.normal(jax.random.key(0), (VOCABULARY, FEATURES)),
            "kernel": jax.numpy.zeros((FEATURES, VOCABULARY), out_sharding=P(None, "model")),
        }
        return params, optimiser.init(params)

    @jax.jit
    def step(
        params: Params, state: optax.OptState, *batch: jax.Array
    ) -> tuple[Params, optax.OptState]:
        gradients = jax.grad(lambda params: measure(params, *batch).loss)(params)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state

    params, state = start()
    for batch in batches(sequences(steps * BATCH, seed=0), by_rows):
        params, state = jax.block_until_ready(step(params, state, *batch))
    evaluate, total = jax.jit(measure), jxent.Metrics.zeros(k=(1, 2))
    for batch in batches(sequences(held_out, seed=1), by_rows):
        total = jax.block_until_ready(total + evaluate(params, *batch))
    return total


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--virtual-devices", type=int, help="CPU devices in each process")
    parser.add_argument("--distributed", action="store_true", help="let JAX find the cluster")
    parser.add_argument("--coordinator", help="HOST:PORT of process 0, for a cluster set by hand")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    args = parser.parse_args()
    if args.virtual_devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", args.virtual_devices)
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            cluster_detection_method="deactivate",
            coordinator_bind_address=args.coordinator,
        )
    elif args.distributed:
        jax.distributed.initialize()
    report = repr(train(args.steps, held_out=2 * BATCH + 22))
    if jax.process_index() == 0:
        print(f"{jax.device_count()} devices in {jax.process_count()} process(es): {report}")


if __name__ == "__main__":
    main()
