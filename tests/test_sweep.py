"""Every function and whole step, with random shapes and options, agrees with its peer."""

import jax
import pytest

from benchmarks import harness, sweep
from benchmarks.sweep.draw import Scale

DRAWS = list(sweep.draws(seed=0, count=6, scale=Scale(logits=2**19, devices=8), only=""))


@pytest.mark.cpu
@pytest.mark.sampled(23)
@pytest.mark.parametrize("draw", DRAWS, ids=lambda draw: draw.job.name)
def test_jxent_agrees_with_its_peer(draw):
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        case = sweep.case(draw)
        pair = (harness.prepare(fn, case.args, case.compiled) for fn in (case.ours, draw.job.peer))
        harness.check(case.name, *(jax.block_until_ready(fn(*case.args)) for fn, _ in pair))


def test_a_seed_draws_the_same_jobs_for_a_card():
    def kinds(scale):
        parts = (draw.job.name.split(", ") for draw in sweep.draws(0, 6, scale, ""))
        return [(name, interface, dtype) for name, interface, _, dtype, *_ in parts]

    assert kinds(sweep.CARD) == kinds(Scale())
