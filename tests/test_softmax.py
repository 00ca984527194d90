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

dense = jxent.softmax_cross_entropy
integer = jxent.softmax_cross_entropy_with_integer_labels
INF, NAN = np.inf, np.nan
# Both sides of every threshold of the row reductions, and lengths that leave every kind of rest.
SHAPES = [
    (1,),
    (7,),
    (0, 5),
    (3, 2, 32),
    (40, 33),
    (1100, 33),
    (640, 64),
    (600, 65),
    (4001, 9),
    (37, 1000),
]
SHAPES += [(3, 2**15), (2, 2**15 + 1), (2, 50257)]


def gradient(fn, x, *args, **options):
    return jax.grad(lambda x: fn(x, *args, **options).sum())(jnp.asarray(x))


def draw(rng, shape, is_dense):
    """Logits, labels and a random half of the options."""
    classes, batch = shape[-1], shape[:-1]
    logits = rng.normal(size=shape) * 3 + rng.choice([0, 100])
    options = {
        "label_smoothing": 0.2,
        "class_weights": rng.random(classes).astype(np.float32),
        "z_loss": 0.01,
        "soft_cap": 5.0,
        "weights": np.float32(rng.random(batch) * (rng.random(batch) > 0.2)),
        "where": rng.random([batch, shape, (1,) * len(batch) + (classes,)][rng.integers(3)]) > 0.2,
        "reduction": str(rng.choice(["sum", "mean"])),
    }
    if not is_dense:
        options["ignore_index"] = 0
    options = {name: value for name, value in options.items() if rng.random() < 0.5}
    labels = rng.random(shape).astype(np.float32) if is_dense else rng.integers(0, classes, batch)
    return logits, labels, options


@pytest.mark.sampled(7)
@pytest.mark.parametrize("loss", [dense, integer])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_matches_the_reference(loss, shape, dtype):
    rng = np.random.default_rng([*shape, loss is dense, ord(np.dtype(dtype).char)])
    logits, labels, options = draw(rng, shape, loss is dense)
    logits = logits.astype(dtype)
    for chosen in ({}, options):
        actual = loss(logits, labels, **chosen)
        assert actual.dtype == np.float32
        close(actual, reference.softmax_loss(logits, labels, **chosen), atol=2e-6)


@pytest.mark.large
@pytest.mark.parametrize("loss", [dense, integer])
@pytest.mark.parametrize("shape", [(4, 5), (2, 3, 20011)], ids=str)
def test_derivatives_by_every_float_argument(loss, shape):
    rng = np.random.default_rng(0)
    logits, labels, _ = draw(rng, shape, loss is dense)
    logits = rng.normal(size=shape)
    logits[..., 1] = -INF
    allowed = (np.arange(shape[-1]) != 2).reshape((1,) * (len(shape) - 1) + (-1,))
    weights = rng.random(shape[:-1]) + 0.5
    arguments = {"logits": logits, "weights": weights, "class_weights": rng.random(shape[-1]) + 0.1}
    arguments |= {"label_smoothing": 0.2, "z_loss": 0.05, "soft_cap": 4.0}
    fixed = {"where": allowed, "reduction": "mean"}
    if loss is dense:
        arguments["labels"] = labels / shape[-1]
        fixed["where"] = allowed & (np.arange(shape[-1]) != 1)
    else:
        fixed["labels"] = np.maximum(labels, 3)
    reference.check_derivatives(
        lambda a: loss(**a, **fixed), lambda a: reference.softmax_loss(**a, **fixed), arguments, rng
    )


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_gradient_is_rounded_once_into_the_logits_dtype(dtype):
    logits = np.array([[9, 0, 1], [0, 1, 2]], dtype)
    p = np.exp(reference.f64(logits))
    expected = p / p.sum(-1, keepdims=True) - np.eye(3)[[0, 1]]
    actual = gradient(integer, logits, [0, 1])
    assert actual.dtype == dtype
    close(actual, expected, max(float(jnp.finfo(dtype).eps), 1e-5))


def test_hessian():
    p = np.exp([1.0, 0.0, -1.0]) / np.exp([1.0, 0.0, -1.0]).sum()
    close(jax.hessian(integer)(jnp.array([1.0, 0.0, -1.0]), 0), np.diag(p) - np.outer(p, p))


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((4, 5, 6), 1), ((2, 67, 300), 1), ((2, 21, 900), -2), ((3, 4, 5), (2, 0)), ((3, 4), None)],
)
def test_axes(shape, axis):
    rng = np.random.default_rng(1)
    logits, mask = np.float32(rng.normal(size=shape)), rng.random(shape) > 0.2
    axes = tuple(range(len(shape))) if axis is None else np.atleast_1d(axis).tolist()

    def last(x):
        x = np.moveaxis(x, axes, range(-len(axes), 0))
        return x.reshape(*x.shape[: -len(axes)], -1)

    options = {"label_smoothing": 0.1, "class_weights": rng.random(last(logits).shape[-1])}
    labels = np.float32(rng.random(shape))
    expected = reference.softmax_loss(last(logits), last(labels), last(mask), **options)
    close(dense(logits, labels, axis, mask, **options), expected)
    if axis is not None:
        labels = last(labels).argmax(-1)
        close(integer(logits, labels, axis), reference.softmax_loss(last(logits), labels))
        expected = reference.softmax_loss(last(logits), labels, last(mask), **options)
        close(integer(logits, labels, axis, mask, **options), expected)


@pytest.mark.large
def test_transformations_agree():
    rng = np.random.default_rng(2)
    logits, labels = jnp.float32(rng.normal(size=(6, 7, 1001))), rng.integers(0, 1001, (6, 7))
    loss = functools.partial(integer, label_smoothing=0.1, ignore_index=int(labels[0, 0]))
    expected = reference.softmax_loss(logits, labels, **loss.keywords)
    for fn in (
        jax.jit(loss),
        jax.vmap(jax.vmap(loss)),
        jax.vmap(loss, 1, 1),
        jax.checkpoint(loss),
        lambda *batch: jax.lax.map(lambda each: loss(*each), batch),
    ):
        close(fn(logits, labels), expected)
        close(gradient(fn, logits, labels), gradient(loss, logits, labels))
    close(jax.vmap(jax.vmap(jax.grad(loss)))(logits, labels), gradient(loss, logits, labels))
    with jax.disable_jit():
        close(loss(logits, labels), expected)


def test_float64_stays_float64():
    logits = np.random.default_rng(3).normal(size=(2, 40001))
    with jax.enable_x64():
        for labels in ([5, 7], np.abs(logits)):
            loss = dense if np.ndim(labels) == 2 else integer
            expected = reference.softmax_loss(logits, labels, label_smoothing=0.1)
            close(loss(logits, labels, label_smoothing=0.1), expected, 1e-12)
        assert integer(np.float32(logits), [5, 7], z_loss=0.1, weights=2.0).dtype == np.float32


def test_agrees_with_optax_and_trains_with_it():
    rng = np.random.default_rng(4)
    inputs, labels = jnp.float32(rng.normal(size=(32, 8))), jnp.asarray(rng.integers(0, 8, 32))
    probabilities, mask = jax.nn.softmax(-inputs), jnp.asarray(rng.random((32, 8)) > 0.3)
    with jax.numpy_dtype_promotion("standard"):
        for where in (None, mask, mask[:, 0]):
            expected = optax.softmax_cross_entropy(inputs, probabilities, where=where)
            close(dense(inputs, probabilities, where=where), expected)

    def train(loss):
        optimiser, kernel = optax.sgd(0.5, 0.9), jnp.zeros((8, 8))
        state = optimiser.init(kernel)
        for _ in range(3):
            updates, state = optimiser.update(
                gradient(lambda k: loss(inputs @ k, labels), kernel), state
            )
            kernel = optax.apply_updates(kernel, updates)
        return kernel

    close(train(integer), train(optax.softmax_cross_entropy_with_integer_labels), 1e-3, 1e-3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("logits", "options", "expected"),
    [
        ([1e6] * 3, {}, 1.0986123),
        ([-1e9] * 3, {"label_smoothing": 0.3}, 1.0986123),
        (np.array([20, 17, 16], jnp.bfloat16), {}, 0.0658839),
        (np.zeros(70000, np.float16), {}, 11.156251),
        ([0, -INF, 0], {"label_smoothing": 0.1}, np.log(2)),
        ([0, -INF, 0], {"soft_cap": 2.0}, np.log(2)),
        ([-INF, 0, 0], {}, INF),
        ([-INF, 0, 0], {"class_weights": [0, 1, 1]}, 0),
        ([-INF, 0, 0], {"label_smoothing": 1.0}, np.log(2)),
        ([0, NAN, 0], {"where": [True, False, True]}, np.log(2)),
        ([0, 0, 0], {"where": [False] * 3}, 0),
        ([0, NAN, 0], {}, NAN),
        ([0, INF, 0], {"soft_cap": 2.0}, NAN),
        ([-INF] * 3, {"soft_cap": 2.0}, NAN),
        ([0, -3e38, -3e38, -3e38], {"label_smoothing": 0.1}, 2.25e37),
    ],
)
def test_known_values_for_label_0(logits, options, expected):
    close(integer(logits, 0, **options), expected)
    close(dense(logits, np.arange(len(logits)) == 0, **options), expected)


def test_known_values_and_gradients():
    close(gradient(dense, [0, -INF, 0], [1, 0, 0]), [-0.5, 0, 0.5])
    close(integer([1, 2, 3], 2, where=[True, True, False]), INF)
    close(dense([1, 2, 3], [0.2, 0.3, 0.5], where=[True, True, False]), 0.3566308)
    logits = np.array([2.0, -1, 3])
    softmax = np.exp(logits) / np.exp(logits).sum()
    close(gradient(dense, logits, [1, 2, 3]), 6 * softmax - [1, 2, 3])
    close(jax.grad(dense, 1)(logits, np.array([1.0, 0, 0])), -np.log(softmax))
    assert np.flatnonzero(gradient(integer, np.zeros(300), np.uint8(7)) < 0).tolist() == [7]


@pytest.mark.sampled(5)
@pytest.mark.parametrize("classes", [5, 2000, 40000])
@pytest.mark.parametrize("broken", [NAN, INF])
def test_divergence_shows_in_loss_and_gradient(classes, broken):
    logits = np.zeros((20, classes), np.float32)
    logits[3, -2], logits[5] = broken, -INF
    expected = np.isin(np.arange(20), [3, 5])
    assert (np.isnan(integer(logits, [0] * 20)) == expected).all()
    assert (np.isnan(gradient(integer, logits, [0] * 20)).any(-1) == expected).all()


@pytest.mark.large
@pytest.mark.parametrize("junk", [NAN, -INF, INF])
@pytest.mark.parametrize(
    "how", [{"ignore_index": -100}, {"where": [True, False]}, {"weights": [1.0, 0.0]}], ids=str
)
def test_an_example_that_does_not_count_leaves_no_trace(junk, how):
    logits = jnp.array([[1.0, 2.0, 3.0], [junk] * 3])

    def loss(logits, cap, labels, **how):
        options = {"label_smoothing": 0.1, "z_loss": 0.1, "reduction": "mean"}
        return integer(logits, labels, soft_cap=cap, **options, **how)

    padded = functools.partial(loss, labels=jnp.array([0, -100]), **how)
    alone = lambda x, cap: loss(x[:1], cap, [0])  # noqa: E731
    for derive in (jax.value_and_grad, jax.hessian):
        reference.all_close(derive(padded, (0, 1))(logits, 4.0), derive(alone, (0, 1))(logits, 4.0))


def test_derivative_by_a_zero_weight():
    logits, labels = [[0.0, 0.0], [0.0, 1.0], [NAN, 0.0], [0.0, 0.0]], jnp.array([0, 0, 0, 9])
    first, second = np.log(2), np.log(1 + np.e)

    def by_weights(reduction):
        loss = lambda w: integer(logits, labels, weights=w, reduction=reduction)  # noqa: E731
        return jax.grad(loss)(jnp.array([1.0, 0, 0, 0]))

    close(by_weights("sum"), [first, second, 0, 0])
    close(by_weights("mean"), [0, second - first, 0, 0])


def test_mean_of_nothing_is_zero():
    options = {"where": [False, False], "reduction": "mean"}
    close(integer(np.ones((2, 3)), [0, 1], **options), 0)
    close(gradient(integer, np.ones((2, 3)), [0, 1], **options), np.zeros((2, 3)))
    close(integer(np.zeros((0, 3)), [], reduction="mean"), 0)


@pytest.mark.parametrize("label", [-100, -1, 128])
def test_bad_label_on_the_device_gives_nan(label):
    logits, labels = np.zeros((2, 128), np.float32), jnp.array([1, label])
    close(integer(logits, labels), [np.log(128), NAN])
    assert np.isnan(gradient(integer, logits, labels)).all(-1).tolist() == [False, True]


def test_labels_compare_by_value():
    logits = np.zeros((1, 300), np.float32)
    close(integer(logits, jnp.uint8([156]), ignore_index=-100), [np.log(300)])
    close(integer(logits, jnp.int8([-100]), ignore_index=-100), [0])
    close(integer(logits, jnp.uint32([2**32 - 100]), ignore_index=-100), [NAN])
    close(integer(logits, jnp.uint32([2**32 - 100]), ignore_index=2**32 - 100), [0])
    close(integer(logits, jnp.int32([0]), ignore_index=2**32), [np.log(300)])
    close(integer(logits, [2**40], ignore_index=2**40), [0])
    close(integer(logits, [2**32 + 1], weights=jnp.ones(1)), [NAN])
    close(jax.jit(lambda pad: integer(logits, [-1], ignore_index=pad))(-1), [0])


def test_a_schedule_does_not_recompile(caplog):
    logits, labels = jnp.zeros((2, 11)), jnp.array([0, 1])
    integer(logits, labels, label_smoothing=0.1, z_loss=0.1)
    with jax.log_compiles():
        integer(logits, labels, label_smoothing=0.2, z_loss=0.3)
        assert not caplog.records
        integer(logits, labels, label_smoothing=0.2, soft_cap=0.3)
        assert caplog.records


@pytest.mark.sampled(3)
@pytest.mark.parametrize("classes", [16, 30, 1000, 32000, 50257])
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_confident_predictions_keep_their_precision(classes, dtype, backend):
    logits = np.zeros((57, classes), dtype)
    logits[:, 0] = np.linspace(8, 22, 57)
    expected = np.log1p((classes - 1) * np.exp(-reference.f64(logits[:, 0])))
    # `jax.nn.log_softmax` adds the tiny terms to a 1, and on the CPU one after another.
    atol = 1e-6 if (backend, jax.default_backend()) == ("tuned", "cpu") else 2e-6
    close(integer(logits, [0] * 57), expected, atol=atol)
    close(dense(logits, logits > 0), expected, atol=atol)


def test_host_integers_beyond_32_bits_do_not_wrap():
    logits, big = [[0.0, 0.0]], 3 * 2**31
    close(integer(logits, [0], weights=big), [big * np.log(2)])
    close(integer(logits, [0], class_weights=[big, 1]), [big * np.log(2)])
    close(dense(logits, [[big, 0]]), [big * np.log(2)])
    close(integer(logits, [0], where=[2**32]), [np.log(2)])
    close(integer(logits, [2**40], where=jnp.ones(1, bool), ignore_index=2**31 - 1), [NAN])


def test_extreme_soft_caps():
    close(integer([0.0, 1.0], 0, soft_cap=1e30), np.log1p(np.e))
    by_cap = jax.grad(lambda cap, low: integer([0.0, low], 0, soft_cap=cap))
    close(by_cap(0.5, np.finfo(np.float32).min), by_cap(0.5, -1e3))


def test_float64_that_is_turned_on_inside_a_traced_function():
    @jax.jit
    def loss(logits):
        with jax.enable_x64():
            return integer(logits.astype(jnp.float64), 0)

    close(loss(jnp.zeros(3)), np.log(3), 1e-14, 0)


@pytest.mark.large
@pytest.mark.parametrize("name", jxent.LOSSES)
def test_second_derivatives_through_scan_and_checkpoint(name):
    logits = jnp.float32(np.random.default_rng(5).normal(size=(3, 4)))
    labels = np.array([0, 1, 2]) if "integer" in name or "softmax_focal" in name else np.eye(3, 4)
    loss = jxent.get_loss(name, reduction="sum")

    def looped(scale):
        return jax.lax.map(
            jax.checkpoint(lambda row: loss(scale * row[0], row[1])), (logits, labels)
        ).sum()

    expected = jax.hessian(lambda scale: loss(scale * logits, labels))(0.5)
    assert expected > 0.1
    for second in (jax.hessian(looped), jax.grad(jax.grad(looped))):
        close(second(0.5), expected)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("gap", [0, 30, 63, 70, 200, 1e9, INF])
@pytest.mark.parametrize("offset", [0, -1e4])
def test_a_label_far_below_the_greatest_logit(gap, offset):
    rng = np.random.default_rng(6)
    logits, labels = np.float32(rng.normal(size=(70, 1001)) + offset), rng.integers(0, 1001, 70)
    logits[3, [labels[3], 500]] -= gap
    close(integer(logits, labels, z_loss=0.1), reference.softmax_loss(logits, labels, z_loss=0.1))
    p = np.exp(reference.f64(logits) - logits.max(-1, keepdims=True))
    p /= p.sum(-1, keepdims=True)
    close(gradient(integer, logits, labels), p - np.eye(1001)[labels])
    direction = np.float32(rng.normal(size=logits.shape))
    curvature = jax.jvp(lambda x: gradient(integer, x, labels), (logits,), (direction,))[1]
    close(curvature, p * (direction - (p * direction).sum(-1, keepdims=True)))


def test_equal_terms_do_not_add_up_their_rounding():
    classes = 2**18 - 5
    logits = np.zeros((24, classes), np.float32)
    logits[:, 0] = np.linspace(0.1, 16, 24)
    labels = np.full(logits.shape, 0.1 / classes, np.float32)
    labels[:, 0] = 0.9
    close(dense(logits, labels), reference.softmax_loss(logits, labels))
    for label in (0, 1):
        expected = reference.softmax_loss(logits, [label] * 24, label_smoothing=0.1)
        close(integer(logits, [label] * 24, label_smoothing=0.1), expected)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("shape", [(4, 10), (8, 100), (70, 1000)], ids=str)
@pytest.mark.parametrize("scale", [1e4 / 3, 1e12 / 3])
def test_logits_that_are_scaled_in_the_same_program(shape, scale):
    # Fused with the subtraction of the peak, the product would not be rounded as the peak was.
    x = np.float32(np.random.default_rng(7).normal(size=shape))
    best, logits = x.argmax(-1), x * np.float32(scale)
    for loss, labels in ((integer, best), (dense, np.eye(shape[1], dtype=np.float32)[best])):
        step = jax.value_and_grad(lambda x, loss=loss, y=labels: loss(x * scale, y).sum())
        value, slope = jax.jit(step)(x)
        close(value, reference.softmax_loss(logits, labels).sum())
        close(slope / scale, gradient(loss, logits, labels))


@pytest.mark.sampled(3)
@pytest.mark.parametrize("shape", [(4, 2), (70, 1001)], ids=str)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_logits_that_are_computed_in_the_same_program(shape, dtype):
    x = jnp.asarray(np.random.default_rng(8).normal(size=shape), dtype)
    logits = x * 33
    labels = logits.argmax(-1)

    @jax.jit
    def step(x, labels):
        metrics = jxent.evaluate(x * 33, labels)
        one_hot = jax.nn.one_hot(labels, shape[1])
        losses = metrics.loss, dense(x * 33, one_hot).mean()
        return metrics.accuracy[1], losses, gradient(integer, x * 33, labels)

    accuracy, losses, slope = step(x, labels)
    assert accuracy == 1
    close(jnp.stack(losses), np.full(2, reference.softmax_loss(logits, labels).mean()))
    close(slope, gradient(integer, logits, labels), 2**-7)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("junk", [200.0, -INF, INF, NAN])
@pytest.mark.parametrize("masked", [False, True])
def test_no_bit_of_a_result_depends_on_another_example(junk, masked):
    rng = np.random.default_rng(10)
    logits, labels = np.float32(rng.normal(size=(128, 1000))), rng.integers(1, 1000, 128)
    where = np.arange(128) != (0 if masked else -1)
    changed = logits.copy()
    changed[0, [0, labels[0]] if junk == -INF else 0] = junk
    for fn in (integer, functools.partial(gradient, integer)):
        before, after = (fn(x, labels, where=where)[1:] for x in (logits, changed))
        np.testing.assert_array_equal(after, before)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("shape", [(3, 11, 1001), (1, 40003), (40003,)], ids=str)
def test_the_gradient_of_sequences_and_of_one_long_row(shape):
    rng = np.random.default_rng(11)
    logits, labels = np.float32(rng.normal(size=shape)), rng.integers(0, shape[-1], shape[:-1])
    p = np.exp(reference.f64(logits))
    expected = p / p.sum(-1, keepdims=True) - (np.arange(shape[-1]) == labels[..., None])
    close(gradient(integer, logits, labels), expected)


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("shape", "axis"), [((5003, 7), 1), ((17, 2003), 0), ((1, 17, 2003), 1), ((40, 1, 1001), 0)]
)
def test_a_soft_cap_on_an_odd_number_of_short_rows(shape, axis):
    rng = np.random.default_rng(12)
    logits = np.float32(3 * rng.normal(size=shape))
    labels = rng.integers(0, shape[axis], np.delete(shape, axis))
    is_label = np.moveaxis(np.eye(shape[axis])[labels], -1, axis)
    tanh = np.tanh(reference.f64(logits) / 5)
    p = np.exp(5 * tanh) / np.exp(5 * tanh).sum(axis, keepdims=True)
    close(integer(logits, labels, axis, soft_cap=5.0), -np.log((p * is_label).sum(axis)))
    slope = gradient(integer, logits, labels, axis=axis, soft_cap=5.0)
    close(slope, (p - is_label) * (1 - tanh**2))


def test_the_mixed_derivative_by_logits_and_a_weight_of_0():
    logits, labels = jnp.array([[0.0, 1.0], [NAN, 0.0]]), [0, 0]

    def slope(weights):
        return gradient(integer, logits, labels, weights=weights)[:, 0].sum()

    close(jax.grad(slope)(jnp.zeros(2)), [1 / (1 + np.e) - 1, 0])
