"""The fused layer, forced to split small arrays in each way that the tiling can choose."""

import functools

import jax
import numpy as np
import pytest
import reference
from reference import all_close, close

import jxent
from jxent._kernels.linear import matmul, tiling
from jxent._kernels.linear.class_chunks import ClassChunks
from jxent._kernels.linear.token_chunks import TokenChunks

BATCH = 2, 10
# The class count, any token chunks, and the shard count of the class chunks. The class count
# identifies each tiling, to the functions below and to JAX's caches.
CUTS = {
    "tokens": (41, TokenChunks(8, skips_padding=True), 1),
    "classes": (43, None, 1),
    "split tokens": (45, TokenChunks(8, skips_padding=True, split_count=2), 1),
    "both": (47, None, 1),
    "shards of classes": (46, None, 2),
    "overlapping tokens": (51, TokenChunks(8, skips_padding=False), 1),
}
cuts = pytest.mark.parametrize("cut", CUTS)


@pytest.fixture(autouse=True)
def _force_tiling(monkeypatch):
    by_class_count = {cut[0]: cut[1:] for cut in CUTS.values()}

    def choose_tokens(problem):
        return by_class_count[problem.class_count][0] if problem.is_local else None

    def choose_classes(problem):
        shard_count = by_class_count[problem.class_count][1]
        has_both = problem.class_count == CUTS["both"][0] and problem.is_local
        within = TokenChunks(8, skips_padding=True) if has_both else None
        shard_size = problem.class_count // shard_count
        return ClassChunks(problem.matmuls, shard_size, 8, shard_count, within)

    def choose_either(problem):
        return choose_tokens(problem) or choose_classes(problem)

    monkeypatch.setattr(tiling, "choose_token_chunks", choose_tokens)
    monkeypatch.setattr(tiling, "choose_class_chunks", choose_classes)
    monkeypatch.setattr(tiling, "choose_forward_tiling", choose_either)
    monkeypatch.setattr(tiling, "choose_backward_tiling", choose_either)
    monkeypatch.setattr(tiling, "can_save_gradient", lambda *_: True)


def draw(cut):
    """The bias removes a whole chunk of classes, and part of the next."""
    classes, rng = CUTS[cut][0], np.random.default_rng(0)
    bias = np.where((np.arange(classes) >= 8) & (np.arange(classes) < 19), -np.inf, 0)
    layer = {
        "hidden": rng.normal(size=(*BATCH, 3)),
        "kernel": rng.normal(size=(3, classes)),
        "bias": bias + rng.normal(size=classes),
    }
    labels = rng.choice(np.flatnonzero(bias == 0), BATCH)
    labels[0, :8] = np.arange(classes - 8, classes)  # Where the last two chunks overlap.
    return jax.tree.map(np.float32, layer), labels, rng


def logits_of(hidden, kernel, bias):
    return hidden @ kernel + bias[None, None]


def with_gradients(fn, arguments):
    # It waits, since a test may go on to change the arrays that the program reads.
    return jax.block_until_ready(jax.jit(jax.value_and_grad(fn))(arguments))


@pytest.mark.large
@cuts
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.usefixtures("backend")
def test_the_loss_with_every_option_and_nan_in_padding(cut, reduction):
    arguments, labels, rng = draw(cut)
    arguments |= {"label_smoothing": 0.1, "z_loss": 0.01, "soft_cap": 5.0, "temperature": 0.7}
    arguments["class_weights"] = np.float32(rng.random(len(arguments["bias"])) + 0.5)
    arguments["weights"] = np.float32(rng.random(BATCH))
    fixed = {"labels": labels, "where": rng.random(BATCH) > 0.5, "reduction": reduction}

    def plain(hidden, kernel, bias, **options):
        logits = logits_of(hidden, kernel, bias)
        return jxent.softmax_cross_entropy_with_integer_labels(logits, **options)

    def step(loss):
        return with_gradients(lambda a: (loss(**a, **fixed) ** 2).sum(), arguments)

    expected = step(plain)
    arguments["hidden"][~fixed["where"]] = np.nan
    all_close(step(jxent.linear_softmax_cross_entropy), expected, 1e-4, 1e-4)


@pytest.mark.sampled(4)
@cuts
@pytest.mark.parametrize("ties", ["first", "optimistic", "pessimistic"])
def test_accuracy_with_many_ties(cut, ties):
    layer, labels, _ = draw(cut)
    layer = jax.tree.map(np.round, layer)
    ranks = reference.label_rank(logits_of(**layer), labels, ties)
    accuracy = jxent.linear_evaluate(**layer, labels=labels, k=(1, 3, 7), ties=ties).accuracy
    all_close(accuracy, {k: (ranks < k).mean() for k in (1, 3, 7)})


@pytest.mark.sampled(4)
@cuts
def test_top_k_with_too_few_classes_left_and_its_gradient(cut):
    layer, _, _ = draw(cut)
    layer["bias"][1:-3] = -np.inf

    def results(top_k):
        def total(layer):
            best = top_k(**layer)
            return best.values[..., :4].sum(), best

        return jax.jit(jax.grad(total, has_aux=True))(layer)

    expected = results(lambda **layer: jxent.top_k(logits_of(**layer), 6))
    all_close(results(functools.partial(jxent.linear_top_k, k=6)), expected, 1e-4, 1e-5)


@pytest.mark.sampled(19)
@cuts
@pytest.mark.parametrize("mapped", ["hidden", "kernel", "labels"])
@pytest.mark.parametrize("wanted", [("hidden",), ("hidden", "kernel", "weights")], ids=str)
def test_the_gradient_of_a_vmap(cut, mapped, wanted):
    arguments, labels, rng = draw(cut)
    arguments |= {"labels": labels, "weights": np.float32(rng.random(BATCH))}
    arguments[mapped] = np.stack([arguments[mapped], arguments[mapped][::-1]])
    axes = {name: 0 if name == mapped else None for name in arguments}

    def plain(hidden, kernel, bias, **options):
        logits = logits_of(hidden, kernel, bias)
        return jxent.softmax_cross_entropy_with_integer_labels(logits, **options)

    def step(loss):
        each = jax.vmap(lambda a: loss(**a, reduction="sum"), (axes,))
        moving = {name: arguments[name] for name in wanted}
        return with_gradients(lambda a: each(arguments | a) @ np.float32([1, -3]), moving)

    all_close(step(jxent.linear_softmax_cross_entropy), step(plain), 1e-4, 1e-4)


@pytest.mark.large
@cuts
@pytest.mark.parametrize("count", [(), (5,)], ids=["one label", "five labels"])
def test_log_probs_with_nan_in_padding(cut, count):
    arguments, labels, rng = draw(cut)
    arguments |= {"temperature": 0.7, "soft_cap": 5.0}
    if count:  # With repeated and ignored labels.
        labels = np.stack([labels, labels[::-1], labels, labels[:, ::-1], labels * 0 - 1], -1)
    fixed = {"labels": labels, "where": rng.random(BATCH) > 0.3, "ignore_index": -1}

    def plain(hidden, kernel, bias, **options):
        return jxent.log_probs(logits_of(hidden, kernel, bias), **options)

    def step(fn):
        return with_gradients(lambda a: sum((x**2).sum() for x in fn(**a, **fixed)), arguments)

    expected = step(plain)
    arguments["hidden"][~fixed["where"]] = np.nan
    all_close(step(jxent.linear_log_probs), expected, 1e-4, 1e-4)


@pytest.mark.sampled(6)
@cuts
def test_top_log_probs_and_their_gradient(cut):
    arguments = draw(cut)[0] | {"temperature": 0.7}

    def results(fn):
        def total(arguments):
            best = fn(k=6, **arguments)
            return (best.values**2).sum(), best

        return jax.jit(jax.grad(total, has_aux=True))(arguments)

    def plain(hidden, kernel, bias, **options):
        return jxent.top_log_probs(logits_of(hidden, kernel, bias), **options)

    all_close(results(jxent.linear_top_log_probs), results(plain), 1e-4, 1e-4)


def draw_pair(cut):
    """The teacher is wider, and has the same classes removed."""
    layer, _, rng = draw(cut)
    teacher = {
        "teacher_hidden": rng.normal(size=(*BATCH, 4)),
        "teacher_kernel": rng.normal(size=(4, len(layer["bias"]))),
        "teacher_bias": layer["bias"] / 2,
    }
    return layer | jax.tree.map(np.float32, teacher), rng


def of_two_layers(divergence):
    def run(hidden, kernel, bias, teacher_hidden, teacher_kernel, teacher_bias, **options):
        teacher = logits_of(teacher_hidden, teacher_kernel, teacher_bias)
        return divergence(logits_of(hidden, kernel, bias), teacher, **options)

    return run


@pytest.mark.large
@pytest.mark.parametrize(
    ("cut", "kind", "reduction", "backend"),
    [
        ("classes", "forward", "mean", "tuned"),
        ("classes", "jensen_shannon", "none", "reference"),
        ("tokens", "forward", "mean", "tuned"),
        ("tokens", "jensen_shannon", "sum", "reference"),
        ("both", "reverse", "none", "tuned"),
        ("shards of classes", "forward", "none", "reference"),
        ("shards of classes", "jensen_shannon", "mean", "tuned"),
        ("overlapping tokens", "reverse", "sum", "reference"),
        ("classes", "reverse", "mean", "reference"),
    ],
    indirect=["backend"],
)
def test_divergences_with_nan_in_padding(cut, kind, reduction, backend):
    arguments, rng = draw_pair(cut)
    arguments |= {"temperature": 2.0, "soft_cap": 5.0, "beta": 0.3}
    arguments["weights"] = np.float32(rng.random(BATCH))
    fixed = {"where": rng.random(BATCH) > 0.5, "kind": kind, "reduction": reduction}

    def step(loss):
        return with_gradients(lambda a: (loss(**a, **fixed) ** 2).sum(), arguments)

    expected = step(of_two_layers(jxent.softmax_divergence))
    for name in ("hidden", "teacher_hidden"):
        arguments[name][~fixed["where"]] = np.nan
    all_close(step(jxent.linear_softmax_divergence), expected, 1e-4, 1e-4)


@pytest.mark.sampled(3)
@cuts
def test_a_divergence_stays_precise_where_the_models_nearly_agree(cut):
    layer, _, rng = draw(cut)
    layer = jax.tree.map(lambda x: np.round(x * 8) / 8, layer)  # Their logits are then exact.
    nudge = np.float32(rng.integers(-8, 8, len(layer["bias"])) / 2**14)
    pair = layer | {f"teacher_{name}": x for name, x in layer.items()}
    pair["teacher_bias"] = layer["bias"] + nudge
    expected = of_two_layers(reference.divergence)(**jax.tree.map(reference.f64, pair))
    close(jxent.linear_softmax_divergence(**pair), expected, 5e-2, 1e-11)


@pytest.mark.large
@pytest.mark.parametrize(
    ("cut", "quantity"),
    [("classes", "entropy"), ("shards of classes", "forward"), ("classes", "jensen_shannon")],
)
def test_two_derivatives_of_entropy_and_divergences(cut, quantity):
    arguments, rng = draw_pair(cut)
    labels = np.zeros(BATCH, int)
    if quantity == "entropy":
        arguments = {name: arguments[name] for name in ("hidden", "kernel", "bias")}
        fn = lambda a: jxent.linear_log_probs(**a, labels=labels).entropy  # noqa: E731
        expected = lambda a: reference.log_probs(logits_of(**a), labels)[1]  # noqa: E731
    else:
        fn = lambda a: jxent.linear_softmax_divergence(**a, kind=quantity)  # noqa: E731
        expected = lambda a: of_two_layers(reference.divergence)(**a, kind=quantity)  # noqa: E731
    close(jax.jit(fn)(arguments), expected(jax.tree.map(reference.f64, arguments)))
    reference.check_derivatives(fn, expected, arguments, rng)


@pytest.mark.large
@pytest.mark.parametrize(
    ("cut", "mapped"),
    [("classes", "hidden"), ("overlapping tokens", "teacher_hidden"), ("tokens", "teacher_kernel")],
)
def test_the_gradient_of_a_mapped_divergence(cut, mapped):
    arguments, _ = draw_pair(cut)
    arguments[mapped] = np.stack([arguments[mapped], arguments[mapped][::-1]])
    axes = {name: 0 if name == mapped else None for name in arguments}

    def step(loss):
        each = jax.vmap(lambda a: loss(**a, reduction="sum"), (axes,))
        return with_gradients(lambda a: each(a) @ np.float32([1, -3]), arguments)

    plain = of_two_layers(jxent.softmax_divergence)
    all_close(step(jxent.linear_softmax_divergence), step(plain), 1e-4, 1e-4)


@pytest.mark.parametrize("cut", ["tokens", "shards of classes"])
@pytest.mark.usefixtures("backend")
def test_non_finite_and_large_logits(cut):
    layer, labels, _ = draw(cut)
    layer["hidden"][1, :4] = [[np.nan, 0, 0], [np.inf, 0, 0], [1e4, 0, 0], [0, 0, 0]]
    with np.errstate(invalid="ignore"):
        logits = logits_of(**jax.tree.map(reference.f64, layer))
    expected = reference.softmax_loss(logits, labels, label_smoothing=0.1)
    close(jxent.linear_softmax_cross_entropy(**layer, labels=labels, label_smoothing=0.1), expected)


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_padding_costs_no_matmul_wherever_it_lies(monkeypatch, reduction):
    layer, labels, _ = draw("tokens")
    token_counts, compute_logits = [], matmul.Matmul.compute_logits

    def record_tokens(self, hidden, head):
        jax.debug.callback(lambda: token_counts.append(len(hidden)))
        return compute_logits(self, hidden, head)

    monkeypatch.setattr(matmul.Matmul, "compute_logits", record_tokens)
    options = {"where": np.arange(20).reshape(BATCH) % 3 == 0, "reduction": reduction}
    loss = functools.partial(jxent.linear_softmax_cross_entropy, labels=labels, **options)
    with_gradients(lambda layer: loss(**layer).sum(), layer)
    jax.effects_barrier()
    assert token_counts == [8] * (1 if reduction == "mean" else 2)  # The 7 tokens fill one chunk.


@pytest.mark.sampled(2)
@cuts
def test_a_temperature_keeps_large_logits_precise(cut):
    kernel = np.float32(4096 + np.arange(CUTS[cut][0]) % 3)[None]
    hidden, labels = np.ones((*BATCH, 1), np.float32), np.zeros(BATCH, int)
    expected = reference.log_probs(hidden @ kernel, labels, temperature=0.7)
    all_close(tuple(jxent.linear_log_probs(hidden, kernel, labels, temperature=0.7)), expected)


@pytest.mark.sampled(3)
@cuts
@pytest.mark.parametrize(
    "fn", [jxent.linear_top_k, functools.partial(jxent.linear_top_log_probs, soft_cap=5.0)]
)
def test_a_nan_token_that_is_unused_or_masked_stays_out_of_the_gradient(cut, fn):
    layer, _, _ = draw(cut)
    where = np.arange(20).reshape(BATCH) % 4 > 0

    def sum_unmasked(layer):
        return fn(k=3, **layer).values[where].sum()

    expected, best = with_gradients(sum_unmasked, layer), fn(k=3, **layer)
    layer["hidden"][~where] = np.nan
    all_close(with_gradients(sum_unmasked, layer), expected, 1e-4, 1e-5)
    masked = with_gradients(lambda layer: fn(k=3, where=where, **layer).values.sum(), layer)
    all_close(masked, expected, 1e-4, 1e-5)
    all_close(
        tuple(fn(k=3, where=where, **layer)), tuple(np.where(where[..., None], x, 0) for x in best)
    )


@pytest.mark.sampled(3)
@cuts
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_temperature_for_each_token(cut, reduction):
    arguments, labels, rng = draw(cut)
    arguments["temperature"] = np.float32(rng.random(BATCH) + 0.5)
    fixed = {"labels": labels, "label_smoothing": 0.1, "reduction": reduction}

    def compute_unfused(hidden, kernel, bias, **options):
        logits = logits_of(hidden, kernel, bias)
        return jxent.softmax_cross_entropy_with_integer_labels(logits, **options)

    def run_step(loss):
        return with_gradients(lambda a: (loss(**a, **fixed) ** 2).sum(), arguments)

    all_close(run_step(jxent.linear_softmax_cross_entropy), run_step(compute_unfused), 1e-4, 1e-4)


@pytest.mark.sampled(3)
@cuts
def test_a_frozen_kernel_with_as_many_labels_as_hidden_entries(cut):
    layer, labels, rng = draw(cut)
    labels = np.stack([labels, labels[::-1], labels[:, ::-1]], -1)
    hidden, factors = layer.pop("hidden"), np.float32(rng.normal(size=labels.shape))
    fns = (
        lambda h: jxent.linear_log_probs(h, labels=labels, **layer),
        lambda h: jxent.log_probs(logits_of(h, **layer), labels),
    )
    steps = (lambda h, fn=fn: (fn(h).log_prob * factors).sum() for fn in fns)
    all_close(*(with_gradients(step, hidden) for step in steps), 1e-4, 1e-5)


@pytest.mark.sampled(2)
@cuts
def test_smoothing_leaves_out_classes_that_the_temperature_makes_overflow(cut):
    layer, labels, _ = draw(cut)
    options = {"labels": labels, "label_smoothing": 0.1, "temperature": 0.7}
    expected = reference.softmax_loss(logits_of(**layer), **options)
    layer["bias"] = np.maximum(layer["bias"], np.finfo(np.float32).min)
    close(jxent.linear_softmax_cross_entropy(**layer, **options), expected)


@pytest.mark.sampled(4)
@cuts
def test_a_means_derivatives_by_weights_of_0(cut):
    layer, labels, rng = draw(cut)
    weights = np.float32(rng.random(BATCH) * (np.arange(10) > 2))
    labels[0, 0], layer["hidden"][0, 1] = -100, np.nan
    options = {"labels": jax.numpy.asarray(labels), "reduction": "mean"}
    losses = (
        functools.partial(jxent.linear_softmax_cross_entropy, **layer, **options),
        functools.partial(
            jxent.softmax_cross_entropy_with_integer_labels, logits_of(**layer), **options
        ),
    )
    gradients = (jax.grad(lambda w, loss=loss: loss(weights=w)) for loss in losses)
    actual, expected = (jax.jvp(fn, (weights,), (weights**2,)) for fn in gradients)
    assert (actual[0][0, :2] == 0).all()
    all_close(actual, expected, 1e-4, 1e-5)
