"""How many times each job reads or writes an array of the logits' size."""

from functools import partial

import jax
import pytest

import jxent
from benchmarks import h100, peers

ROW_COUNT = 4096
integer = partial(jxent.softmax_cross_entropy_with_integer_labels, reduction="mean")
with_options = partial(integer, ignore_index=-100, label_smoothing=0.1, z_loss=1e-4)


def compute_policy_loss(logits, labels):
    log_prob, entropy, _ = jxent.log_probs(logits, labels, temperature=0.7)
    return log_prob + 0.01 * entropy


def evaluate_with_gradient(logits, labels):
    def compute_loss(logits):
        metrics = jxent.evaluate(logits, labels, k=(1, 5))
        return metrics.loss, metrics

    return jax.grad(compute_loss, has_aux=True)(logits)


def make_divergence_step(kind):
    return peers.with_gradient(partial(jxent.softmax_divergence, kind=kind, reduction="mean"))


JOBS = {
    "loss": (integer, 1),
    "gradient": (peers.with_gradient(integer), 3),
    "options": (peers.with_gradient(with_options), 3),
    "soft cap": (peers.with_gradient(partial(with_options, soft_cap=30.0)), 3),
    "entropy": (peers.with_gradient(compute_policy_loss), 3),
    "evaluate": (evaluate_with_gradient, 3),
}


def assert_passes(fn, logits, other, pass_count):
    cost = h100.estimate(fn, logits, other)
    rows, classes = logits.sharding.shard_shape(logits.shape)
    size = rows * classes * logits.dtype.itemsize
    assert cost.temporary < size / 16
    # For each row, 8 shards send 4 floats for their groups, 4 for their remainder, and one logit.
    assert cost.exchanged <= 8 * 9 * 4 * rows
    assert cost.moved < (pass_count + 0.15) * size


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize(
    ("class_count", "dtype"), [(50257, "bfloat16"), (262144, "bfloat16"), (151936, "float32")]
)
def test_on_one_gpu(name, class_count, dtype):
    fn, pass_count = JOBS[name]
    logits = h100.array((ROW_COUNT, class_count), dtype)
    assert_passes(fn, logits, h100.array((ROW_COUNT,), "int32"), pass_count)


@pytest.mark.parametrize("class_count", [128256, 50264])
@pytest.mark.parametrize("spec", [("x", None), (None, "x")], ids=["batch", "vocabulary"])
def test_on_an_auto_mesh(class_count, spec):
    mesh = h100.mesh((8,), axis_types=(jax.sharding.AxisType.Auto,))
    logits = h100.array((8 * ROW_COUNT, class_count), "bfloat16", *spec, on=mesh)
    labels = h100.array((8 * ROW_COUNT,), "int32", spec[0], on=mesh)
    assert_passes(JOBS["options"][0], logits, labels, 3)


@pytest.mark.parametrize(
    ("kind", "pass_count"),
    [
        ("forward", 5),
        ("reverse", 7),
        ("jensen_shannon", 7),
        pytest.param(
            "reverse",
            5,
            marks=pytest.mark.xfail(strict=True, reason="Its gradient needs the finished sum."),
        ),
    ],
)
def test_divergences_counting_both_inputs(kind, pass_count):
    logits = h100.array((ROW_COUNT, 128256), "bfloat16")
    assert_passes(make_divergence_step(kind), logits, logits, pass_count)


@pytest.mark.parametrize(
    "loss",
    [jxent.sigmoid_binary_cross_entropy, jxent.sigmoid_focal_loss, jxent.softmax_cross_entropy],
)
def test_dense_labels_need_no_temporary(loss):
    logits = h100.array((ROW_COUNT, 128256), "bfloat16")
    for fn in (
        partial(loss, reduction="mean"),
        peers.with_gradient(partial(loss, reduction="mean")),
    ):
        assert h100.estimate(fn, logits, logits).temporary < logits.size / 8
