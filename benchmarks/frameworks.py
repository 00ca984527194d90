"""The headline jobs beside PyTorch and TensorFlow on the CPU. Needs the `peers` extra."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import tensorflow as tf
import torch

import jxent
from benchmarks import peers, targets
from benchmarks.harness import Case, Function


def cases(rng: np.random.Generator) -> Iterator[Case]:
    args = peers.logits_and_labels(rng, (1024, 32000), jnp.float32)
    x, y = torch.tensor(np.asarray(args[0])), torch.tensor(np.asarray(args[1])).long()
    logits, labels = (tf.constant(np.asarray(each)) for each in args)

    def torch_step() -> Any:
        leaf = x.detach().requires_grad_()
        loss = torch.nn.functional.cross_entropy(leaf, y)
        return loss.detach(), torch.autograd.grad(loss, leaf)[0]

    def tf_step(logits: Any, labels: Any) -> Any:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return loss, tf.gradients(loss, logits)[0]

    jobs: dict[str, tuple[Function, Function, Function]] = {
        "softmax, gradient": (
            peers.with_gradient(partial(targets.integer, reduction="mean")),
            torch_step,
            tf_step,
        ),
        "top-5 accuracy": (
            partial(jxent.top_k_accuracy, k=5),
            lambda: (x.topk(5).indices == y[:, None]).any(1).float().mean(),
            lambda x, y: tf.reduce_mean(tf.cast(tf.math.in_top_k(y, x, 5), tf.float32)),
        ),
        "top_k, k = 5": (
            lambda x, _: jxent.top_k(x, 5).values,
            lambda: x.topk(5).values,
            lambda x, _: tf.math.top_k(x, 5).values,
        ),
    }
    for job, (ours, in_torch, in_tf) in jobs.items():
        # As arguments, so that TensorFlow cannot fold the whole job into a constant.
        graph = partial(tf.function(in_tf), logits, labels)
        for name, fn in (("PyTorch", in_torch), ("TensorFlow", graph)):
            peer = {name: lambda *_, fn=fn: fn()}
            yield Case("frameworks", f"{job}, 1024 x 32000", args, ours, peer, host=frozenset(peer))
