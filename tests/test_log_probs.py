"""`log_probs`, `top_log_probs` and `temperature`, against float64 NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import all_close, close

import jxent

integer = jxent.softmax_cross_entropy_with_integer_labels
every_backend = pytest.mark.parametrize("backend", ["tuned", "reference", "gpu"], indirect=True)


def draw(shape, seed=0):
    rng = np.random.default_rng(seed)
    return np.float32(3 * rng.normal(size=shape)), rng.integers(0, shape[-1], shape[:-1]), rng


def total(results):
    return sum((x**2).sum() for x in results)


@pytest.mark.sampled(7)
@every_backend
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((7,), "float32"), ((3, 1), "float32"), ((2, 3, 50), "float16"), ((40, 5001), "bfloat16")],
    ids=str,
)
@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "soft_cap": 4.0}], ids=str)
def test_values(backend, shape, dtype, options):
    logits, labels, _ = draw(shape)
    logits = jnp.asarray(logits, dtype)
    results = jxent.log_probs(logits, labels, **options)
    all_close(tuple(results), reference.log_probs(logits, labels, **options), atol=2e-6)
    assert {x.dtype for x in results} == {np.dtype("float32")}


@every_backend
def test_nearly_certain_rows_keep_their_small_entropy(backend):
    logits, labels, _ = draw((16, 5000))
    logits[np.arange(16), 5] += np.linspace(20, 200, 16)
    entropy = jxent.log_probs(logits, labels).entropy
    close(entropy, reference.log_probs(logits, labels)[1], 1e-4, 3e-7)
    assert (entropy >= 0).all()


@pytest.mark.large
@every_backend
@pytest.mark.parametrize("count", [(), (4,)], ids=["one label", "four labels"])
def test_two_derivatives_by_logits_temperature_and_cap(backend, count):
    logits, _, rng = draw((3, 9))
    logits[:, 8], labels = -np.inf, rng.integers(0, 7, (3, *count))
    allowed = np.arange(9)[None] != 7

    def joined(results, concatenate):
        return concatenate([x.ravel() for x in results])

    reference.check_derivatives(
        lambda a: joined(jxent.log_probs(labels=labels, where=allowed, **a), jnp.concatenate),
        lambda a: joined(reference.log_probs(labels=labels, allowed=allowed, **a), np.concatenate),
        {"logits": logits, "temperature": 1.3, "soft_cap": 4.0},
        rng,
    )


@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("count", [(), (3,)], ids=["one label", "three labels"])
def test_padding_gives_zeros_and_a_bad_label_nan(count):
    logits, _, rng = draw((5, 9))
    labels = rng.integers(0, 9, (5, *count))
    expected = reference.log_probs(logits, labels)
    logits[:2], labels[1], labels[2] = np.nan, -100, 9
    fn = functools.partial(jxent.log_probs, where=jnp.arange(5) > 0, ignore_index=-100)
    gradient = jax.grad(lambda x: total(fn(x, labels)))(logits)
    for result in (*fn(logits, labels), gradient):
        assert (result[:2] == 0).all()
        assert jnp.isnan(result[2]).any()
        assert jnp.isfinite(result[3:]).all()
    all_close([x[3:] for x in fn(logits, labels)], [x[3:] for x in expected])


@pytest.mark.large
@pytest.mark.usefixtures("backend")
def test_several_labels_on_any_axis_with_some_ignored():
    logits, _, rng = draw((2, 4, 9))
    labels = rng.integers(0, 9, (2, 4, 3))
    log_prob, *rest = reference.log_probs(logits, labels)
    ignored = np.zeros(labels.shape, bool)
    ignored[:, 1:, 1] = True
    given = np.moveaxis(logits, -1, 1), np.moveaxis(np.where(ignored, -1, labels), -1, 1)
    results = jxent.log_probs(*given, axis=1, ignore_index=-1)
    all_close(tuple(results), (np.moveaxis(log_prob * ~ignored, -1, 1), *rest))
    assert jxent.log_probs(logits, labels[..., :1]).log_prob.shape == (2, 4, 1)
    assert jxent.log_probs(logits, labels[..., :0]).log_prob.shape == (2, 4, 0)
    labels[0, 1, 2] = 9
    assert jxent.log_probs(logits, labels, where=np.arange(8).reshape(2, 4) != 1).entropy[0, 1] == 0
    with pytest.raises(ValueError, match=r"`labels` must be in \[0, 9\); got 9"):
        jxent.log_probs(logits, labels, where=np.arange(8).reshape(2, 4) != 0)


@pytest.mark.usefixtures("backend")
def test_a_confident_label_among_several_keeps_its_gradient_in_bfloat16():
    logits = jnp.array([[8.0, 0, 0, 0]], jnp.bfloat16)
    gradient = jax.grad(lambda x: jxent.log_probs(x, [[0, 1]]).log_prob[0, 0])(logits)
    close(gradient[0], np.eye(4)[0] - np.exp(reference.log_softmax(logits)[0][0]), 1e-2, 0)


@pytest.mark.sampled(2)
@every_backend
def test_a_temperature_keeps_large_logits_precise_and_masks_finite(backend):
    logits, labels, _ = draw((300, 300))
    logits, labels = logits + np.float32(1e6), labels % 298
    logits[:, -2:] = np.finfo(np.float32).min, -np.inf
    expected = reference.log_probs(logits, labels, temperature=0.7)
    all_close(tuple(jxent.log_probs(logits, labels, temperature=0.7)), expected)
    close(integer(logits, labels, temperature=0.7), -expected[0])
    entropy = lambda x, t: jxent.log_probs(x, labels, temperature=t).entropy.sum()  # noqa: E731
    assert all(jnp.isfinite(x).all() for x in jax.grad(entropy, (0, 1))(logits, 0.7))


@pytest.mark.large
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize("dense", [False, True])
def test_the_losses_take_a_temperature(dense):
    logits, labels, rng = draw((3, 9))
    labels = rng.random((3, 9)) if dense else labels
    loss = functools.partial(jxent.softmax_cross_entropy if dense else integer, labels=labels)
    arguments = {"logits": logits, "temperature": 2.0, "label_smoothing": 0.1, "z_loss": 0.1}
    expected = functools.partial(reference.softmax_loss, labels=labels)
    close(loss(**arguments), expected(**arguments))
    reference.check_derivatives(lambda a: loss(**a), lambda a: expected(**a), arguments, rng)


def test_metrics_include_the_temperature_and_ranks_ignore_it():
    logits, labels, _ = draw((20, 5))
    plain = jxent.evaluate(logits, labels, k=2)
    for metrics in (
        jxent.evaluate(logits, labels, k=2, temperature=1e20),
        jxent.linear_evaluate(logits, np.eye(5), labels, k=2, temperature=1e20),
    ):
        close(metrics.cross_entropy, np.log(5))
        assert metrics.accuracy == plain.accuracy


@pytest.mark.parametrize("temperature", [0, -1.0, np.inf, np.nan])
def test_a_temperature_that_is_not_positive(temperature):
    with pytest.raises(ValueError, match=r"`temperature` must be positive.*top_k"):
        jxent.log_probs([1.0, 2.0], 0, temperature=temperature)
    traced = jax.jit(lambda t: jxent.log_probs([1.0, 2.0], 0, temperature=t))(temperature)
    assert np.isnan(traced).all()


@pytest.mark.sampled(3)
@pytest.mark.usefixtures("backend")
@pytest.mark.parametrize(("shape", "k"), [((3, 9), 9), ((2, 3, 5001), 50), ((9,), 1), ((2, 9), 0)])
def test_top_log_probs(shape, k):
    logits, _, rng = draw(shape)
    logits, allowed = jnp.asarray(logits, jnp.bfloat16), rng.random(shape) > 0.2
    options = {"temperature": 0.5, "soft_cap": 3.0}
    best = jxent.top_log_probs(logits.T, k, axis=0, where=allowed.T, **options)
    indices = reference.argsort(np.where(allowed, reference.f64(logits), -np.inf), -1, True)
    log_p = reference.log_softmax(logits, allowed, **options)[0]
    np.testing.assert_array_equal(best.indices.T, indices[..., :k])
    close(best.values.T, np.take_along_axis(log_p, indices[..., :k], -1))


def test_top_log_probs_of_padding_and_of_host_floats():
    logits = np.array([[np.nan, 0, 0], [1, 1 + 1e-12, -np.inf]])
    fn = functools.partial(jxent.top_log_probs, k=3, where=[False, True])
    close(fn(logits).values, [[0, 0, 0], [-np.log(2), -np.log(2), -np.inf]])
    assert fn(logits).indices[1].tolist() == [1, 0, 2]
    gradient = jax.grad(lambda x: fn(x).values[:, 0].sum())(np.float32(logits))
    close(gradient, [[0, 0, 0], [0.5, -0.5, 0]])


def test_float64_and_vmap():
    logits, labels, _ = draw((4, 3, 9))
    temperatures = np.array([0.5, 1, 2, 3])
    with jax.enable_x64():
        fn = jax.vmap(lambda x, y, t: jxent.log_probs(x, y, temperature=t))
        results = fn(np.float64(logits), labels, temperatures)
    expected = reference.log_probs(logits, labels, temperature=temperatures[:, None, None])
    all_close(tuple(results), expected, 1e-12, 1e-13)


@pytest.mark.large
@pytest.mark.parametrize("fused", [False, True])
def test_an_unused_entropy_costs_nothing(fused):
    shapes = [(512, 64), (64, 8192)] if fused else [(512, 8192)]
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    fn = jxent.linear_log_probs if fused else jxent.log_probs

    def flops(members):
        step = jax.value_and_grad(lambda *a: total(fn(*a, np.zeros(512, int))[:members]))
        return jax.jit(step).lower(*arguments).compile().as_text().count("round-nearest-even(")

    assert flops(1) == 2 < flops(2)  # Each counts one `exp`: in the normalizer and in the gradient.
