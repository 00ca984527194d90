"""Each public function beside its peer, with a random shape, dtype, options and interface."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jxent
from benchmarks import peers, targets
from benchmarks.harness import Function
from benchmarks.pairs import PAIRS, gather
from benchmarks.sweep import draw
from benchmarks.sweep.draw import Dice, Job, Scale

_TF: dict[str, Function] = {
    "integer": lambda x, y: jxent.tf.nn.sparse_softmax_cross_entropy_with_logits(y, x),
    "dense": lambda x, y: jxent.tf.nn.softmax_cross_entropy_with_logits(y, x),
    "sigmoid": lambda x, y: jxent.tf.nn.sigmoid_cross_entropy_with_logits(y, x),
    "top_k_accuracy": lambda x, y, k: [a / 100 for a in jxent.tf.accuracy(x, y, k)],
    "in_top_k": lambda x, y, k: jxent.tf.math.in_top_k(y, x, k),
    "top_k": jxent.tf.math.top_k,
    "sort": jxent.tf.sort,
    "argsort": jxent.tf.argsort,
    "gather": partial(gather, fn=jxent.tf.gather),
}
_COUNTS = (
    *("top_k_accuracy", "in_top_k", "label_rank", "argsort", "linear_evaluate", "linear_top_k"),
    *("evaluate_classes", "evaluate_binary", "confusion_matrix", "dense_accuracy"),
)
"""These are not differentiated."""
_CLASSES_LAST = "sigmoid", "gather", "sigmoid_focal", "evaluate_binary", "dense_accuracy"


def interfaces(name: str) -> list[str]:
    """Those through which a function is drawn."""
    gradients = [] if name in _COUNTS else ["grad", "grad", "vmap(grad)"]
    return ["eager", "jit", "vmap", "scan", "sharded", *gradients] + ["tf"] * (name in _TF)


def job(dice: Dice, name: str, interface: str, scale: Scale) -> Job:
    """One of `PAIRS`, before `interface` is applied."""
    ours, peer, arguments = PAIRS[name]
    names, fused = arguments.split(), name.startswith("linear")
    dtype = dice.choice((jnp.float32, jnp.float32, jnp.bfloat16, jnp.float16))
    if (name, interface) == ("in_top_k", "tf"):
        dtype = jnp.float32  # It counts ties as hits, and its peer does not.
    classes = dice.between(2, 2048 if name == "confusion_matrix" else 2**18)
    lead, features = scale.devices * dice.between(1, 4), scale.features * dice.between(16, 256)
    most = min(scale.rows, scale.logits // max(classes, features * fused))
    rows = dice.between(1 if dice.chance(0.25) else most / 64 + 1, most)
    stacked = dice.chance(0.25) or interface in ("scan", "sharded")
    batch = (lead, -(-rows // lead)) if stacked else (rows,)
    movable = not fused and name not in _CLASSES_LAST and interface != "tf"
    axis = -2 if stacked and movable and classes < 200 else -1
    shape = (*batch, classes) if axis == -1 else (lead, classes, batch[1])
    k = min(classes, dice.choice((1, 2, 5, 5, 10, 50, 300)))
    options = _options(dice, name, classes, k)
    if interface == "tf":
        ours, options = _TF[name], {key: x for key, x in options.items() if key == "k"}

    def make() -> tuple[jax.Array, ...]:
        labels = draw.integers(0, batch, classes - classes // 10)
        one_hot = jax.nn.one_hot(labels, classes, axis=axis)
        logits = draw.normal(1, shape, jnp.float32)
        labels = draw.padded(5, labels, options)
        arrays = {
            "labels": labels,
            "one_hot": one_hot,
            "indices": draw.integers(0, (*batch, k), classes),
            "logits": (logits + 4 * one_hot).astype(dtype),  # As a trained model's.
            "teacher_logits": (logits + draw.normal(2, shape, jnp.float32)).astype(dtype),
            "hidden": draw.normal(1, (*batch, features), dtype),
            "kernel": draw.kernel(2, (features, classes), dtype),
            "teacher_hidden": draw.normal(3, (*batch, features), dtype),
            "teacher_kernel": draw.kernel(4, (features, classes), dtype),
        }
        return tuple(arrays[each] for each in names)

    def call(fn: Function, *args: jax.Array) -> Any:
        given = options if axis == -1 else options | {"axis": axis}
        if "where" in given:  # It needs the rank that the logits have inside `vmap` or `scan`.
            given = given | {"where": peers.along(given["where"], axis, args[0].ndim)}
        return fn(*args, **given)

    floor = peers.write if "grad" in interface or name in ("sort", "argsort") else peers.read
    if fused:
        floor = peers.products({"grad": 3, "vmap(grad)": 2}.get(interface, 1))
    size = targets.size((*batch, features, classes) if fused else shape) + " (axis 1)" * (axis < -1)
    title = ", ".join([name, interface, size, np.dtype(dtype).name, *draw.shown(options)])
    batched = tuple("kernel" not in each for each in names)
    return Job(title, make, batched, partial(call, ours), partial(call, peer), floor)


def _options(dice: Dice, name: str, classes: int, k: int) -> dict[str, Any]:
    mean = {"reduction": "mean"} if dice.chance(0.7) else {}
    match name:
        case "integer" | "dense":
            weights = np.linspace(0.1, 1, classes, dtype=np.float32)
            options = dice.some(
                label_smoothing=0.1, z_loss=1e-4, soft_cap=30.0, class_weights=weights
            )
            if "label_smoothing" not in options:
                options |= dice.some(where=np.arange(classes) < classes - classes // 10)
            padded = name == "integer" and dice.chance(0.3)
            return options | mean | ({"ignore_index": -1, "weights": 0.5} if padded else {})
        case "sigmoid":
            return dice.some(label_smoothing=0.1, pos_weight=2.0, weights=0.5) | mean
        case "linear":
            return dice.some(label_smoothing=0.1, soft_cap=30.0) | mean
        case "sigmoid_focal":
            return dice.some(alpha=0.25, gamma=1.5) | mean
        case "softmax_focal":
            return dice.some(gamma=1.5) | mean
        case "top_k_accuracy" | "evaluate" | "linear_evaluate":
            return {"k": dice.choice(((1,), (1, 5), (1, 5), (1, 3, 10)))}
        case "log_probs" | "linear_log_probs":
            return {"temperature": 0.7} if dice.chance(0.5) else {}
        case "divergence" | "linear_divergence":
            kind = dice.choice(("forward", "forward", "reverse", "jensen_shannon"))
            return {"kind": kind} | ({"temperature": 2.0} if dice.chance(0.5) else {})
        case _:
            return {"k": k} if "top_" in name or name == "dense_accuracy" else {}


def through(interface: str, job: Job) -> Job:
    """`job`, with a function of a batch turned into the call that is timed."""
    in_axes = [0 if each else None for each in job.batched]

    def scan(fn: Function) -> Function:
        def one(whole: tuple[Any, ...], own: list[Any]) -> Any:
            return fn(*(a if b is None else b for a, b in zip(whole, own, strict=True)))

        return lambda *args: jax.lax.map(
            partial(one, args), [x if b else None for x, b in zip(args, job.batched, strict=True)]
        )

    wrap = {
        "grad": lambda fn: peers.with_gradient(fn, 0 if all(job.batched) else (0, 1)),
        "vmap": lambda fn: jax.vmap(fn, in_axes),
        "vmap(grad)": lambda fn: jax.vmap(peers.with_gradient(fn), in_axes),
        "scan": scan,
    }.get(interface, lambda fn: fn)
    return job._replace(ours=wrap(job.ours), peer=wrap(job.peer))
