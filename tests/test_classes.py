"""Metrics for each class and the confusion matrix, against scikit-learn."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import all_close, close
from sklearn import metrics as sk

import jxent
from jxent import confusion_matrix, evaluate_binary, evaluate_classes
from jxent._kernels.reductions.cpu import MAX_FUSED_LENGTH
from jxent._ops.confusion import MAX_MATRIX_CLASS_COUNT

pytestmark = pytest.mark.usefixtures("backend")
SCORES = {
    "precision": sk.precision_score,
    "recall": sk.recall_score,
    "f1": sk.f1_score,
    "iou": sk.jaccard_score,
}


def agrees(metrics, labels, predicted, weights, classes, seen):
    """`seen` are the classes that were a label or a prediction."""
    for name, score in SCORES.items():
        score = functools.partial(score, labels, predicted, sample_weight=weights, zero_division=0)
        close(getattr(metrics, name), score(labels=range(classes), average=None))
        for kind in ("macro", "micro", "weighted"):
            close(metrics.average(kind)[name], score(labels=seen, average=kind))
    cells = sk.multilabel_confusion_matrix(
        labels, predicted, sample_weight=weights, labels=range(classes)
    )
    close(metrics.support, cells[:, 1].sum(1))
    close(metrics.accuracy, cells.trace(0, 1, 2) / cells.sum((1, 2)))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("weighted", [True, False])
@pytest.mark.parametrize("axis", [-1, 0])
@pytest.mark.parametrize(
    "classes", [3, MAX_FUSED_LENGTH, MAX_FUSED_LENGTH + 1, MAX_MATRIX_CLASS_COUNT + 1]
)
def test_uneven_batches_with_ties_padding_and_absent_classes(classes, axis, weighted):
    rng = np.random.default_rng(classes)
    logits, labels = np.float32(rng.integers(0, 5, (400, classes))), rng.integers(1, classes, 400)
    logits[:, 0] = -1
    logits[np.arange(0, 400, 3), labels[::3]] += 3
    weights = np.float32(rng.random(400)) if weighted else np.ones(400)
    kept, predicted = rng.random(400) < 0.8, logits.argmax(1)
    padded = np.where(kept[:, None], logits, np.nan), np.where(kept, labels, -100)

    def of(fn, part):
        x, options = (
            np.moveaxis(padded[0][part], -1, axis),
            {"weights": weights[part]} if weighted else {},
        )
        return fn(x, padded[1][part], axis=axis, ignore_index=-100, **options)

    parts = slice(7), slice(7, None)
    given = labels[kept], predicted[kept]
    seen = np.union1d(*given)
    agrees(sum(of(evaluate_classes, part) for part in parts), *given, weights[kept], classes, seen)
    expected = sk.confusion_matrix(*given, labels=range(classes), sample_weight=weights[kept])
    close(of(confusion_matrix, slice(None)), expected)


@pytest.mark.parametrize("threshold", [0.5, 0.2])
def test_multi_label_and_binary(threshold):
    rng = np.random.default_rng(1)
    logits, labels = np.float32(rng.normal(size=(200, 4))), rng.random((200, 4)) < 0.3
    logits[:, 0], labels[:, 0], weights = -9, False, rng.random(200)
    predicted = 1 / (1 + np.exp(-logits)) > threshold
    metrics = evaluate_binary(
        logits, labels, threshold=threshold, axis=-1, weights=weights[:, None]
    )
    agrees(metrics, labels, predicted, weights, 4, [1, 2, 3])
    whole = jax.jit(evaluate_binary)(logits, labels, threshold=threshold)
    close(whole.f1, sk.f1_score(labels.ravel(), predicted.ravel()))
    close(whole.accuracy, (labels == predicted).mean())
    assert whole.f1.shape == () and whole.average("macro")["f1"] == whole.f1


def test_binary_edges():
    logits, labels = [np.nan, np.nan, 0, 1e-20, -np.inf, 5], [1, 0, 1, 1, 0, -1]
    cells = evaluate_binary(logits, labels, ignore_index=-1)
    assert [each.value for each in cells] == [1, 1, 2, 5, 0]
    assert evaluate_binary([-200.0, 200], [1, 1], threshold=0).recall == 1
    assert evaluate_binary([-200.0, 200], [1, 1], threshold=1).recall == 0
    close(
        evaluate_binary([[1.0, 1], [1, 1]], np.eye(2), axis=1, where=[[1, 1], [0, 1]]).accuracy,
        [1, 0.5],
    )


@pytest.mark.parametrize("classes", [4, MAX_FUSED_LENGTH + 1])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_what_each_row_predicts(classes, dtype):
    logits, allowed = np.full((6, classes), -np.inf), np.ones((6, classes), bool)
    logits[0, 1:3], logits[1, 2:4], logits[2, :2] = (-0.0, 0), np.inf, (1, np.nan)
    logits[4, :4], allowed[4, :2] = (np.nan, 9, 1, 2), False
    logits[5, 0] = jnp.finfo(dtype).min
    given = logits.astype(dtype), np.zeros(6, int)
    close(confusion_matrix(*given, where=allowed)[0, :4], [1, 1, 1, 1])
    close(evaluate_classes(*given, where=allowed).support[0], 6)


def test_host_scores_are_compared_before_they_are_rounded():
    for scores in (np.array([[1, 1 + 1e-12, 2]]), np.array([[2**40, 2**40 + 1, 2**41]])):
        assert confusion_matrix(scores, [1], where=[[1, 1, 0]])[1, 1] == 1
    assert evaluate_binary([1e-50, -1e-50], [1, 0]).f1 == 1
    assert evaluate_binary(np.log(7 / 3) + np.array([1e-9, -1e-9]), [1, 0], threshold=0.7).f1 == 1
    assert confusion_matrix(jnp.array([[2**30, 2**30 + 1]]), [1])[1, 1] == 1


def test_bad_labels_raise_on_the_host_and_give_nan_on_a_device():
    for fn, logits, labels in (
        (evaluate_classes, np.eye(2), np.array([0, 2])),
        (evaluate_binary, np.ones(2), np.array([0, 0.5])),
        (evaluate_binary, np.ones(2), np.array([0, -1])),
    ):
        with pytest.raises(ValueError, match="`labels` must be"):
            fn(logits, labels)
        members = fn(logits, jnp.asarray(labels)).as_dict()
        assert members.pop("invalid_labels") == 1
        assert all(np.isnan(x).all() for x in members.values())
        assert fn(logits, jnp.asarray(labels), weights=[1.0, 0]).invalid_labels == 0
    assert np.isnan(confusion_matrix(np.eye(2), jnp.array([0, 2]))).all()
    assert np.isnan(evaluate_classes(np.eye(2), [0, 1], weights=jnp.array([-1.0, 2])).f1).all()
    assert np.isnan(jax.jit(evaluate_binary)(1.0, 1, threshold=2.0).f1)


def test_errors_and_their_remedies():
    with pytest.raises(ValueError, match=r"`threshold` must be in \[0, 1\].*`jax.nn.sigmoid\(z\)`"):
        evaluate_binary([1.0, 3], [0, 1], threshold=2)
    assert evaluate_binary([1.0, 3], [0, 1], threshold=jax.nn.sigmoid(2.0)).f1 == 1
    with pytest.raises(ValueError, match=r"`jax.nn.one_hot\(predictions, C\)`"):
        confusion_matrix([0, 1, 1], [0, 1, 0])
    close(confusion_matrix(jax.nn.one_hot(np.array([0, 1, 1]), 2), [0, 1, 0]), [[1, 1], [0, 1]])
    soft = np.array([0.2, 0.9])
    with pytest.raises(ValueError, match=r"`labels > 0.5`"):
        evaluate_binary([-1.0, 1], soft)
    assert evaluate_binary([-1.0, 1], soft > 0.5).f1 == 1
    with pytest.raises(ValueError, match=r"at most 46339 classes.*`evaluate_classes`"):
        confusion_matrix(np.arange(50000.0), 49999)
    assert evaluate_classes(np.arange(50000.0), 49999).f1[-1] == 1
    with pytest.raises(ValueError, match="`kind` must be one of 'macro'"):
        evaluate_classes(np.eye(2), [0, 1]).average("samples")


@pytest.mark.sampled(4)
@pytest.mark.parametrize("classes", [3, MAX_MATRIX_CLASS_COUNT + 1])
@pytest.mark.parametrize("weights", [1 + 1e-12, None])
def test_float64(classes, weights):
    logits, labels = np.eye(classes), np.arange(classes)
    with jax.enable_x64():
        for support in (
            evaluate_classes(logits, labels, weights=weights).support,
            evaluate_binary(logits, logits, axis=1, weights=weights).support,
            confusion_matrix(logits, labels, weights=weights).diagonal(),
        ):
            close(support, np.full(classes, weights or 1), 1e-15, 0)


def test_no_examples():
    empty = evaluate_classes(np.zeros((0, 3)), [], weights=[])
    all_close(empty.as_dict(), jxent.ClassMetrics.zeros(3).as_dict(), 0, 0)
    assert not any(x.any() for x in empty.as_dict().values())


@pytest.mark.large
@pytest.mark.parametrize("weight", [None, 1.0, 0.1])
def test_sums_do_not_stall_within_one_batch(weight):
    size = 2**25 + 3
    logits, labels = jnp.ones((size, 2), jnp.bfloat16), jnp.zeros(size, jnp.int8)
    for metrics in (
        evaluate_classes(logits, labels, weights=weight),
        evaluate_binary(logits, 1, axis=1, weights=weight),
    ):
        found = sum(float(x[0]) for x in metrics.true_positive_sum)
        close(found, size * float(np.float32(weight or 1)), 1e-5 * (weight == 0.1), 0)
    close(confusion_matrix(logits, labels, weights=weight)[0, 0], size * (weight or 1), 1e-5)


def test_weights_of_very_different_sizes():
    weights = np.float32([1e20, 1e-20, 3])
    close(evaluate_classes(np.eye(3), [0, 1, 2], weights=weights).support, weights, 1e-6, 0)


@pytest.mark.large
def test_bad_labels_are_counted_exactly():
    labels = jnp.full((2**23 + 1, 3), 2, jnp.int8)
    count = evaluate_binary(jnp.zeros(labels.shape, jnp.bfloat16), labels, axis=1).invalid_sum
    assert float(count.high) + float(count.low) == labels.size


@pytest.mark.parametrize("weighted", [False, True])
def test_one_example_at_a_time(weighted):
    rng = np.random.default_rng(7)
    logits, labels = np.float32(rng.normal(size=(40, 5))), rng.integers(-1, 5, 40)
    weights = np.float32(rng.random(40)) if weighted else None
    logits[0] = np.nan

    def both(logits, labels, weights):
        given = {"ignore_index": -1, "weights": weights}
        return evaluate_classes(logits, labels, **given), confusion_matrix(logits, labels, **given)

    metrics, matrices = jax.vmap(both)(logits, labels, weights)
    counts = (labels >= 0) * (1 if weights is None else weights)
    is_label, predicted = np.eye(5)[labels] * counts[:, None], np.eye(5)[logits.argmax(1)]
    predicted[0] = 0
    close(matrices, is_label[:, :, None] * predicted[:, None])
    close(metrics.recall, (is_label * predicted > 0) * 1.0)
    close(metrics.false_positive_sum.value, (predicted - (is_label > 0) > 0) * counts[:, None])
