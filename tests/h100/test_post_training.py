"""The targets of `python -m benchmarks h100-post-training`."""

import pytest

from benchmarks import h100_suite, post_training
from benchmarks.h100_fused import SIZES

TOKENS, _, CLASSES = SIZES[0]
# With FSDP, a KL divergence takes 6 matmuls for the peer's 4.
REACHED = {"linear divergence, forward": 1.63, "linear divergence, reverse": 1.61}


@pytest.mark.parametrize("layout", ["one card", "FSDP"])
@pytest.mark.parametrize("name", post_training.JOBS)
def test_targets(name, layout):
    job, (ours, peer) = post_training.JOBS[name], post_training.costs(name, layout)
    if job.fused:
        assert ours.seconds <= REACHED.get(name, job.cost) * peer.seconds
        has_saved_gradient = "divergence" in name and layout == "one card"
        if has_saved_gradient:
            assert ours.flop_count <= 1.01 * peer.flop_count
            if "jensen_shannon" not in name and 7.5 <= peer.temporary / ours.temporary < 8:
                pytest.xfail("Two models' chunks of 256 tokens take more than an eighth.")
        saving = 7 if "128" in name else 8 if has_saved_gradient else 10
        assert ours.temporary <= peer.temporary / saving
    else:
        assert ours.moved - h100_suite.PER_ROW * TOKENS <= job.cost * peer.moved
        assert ours.temporary <= (peer.temporary if "128" in name else TOKENS * CLASSES / 2)
