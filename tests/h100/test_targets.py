"""The targets of `python -m benchmarks h100`, on a part of its grid. They need no card."""

import itertools

import pytest

import jxent
from benchmarks import h100, h100_suite
from benchmarks.h100_suite import DTYPES, JOBS, LAYOUTS, SHAPES, VOCABULARY, Case

SELECTIONS = ("sort", "argsort", "gather", "top_k,")
# On short rows, losses and ranks run the reference, and have no target.
GRID = {
    case
    for case in h100_suite.cases()
    if case.shape[1] >= VOCABULARY or case.job.startswith(SELECTIONS)
}

# The bytes moved where a loss or a rank misses its target, at worst, as a multiple of the peer's.
ON_A_VOCABULARY = {
    "softmax, gradient": 0.52,  # Half, and the partial sums of each row.
    # With a sharded vocabulary, XLA does not sum the loss in the kernel that writes its gradient.
    "dense softmax, gradient": 1.17,
    "dense softmax, weights": 1.51,
    "dense softmax, weights, gradient": 1.34,
    "sigmoid, ignore_index, gradient": 1.26,  # Nor in float32, where it sums it with the count.
}


def covering():
    """Each job in each layout, while shapes and dtypes take turns."""
    for turn, (name, job) in enumerate(JOBS.items()):
        for place, layout in enumerate(LAYOUTS):
            dtype = DTYPES[0 if job.halved else (turn // 4 + place) % 2]
            shapes = itertools.islice(itertools.cycle(SHAPES), turn + place, None)
            cases = (Case(name, shape, dtype, layout) for shape in shapes)
            yield next(case for case in cases if case in GRID)


def reached(case):
    """The target, or where that is missed, the figure that has been reached."""
    limits, k = h100_suite.target(case), JOBS[case.job].k
    short, auto = case.shape[1] < VOCABULARY, case.layout.startswith("Auto")
    if case.job == "sort, descending" and short:
        # Keys are written first. The peer reverses its result, and with it the order of ties.
        return limits._replace(moved=1.45, temporary=1.7)
    if case.job == "argsort, descending":
        # XLA gives integer keys to its radix sort, which needs a copy, at sizes where it does not
        # give it the peer's floats.
        return limits._replace(temporary=1.7)
    if k is None:
        return limits._replace(moved=max(limits.moved, ON_A_VOCABULARY.get(case.job, 0)))
    # An Auto mesh hides the sharding, so each eighth of a row selects `k` candidates of its own.
    if short and k > 16:  # Few entries drop out, and their keys are written before they are sorted.
        moved = {50: 2.85, 100: 3.75}[k] if case.layout == "Auto batch" else {50: 1.4, 100: 1.75}[k]
        return limits._replace(moved=moved, temporary=3.5 if auto else 1.7, exchanged=1.75)
    if short:
        return limits._replace(moved=1.35, exchanged=1.4) if auto and k == 16 else limits
    if k <= 16:  # The groups' maxima are temporaries, and the peer's one kernel has none.
        moved = {5: 1.23, 16: 1.4}.get(k, limits.moved) if auto else limits.moved
        return limits._replace(moved=moved, spare=0.11 if auto else 0.07)
    return limits._replace(moved=0.36 if auto else 0.34) if k == 100 else limits


@pytest.mark.parametrize("case", list(covering()), ids=str)
def test_targets(case):
    ours, peer = h100_suite.costs(case)
    missed = h100_suite.misses(case, ours, peer, reached(case))
    assert not missed, f"{missed}\njxent: {ours}\npeer: {peer}"


@pytest.mark.large
@pytest.mark.parametrize("case", sorted(GRID - set(covering())), ids=str)
def test_targets_on_the_rest_of_the_grid(case):
    test_targets(case)


@pytest.mark.parametrize(
    ("classes", "k", "moved"), [(1024, 16, 2.9), (4096, 5, 1.45), (16384, 16, 1.25)]
)
def test_top_k_between_the_sizes_of_the_grid(classes, k, moved):
    """From 1024 classes on the peer is one read, beside which the groups of a short row show."""
    case = Case(f"top_k, k = {k}", (1024, classes), "bfloat16", "one card")
    ours, peer = h100_suite.costs(case)
    assert ours.moved <= moved * peer.moved


@pytest.mark.parametrize("dtype", ["float16", "float8_e4m3fn", "int32", "uint8", "bool"])
def test_selection_compiles_for_other_dtypes(dtype):
    def select(x):
        best = jxent.top_k(x, 5), jxent.top_k(x, 50, mode="smallest")
        return best, jxent.sort(x), jxent.sort(x, descending=True), jxent.argsort(x)

    assert h100.estimate(select, h100.array((64, 32000), dtype)).longest_sort == 32000


def test_the_estimate_of_programs_whose_cost_is_known():
    x, size = h100.array((1024, 4096), "float32"), 1024 * 4096 * 4
    negated = h100.estimate(lambda x: -x, x)
    assert (negated.moved, negated.kernels, negated.temporary) == (2 * size, 1, 0)
    assert h100.estimate(lambda x: -x[:, :1024], x).moved == size // 2
    assert h100.estimate(lambda x: x.sort(), x).longest_sort == 4096
    rows = h100.array((1024, 4096), "float32", "x", on=h100.mesh((8,)))
    assert h100.estimate(lambda x: x.sum(0), rows).exchanged == 4096 * 4
