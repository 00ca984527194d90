"""A `temperature` for each example, and the teacher's own soft cap."""

import functools

import jax
import numpy as np
import pytest
import reference
from reference import all_close, close

import jxent

rng = np.random.default_rng(0)
HIDDEN, KERNEL = np.float32(rng.normal(size=(2, 3, 4))), np.float32(rng.normal(size=(4, 9)))
LOGITS, LABELS = HIDDEN @ KERNEL, rng.integers(0, 9, (2, 3))
TEMPERATURE = np.float32(rng.random((2, 3)) + 0.5)
# Each takes a factor for its logits, and options.
CALLS = {
    "integer": lambda s, **o: jxent.softmax_cross_entropy_with_integer_labels(
        (s * LOGITS).transpose(0, 2, 1), LABELS, 1, z_loss=0.1, **o
    ),
    "dense": lambda s, **o: jxent.softmax_cross_entropy(s * LOGITS, LOGITS > 0, **o),
    "evaluate": lambda s, **o: jxent.evaluate(s * LOGITS, LABELS, **o).loss,
    "log_probs": lambda s, **o: jxent.log_probs(s * LOGITS, LABELS, **o),
    "top_log_probs": lambda s, **o: jxent.top_log_probs(s * LOGITS, 2, **o),
    "divergence": lambda s, **o: jxent.softmax_divergence(s * LOGITS, -s * LOGITS, **o),
    "linear": lambda s, **o: jxent.linear_softmax_cross_entropy(s * HIDDEN, KERNEL, LABELS, **o),
    "linear_evaluate": lambda s, **o: jxent.linear_evaluate(s * HIDDEN, KERNEL, LABELS, **o).loss,
    "linear_log_probs": lambda s, **o: jxent.linear_log_probs(s * HIDDEN, KERNEL, LABELS, **o),
    "linear_top_log_probs": lambda s, **o: jxent.linear_top_log_probs(s * HIDDEN, KERNEL, 2, **o),
    "linear_divergence": lambda s, **o: jxent.linear_softmax_divergence(
        s * HIDDEN, KERNEL, s * HIDDEN, -KERNEL, **o
    ),
}
calls = pytest.mark.parametrize("name", CALLS)


@pytest.mark.sampled(3)
@calls
@pytest.mark.parametrize("rows", [slice(None), slice(1)], ids=["each", "broadcast"])
def test_a_temperature_array_divides_each_examples_logits(name, rows):
    def run_step(fn):
        def compute_total(temperature):
            results = fn(temperature)
            return jax.tree.leaves(results)[0].sum(), results

        return jax.jit(jax.grad(compute_total, has_aux=True))(TEMPERATURE[:, rows])

    actual = run_step(lambda t: CALLS[name](1.0, temperature=t))
    all_close(actual, run_step(lambda t: CALLS[name](1 / t[..., None])), 1e-4, 1e-5)


@calls
def test_a_bad_temperature_array_is_rejected(name):
    with pytest.raises(ValueError, match=r"`temperature` must have the loss's shape \(2, 3\)"):
        CALLS[name](1.0, temperature=np.ones(3))
    with pytest.raises(ValueError, match=r"`temperature` must be positive.*got 0"):
        CALLS[name](1.0, temperature=[[1.0], [0.0]])


@pytest.mark.parametrize("name", ["integer", "linear"])
def test_a_traced_temperature_out_of_range_affects_only_its_example(name):
    temperature = np.float32([[1, 0, 1], [1, -1, 1]])
    where = np.array([[True], [False]])
    actual = jax.jit(lambda t: CALLS[name](1.0, temperature=t, where=where))(temperature)
    close(actual, np.where(where, CALLS[name](1.0) * np.float32([[1, np.nan, 1]]), 0))
    is_positive = temperature > 0
    for padding in ({"where": is_positive}, {"weights": np.float32(is_positive)}):

        def compute_total(scale, temperature, cap, padding=padding):
            return CALLS[name](scale, temperature=temperature, soft_cap=cap, **padding).sum()

        step = jax.jit(jax.grad(compute_total, (0, 1, 2)))
        all_close(step(1.0, temperature, 5.0), step(1.0, np.ones_like(temperature), 5.0))


@pytest.mark.parametrize("kind", ["forward", "reverse", "jensen_shannon"])
@pytest.mark.parametrize("fused", [False, True])
def test_the_teacher_may_have_its_own_soft_cap(kind, fused):
    student, teacher = np.float32([[24, 20, 22]]), np.float32([[60, 40, 50]])
    divergence = functools.partial(jxent.softmax_divergence, student[0], teacher[0], kind=kind)
    if fused:
        divergence = functools.partial(
            jxent.linear_softmax_divergence, [1.0], student, [1.0], teacher, kind=kind
        )
    for options, caps in [
        ({"teacher_soft_cap": 30}, (None, 30)),
        ({"soft_cap": 30}, (30, 30)),
        ({"soft_cap": 30, "teacher_soft_cap": None}, (30, None)),
    ]:
        sides = (
            reference.tempered(reference.f64(x[0]), cap)
            for x, cap in zip((student, teacher), caps, strict=True)
        )
        close(divergence(**options), reference.divergence(*sides, kind), 1e-4)
    with pytest.raises(ValueError, match=r"`teacher_soft_cap` must be in \(0, 1e30\]"):
        divergence(teacher_soft_cap=0)


@pytest.mark.cpu
@pytest.mark.parametrize("option", ["temperature", "label_smoothing"])
def test_a_vmap_over_an_option_shares_the_kernels_gradient(option):
    def compute_loss(kernel, hidden, labels, value):
        options = {option: value, "reduction": "mean"}
        return jxent.linear_softmax_cross_entropy(hidden, kernel, labels, **options)

    step = jax.grad(lambda *args: jax.vmap(compute_loss, (None, 0, 0, 0))(*args).sum())
    shapes = {(768, 50257): "f4", (64, 32, 768): "f4", (64, 32): "i4", (64,): "f4"}
    arguments = (jax.ShapeDtypeStruct(*each) for each in shapes.items())
    assert reference.temporary_bytes(step, *arguments) < 64 * 32 * 50257 * 4
