"""On 8 devices: the single-device results, with only the collectives that the contract allows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from reference import all_close

import jxent
from benchmarks.collectives import bytes_exchanged, collectives

pytestmark = pytest.mark.cpu

B, S, H, V = 8, 96, 8, 6008
BOTH = ("data", "model")
# The mesh axes of the batch, the sequence, the vocabulary and the kernel's hidden axis.
LAYOUTS = {
    "data": (BOTH, None, None, None),
    "sequence": ("data", "model", None, None),
    "vocabulary": (None, None, BOTH, None),
    "data x vocabulary": ("data", None, "model", None),
    "fsdp": (BOTH, None, None, BOTH),
}
modes = pytest.mark.parametrize("mode", ["auto", "in_shardings", "explicit"])
plain_layouts = pytest.mark.parametrize("layout", list(LAYOUTS)[:4])

rng = np.random.default_rng(0)
LOGITS = np.float32(rng.normal(size=(B, S, V)).round(2))
LABELS = np.int32(reference.argsort(LOGITS, descending=True)[..., rng.integers(8)])
HIDDEN, KERNEL = np.float32(rng.normal(size=(B, S, H))), np.float32(rng.normal(size=(H, V)))
BIAS, MASK = np.float32(rng.normal(size=V)), rng.random((B, S)) > 0.3


def mesh_of(mode):
    kind = AxisType.Explicit if mode == "explicit" else AxisType.Auto
    return jax.make_mesh((4, 2), BOTH, (kind, kind))


def run(fn, arguments, specs, mode):
    """The results of `fn` on sharded arguments, and its collectives."""
    shardings = tuple(NamedSharding(mesh_of(mode), P(*spec)) for spec in specs)
    if mode == "in_shardings":
        compiled = jax.jit(fn, in_shardings=shardings).lower(*arguments).compile()
    else:
        arguments = jax.device_put(arguments, shardings)
        compiled = jax.jit(fn).lower(*arguments).compile()
    return compiled(*arguments), collectives(compiled.as_text())


def on_logits(fn, layout, mode):
    b, s, v, _ = LAYOUTS[layout]
    results, found = run(fn, (LOGITS, LABELS, MASK), ((b, s, v), (b, s), (b, s)), mode)
    all_close(results, single(fn, LOGITS, LABELS, MASK), atol=1e-5)
    return results, found


def single(fn, *arguments, _done={}):  # noqa: B006 (a cache)
    if fn not in _done:
        _done[fn] = jax.jit(fn)(*arguments)
    return _done[fn]


def assert_sharded(x, mode, *spec):
    assert x.sharding.is_equivalent_to(NamedSharding(mesh_of(mode), P(*spec)), x.ndim)


def with_gradient(fn, argnums=0):
    """`fn`, and the gradient of a sum of squares of its float results."""

    def total(*arguments):
        results = fn(*arguments)
        floats = [x for x in jax.tree.leaves(results) if x.dtype == np.float32]
        return sum((x**2).mean() for x in floats), results

    return lambda *arguments: jax.grad(total, argnums, has_aux=True)(*arguments)[::-1]


@with_gradient
def losses(logits, labels, mask):
    options = {"label_smoothing": 0.1, "class_weights": np.linspace(1, 2, V)}
    return (
        jxent.softmax_cross_entropy_with_integer_labels(logits, labels, where=mask, **options),
        jxent.label_rank(logits, labels),
        jxent.softmax_cross_entropy(logits, logits**2 / V, where=logits > -1),
        jxent.sigmoid_binary_cross_entropy(logits, logits > 1, reduction="mean"),
        jxent.top_k_accuracy(logits, labels, (1, 5), where=mask),
        jxent.evaluate(logits, labels, k=(1, 5), where=mask).loss,
        jxent.gather(logits, labels, batch_dims=2),
    )


@pytest.mark.sampled(11)
@modes
@plain_layouts
@pytest.mark.usefixtures("backend")
def test_losses_and_metrics_exchange_only_per_row_numbers(layout, mode):
    (results, gradient), found = on_logits(losses, layout, mode)
    b, s, v, _ = LAYOUTS[layout]
    assert_sharded(gradient, mode, b, s, v)
    for per_example in results[:3]:
        assert_sharded(per_example, mode, b, s)
    assert found
    assert all(each.size <= (8 * B * S if v else 1) for each in found)
    assert {each.kind for each in found} <= ({"all-reduce", "all-gather"} if v else {"all-reduce"})


@with_gradient
def post_training(logits, labels, mask):
    several = jnp.stack([labels, labels // 2, labels // 3], -1)
    return (
        jxent.log_probs(logits, labels, where=mask, temperature=0.7),
        jxent.softmax_divergence(logits, logits**2 / 4, where=mask),
        jxent.softmax_divergence(logits, -logits, kind="jensen_shannon", reduction="mean"),
        jxent.log_probs(logits, several).log_prob,
        jxent.top_log_probs(logits, 3),
    )


@pytest.mark.large
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("layout", ["data", "data x vocabulary"])
@pytest.mark.usefixtures("backend")
def test_log_probs_and_divergences_exchange_only_per_row_numbers(layout, mode):
    (results, gradient), found = on_logits(post_training, layout, mode)
    b, s, v, _ = LAYOUTS[layout]
    assert_sharded(gradient, mode, b, s, v)
    assert_sharded(results[0].entropy, mode, b, s)
    assert all(each.size <= (8 * B * S if v else 1) for each in found)


def exchanged(found):
    """Leaves out the scalars that the test's own mean adds up."""
    return [each for each in found if each.size > 1]


top_5 = with_gradient(lambda logits, *_: jxent.top_k(logits, 5))


@pytest.mark.large
@modes
@plain_layouts
@pytest.mark.usefixtures("backend")
def test_top_k_exchanges_only_candidates(layout, mode):
    (best, gradient), found = on_logits(top_5, layout, mode)
    b, s, v, _ = LAYOUTS[layout]
    assert_sharded(gradient, mode, b, s, v)
    if not v:
        assert not exchanged(found)
        assert_sharded(best.values, mode, b, s)
    elif mode == "explicit":
        rows, shards = (B * S // 4, 2) if b else (B * S, 8)
        assert {(each.kind, each.size) for each in exchanged(found)} == {
            ("all-gather", rows * shards * 5)
        }
    else:
        assert bytes_exchanged(found) <= 8 * (B * S * 8 * 5 * 4)


sorts = with_gradient(lambda x, *_: (jxent.sort(x[..., :200]), jxent.argsort(x[..., :16])))


@pytest.mark.sampled(5)
@modes
@pytest.mark.parametrize("layout", ["data", "sequence"])
@pytest.mark.usefixtures("backend")
def test_sorts_of_batch_sharded_rows_exchange_nothing(layout, mode):
    assert not exchanged(on_logits(sorts, layout, mode)[1])


@pytest.mark.large
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.usefixtures("backend")
def test_eager_calls_and_sharded_axes_that_are_sorted_or_not_last(mode):
    x = LOGITS[:, :, :6]
    sharded = jax.device_put(x, NamedSharding(mesh_of(mode), P("data", "model")))
    for fn in (
        lambda x: jxent.sort(x, 1),
        lambda x: jxent.top_k(x, 60, axis=1, mode="smallest"),
        lambda x: jxent.softmax_cross_entropy_with_integer_labels(x, np.ones((B, 6), int), 1),
        lambda x: jxent.softmax_cross_entropy(x, x, (2, 1)),
        lambda x: jxent.sigmoid_binary_cross_entropy(x, 1, pos_weight=np.ones(6)),
        lambda x: (jxent.evaluate(x, LABELS % 6) + jxent.Metrics.zeros()).as_dict(),
        lambda x: jxent.gather(x, [3, 1], 1),
    ):
        all_close(fn(sharded), fn(x), atol=1e-4)


@pytest.mark.large
@pytest.mark.parametrize("layout", ["data", "data x vocabulary"])
def test_vmap_over_an_explicit_axis(layout):
    with jax.set_mesh(mesh_of("explicit")):
        b, s, v, _ = LAYOUTS[layout]
        fn = jax.vmap(lambda x, y: (jxent.evaluate(x, y).loss, top_5(x)))
        results, found = run(fn, (LOGITS, LABELS), ((b, s, v), (b, s)), "explicit")
    all_close(results, jax.jit(fn)(LOGITS, LABELS))
    assert all(each.size <= B * S * 10 for each in found)


def fused_loss(hidden, kernel, bias, labels, mask, reduction):
    return jxent.linear_softmax_cross_entropy(
        hidden, kernel, labels, bias, where=mask, label_smoothing=0.1, reduction=reduction
    )


def fused_inference(hidden, kernel, bias, labels, _):
    metrics = jxent.linear_evaluate(hidden, kernel, labels, bias, k=(1, 9))
    return metrics.as_dict(), jxent.linear_top_k(hidden, kernel, 3, bias)


FUSED = {
    name: with_gradient(functools.partial(fused_loss, reduction=name), (0, 1, 2))
    for name in ("mean", "none")
}
FUSED["top_k"] = with_gradient(lambda h, w, b, *_: jxent.linear_top_k(h, w, 3, b), (0, 1, 2))
FUSED["inference"] = fused_inference
LAYER = (HIDDEN, KERNEL, BIAS, LABELS, MASK)


@pytest.mark.large
@pytest.mark.parametrize(
    ("job", "mode"),
    [(job, mode) for job in FUSED for mode in ("in_shardings", "explicit")] + [("mean", "auto")],
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_fused_layer(job, layout, mode):
    b, s, v, h = LAYOUTS[layout]
    specs = ((b, s), (h, v), (v,), (b, s), (b, s))
    results, found = run(FUSED[job], LAYER, specs, mode)
    all_close(results, single(FUSED[job], *LAYER), 1e-4, 1e-5)
    if job != "inference":
        for gradient, spec in zip(results[1], specs, strict=False):
            assert_sharded(gradient, mode, *spec)
    # Nothing as large as a block of logits moves, and the kernel's gradient is reduced once.
    assert max(each.size for each in found) <= max(H * V, 8 * B * S * 10)
    kernels = [
        each for each in found if H in each.shape[-1:] + each.shape[:1] and S not in each.shape
    ]

    def moved(kind):
        return sum(each.size * each.times for each in kernels if each.kind == kind)

    if not v:
        overlap = 1.03  # The last block of classes shares a few with the one before.
        assert moved("all-reduce") <= (H + 1) * V * (2 if s else 1) * overlap
        assert moved("all-gather") <= (2 * H * V * overlap if h else 0)
    else:
        assert not moved("all-gather")


@functools.partial(with_gradient, argnums=(0, 1, 2))
def fused_post_training(hidden, kernel, bias, labels, mask):
    teacher = jnp.tanh(hidden), jax.lax.stop_gradient(kernel).T
    return (
        jxent.linear_log_probs(hidden, kernel, jnp.stack([labels, labels // 2], -1), bias),
        jxent.linear_top_log_probs(hidden, kernel, 3, bias, temperature=2.0),
        jxent.linear_softmax_divergence(
            hidden, kernel, *teacher, bias, where=mask, reduction="mean", teacher_transposed=True
        ),
    )


@pytest.mark.large
@pytest.mark.parametrize("mode", ["in_shardings", "explicit"])
@pytest.mark.parametrize("layout", ["data", "data x vocabulary", "fsdp"])
def test_fused_log_probs_and_divergences(layout, mode):
    b, s, v, h = LAYOUTS[layout]
    specs = ((b, s), (h, v), (v,), (b, s), (b, s))
    results, found = run(fused_post_training, LAYER, specs, mode)
    all_close(results, single(fused_post_training, *LAYER), 1e-4, 1e-5)
    for gradient, spec in zip(results[1], specs, strict=False):
        assert_sharded(gradient, mode, *spec)
    assert max(each.size for each in found) <= max(H * V, 8 * B * S * 10)


@pytest.mark.large
@pytest.mark.parametrize("job", ["mean", "none", "top_k"])
@pytest.mark.parametrize("layout", ["data", "sequence", "data x vocabulary"])
def test_the_fused_layers_gradient_under_vmap_over_an_explicit_axis(job, layout):
    b, s, v, _ = LAYOUTS[layout]
    fn = jax.vmap(FUSED[job], (0, None, None, 0, 0))
    layer = [x.repeat(3, 1) if x.shape[:2] == (B, S) else x for x in LAYER]
    with jax.set_mesh(mesh_of("explicit")):
        results, _ = run(fn, tuple(layer), ((b, s), (None, v), (v,), (b, s), (b, s)), "explicit")
    all_close(results, jax.jit(fn)(*layer), 1e-4, 1e-4)


def test_a_numpy_kernels_gradient_under_vmap_over_an_explicit_axis():
    loss = functools.partial(jxent.linear_softmax_cross_entropy, reduction="mean")
    fn, kernel = jax.vmap(jax.grad(loss, (0, 1)), (0, None, 0)), KERNEL[:, :20]
    expected = fn(HIDDEN, kernel, LABELS % 20)
    with jax.set_mesh(mesh_of("explicit")):
        hidden, labels = jax.device_put((HIDDEN, LABELS % 20), P("data"))
        all_close(fn(hidden, kernel, labels), expected)


@pytest.mark.large
def test_the_fused_layers_gradient_for_each_token_of_an_auto_mesh():
    fn = jax.vmap(jax.grad(jxent.linear_softmax_cross_entropy), (0, None, 0))
    layer = HIDDEN.reshape(-1, H), KERNEL, LABELS.ravel()
    results, _ = run(fn, layer, ((BOTH,), (), (BOTH,)), "auto")
    all_close(results, jax.jit(fn)(*layer), 1e-4, 1e-5)


@pytest.mark.sampled(7)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("mode", ["auto", "explicit"])
def test_the_fused_layer_keeps_its_memory_saving_on_each_device(layout, mode):
    b, s, v, h = LAYOUTS[layout]

    def array(shape, spec, dtype=np.float32):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh_of(mode), P(*spec)))

    step = jax.grad(functools.partial(jxent.linear_softmax_cross_entropy, reduction="mean"), (0, 1))
    arguments = array((8, 4096, 64), (b, s)), array((64, 32000), (h, v))
    needed = reference.temporary_bytes(step, *arguments, array((8, 4096), (b, s), np.int32))
    assert needed < 4096 * 32000 * 4 / 4


@pytest.mark.large
@pytest.mark.parametrize("mode", ["auto", "explicit"])
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.usefixtures("backend")
def test_inside_shard_map(mode, check_vma):
    def step(hidden, kernel, bias, labels, mask, combine=lambda x: x):
        metrics = jxent.linear_evaluate(hidden, kernel, labels, bias, k=(1, 5), where=mask)
        logits = hidden @ kernel
        metrics += jxent.evaluate(logits, labels, k=(1, 5))
        return combine(metrics).loss, (jxent.top_k(logits, 3), jxent.sort(hidden))

    rows, mesh = P("data"), mesh_of(mode)
    specs = (rows, P(), P(), rows, rows)
    local = functools.partial(step, combine=lambda metrics: jax.lax.psum(metrics, "data"))
    sharded = jax.shard_map(
        local, mesh=mesh, in_specs=specs, out_specs=(P(), rows), check_vma=check_vma
    )
    expected = jax.jit(with_gradient(step, (0, 1)))(*LAYER)
    with jax.set_mesh(mesh):
        results, found = run(with_gradient(sharded, (0, 1)), LAYER, specs, mode)
    all_close(results, expected, 1e-4, 1e-5)
    assert {(each.kind, each.times) for each in found} == {("all-reduce", 1)}


def test_collectives_in_loops_count_once_per_iteration():
    def repeat(x):
        return jax.lax.scan(lambda x, _: (x - x.mean(0, keepdims=True) ** 2, None), x, length=7)[0]

    _, found = run(repeat, (jnp.ones((8, 5)),), ((BOTH,),), "auto")
    assert [(each.kind, each.size, each.times) for each in found] == [("all-reduce", 5, 7)]


@pytest.mark.large
def test_gradient_through_a_partly_manual_shard_map():
    def loss(logits, labels):
        each = jxent.softmax_cross_entropy_with_integer_labels(logits, labels)
        return each + jxent.top_k(logits, 2).values[..., 1]

    rows = P("data")
    with jax.set_mesh(mesh_of("explicit")):
        sharded = jax.shard_map(loss, in_specs=rows, out_specs=rows, axis_names={"data"})
        results, _ = run(with_gradient(sharded), (LOGITS, LABELS), (rows, rows), "explicit")
    all_close(results, jax.jit(with_gradient(loss))(LOGITS, LABELS))


@pytest.mark.large
@pytest.mark.parametrize("shape", [(1, 8), (8, 1)])
def test_mesh_axes_of_size_one(shape):
    mesh = jax.make_mesh(shape, BOTH, (AxisType.Explicit,) * 2)

    def placed(arrays, *specs):
        return jax.device_put(arrays, tuple(NamedSharding(mesh, P(*spec)) for spec in specs))

    rows = ("data",)
    layer = placed(LAYER, rows, (None, "model"), ("model",), rows, rows)
    all_close(jax.jit(FUSED["mean"])(*layer), single(FUSED["mean"], *LAYER), 1e-4, 1e-5)
    for spec in (("data", None, "model"), (None, None, "data")):
        all_close(jax.jit(top_5)(*placed((LOGITS,), spec)), single(top_5, LOGITS))


def classification(logits, labels, mask):
    few, dense = logits[..., :24], jax.nn.sigmoid(logits)
    return (
        jxent.evaluate_classes(logits, labels, where=mask).as_dict(),
        jxent.confusion_matrix(few, labels % 24, weights=0.3 * mask.astype(float)),
        jxent.evaluate_binary(logits, logits > 1, axis=-1, where=mask[..., None]).f1,
        jxent.top_k_accuracy(logits, dense / 4, (1, 3)),
        jxent.sigmoid_focal_loss(logits, dense, reduction="mean"),
        jxent.softmax_focal_loss(logits, labels, reduction="mean"),
    )


@pytest.mark.large
@modes
@plain_layouts
def test_classification_exchanges_only_sums_and_per_row_numbers(layout, mode):
    _, found = on_logits(classification, layout, mode)
    assert max(each.size for each in found) <= max(4 * V, 24 * B * S)
    if not LAYOUTS[layout][2]:
        assert {each.kind for each in found} == {"all-reduce"}
