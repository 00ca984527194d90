"""Bytes exchanged and peak bytes on each device, read from compiled programs. Nothing runs."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

import jxent
from benchmarks import peers, targets
from benchmarks.collectives import bytes_exchanged, collectives
from benchmarks.harness import Function, print_row

DEVICES, CLASSES, FEATURES, TOKENS_PER_DEVICE = (8, 64), 128256, 256, 2048


def report() -> None:
    """Prints one row for each job, layout and device count."""
    print_row("job", "sharded", "devices", "exchanged: Explicit / Auto / peer", "peak: the same")
    print_row(*["---"] * 5)
    for job, layout, ours, peer, arrays in _jobs():
        for devices in DEVICES:
            ways = {"batch": 1, "FSDP": 1, "vocabulary": devices, "both": 4}[layout]
            grid = np.array(jax.devices()[:devices]).reshape(-1, ways)
            contenders = (ours, AxisType.Explicit), (ours, AxisType.Auto), (peer, AxisType.Auto)
            meshes = ((fn, Mesh(grid, ("data", "model"), (kind, kind))) for fn, kind in contenders)
            figures = [_figures(fn, mesh, arrays) for fn, mesh in meshes]
            columns = (" / ".join(map(_readable, column)) for column in zip(*figures, strict=True))
            print_row(job, layout, devices, *columns)


def _jobs() -> Iterator[tuple[str, str, Function, Function, list[str]]]:
    mean = {"reduction": "mean"}
    softmax = (peers.with_gradient(partial(f, **mean)) for f in (targets.integer, peers.softmax))
    on_logits = {
        "top-1 and top-5 accuracy": [
            partial(f, k=(1, 5)) for f in (jxent.top_k_accuracy, peers.accuracy)
        ],
        "top_k, k = 5": [lambda x, _, f=f: f(x, 5) for f in (jxent.top_k, jax.lax.top_k)],
        "softmax, gradient": list(softmax),
    }
    for job, (ours, peer) in on_logits.items():
        for layout in ("batch", "both"):
            yield job, layout, ours, peer, ["logits", "labels"]
    losses = targets.linear, peers.unfused(peers.softmax)
    ours, peer = (peers.with_gradient(partial(f, **mean), (0, 1)) for f in losses)
    for layout in ("batch", "FSDP", "vocabulary", "both"):
        kernel = "FSDP kernel" if layout == "FSDP" else "kernel"
        yield "fused mean, gradients", layout, ours, peer, ["hidden", kernel, "labels"]


def _figures(fn: Function, mesh: Mesh, arrays: list[str]) -> tuple[int, int]:
    tokens = TOKENS_PER_DEVICE * mesh.size
    layouts = {
        "logits": ((tokens, CLASSES), np.float32, ("data", "model")),
        "labels": ((tokens,), np.int32, ("data",)),
        "hidden": ((tokens, FEATURES), np.float32, ("data",)),
        "kernel": ((FEATURES, CLASSES), np.float32, (None, "model")),
        "FSDP kernel": ((FEATURES, CLASSES), np.float32, ("data", None)),
    }
    args = [
        jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, PartitionSpec(*spec)))
        for shape, dtype, spec in map(layouts.__getitem__, arrays)
    ]
    program: Any = jax.jit(fn).lower(*args).compile()
    memory = program.memory_analysis()
    peak = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return bytes_exchanged(collectives(program.as_text())), peak


def _readable(count: int) -> str:
    power = max(count.bit_length() - 1, 0) // 10
    return f"{float(f'{count / 1024**power:.3g}'):g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
