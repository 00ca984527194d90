"""The focal losses, against float64 NumPy and optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from reference import close, f64

import jxent
from jxent import sigmoid_focal_loss, softmax_focal_loss

pytestmark = pytest.mark.usefixtures("backend")
rng = np.random.default_rng(0)
LOGITS, SOFT = np.float32(3 * rng.normal(size=(6, 5))), np.float32(rng.uniform(0.1, 0.9, (6, 5)))
HARD, CLASSES = SOFT > 0.5, rng.integers(0, 5, 6)
LARGEST = np.finfo(np.float32).max


def sigmoid_reference(logits, labels, alpha=None, gamma=2.0, weights=1.0):
    x, y = f64(logits), f64(labels)
    from_one, from_zero = np.logaddexp(0, -x), np.logaddexp(0, x)
    miss = y * np.exp(-from_zero) + (1 - y) * np.exp(-from_one)
    balance = 1 if alpha is None else alpha * y + (1 - alpha) * (1 - y)
    return weights * balance * miss**gamma * (y * from_one + (1 - y) * from_zero)


def softmax_reference(logits, labels, gamma=2.0, class_weights=(1.0,) * 5, weights=1.0):
    loss = reference.softmax_loss(logits, labels)
    return weights * f64(class_weights)[labels] * (-np.expm1(-loss)) ** gamma * loss


@pytest.mark.parametrize("labels", [HARD, SOFT], ids=["hard", "soft"])
def test_sigmoid_agrees_with_optax(labels):
    for options in ({}, {"alpha": 0.25, "gamma": 0.5}, {"alpha": SOFT[0], "gamma": 0}):
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            expected = optax.losses.sigmoid_focal_loss(LOGITS, labels, **options)
        close(sigmoid_focal_loss(LOGITS, labels, **options), expected)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_sigmoid_keeps_its_digits_in_both_tails(dtype):
    logits = np.linspace(-55, 55, 221).astype(dtype)
    close(
        sigmoid_focal_loss(logits, 1, gamma=0.5), sigmoid_reference(logits, 1, gamma=0.5), 3e-5, 0
    )


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize(("reduction", "reduce"), [("none", np.asarray), ("mean", np.mean)])
def test_the_sigmoid_form_of_gpus(backend, reduction, reduce):
    def loss(x):
        return sigmoid_focal_loss(x, SOFT, reduction=reduction)

    def expected(x):
        return reduce(sigmoid_reference(x, SOFT))

    close(loss(LOGITS), expected(LOGITS))
    reference.check_derivatives(loss, expected, LOGITS, np.random.default_rng(2))


@pytest.mark.parametrize("shape", [(5003, 7), (3, 901, 13)], ids=str)
def test_the_sigmoid_mean_of_many_short_rows(shape):
    logits, labels = np.float32(np.random.default_rng(1).random((2, *shape)))
    expected = sigmoid_reference(logits, labels).mean()
    close(sigmoid_focal_loss(logits, labels, reduction="mean"), expected)


def test_softmax_with_every_option():
    options = {"gamma": 0.5, "class_weights": SOFT[0], "weights": SOFT[:, 0]}
    expected, kept = softmax_reference(LOGITS, CLASSES, **options), CLASSES[0] != CLASSES
    close(softmax_focal_loss(LOGITS.T, CLASSES, axis=0, **options), expected)
    padded = np.where(kept[:, None], LOGITS, np.nan), np.where(kept, CLASSES, -100)
    mean = softmax_focal_loss(*padded, ignore_index=-100, reduction="mean", **options)
    close(mean, expected[kept].sum() / SOFT[kept, 0].sum())
    close(softmax_focal_loss(LOGITS, CLASSES, gamma=0), reference.softmax_loss(LOGITS, CLASSES))


@pytest.mark.large
@pytest.mark.parametrize("name", ["soft", "hard", "softmax"])
def test_two_derivatives_by_every_float(name):
    arguments, fixed = {"logits": LOGITS * (SOFT > 0.2), "gamma": 0.7}, {}
    if name == "softmax":
        pair, fixed = (softmax_focal_loss, softmax_reference), {"labels": CLASSES}
        arguments |= {"class_weights": SOFT[0], "weights": SOFT[:, 0]}
    else:
        pair = sigmoid_focal_loss, sigmoid_reference
        arguments |= {"alpha": 0.3, "weights": SOFT}
        (arguments if name == "soft" else fixed)["labels"] = SOFT if name == "soft" else HARD
    functions = (lambda given, f=f: f(**given, **fixed) for f in pair)
    reference.check_derivatives(*functions, arguments, np.random.default_rng(1))


def test_gradients_are_finite_for_every_gamma_and_logit():
    sizes = np.float32([0, 1e-30, 1, 17, 42, 44, 88, 104, 999, 1001, 1e20, LARGEST])
    x = np.concatenate([sizes, -sizes])
    rows, zeros = np.stack([x, 0 * x], -1), np.zeros(len(x), int)

    @jax.jit
    def gradients(x, rows, gamma):
        hard = jax.grad(lambda x: sigmoid_focal_loss(x, 1, gamma=gamma, reduction="sum"))(x)
        soft = jax.grad(lambda x: sigmoid_focal_loss(x, 0.3, gamma=gamma).sum())(x)
        return hard, soft, jax.grad(lambda z: softmax_focal_loss(z, zeros, gamma=gamma).sum())(rows)

    for gamma in (0.0, 0.01, 0.5, 1.0, 2.0, 50.0):
        hard, soft, by_rows = gradients(x, rows, gamma)
        assert np.isfinite(soft).all()
        close(hard[np.array([11, 23])], [0, -1])
        close(by_rows[:, 0], hard, 1e-4, 1e-5)  # Two classes are one sigmoid.


def test_infinite_logits_and_removed_classes():
    close(sigmoid_focal_loss([np.inf, -np.inf, np.inf], [1, 0, 0]), [0, 0, np.inf])
    close(sigmoid_focal_loss([np.inf], [0], alpha=1), [0])
    close(softmax_focal_loss([[0, -np.inf]] * 2, [0, 1]), [0, np.inf])
    close(softmax_focal_loss([0, 0, np.nan], 0, where=[1, 1, 0]), np.log(2) / 4)


def test_padding_leaves_no_trace_and_bad_values_give_nan():
    logits, labels = jnp.array([0.0, jnp.nan, jnp.nan]), jnp.array([1, -100, 0])
    options = {"ignore_index": -100, "weights": jnp.array([1.0, 1, 0]), "reduction": "mean"}
    value, gradient = jax.value_and_grad(sigmoid_focal_loss)(logits, labels, gamma=1, **options)
    close(value, np.log(2) / 2)
    close(gradient, [-(1 + np.log(2)) / 4, 0, 0])
    close(sigmoid_focal_loss(jnp.array([0, 0, jnp.nan]), jnp.array([2, -1, 1])), [np.nan] * 3)
    assert np.isnan(jax.grad(sigmoid_focal_loss)(jnp.nan, 0))
    assert np.isnan(softmax_focal_loss(LOGITS[0], jnp.array(5)))
    for option in ({"gamma": -1.0}, {"alpha": 1.5}):
        assert np.isnan(jax.jit(sigmoid_focal_loss)(0.0, 1.0, **option))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gamma": -1}, "`gamma` must be finite and at least 0"),
        ({"gamma": None}, "`gamma` must be finite and at least 0"),
        ({"alpha": -1}, r"`alpha` must be in \[0, 1\].*`alpha=None`"),
    ],
)
def test_options_out_of_range(options, message):
    with pytest.raises(ValueError, match=message):
        sigmoid_focal_loss(LOGITS, HARD, **options)
    with pytest.raises(ValueError, match=message):
        jxent.get_loss("sigmoid_focal_loss", **options)
