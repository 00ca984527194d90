"""Programs in which XLA would write out a step that two kernels share."""

from functools import partial

import jax
import jax.numpy as jnp
import pytest

import jxent
from benchmarks import h100, peers, targets
from benchmarks.sweep import CARD, Draw, costs, steps


@pytest.fixture(autouse=True)
def _lenient_promotion():
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("options", [{}, {"label_smoothing": 0.1, "ignore_index": -100}], ids=str)
@pytest.mark.parametrize("interface", ["jit", "sharded"])
def test_a_whole_step(interface, options, dtype):
    job = steps.step("language model", interface, (CARD.devices, 1021, 512, 61970), dtype, options)
    ours, peer = costs(Draw("steps", interface, job))
    assert ours.moved <= 1.1 * peer.moved
    assert ours.temporary <= 1.02 * peer.temporary


def test_float32_logits_in_a_loop():
    def looped(loss):
        return lambda *batches: jax.lax.map(lambda batch: loss(*batch), batches)

    args = h100.array((4, 1024, 61970), "float32"), h100.array((4, 1024), "int32")
    ours, peer = (h100.estimate(looped(loss), *args) for loss in (targets.integer, peers.softmax))
    assert ours.moved <= 1.02 * peer.moved


@pytest.mark.parametrize(
    ("ours", "peer"),
    [
        (peers.with_gradient(jxent.sort), peers.with_gradient(jnp.sort)),
        (partial(jxent.top_k, k=1), partial(jax.lax.top_k, k=1)),
        (partial(jxent.sort, axis=1), partial(jnp.sort, axis=1)),
        (partial(jxent.argsort, axis=0), partial(jnp.argsort, axis=0)),
    ],
    ids=["the gradient of a sort", "the best one", "sort along an axis", "argsort along an axis"],
)
def test_selection(ours, peer):
    x = h100.array((4, 1213, 50414), "float32")
    assert h100.estimate(ours, x).moved <= 1.05 * h100.estimate(peer, x).moved


def test_the_gradient_of_top_k_writes_no_row_numbers():
    x = h100.array((100_000, 183), "float32")
    pair = (peers.with_gradient(partial(fn, k=183)) for fn in (jxent.top_k, jax.lax.top_k))
    ours, peer = (h100.estimate(fn, x).moved for fn in pair)
    assert ours <= 1.45 * peer  # The rest is the keys, which are written before they are sorted.


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_smoothing_with_a_soft_cap(dtype):
    x, y = h100.array((1024, 128256), dtype), h100.array((1024,), "int32")
    loss = partial(targets.integer, label_smoothing=0.1, soft_cap=30.0, reduction="mean")
    for fn in (loss, peers.with_gradient(loss)):
        assert h100.estimate(fn, x, y).temporary < x.size / 8


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_binary_metrics(dtype):
    x, y = h100.array((4096, 32000), "bfloat16"), h100.array((4096, 32000), dtype)
    assert h100.estimate(partial(jxent.evaluate_binary, axis=-1), x, y).temporary < x.size / 8


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_the_gradient_of_the_sigmoid_focal_loss(reduction):
    x = h100.array((8192, 32000), "bfloat16")
    step = peers.with_gradient(partial(jxent.sigmoid_focal_loss, reduction=reduction))
    assert h100.estimate(step, x, x).temporary < x.size / 8


def test_blocks_of_tokens_do_not_copy_the_hidden_states():
    hidden, kernel = h100.array((270226, 1744), "float32"), h100.array((1744, 1364), "float32")
    cost = h100.estimate(targets.linear_evaluate, hidden, kernel, h100.array((270226,), "int32"))
    # Beside one read of them, the logits are written once and read for the loss and the ranks.
    assert cost.moved <= 1.2 * 4 * (hidden.size + 3 * 270226 * 1364)
