"""`softmax_divergence` and its fused twin, against float64 NumPy and optax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import reference
from reference import all_close, close

import jxent
from jxent import softmax_divergence

kinds = pytest.mark.parametrize("kind", ["forward", "reverse", "jensen_shannon"])
every_backend = pytest.mark.parametrize("backend", ["tuned", "reference", "gpu"], indirect=True)


def draw(shape, seed=0):
    rng = np.random.default_rng(seed)
    return *np.float32(3 * rng.normal(size=(2, *shape))), rng


def gradients(*logits, **options):
    return jax.grad(functools.partial(softmax_divergence, reduction="sum", **options), (0, 1))(
        *logits
    )


@pytest.mark.sampled(7)
@every_backend
@kinds
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((1,), "float32"), ((2, 3, 50), "float32"), ((20, 5001), "bfloat16")],
    ids=str,
)
def test_values(backend, kind, shape, dtype):
    student, teacher, _ = draw(shape)
    student = jnp.asarray(student, dtype)
    options = {"kind": kind, "beta": 0.3, "temperature": 2.0, "soft_cap": 6.0}
    actual = softmax_divergence(student, teacher, **options)
    close(actual, reference.divergence(student, teacher, **options))
    assert actual.dtype == np.float32


@pytest.mark.sampled(4)
@kinds
@pytest.mark.parametrize("shape", [(5003, 7), (3, 901, 13), (1201, 29)], ids=str)
def test_many_short_rows(kind, shape):
    student, teacher, _ = draw(shape)
    expected = reference.divergence(student, teacher, kind)
    moved = (np.moveaxis(x, -1, 0) for x in (student, teacher))
    close(softmax_divergence(*moved, kind=kind, axis=0), expected)
    close(softmax_divergence(student, teacher, kind=kind), expected)


@pytest.mark.large
@pytest.mark.usefixtures("backend")
def test_jensen_shannon_has_its_second_derivatives_through_a_loop():
    student, teacher, rng = draw((2, 3, 9))

    def looped(logits):
        return jax.lax.map(lambda pair: softmax_divergence(*pair, kind="jensen_shannon"), logits)

    def expected(logits):
        return reference.divergence(*logits, "jensen_shannon")

    reference.check_derivatives(looped, expected, (student, teacher), rng)


def test_it_agrees_with_optax_on_any_axis():
    student, teacher, _ = draw((2, 9, 4))
    with jax.numpy_rank_promotion("allow"):
        log_s, t = jax.nn.log_softmax(student, 1), jax.nn.softmax(teacher, 1)
        expected = optax.losses.kl_divergence(log_s, t, axis=1)
    close(softmax_divergence(student, teacher, axis=1), expected)
    close(jxent.get_loss("softmax_divergence", axis=1)(student, teacher), expected)


@pytest.mark.sampled(4)
@every_backend
@kinds
def test_equal_nearly_equal_and_nearly_certain_rows(backend, kind):
    student, noise, _ = draw((12, 5000))
    student[8:, 3] += 40
    teacher = student + noise * np.float32([0, 1e-4, 1e-2, 0.3] * 3)[:, None]
    actual = softmax_divergence(student, teacher, kind=kind)
    close(actual, reference.divergence(student, teacher, kind), 2e-3, 2e-12)
    assert (actual >= 0).all()
    for gradient in gradients(student, teacher, kind=kind):
        close(gradient[::4], np.zeros((3, 5000)))


@pytest.mark.large
@every_backend
@kinds
def test_two_derivatives_by_every_float(backend, kind):
    student, teacher, rng = draw((3, 9))
    student[:, 8] = teacher[:, 8] = -np.inf
    student[:, 7] = teacher[:, 7] = -500
    teacher[0] = student[0]
    arguments = {"logits": student, "teacher_logits": teacher, "beta": 0.5}
    arguments |= {"temperature": 1.3, "weights": rng.random(3)}

    def expected(arguments):
        rest = {name: x for name, x in arguments.items() if name != "weights"}
        return arguments["weights"] * reference.divergence(**rest, kind=kind)

    reference.check_derivatives(
        lambda a: softmax_divergence(**a, kind=kind), expected, arguments, rng
    )


@pytest.mark.sampled(4)
@pytest.mark.usefixtures("backend")
@kinds
def test_removed_classes(kind):
    student, teacher, _ = draw((4, 9))
    student[0, 0] = teacher[0, 0] = student[1, 0] = teacher[2, 0] = -np.inf
    student[3, 0] = teacher[3, 0] = np.finfo(np.float32).min
    allowed = np.arange(9)[None] != 5
    expected = reference.divergence(student, teacher, kind, allowed=allowed)
    student[:, 5] = teacher[:, 5] = np.nan
    close(softmax_divergence(student, teacher, kind=kind, where=allowed), expected)
    for gradient in gradients(student, teacher, kind=kind, where=allowed):
        assert np.isfinite(gradient[np.isfinite(expected)]).all()
        assert (gradient[:, 5] == 0).all()


@pytest.mark.sampled(5)
@pytest.mark.usefixtures("backend")
@kinds
def test_padding_and_weights(kind):
    student, teacher, _ = draw((6, 9))
    weights = np.float32([1, 0, 0, 0, 2, 3])
    mean = reference.divergence(student, teacher, kind)[4:] @ [0.4, 0.6]
    student[:2], teacher[2], student[3, 0], teacher[3, 1] = np.nan, np.inf, -np.inf, -np.inf
    options = {"kind": kind, "where": np.arange(6) > 0, "weights": weights}
    close(softmax_divergence(student, teacher, reduction="mean", **options), mean)
    for gradient in gradients(student, teacher, **options):
        assert (gradient[:4] == 0).all()
        assert np.isfinite(gradient).all()
    assert np.isnan(softmax_divergence(student, teacher, kind=kind)[:3]).all()


@kinds
def test_float64(kind):
    student, noise, _ = draw((3, 50))
    student, teacher = np.float64(student), student + noise * np.array([[1], [1e-2], [1e-3]])
    with jax.enable_x64():
        actual = softmax_divergence(student, teacher, kind=kind)
    close(actual, reference.divergence(student, teacher, kind), 1e-11, 2e-15)


def layers(dtype="float32"):
    rng = np.random.default_rng(0)
    shapes = (2, 5, 4), (4, 30), (2, 5, 8), (8, 30)
    return [jnp.asarray(rng.normal(size=shape), dtype) for shape in shapes]


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_fused_twin_takes_either_order_for_each_kernel(dtype):
    h, w, teacher_h, teacher_w = *layers()[:2], *layers(dtype)[2:]
    wide = map(reference.f64, (teacher_h, teacher_w))
    expected = reference.divergence(h @ w, np.matmul(*wide))
    fused = jxent.linear_softmax_divergence
    all_close(
        [
            fused(h, w.T, teacher_h, teacher_w.T, transposed=True),
            fused(h, w.T, teacher_h, teacher_w, transposed=True, teacher_transposed=False),
        ],
        [expected] * 2,
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(("wanted", "products"), [((0,), 3), ((0, 1), 4), ((0, 1, 2, 3), 6)])
def test_a_teacher_that_is_not_differentiated_costs_no_backward_product(wanted, products):
    shapes = (8192, 16), (16, 4096), (8192, 32), (32, 4096)
    step = jax.grad(functools.partial(jxent.linear_softmax_divergence, reduction="mean"), wanted)
    lowered = jax.jit(step).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    assert lowered.compile().as_text().count(" dot(") == products


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"teacher_logits": np.zeros((2, 4))}, "`teacher_logits` .* must share one vocabulary"),
        ({"teacher_logits": np.zeros((1, 3))}, "`teacher_logits` .* for the same examples"),
        ({"kind": "kl"}, "`kind` must be one of 'forward', 'reverse', 'jensen_shannon'; got 'kl'"),
        ({"kind": "jensen_shannon", "beta": 0}, r"`beta` must be in \(0, 1\); got 0.*forward"),
        ({"temperature": 0}, "`temperature` must be positive"),
    ],
)
def test_errors(changes, message):
    with pytest.raises(ValueError, match=message):
        softmax_divergence(
            **{"logits": np.zeros((2, 3)), "teacher_logits": np.zeros((2, 3))} | changes
        )


def test_errors_of_the_fused_twin():
    h, w, teacher_h, teacher_w = layers()
    for teacher, message in (
        ((teacher_h, teacher_w[:, :29]), "`teacher_kernel` .* must share one vocabulary"),
        ((teacher_h[:1], teacher_w), "`teacher_hidden` .* for the same tokens"),
        ((teacher_h, teacher_w.T), "Pass `teacher_transposed=True`"),
    ):
        with pytest.raises(ValueError, match=message):
            jxent.linear_softmax_divergence(h, w, *teacher)


@every_backend
def test_jensen_shannon_keeps_its_sign_and_its_digits_at_an_extreme_beta(backend):
    rng = np.random.default_rng(3)
    student = np.float32(3 * rng.normal(size=(256, 10)))
    teacher = student + np.float32(0.3 * rng.normal(size=student.shape))
    divergence = functools.partial(jxent.softmax_divergence, kind="jensen_shannon")
    assert (divergence(student, teacher, temperature=0.05) >= 0).all()
    expected = reference.divergence(student, teacher, "jensen_shannon", 1e-3)
    close(divergence(student, teacher, beta=1e-3), expected, 1e-4, 0)
