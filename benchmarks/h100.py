"""Compiles a JAX function for H100s without having one, and estimates what the program costs.

XLA's own GPU compiler does the work, so kernels, fusions, matrix products' dtypes, collectives
and temporary memory are facts about the program. The time is a roofline estimate from those facts,
not a measurement. Needs the extra `h100` (JAX's CUDA plugin, 5 GB) and `JAX_PLATFORMS=cpu`.

    x = h100.array((8192, 128256), jnp.bfloat16)
    print(h100.estimate(lambda x: x.max(-1), x))
"""

import dataclasses
import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import topologies

# Reached on an H100 80GB: a device-to-device copy, and a large bfloat16 product. float32 operands
# run as TF32, at half that rate.
BYTES_PER_S = 3.0e12
FLOPS_PER_S = {"bf16": 790e12, "f16": 790e12, "f32": 395e12}
LAUNCH_S = 3e-6

_CARD = """
gpu_device_info {
  threads_per_block_limit: 1024  threads_per_warp: 32  threads_per_core_limit: 2048
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472  registers_per_core_limit: 65536  registers_per_block_limit: 65536
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98  cuda_compute_capability { major: 9 }
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000  l2_cache_size: 52428800  device_memory_size: 84929347584
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 7 }
runtime_version { major: 12 minor: 9 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""
_FREE = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier"}
_PARTIAL_READS = {"slice", "dynamic-slice", "gather"}
_IN_PLACE = {"dynamic-update-slice": 1, "scatter": 2}  # With the operand that holds the update.
_COLLECTIVES = ("all-reduce", "all-gather", "reduce-scatter", "all-to-all", "collective-permute")


@functools.cache
def mesh(shape: tuple[int, ...] = (1,), names: tuple[str, ...] = ("x",), **options: Any) -> Any:
    """A mesh of up to 8 cards that can be compiled for. `options` go to `Mesh`."""
    size = f"1x1x{math.prod(shape)}"
    cards = topologies.get_topology_desc("h100", "cuda", target_config=_CARD, topology=size)
    return jax.sharding.Mesh(np.reshape(cards.devices, shape), names, **options)


def array(shape: Sequence[int], dtype: Any, *spec: Any, on: Any = None) -> jax.ShapeDtypeStruct:
    """A stand-in for an array on one card, or sharded as `spec` over the mesh `on`."""
    sharding = jax.NamedSharding(mesh() if on is None else on, jax.P(*spec))
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


@dataclasses.dataclass
class Cost:
    """For one card. A loop counts once for each iteration, a branch at its dearest."""

    temporary: int = 0
    seconds: float = 0
    kernels: int = 0
    moved: int = 0
    exchanged: int = 0
    """Bytes that collectives return. Their time is not in `seconds`."""
    flops: Counter[str] = dataclasses.field(default_factory=Counter)
    opaque: Counter[str] = dataclasses.field(default_factory=Counter)
    """Bytes given to sorts and library calls. `seconds` counts them as one pass, far too little."""
    longest_sort: int = 0
    """The most entries that one sort puts in order, in a row."""

    @property
    def flop_count(self) -> int:
        return self.flops.total()

    def add(self, other: Cost, times: int = 1) -> None:
        for name in ("seconds", "kernels", "moved", "exchanged"):
            setattr(self, name, getattr(self, name) + times * getattr(other, name))
        self.longest_sort = max(self.longest_sort, other.longest_sort)
        for own, more in ((self.flops, other.flops), (self.opaque, other.opaque)):
            own.update({key: times * value for key, value in more.items()})

    def __str__(self) -> str:
        parts = [f"{self.seconds * 1e3:.3f} ms estimated", f"{self.kernels} kernels"]
        parts += [f"{getattr(self, n) / 2**20:.0f} MiB {n}" for n in ("temporary", "moved")]
        parts += [f"{self.exchanged / 2**20:.1f} MiB exchanged"] * bool(self.exchanged)
        parts += [f"{count / 1e12:.1f} TFLOP {dtype}" for dtype, count in self.flops.items()]
        parts += [f"{size / 2**20:.1f} MiB to {name}" for name, size in self.opaque.items()]
        return ", ".join(parts)


def estimate(function: Callable[..., Any], *args: Any, **jit_options: Any) -> Cost:
    """The cost of `jit(function)` on arguments made by `array`."""
    compiled: Any = jax.jit(function, **jit_options).lower(*args).compile()
    program = _parse(compiled.as_text())
    cost = _cost(program, "ENTRY")
    cost.temporary = compiled.memory_analysis().temp_size_in_bytes
    return cost


def side_by_side(*figures: float) -> str:
    """A table's cell, with three digits for each figure."""
    return " / ".join(f"{float(f'{figure:.3g}'):g}" for figure in figures)


class _Op(NamedTuple):
    kind: str
    type: str
    operands: list[str]
    attributes: str

    @property
    def bytes(self) -> int:
        return sum(bits * math.prod(shape) // 8 for _, bits, shape in self.arrays())

    def arrays(self) -> Iterator[tuple[str, int, list[int]]]:
        for dtype, bits, shape in re.findall(r"\b(pred|[a-z]+(\d+)\w*)\[([\d,]*)\]", self.type):
            yield dtype, int(bits or 8), [int(n) for n in shape.split(",") if n]

    def find(self, pattern: str) -> str:
        match = re.search(pattern, self.attributes)
        if match is None:
            raise ValueError(f"No {pattern} in a {self.kind}: {self.attributes[:200]}")
        return match[1]


_Program = dict[str, dict[str, _Op]]


def _parse(text: str) -> _Program:
    program: _Program = {}
    ops: dict[str, _Op] = {}
    for line in text.splitlines():
        if head := re.match(r"(ENTRY )?%(\S+) \(", line):
            ops = program["ENTRY" if head[1] else head[2]] = {}
        elif op := re.match(r"\s+(?:ROOT )?%(\S+) = (.*?) ([a-z][a-z-]*)\((.*?)\)(.*)", line):
            ops[op[1]] = _Op(op[3], op[2], re.findall(r"%([^\s,]+)", op[4]), op[5])
    return program


def _cost(program: _Program, name: str) -> Cost:
    total, ops = Cost(), program[name]
    for op in ops.values():
        if op.kind.startswith(_COLLECTIVES):
            total.exchanged += 0 if op.kind.endswith("-start") else op.bytes
        elif op.kind in _FREE or op.kind.endswith("-done"):
            continue
        elif op.kind == "while":
            trips = int(op.find(r'"known_trip_count":\{"n":"(\d+)"'))
            total.add(_cost(program, op.find(r"body=%([^\s,]+)")), trips)
        elif op.kind == "conditional":
            branches = re.findall(r"%([^\s,}]+)", op.attributes.split("metadata")[0])
            total.add(max((_cost(program, b) for b in branches), key=lambda cost: cost.seconds))
        elif op.kind in ("call", "async-start"):
            total.add(_cost(program, op.find(r"(?:to_apply|calls)=%([^\s,]+)")))
        else:
            total.add(_kernel(program, ops, op))
    return total


def _kernel(program: _Program, ops: dict[str, _Op], op: _Op) -> Cost:
    given = sum(ops[each].bytes for each in op.operands)
    cost = Cost(kernels=1, moved=given + op.bytes)
    if op.kind in ("fusion", "fusion-start"):
        inner = program[op.find(r"calls=%([^\s,]+)")]
        # Small kernels may be launched as one, whose steps still each go through memory.
        is_cluster = "phased_block_cluster" in op.attributes
        cost.moved = (
            _cost(program, op.find(r"calls=%([^\s,]+)")).moved if is_cluster else _traffic(inner)
        )
        for each in inner.values():
            if each.kind == "dot":
                axes = each.find(r"lhs_contracting_dims=\{([\d,]*)\}")
                cost.flops.update(_product(each, inner[each.operands[0]], axes))
            elif each.kind == "sort":
                cost.opaque["sort"] += given
                cost.longest_sort = _sorted_length(each)
    elif op.kind == "sort":
        cost.opaque["sort"] += given
        cost.longest_sort = _sorted_length(op)
    elif op.kind == "custom-call":
        target = op.find(r'custom_call_target="([^"]+)"')
        if "cublas" in target:
            axes = op.find(r'"lhs_contracting_dimensions":\[([^\]]*)\]')
            cost.flops.update(_product(op, ops[op.operands[0]], axes))
        elif target == "AllocateBuffer":
            return Cost()
        else:
            cost.opaque[target] += given
            if "sort" in target.lower():  # The library's radix sort, which takes the last axis.
                cost.longest_sort = next(op.arrays())[2][-1]
    arithmetic = sum(count / FLOPS_PER_S[dtype] for dtype, count in cost.flops.items())
    cost.seconds = LAUNCH_S + max(cost.moved / BYTES_PER_S, arithmetic)
    return cost


def _sorted_length(op: _Op) -> int:
    return next(op.arrays())[2][int(op.find(r"dimensions=\{(\d+)\}"))]


def _product(op: _Op, left: _Op, axes: str) -> dict[str, int]:
    dtype, _, shape = next(left.arrays())
    depth = math.prod(shape[int(axis)] for axis in re.findall(r"\d+", axes))
    return {dtype: 2 * depth * math.prod(next(op.arrays())[2])}


def _traffic(ops: dict[str, _Op]) -> int:
    """What a fused kernel reads and writes. Slices read, and updates write, only their part."""
    root = list(ops)[-1]
    needed = defaultdict(float, {root: 1.0})  # The share of each value that the results depend on.
    for name, op in reversed(ops.items()):
        for place, operand in enumerate(op.operands):
            share = min(needed[name], 1)
            if place == 0 and op.kind in _PARTIAL_READS:
                share *= op.bytes / ops[operand].bytes
            needed[operand] += 0 if place == 0 and op.kind in _IN_PLACE else share

    def written(op: _Op) -> int:
        if op.kind in ("tuple", "bitcast"):
            return sum(written(ops[each]) for each in op.operands)
        return ops[op.operands[_IN_PLACE[op.kind]]].bytes if op.kind in _IN_PLACE else op.bytes

    parameters = (name for name, op in ops.items() if op.kind == "parameter")
    read = sum(min(needed[name], 1) * ops[name].bytes for name in parameters)
    return int(read) + written(ops[root])
