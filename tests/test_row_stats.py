"""The conformance suite: every implementation of `RowStats`, and their merge, against float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import all_close, close, f64

import jxent
from jxent._kernels.dispatch import LoweringContext
from jxent._kernels.row_stats import gpu
from jxent._kernels.row_stats.api import compute_partial_stats, compute_row_stats
from jxent._kernels.row_stats.logits import Logits
from jxent._kernels.row_stats.merge import merge_row_stats
from jxent._kernels.row_stats.terms import UNIFORM_SCALE
from jxent._kernels.row_stats.types import Fields, RowInputs

every_backend = pytest.mark.parametrize("backend", ["tuned", "reference", "gpu"], indirect=True)

CLASS_COUNT = gpu.MIN_CLASS_COUNT + 37  # It leaves a remainder for every group size.
FIELDS = Fields(np.dtype("float32"), smoothing=True, entropy=True, divergence="kl", ties="first")
OPTIONS = {
    "plain": {},
    "temperature": {"temperature": 0.7},
    "soft cap": {"soft_cap": 6.0, "temperature": 1.3},
}


def make_inputs(options, dtype="float32", class_count=CLASS_COUNT):
    """Rows with a large offset, with leading classes removed, with ties, and nearly certain."""
    rng = np.random.default_rng(0)
    x, other = 3 * rng.normal(size=(2, 6, class_count))
    x[1] += 1e6 if dtype == "float32" else 100
    x[2, : class_count // 2] = other[2, : class_count // 2] = -np.inf
    x[3] = x[3].round()
    x[4, -1] += 25
    allowed = rng.random(x.shape) > 0.1
    labels = np.int32(rng.integers(class_count // 2, class_count, (6, 1)))
    np.put_along_axis(allowed, labels, True, -1)
    options = {name: np.full((1, 1), value, np.float32) for name, value in options.items()}
    return RowInputs(
        tuple(Logits(jnp.asarray(each, dtype), allowed, **options) for each in (x, other)),
        labels,
        dense_labels=np.float32(rng.random(x.shape) * (x > -np.inf) / class_count),
        class_weights=np.float32(rng.random((1, class_count))),
    )


def compute_expected(inputs):
    (logits, other), labels = inputs.logits, inputs.labels
    options = {name: f64(x) for name, x in logits._asdict().items() if x is not None}
    del options["values"]
    options["allowed"] = logits.allowed
    log_p, log_normalizer = reference.log_softmax(logits.values, **options)
    is_live = log_p > -np.inf
    expected = {
        "log_normalizer": log_normalizer,
        "log_prob": np.take_along_axis(log_p, labels, -1)[:, 0],
        "entropy": reference.log_probs(logits.values, labels, **options)[1],
        "divergence": reference.divergence(other.values, logits.values, **options),
    }
    for name, c in {"uniform": is_live, "dense": f64(inputs.dense_labels) * is_live}.items():
        for prefix, weights in {"": 1.0, "weighted_": f64(inputs.class_weights)}.items():
            total = (weights * c * np.where(is_live, log_p, 0)).sum(-1)
            expected[prefix + name] = total, (weights * c).sum(-1)
    return expected


def extract_results(stats, logits):
    results = {
        "log_normalizer": logits.compute_log_normalizer(stats.normalizers[0]),
        "log_prob": logits.normalize(stats.label_logit, stats.normalizers[0]),
    }
    results |= {name: getattr(stats, name) for name in ("entropy", "divergence")}
    for name in ("uniform", "weighted_uniform", "dense", "weighted_dense"):
        scale = UNIFORM_SCALE if "uniform" in name else 1
        results[name] = tuple(x / scale for x in getattr(stats, name))
    return jax.tree.map(lambda x: x[:, 0], results)


@pytest.mark.sampled(2)
@every_backend
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("options", OPTIONS)
def test_every_field_matches_float64(backend, dtype, options):
    inputs = make_inputs(OPTIONS[options], dtype)
    stats = jax.jit(functools.partial(compute_row_stats, FIELDS))(inputs)
    all_close(extract_results(stats, inputs.logits[0]), compute_expected(inputs), atol=2e-6)
    ranks = reference.label_rank(
        inputs.logits[0].values, inputs.labels[:, 0], "first", inputs.logits[0].allowed
    )
    np.testing.assert_array_equal(stats.rank_counts[0][:, 0], ranks)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("row_count", [gpu.MIN_ROW_COUNT - 1, gpu.MIN_ROW_COUNT])
def test_the_gpu_implementation_with_and_without_tiles(backend, row_count):
    logits = np.float32(3 * np.random.default_rng(4).normal(size=(row_count, CLASS_COUNT)))
    labels = np.arange(row_count)
    all_close(tuple(jxent.log_probs(logits, labels)), reference.log_probs(logits, labels))


@every_backend
def test_non_finite_rows_give_nan_unless_they_are_masked(backend):
    x = np.zeros((7, CLASS_COUNT), np.float32)
    x[0, 5], x[1, -1], x[2, 9], x[3], x[4] = np.nan, np.nan, np.inf, -np.inf, np.nan
    x[5], x[5, :8], x[6, 1:] = np.finfo(np.float32).min, -np.inf, np.finfo(np.float32).min
    results = jxent.log_probs(x, [10] * 6 + [0], where=np.arange(7) != 4, temperature=0.5)
    uniform = np.log(CLASS_COUNT - 8)
    close(results.log_prob, [np.nan] * 4 + [0, -uniform, 0])
    close(results.entropy, [np.nan] * 4 + [0, uniform, 0])


@pytest.mark.large
@every_backend
@pytest.mark.parametrize("dense", [False, True])
def test_two_derivatives_match_finite_differences(backend, dense):
    rng = np.random.default_rng(1)
    logits = np.where(np.arange(CLASS_COUNT) == 7, -np.inf, 3 * rng.normal(size=(3, CLASS_COUNT)))
    labels = np.eye(3, CLASS_COUNT) if dense else np.arange(3)
    loss = jxent.softmax_cross_entropy if dense else jxent.softmax_cross_entropy_with_integer_labels
    arguments = {"logits": logits, "soft_cap": 2.0, "label_smoothing": 0.1, "z_loss": 0.1}
    arguments["temperature"] = 0.7
    close(loss(labels=labels, **arguments), reference.softmax_loss(labels=labels, **arguments))
    reference.check_derivatives(
        lambda a: loss(labels=labels, **a),
        lambda a: reference.softmax_loss(labels=labels, **a),
        arguments,
        rng,
    )


@pytest.mark.parametrize(
    "loss",
    [
        lambda x, **options: jxent.softmax_cross_entropy_with_integer_labels(x, 0, **options),
        lambda x, **options: jxent.softmax_cross_entropy(x, x == 2, **options),
        lambda x, **options: jxent.softmax_divergence(x, np.minimum(x, 1), **options),
        lambda x, **options: jxent.softmax_divergence(
            x, np.minimum(x, 1), kind="jensen_shannon", **options
        ),
    ],
    ids=["integer", "dense", "forward", "jensen_shannon"],
)
def test_forward_derivatives_by_the_temperature_ignore_very_low_logits(loss):
    logits = np.float32([2, 1, 0, np.finfo(np.float32).min])
    for transform in (jax.jacfwd, jax.hessian):
        actual, expected = (
            transform(lambda t, x=x: loss(x, temperature=t))(0.7) for x in (logits, logits[:3])
        )
        assert np.isfinite(actual)
        close(actual, expected)


@every_backend
def test_smoothing_leaves_out_classes_that_the_temperature_makes_overflow(backend):
    logits = np.float32(np.random.default_rng(2).normal(size=(2, CLASS_COUNT)))
    options = {"labels": [0, 1], "label_smoothing": 0.1, "temperature": 0.5}
    logits[:, 2000:] = np.finfo(np.float32).min
    actual = jxent.softmax_cross_entropy_with_integer_labels(logits, **options)
    close(actual, reference.softmax_loss(logits[:, :2000], **options))


@pytest.mark.cpu
@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_the_gpu_implementation_takes_shards_that_its_groups_do_not_divide(backend):
    logits = np.float32(np.random.default_rng(3).normal(size=(4, 8 * 1003)))
    labels = np.int32(reference.argsort(logits)[:, -3])
    mesh = jax.make_mesh((8,), ("model",), (jax.sharding.AxisType.Auto,))
    sharded = jax.device_put(logits, jax.NamedSharding(mesh, jax.P(None, "model")))
    metrics = jxent.evaluate(sharded, labels, k=(2, 3), label_smoothing=0.1)
    close(metrics.loss, reference.softmax_loss(logits, labels, label_smoothing=0.1).mean())
    assert metrics.accuracy == {2: 0, 3: 1}


@pytest.mark.sampled(2)
@pytest.mark.parametrize("platform", ["cpu", "reference", "cuda"])
@pytest.mark.parametrize("options", OPTIONS)
def test_merge_is_associative_and_gives_whole_rows(platform, options):
    inputs = make_inputs(OPTIONS[options], class_count=3 * CLASS_COUNT)
    logits, fields = inputs.logits[0], FIELDS._replace(ties=None)

    @jax.jit
    def compute_part(start):
        def take_columns(x):
            return x if x.shape[-1] == 1 else jax.lax.dynamic_slice_in_dim(x, start, CLASS_COUNT, 1)

        labels = inputs.labels - start
        labels = jnp.where((labels >= 0) & (labels < CLASS_COUNT), labels, -1)
        part = jax.tree.map(take_columns, inputs)._replace(labels=labels)
        return compute_partial_stats(LoweringContext(platform), fields, part)

    first, second, third = (compute_part(i * CLASS_COUNT) for i in range(3))
    merge = jax.jit(functools.partial(merge_row_stats, temperature=logits.temperature))
    for stats in (merge(merge(first, second), third), merge(first, merge(second, third))):
        all_close(extract_results(stats, logits), compute_expected(inputs), atol=2e-6)
