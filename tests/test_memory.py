"""On the CPU, the losses keep no array of the logits' size."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from reference import close

import jxent
from benchmarks import classification, post_training
from benchmarks.post_training import JOBS

pytestmark = pytest.mark.cpu

dense = jxent.softmax_cross_entropy
integer = jxent.softmax_cross_entropy_with_integer_labels
sigmoid = jxent.sigmoid_binary_cross_entropy


@pytest.mark.large
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
@pytest.mark.parametrize("shape", [(8192, 1000), (128, 50257)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"label_smoothing": 0.1, "z_loss": 1e-4, "ignore_index": 0},
        {"soft_cap": 30.0, "label_smoothing": 0.1},
        {"soft_cap": 30.0, "label_smoothing": 0.1, "weights": 0.5},
    ],
    ids=["plain", "smoothed", "capped", "weighted"],
)
def test_keeps_no_temporary_of_the_logits_size(dtype, shape, options):
    logits, labels = jax.ShapeDtypeStruct(shape, dtype), jax.ShapeDtypeStruct(shape[:1], np.int32)
    loss = functools.partial(integer, reduction="mean", **options)
    for fn in (loss, jax.value_and_grad(loss)):
        assert reference.temporary_bytes(fn, logits, labels) < logits.size / 2


def test_dense_labels_with_a_constant_cap_keep_no_temporary():
    logits = jax.ShapeDtypeStruct((4055, 2333), np.float32)
    loss = functools.partial(dense, soft_cap=30.0)
    assert reference.temporary_bytes(loss, logits, logits) < logits.size / 2


@pytest.mark.parametrize(("shape", "axis"), [((2, 74, 5554), 1), ((64, 32000), -1)], ids=str)
def test_the_gradient_of_dense_losses_keeps_no_temporary(shape, axis):
    logits = jax.ShapeDtypeStruct(shape, np.float32)
    step = jax.value_and_grad(lambda x, y: dense(x, y, axis).sum())
    assert reference.temporary_bytes(step, logits, logits) < 2 * logits.size


@pytest.mark.parametrize("in_axes", [(None, 0, None), (None, None, 0), (0, 0, None)], ids=str)
def test_vmap_copies_no_argument_that_it_does_not_map(in_axes):
    rng = np.random.default_rng(9)
    arrays = np.float32(rng.normal(size=(8, 70, 1001))), rng.integers(0, 1001, (8, 70))
    arrays += (rng.random((8, 70, 1001)) > 0.1,)
    args = [x if axis == 0 else x[0] for x, axis in zip(arrays, in_axes, strict=True)]
    loss = jax.vmap(lambda x, y, where: integer(x, y, where=where), in_axes)
    full = (np.broadcast_to(x, like.shape) for x, like in zip(args, arrays, strict=True))
    close(loss(*args), reference.softmax_loss(*full))
    assert reference.temporary_bytes(loss, *args) < arrays[0].size / 2


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_the_sigmoid_loss_keeps_no_temporary_of_the_logits_size(dtype):
    logits = jax.ShapeDtypeStruct((512, 8000), dtype)
    mean = functools.partial(sigmoid, reduction="mean")
    weighted = functools.partial(mean, weights=np.ones((512, 1)), pos_weight=2)
    padded = jax.value_and_grad(functools.partial(mean, ignore_index=-100))
    for fn in (padded, sigmoid, mean, jax.value_and_grad(mean), jax.value_and_grad(weighted)):
        assert reference.temporary_bytes(fn, logits, logits) < logits.size / 2


def test_the_gradient_of_top_log_probs_keeps_no_temporary():
    logits = jax.ShapeDtypeStruct((4096, 1000), np.float32)
    step = jax.grad(lambda x: jxent.top_log_probs(x, 8)[0].sum())
    assert reference.temporary_bytes(step, logits) < logits.size / 2


def test_the_gradient_of_each_example_keeps_no_temporary():
    logits = jax.ShapeDtypeStruct((173, 37891), np.float32)
    step = jax.vmap(jax.grad(integer))
    assert reference.temporary_bytes(step, logits, np.zeros(173, int)) < logits.size / 2


def test_weights_do_not_make_the_passes_run_twice():
    logits, labels = jax.ShapeDtypeStruct((512, 1000), jnp.bfloat16), np.zeros(512, int)

    def reductions(**options):
        loss = functools.partial(integer, labels=labels, soft_cap=30.0, z_loss=0.1, **options)
        text = jax.jit(jax.grad(lambda x: loss(x).sum())).lower(logits).compile().as_text()
        return text.count(" reduce(")

    assert reductions(weights=np.linspace(0, 1, 512)) == reductions() > 0


def test_nor_do_they_in_a_loop_over_short_rows():
    logits, labels = jax.ShapeDtypeStruct((3, 8192, 7), np.float32), np.zeros((3, 8192), int)

    def reductions(**options):
        step = functools.partial(jax.lax.map, lambda batch: integer(*batch, **options))
        return jax.jit(step).lower((logits, labels)).compile().as_text().count(" reduce(")

    assert reductions(weights=0.5) == reductions() > 0


@pytest.mark.parametrize("loss", [dense, integer])
def test_masks_of_the_logits_size_and_all_weights(loss):
    shape = 512, 8000
    logits, where = (jax.ShapeDtypeStruct(shape, dtype) for dtype in (np.float32, bool))
    labels = logits if loss is dense else jax.ShapeDtypeStruct(shape[:1], np.int32)
    options = {"weights": np.ones(512), "class_weights": np.ones(8000), "label_smoothing": 0.1}
    step = jax.value_and_grad(lambda x, y, where: loss(x, y, where=where, **options).sum())
    assert reference.temporary_bytes(step, logits, labels, where) < 2 * logits.size


def test_sequences_of_logits_in_a_step_need_no_more_than_with_optax():
    sizes, dtypes = ((8, 512, 768), (768, 50257), (8, 512)), (np.float32, np.float32, np.int32)

    def needs(loss):
        step = jax.value_and_grad(lambda h, w, y: loss(h @ w, y).mean(), (0, 1))
        return reference.temporary_bytes(
            step, *map(jax.ShapeDtypeStruct, sizes, dtypes, strict=True)
        )

    assert needs(integer) < 1.01 * needs(optax.softmax_cross_entropy_with_integer_labels)


@pytest.mark.parametrize("rows", [4095, 4096])
def test_labels_that_are_made_from_the_logits(rows):
    logits = jax.ShapeDtypeStruct((rows, 32000), np.float32)
    step = jax.grad(lambda z: dense(z, jax.nn.softmax(z)).mean())
    assert reference.temporary_bytes(step, logits) < 3.01 * 4 * logits.size


@pytest.mark.parametrize("loss", [dense, integer])
def test_a_loop_keeps_one_array_of_the_logits_size_for_its_gradient(loss):
    logits = jax.ShapeDtypeStruct((8, 128, 16000), np.float32)
    labels = logits if loss is dense else jax.ShapeDtypeStruct((8, 128), np.int32)
    step = jax.grad(lambda *batch: jax.lax.map(lambda each: loss(*each).mean(), batch).sum())
    assert reference.temporary_bytes(step, logits, labels) < 1.55 * 4 * logits.size


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", [name for name, job in JOBS.items() if "128" not in name])
def test_log_probs_and_divergences_hold_nothing_of_the_logits_size(name):
    sizes = post_training.shapes(2048, 64, 32000)
    arguments = (
        jax.ShapeDtypeStruct(sizes[each], "int32" if each == "labels" else "bfloat16")
        for each in JOBS[name].arguments
    )
    assert reference.temporary_bytes(JOBS[name].ours, *arguments) < 2048 * 32000 * 2


@pytest.mark.large
@pytest.mark.parametrize("name", [name for name in classification.JOBS if "binary" not in name])
def test_classification_holds_nothing_of_the_logits_size(name):
    logits = jax.ShapeDtypeStruct((4096, 1000 if "matrix" in name else 100_000), jnp.bfloat16)
    labels = logits if name in classification.DENSE else jax.ShapeDtypeStruct((4096,), np.int32)
    needed = reference.temporary_bytes(classification.JOBS[name][0], logits, labels)
    assert needed < logits.size / 4
