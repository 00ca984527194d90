"""JAX's debugging modes find nothing in valid calls."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import all_close

import jxent

pytestmark = pytest.mark.usefixtures("backend")

rng = np.random.default_rng(0)
LOGITS = np.float32(rng.normal(size=(2, 3, 40)))
LOGITS[..., 5], LOGITS[1, 1] = -np.inf, -np.inf
LABELS, WHERE = np.array([[0, 1, -100], [2, 3, 4]]), np.array([[1, 1, 1], [1, 0, 1]], bool)
OPTIONS = {"label_smoothing": 0.1, "weights": np.float32([[1, 0, 2]]), "where": WHERE}
SOFTMAX = {"z_loss": 0.1, "soft_cap": 5.0, "class_weights": np.ones(40), **OPTIONS}
PADDED = {"ignore_index": -100, **SOFTMAX}
KERNEL = np.float32(rng.normal(size=(4, 200)))
FUSED = PADDED | {"class_weights": np.ones(200)}
CALLS = {
    "integer": lambda x: jxent.softmax_cross_entropy_with_integer_labels(x, LABELS, **PADDED),
    "dense": lambda x: jxent.softmax_cross_entropy(x, LOGITS > 1, reduction="mean", **SOFTMAX),
    "sigmoid": lambda x: jxent.sigmoid_binary_cross_entropy(x[..., 0], LOGITS[..., 0] > 0),
    "sigmoid mean": lambda x: jxent.sigmoid_binary_cross_entropy(
        x[..., 0], np.minimum(LABELS, 1), ignore_index=-100, reduction="mean", **OPTIONS
    ),
    "evaluate": lambda x: sum([jxent.evaluate(x, LABELS, k=(1, 2), **PADDED)] * 2).loss,
    "accuracy": lambda x: jxent.top_k_accuracy(x, LABELS, ignore_index=-100),
    "dense accuracy": lambda x: jxent.top_k_accuracy(x, LOGITS > 1, where=WHERE),
    "sigmoid focal": lambda x: jxent.sigmoid_focal_loss(x[0, :, :5], np.eye(3, 5), gamma=0.5),
    "softmax focal": lambda x: jxent.softmax_focal_loss(x, LABELS, where=WHERE, ignore_index=-100),
    "classes": lambda x: jxent.evaluate_classes(x, LABELS, ignore_index=-100, weights=0.3).f1,
    "binary": lambda x: jxent.evaluate_binary(x, LOGITS > 1, axis=-1).f1,
    "selection": lambda x: jxent.top_k(x[0], 2).values + jxent.gather(jxent.sort(x[0]), [8, 9], 1),
    "linear": lambda x: jxent.linear_softmax_cross_entropy(x[0, :, :4], KERNEL, LABELS[1]),
    "linear_evaluate": lambda x: (
        jxent.linear_evaluate(x[:1, :, :4].repeat(2, 0), KERNEL, LABELS, **FUSED).loss
    ),
    "linear_top_k": lambda x: jxent.linear_top_k(x[0, :, :4], KERNEL, 2).values,
    "log_probs": lambda x: sum(
        jxent.log_probs(x, LABELS, where=WHERE, ignore_index=-100, temperature=0.7)
    ),
    "divergence": lambda x: jxent.softmax_divergence(x, 2 * LOGITS, where=WHERE),
    "jensen_shannon": lambda x: jxent.softmax_divergence(
        x[0], LOGITS[0] / 2, kind="jensen_shannon"
    ),
    "linear_divergence": lambda x: jxent.linear_softmax_divergence(
        x[0, :, :4], KERNEL, LOGITS[0, :, :4], -KERNEL
    ),
}
calls = pytest.mark.parametrize("name", CALLS)


def step(name):
    return jax.value_and_grad(lambda x: CALLS[name](x).sum())(jnp.asarray(LOGITS))


@pytest.mark.large
@calls
def test_no_tracer_leaks_and_no_nan_is_made(name):
    with jax.checking_leaks():
        expected = step(name)
    with jax.debug_nans(True), jax.disable_jit():
        all_close(step(name), expected, atol=1e-5)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(301, 8209), (37, 30011)], ids=["tokens", "classes"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_no_tracer_leaks_from_blocks_of_the_fused_layer(shape, reduction):
    def loss(hidden, kernel):
        labels = np.arange(shape[0])
        options = {"ignore_index": 0, "reduction": reduction}
        return jxent.linear_softmax_cross_entropy(hidden, kernel, labels, **options).sum()

    with jax.checking_leaks():
        value, _ = jax.value_and_grad(loss, (0, 1))(
            jnp.ones((shape[0], 4)), jnp.ones((4, shape[1]))
        )
    all_close(value, np.log(shape[1]) * (1 if reduction == "mean" else shape[0] - 1))


@pytest.mark.large
def test_no_nan_is_made_where_a_bias_removes_whole_blocks():
    bias = np.where(np.arange(20000) < 10000, 0, -np.inf)
    layer = jnp.ones((128, 4)), jnp.ones((4, 20000)), np.arange(128), bias
    with jax.debug_nans(True), jax.disable_jit():
        loss = jxent.linear_softmax_cross_entropy(*layer, label_smoothing=0.1, reduction="mean")
    all_close(loss, np.log(10000))


@pytest.mark.parametrize("loss", [jxent.sigmoid_binary_cross_entropy, jxent.sigmoid_focal_loss])
def test_an_eager_gradient_keeps_no_nan_for_a_bad_label_of_weight_0(loss):
    def mean(x):
        return loss(x, jnp.array([-100.0, 1]), weights=jnp.array([0.0, 1]), reduction="mean")

    with jax.debug_nans(True):
        assert jax.grad(mean)(jnp.ones(2))[0] == 0
