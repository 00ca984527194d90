"""The bytes that the jobs of `python -m benchmarks classification` move, beside their peers."""

from functools import partial

import jax
import numpy as np
import pytest

from benchmarks import classification, h100

CASES = [(name, (4096, 32000), -1) for name in classification.JOBS] + [
    (name, *size)
    for name in ("evaluate_classes", "confusion_matrix")
    for size in classification.SIZES
]
# Checking dense labels takes a read of them, which the peers do without.
REACHED = {"top-5 accuracy, dense": 2.2}


@pytest.mark.parametrize(("name", "shape", "axis"), CASES, ids=str)
def test_targets(name, shape, axis):
    logits, examples = h100.array(shape, "bfloat16"), tuple(np.delete(shape, axis))
    labels = logits if name in classification.DENSE else h100.array(examples, "int32")
    pair = (fn if axis == -1 else partial(fn, axis=axis) for fn in classification.JOBS[name])
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        ours, peer = (h100.estimate(fn, logits, labels).moved for fn in pair)
    # With few classes, the check of the labels and the test for NaN show beside the logits.
    few = name == "confusion_matrix" and shape[axis] == 21
    assert ours <= REACHED.get(name, 1.15 if few else 1.02) * peer
