import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from reference import close

import jxent

pytestmark = pytest.mark.usefixtures("backend")

loss = jxent.sigmoid_binary_cross_entropy


def gradient(x, *args, **options):
    return jax.grad(lambda x: loss(x, *args, **options).sum())(jnp.asarray(x))


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "shape", [(), (0, 3), (3, 0), (5,), (4, 3, 33), (50, 1001), (70001,)], ids=str
)
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_matches_the_reference(shape, reduction):
    rng = np.random.default_rng([*shape, len(reduction)])
    logits = np.asarray(rng.normal(size=shape) * 5, [np.float32, jnp.bfloat16][rng.integers(2)])
    labels = np.float32(rng.random(shape))
    options = {
        "pos_weight": np.float32(rng.random(shape[-1:]) * 3),
        "label_smoothing": 0.1,
        "where": rng.random(shape[:1] + (1,) * (len(shape) - 1)) > 0.3,
        "weights": np.float32(rng.random(shape)),
    }
    for chosen in ({}, options):
        actual = loss(logits, labels, reduction=reduction, **chosen)
        assert actual.dtype == np.float32
        close(actual, reference.sigmoid_loss(logits, labels, reduction=reduction, **chosen))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_derivatives_by_every_float_argument(reduction):
    rng = np.random.default_rng(0)
    arguments = {"logits": rng.normal(size=(4, 3)) * [1, 0, 5], "labels": rng.random((4, 3))}
    arguments |= {
        "pos_weight": rng.random(3) + 1,
        "weights": rng.random((4, 1)),
        "label_smoothing": 0.2,
    }
    fixed = {"where": np.array([[1], [1], [0], [1]]), "reduction": reduction}
    reference.check_derivatives(
        lambda a: loss(**a, **fixed), lambda a: reference.sigmoid_loss(**a, **fixed), arguments, rng
    )


@pytest.mark.parametrize("label", [0, 1, True, 1.0])
def test_relative_precision_in_both_tails(label):
    x = np.linspace(-80, 80, 4001, dtype=np.float32)
    close(loss(x, label), reference.sigmoid_loss(x, label), 2e-6, 0)
    sign = 1 - 2 * label
    close(gradient(x, label), sign / (1 + np.exp(-sign * reference.f64(x))), 2e-6, 0)


def test_known_values():
    close(gradient(jnp.bfloat16(10), np.float32(0.999)), 0.000955, 1e-2)
    close(loss([np.inf, -np.inf], [1, 0]), [0, 0])
    close(gradient([np.inf, -np.inf], [1, 0]), [0, 0])
    close(loss([np.inf, -np.inf], [0, 1]), [np.inf, np.inf])
    close(gradient([np.inf, -np.inf], [0, 1]), [1, -1])
    close(loss([np.nan, np.nan], [0, 1]), [np.nan, np.nan])
    close(gradient(0.0, 1, pos_weight=3), -1.5)
    close(jax.hessian(loss)(0.0, 1), 0.25)


@pytest.mark.parametrize("how", [{"where": [True, False]}, {"weights": [1.0, 0.0]}], ids=str)
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_an_element_that_does_not_count_leaves_no_trace(how, reduction):
    logits, labels = [0.0, np.nan], [1.0, np.nan]
    close(loss(logits, labels, reduction=reduction, **how).sum(), np.log(2))
    close(gradient(logits, labels, reduction=reduction, **how), [-0.5, 0])


def test_agrees_with_optax_under_vmap_and_in_float64():
    rng = np.random.default_rng(1)
    logits, labels = rng.normal(size=(5, 4)), rng.random((5, 4))
    expected = optax.sigmoid_binary_cross_entropy(jnp.asarray(logits), labels)
    close(jax.vmap(jax.vmap(loss))(logits, labels), expected)
    close(jax.vmap(functools.partial(loss, reduction="mean"))(logits, labels), expected.mean(1))
    with jax.enable_x64():
        close(loss(logits, labels), reference.sigmoid_loss(logits, labels), 1e-13, 0)
        assert loss(np.float32(logits), 1.0).dtype == np.float32


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_a_weakly_typed_argument_yields_to_float32_with_x64_on(reduction):
    with jax.enable_x64():
        firm, weak = jnp.ones(4, "float32"), jnp.full(4, 1.0)
        for logits, labels in ((firm, 1.0), (firm, weak), (weak, firm)):
            actual = loss(logits, labels, reduction=reduction)
            assert actual.dtype == np.float32
            close(actual.mean(), np.log1p(np.exp(-1)))
