import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import all_close, close, temporary_bytes

import jxent

pytestmark = pytest.mark.usefixtures("backend")

fused = jxent.linear_softmax_cross_entropy
# Token shape and vocabulary for each way of cutting the logits up.
CUTS = {"whole": ((2, 5), 11), "tokens": ((7, 43), 8209), "classes": ((37,), 30011)}
# The definitions keep temporaries when the CPU runs them.
tuned_only = pytest.mark.parametrize("backend", ["tuned"])
cuts = pytest.mark.parametrize("cut", CUTS)


def draw(cut, seed=0):
    (batch, classes), rng = CUTS.get(cut, cut), np.random.default_rng(seed)
    arguments = {
        "hidden": rng.normal(size=(*batch, 6)),
        "kernel": rng.normal(size=(6, classes)),
        "bias": np.where(np.arange(classes) < classes * 3 // 4, rng.normal(size=classes), -np.inf),
        "weights": rng.random(batch) + 0.1,
    }
    return jax.tree.map(np.float32, arguments), rng.integers(0, classes // 2, batch), rng


def logits_of(hidden, kernel, bias):
    wide = (jnp.asarray(x, jnp.float32) for x in (hidden, kernel, bias))
    return jnp.dot(next(wide), next(wide)) + jax.lax.broadcast_to_rank(next(wide), np.ndim(hidden))


def plain(hidden, kernel, labels, bias, **options):
    logits = logits_of(hidden, kernel, bias)
    return jxent.softmax_cross_entropy_with_integer_labels(logits, labels, **options)


def value_and_gradients(loss, arguments, cotangent=1.0, **options):
    return jax.jit(jax.value_and_grad(lambda a: (loss(**a, **options) * cotangent).sum()))(
        arguments
    )


@pytest.mark.large
@pytest.mark.parametrize(
    ("cut", "reduction"),
    [("whole", "mean")]
    + [
        pytest.param(*case, marks=pytest.mark.large)
        for case in itertools.product(CUTS, ("mean", "none"))
        if case != ("whole", "mean")
    ],
)
def test_derivatives_of_every_order_with_every_option(cut, reduction):
    arguments, labels, rng = draw(cut)
    arguments |= {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 5.0}
    arguments["class_weights"] = rng.random(len(arguments["bias"])) + 0.5
    fixed = {"labels": labels, "where": rng.random(labels.shape) > 0.7, "reduction": reduction}

    def expected(arguments):
        arguments = jax.tree.map(reference.f64, arguments)
        logits = arguments.pop("hidden") @ arguments.pop("kernel") + arguments.pop("bias")
        return reference.softmax_loss(logits, **arguments, **fixed)

    close(fused(**arguments, **fixed), expected(arguments))
    reference.check_derivatives(lambda a: fused(**a, **fixed), expected, arguments, rng)


@pytest.mark.large
@cuts
@pytest.mark.parametrize("reduction", ["none", "sum"])
@pytest.mark.parametrize("narrow", [(), ("hidden",), ("hidden", "kernel", "bias")], ids=str)
def test_equals_the_plain_loss_in_each_precision(cut, reduction, narrow):
    arguments, labels, rng = draw(cut)
    arguments |= {name: arguments[name].astype(jnp.bfloat16) for name in narrow}
    cotangent = np.float32(rng.normal(size=labels.shape if reduction == "none" else ()))
    run = functools.partial(value_and_gradients, labels=labels, reduction=reduction)
    actual, expected = run(fused, arguments, cotangent), run(plain, arguments, cotangent)
    close(actual[0], expected[0], 1e-4)
    for name, gradient in actual[1].items():
        assert gradient.dtype == arguments[name].dtype
        # In bfloat16 the products round each slope, as those of the plain step in bfloat16 do.
        rounding = 2**-7 * np.abs(reference.f64(expected[1][name])).max() * ("kernel" in narrow)
        close(gradient, expected[1][name], 2**-6 if name in narrow else 1e-4, 2e-5 + rounding)


@pytest.mark.large
@pytest.mark.parametrize("shape", [(100, 64, 500), (2400, 64, 4099), (300, 256, 30011)], ids=str)
@pytest.mark.parametrize("job", ["mean", "none", "frozen"])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_the_gradient_is_at_most_twice_as_far_from_float64_as_the_plain_steps(shape, job, dtype):
    (tokens, features, classes), rng = shape, np.random.default_rng(3)
    hidden = rng.normal(size=(tokens, features)).astype(dtype)
    kernel = (rng.normal(size=(features, classes)) / features**0.5).astype(dtype)
    labels = rng.integers(0, classes, tokens)
    factors = np.float32(rng.random(tokens) if job == "none" else np.full(tokens, 0.7))
    slopes = np.exp(reference.f64(hidden) @ reference.f64(kernel))
    slopes /= slopes.sum(-1, keepdims=True)
    slopes[np.arange(tokens), labels] -= 1
    slopes *= factors[:, None]
    exact = slopes @ reference.f64(kernel).T, reference.f64(hidden).T @ slopes

    def errors(loss):
        def total(hidden, kernel):
            if job == "none":
                return (loss(hidden, kernel, "none") * factors).sum()
            return loss(hidden, kernel, "mean") * factors.sum()

        gradients = jax.jit(jax.grad(total, (0,) if job == "frozen" else (0, 1)))(hidden, kernel)
        return np.array(
            [np.linalg.norm(reference.f64(x) - y) for x, y in zip(gradients, exact, strict=False)]
        )

    integer = jxent.softmax_cross_entropy_with_integer_labels
    ours = errors(lambda h, w, reduction: fused(h, w, labels, reduction=reduction))
    assert (ours <= 2 * errors(lambda h, w, how: integer(h @ w, labels, reduction=how))).all()


@pytest.mark.large
@pytest.mark.parametrize("backend", ["reference"])
@pytest.mark.parametrize(("logit_scale", "limit"), [(3, 1.5), (1, 2)])
def test_a_bfloat16_accumulator_stays_near_the_unfused_error(logit_scale, limit):
    rng = np.random.default_rng(4)
    hidden = jnp.asarray(rng.normal(size=(4096, 512)), jnp.bfloat16)
    kernel = jnp.asarray(logit_scale * rng.normal(size=(512, 5000)) / 512**0.5, jnp.bfloat16)
    labels = rng.integers(0, 5000, 4096)

    def compute_unfused(kernel, hidden):
        logits = jax.lax.optimization_barrier(hidden @ kernel)  # The CPU would skip this rounding.
        return jxent.softmax_cross_entropy_with_integer_labels(logits, labels, reduction="mean")

    steps = jax.jit(jax.grad(lambda w, h: MEAN(h, w, labels))), jax.jit(jax.grad(compute_unfused))
    assert re.search(r"stablehlo.add .*<512x5000xbf16>", steps[0].lower(kernel, hidden).as_text())
    exact = reference.f64(steps[1](jnp.float32(kernel), jnp.float32(hidden)))
    ours, baseline = (np.linalg.norm(reference.f64(fn(kernel, hidden)) - exact) for fn in steps)
    assert ours <= limit * baseline


@pytest.mark.large
@cuts
def test_a_transposed_kernel(cut):
    arguments, labels, _ = draw(cut)
    del arguments["weights"]

    def objective(transposed, hidden, kernel, bias):
        layer = {"hidden": hidden, "bias": bias, "transposed": transposed}
        layer["kernel"] = kernel.T if transposed else kernel
        metrics, best = (
            jxent.linear_evaluate(**layer, labels=labels),
            jxent.linear_top_k(**layer, k=2),
        )
        return fused(**layer, labels=labels).mean() + metrics.loss + best.values.mean()

    steps = (functools.partial(objective, transposed) for transposed in (True, False))
    all_close(*(value_and_gradients(step, arguments) for step in steps), 1e-4)


@pytest.mark.sampled(4)
@cuts
def test_bfloat16_products_of_a_float32_kernel(cut):
    arguments, labels, _ = draw(cut)
    rounded = arguments | {
        name: arguments[name].astype(jnp.bfloat16) for name in ("hidden", "kernel")
    }
    expected = value_and_gradients(fused, rounded, labels=labels, reduction="mean")
    with jax.default_matmul_precision("BF16_BF16_F32"):
        mixed = arguments | {"hidden": rounded["hidden"]}
        value, gradients = value_and_gradients(fused, mixed, labels=labels, reduction="mean")
    close(value, expected[0])
    assert gradients["kernel"].dtype == np.float32
    all_close(gradients, expected[1], 2**-6, 1e-5)


@pytest.mark.sampled(7)
@cuts
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_tokens_that_do_not_count_may_hold_anything(cut, reduction):
    arguments, labels, rng = draw(cut)
    kind = rng.integers(0, 4, labels.shape)
    arguments["weights"][kind == 1] = 0
    options = {"where": kind != 2, "ignore_index": -100, "reduction": reduction}
    options["labels"] = np.where(kind == 3, -100, labels)
    expected = value_and_gradients(plain, arguments, **options)
    expected[1]["weights"] = np.where(kind == 0, expected[1]["weights"], 0)
    arguments["hidden"][kind != 0] = [np.nan, np.inf, 0, 0, 0, 0]
    all_close(value_and_gradients(fused, arguments, **options), expected, 1e-4, 1e-5)


@pytest.mark.sampled(4)
@cuts
def test_faults_are_not_hidden(cut):
    arguments, labels, _ = draw(cut)
    labels.flat[:2] = -1, len(arguments["bias"]) - 1
    arguments["hidden"].reshape(-1, 6)[2, 0] = np.nan
    losses = fused(labels=jnp.asarray(labels), **arguments).ravel()
    close(losses[:3], [np.nan, np.inf, np.nan])
    assert np.isfinite(losses[3:]).all()
    gradients = value_and_gradients(fused, arguments, labels=jnp.asarray(labels), reduction="mean")[
        1
    ]
    assert np.isnan(gradients["kernel"]).any()


@pytest.mark.large
@pytest.mark.parametrize("cut", [*CUTS, ((2100,), 8209)], ids=str)
@pytest.mark.parametrize("ties", ["first", "optimistic", "pessimistic"])
def test_evaluate_and_top_k_with_many_ties(cut, ties):
    arguments, labels, rng = draw(cut)
    weights = arguments.pop("weights")
    arguments = jax.tree.map(np.round, arguments)
    arguments["hidden"].reshape(-1, 6)[1] = 0
    logits = logits_of(**arguments)
    order = reference.argsort(logits, descending=True)
    labels = np.take_along_axis(order, rng.integers(0, 8, (*labels.shape, 1)), -1)[..., 0]
    options = {"labels": labels, "k": (1, 5, 10**6), "ties": ties, "weights": weights}
    expected = jxent.evaluate(logits, **options).as_dict()
    all_close(jxent.linear_evaluate(**arguments, **options).as_dict(), expected)
    if ties == "first":
        values, indices = jxent.linear_top_k(k=7, **arguments)
        np.testing.assert_array_equal(indices, order[..., :7])
        close(values, np.take_along_axis(np.asarray(logits), order[..., :7], -1))


@pytest.mark.sampled(5)
@cuts
def test_gradients_of_evaluate_and_top_k(cut):
    arguments, labels, _ = draw(cut)
    del arguments["weights"]
    options = {"labels": labels, "ignore_index": 1, "label_smoothing": 0.1}

    def objective(metrics, best):
        return metrics.loss + metrics.cross_entropy + (best.values**2).mean()

    def actual(**layer):
        return objective(
            jxent.linear_evaluate(**layer, **options), jxent.linear_top_k(k=3, **layer)
        )

    def expected(**layer):
        logits = logits_of(**layer)
        return objective(jxent.evaluate(logits, **options), jxent.top_k(logits, 3))

    all_close(*(value_and_gradients(fn, arguments) for fn in (actual, expected)), 1e-4)


@pytest.mark.large
@pytest.mark.parametrize("in_axes", [(0, None, 0), (None, 0, None)], ids=["examples", "ensemble"])
def test_vmap_inside_and_outside_grad_with_tied_weights(in_axes):
    arguments, labels, _ = draw("tokens")
    hidden, embedding, bias = arguments["hidden"], arguments["kernel"].T, arguments["bias"]
    embedding = np.stack([embedding, -embedding]) if in_axes[1] == 0 else embedding

    def results(loss):
        def mean(hidden, embedding, labels):
            return loss(hidden, embedding.T, labels, bias, reduction="mean")

        inside = jax.grad(lambda *a: jax.vmap(mean, in_axes)(*a).sum(), (0, 1))
        outside = jax.vmap(jax.value_and_grad(mean, (0, 1)), in_axes)
        return [jax.jit(fn)(hidden, embedding, labels) for fn in (inside, outside)]

    all_close(results(fused), results(plain), 1e-4)


@pytest.mark.sampled(2)
def test_float64_scalars_and_empty_batches():
    arguments, labels, _ = draw("tokens")
    hidden, kernel = (reference.f64(arguments[name]) for name in ("hidden", "kernel"))
    with jax.enable_x64():
        expected = reference.softmax_loss(hidden @ kernel, labels, reduction="mean")
        value, gradient = jax.value_and_grad(fused)(hidden, kernel, labels, reduction="mean")
        close(value, expected, 1e-12)
        assert gradient.dtype == np.float64
    close(fused(hidden[0, 0], kernel, 3), reference.softmax_loss(hidden[0, 0] @ kernel, 3))
    close(fused(hidden[:0], kernel, labels[:0], reduction="mean"), 0)


def shapes(tokens):
    sizes = (tokens, 256), (256, 32000), (tokens,)
    return map(jax.ShapeDtypeStruct, sizes, (np.float32, np.float32, np.int32), strict=True)


MEAN = functools.partial(fused, reduction="mean")


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "fn",
    [
        jax.value_and_grad(functools.partial(MEAN, ignore_index=0), (0, 1)),
        jax.value_and_grad(lambda *a: (fused(*a, ignore_index=0) ** 2).sum(), (0, 1)),
        jax.value_and_grad(lambda *a: jax.vmap(MEAN, (0, None, 0))(*a).sum(), (0, 1)),
        functools.partial(jxent.linear_evaluate, k=(1, 5)),
    ],
    ids=["masked mean", "masked none", "vmap", "evaluate"],
)
@tuned_only
def test_never_holds_the_logits(fn):
    assert temporary_bytes(fn, *shapes(4096)) < 4096 * 32000 * 4 / 3


@pytest.mark.sampled(3)
@pytest.mark.parametrize("reduction", ["none", "mean"])
@tuned_only
def test_needs_an_eighth_of_the_logits_and_their_gradient(reduction):
    step = jax.value_and_grad(lambda *a: fused(*a, reduction=reduction).sum(), (0, 1))
    assert temporary_bytes(step, *shapes(4096)) < 2 * 4096 * 32000 * 4 / 8


@tuned_only
def test_top_k_needs_an_eighth_of_the_logits():
    hidden, kernel, _ = shapes(4096)
    best = functools.partial(jxent.linear_top_k, k=5)
    assert temporary_bytes(best, hidden, kernel) < 4096 * 32000 * 4 / 8


@tuned_only
@pytest.mark.cpu
def test_memory_is_flat_in_the_token_count():
    step = jax.value_and_grad(MEAN, (0, 1))
    assert temporary_bytes(step, *shapes(40960)) < 1.1 * temporary_bytes(step, *shapes(4096))


@pytest.mark.parametrize(("wanted", "products"), [((0, 1), 3), ((0,), 2)])
def test_counts_of_matrix_products_and_their_precision(wanted, products):
    def step(*arguments):
        with jax.default_matmul_precision("highest"):
            return jax.value_and_grad(MEAN, wanted)(*arguments)

    text = jax.jit(step).lower(*shapes(32768)).compile().as_text()
    dots = re.findall(r" dot\(.*", text)
    assert len(dots) == products
    assert all("highest" in dot for dot in dots)


@pytest.mark.sampled(7)
@cuts
@pytest.mark.parametrize("weight", [1e5, 1e-8])
def test_float16_gradients_are_scaled_before_they_are_rounded(cut, weight):
    arguments, labels, _ = draw(cut)
    arguments = {name: np.float16(arguments[name]) for name in ("hidden", "kernel", "bias")}
    options = {"labels": labels, "weights": weight, "reduction": "mean"}
    actual, expected = (value_and_gradients(f, arguments, **options) for f in (fused, plain))
    for a, b in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        close(a, b, 2e-3, 1e-3 * np.abs(reference.f64(b)).max())


@pytest.mark.sampled(6)
@cuts
def test_the_tangent_of_a_masked_token_may_be_nan(cut):
    arguments, labels, _ = draw(cut)
    hidden, where = arguments.pop("hidden"), labels != labels.flat[0]
    hidden[~where] = np.nan

    def slope(loss):
        options = {"labels": labels, "where": where, "reduction": "mean", **arguments}
        return jax.jvp(lambda scale: loss(scale * hidden, **options), (1.0,), (1.0,))[1]

    assert np.isfinite(slope(fused))
    close(slope(fused), slope(plain), 1e-4)


@pytest.mark.large
def test_a_pullback_made_under_vmap_can_be_used_outside_it():
    arguments, labels, _ = draw("tokens")
    mean = functools.partial(MEAN, kernel=arguments["kernel"], labels=labels)
    pullbacks = jax.vmap(lambda h: jax.vjp(mean, h)[1])(np.stack([arguments["hidden"]] * 2))
    actual = jax.lax.map(lambda pullback: pullback(1.0)[0], pullbacks)
    close(actual[1], jax.grad(mean)(arguments["hidden"]), 1e-4)


@tuned_only
def test_vmap_over_labels_shares_the_hidden_states():
    hidden, kernel, _ = shapes(2048)
    labels = jax.ShapeDtypeStruct((32, 2048), np.int32)
    assert temporary_bytes(jax.vmap(MEAN, (None, None, 0)), hidden, kernel, labels) < 2**25


@pytest.mark.large
def test_vmap_over_hidden_states_alone():
    arguments, labels, _ = draw("tokens")
    hidden, options = arguments.pop("hidden"), {"labels": labels[0], "ignore_index": 1}
    arguments["weights"] = arguments["weights"][0]

    def steps(loss):
        step = jax.value_and_grad(lambda h: loss(h, **arguments, **options, reduction="sum"))
        return jax.vmap(step)(hidden)

    all_close(steps(fused), steps(plain), 1e-4)


@tuned_only
@pytest.mark.cpu
def test_saves_memory_with_fewer_classes_than_features():
    sizes, dtypes = ((65536, 1024), (1024, 1000), (65536,)), (np.float32, np.float32, np.int32)
    assert (
        temporary_bytes(jax.grad(MEAN, 1), *map(jax.ShapeDtypeStruct, sizes, dtypes, strict=True))
        < 2**25
    )


def test_top_k_of_a_few_tokens_with_a_large_k():
    arguments, _, _ = draw("classes")
    del arguments["weights"]
    all_close(
        jxent.linear_top_k(k=100, **arguments)[0], jxent.top_k(logits_of(**arguments), 100)[0]
    )


def unfused(hidden, kernel, labels, **options):
    return plain(hidden, kernel, labels, np.zeros(kernel.shape[1]), **options)


def layer(tokens, features, classes, dtype=np.float32):
    rng = np.random.default_rng(5)
    hidden, kernel = rng.normal(size=(tokens, features)), rng.normal(size=(features, classes))
    return jnp.asarray(hidden, dtype), jnp.asarray(kernel / 2, dtype), rng.integers(0, 9, tokens)


@pytest.mark.large
@pytest.mark.parametrize("transform", [jax.hessian, jax.jacfwd])
def test_derivatives_that_are_cut_into_other_blocks_than_the_value(transform):
    hidden, kernel, labels = layer(64, 16, 4000)

    def derivative(loss):
        def objective(scale):
            options = {"label_smoothing": 0.1, "class_weights": scale.repeat(250), "z_loss": 0.1}
            return (loss(hidden * scale[None], kernel, labels, **options) ** 2).mean()

        return jax.jit(transform(objective))(jnp.ones(16))

    close(derivative(fused), derivative(unfused), 1e-3, 1e-2)


def test_an_infinite_slope_at_a_masked_token_stays_out_of_a_frozen_kernels_gradient():
    hidden, kernel, labels = layer(600, 16, 4000)

    def gradient(loss):
        return jax.jit(jax.grad(lambda h: jnp.sqrt(loss(h, kernel, labels, ignore_index=0)).sum()))

    close(gradient(fused)(hidden), gradient(unfused)(hidden), 1e-4, 1e-5)


def test_the_gradient_inside_a_custom_jvp_that_is_given_zeros():
    hidden, kernel, labels = layer(4, 3, 20)
    mean = functools.partial(MEAN, labels=labels)
    wrapped = jax.custom_jvp(lambda *a: mean(*a))
    wrapped.defjvp(lambda primals, tangents: jax.jvp(mean, primals, tangents))
    close(jax.grad(wrapped)(hidden, kernel), jax.grad(mean)(hidden, kernel))


@pytest.mark.large
def test_second_derivatives_in_float16():
    hidden, kernel, labels = layer(512, 16, 200, np.float16)

    def products(loss):
        gradient = jax.grad(lambda h: loss(h, kernel, labels, reduction="mean"))
        forward = jax.jvp(gradient, (hidden,), (8 * hidden,))[1]
        return forward, jax.vjp(gradient, hidden)[1](8 * hidden)[0]

    all_close(products(fused), products(unfused), 1e-2, 1e-3)


def test_no_tokens_with_a_large_float16_kernel():
    sizes, dtypes = ((0, 512), (512, 32000), (0,)), (np.float16, np.float16, np.int32)
    program = jax.jit(jax.grad(MEAN, 1)).lower(
        *map(jax.ShapeDtypeStruct, sizes, dtypes, strict=True)
    )
    assert program.out_info.shape == (512, 32000)
