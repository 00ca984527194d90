import jax
import jax.numpy as jnp
import numpy as np
import pytest
import reference
from reference import close

import jxent
from jxent._kernels.selection import cpu
from jxent._kernels.selection.cpu import (
    MAX_COUNTED_LENGTH,
    MAX_ROUND_COUNT,
    MAX_UNGROUPED_LENGTH,
    MAX_UNGROUPED_READS,
    MIN_ROW_COUNT,
)
from jxent._kernels.selection.reference import MIN_ENTRIES_PER_RESULT

pytestmark = pytest.mark.usefixtures("backend")


def large(*values):
    return pytest.param(*values, marks=pytest.mark.large)


DTYPES = [np.float32, jnp.bfloat16, np.float16, np.uint32, np.int8, bool]
DTYPES += map(large, (np.int32, np.int16, np.uint16, np.uint8, jnp.float8_e4m3fn))


def awkward(rng, length, dtype):
    """One row of each kind that can trip a selection."""
    if jnp.issubdtype(dtype, jnp.floating):
        info = jnp.finfo(dtype)
        pool = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, info.max, info.min, 1], dtype)
        noise, low = rng.normal(size=length).astype(dtype), pool[3]
    else:
        limits = (0, 1) if dtype is bool else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        pool = np.array([*limits, 0, 1], dtype)
        noise, low = rng.integers(*limits, length, dtype, endpoint=True), pool[0]
    rising = noise[reference.argsort(noise)]
    rows = [noise, rising, rising[::-1], np.roll(rising, length // 3), np.full(length, low)]
    rows += [rng.choice(pool, length), rng.choice(noise[:3], length)]
    rows += [np.where(rng.random(length) < 3 / length, noise, low), np.full(length, noise[0])]
    return np.stack(rows)


def same_values(actual, expected):
    assert actual.dtype == expected.dtype
    if expected.dtype.kind not in "biu":
        actual, expected = reference.f64(actual), reference.f64(expected)
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()
    np.testing.assert_array_equal(actual, expected)


def check_sort(x, descending, axis=-1):
    expected = reference.argsort(x, axis, descending)
    same_values(jxent.argsort(x, axis, descending=descending), expected.astype(np.int32))
    same_values(jxent.sort(x, axis, descending=descending), np.take_along_axis(x, expected, axis))


def check_top_k(x, k, largest, axis=-1):
    expected = reference.argsort(x, axis, largest).take(range(k), axis)
    values, indices = jxent.top_k(x, k, axis=axis, mode="largest" if largest else "smallest")
    same_values(indices, expected.astype(np.int32))
    same_values(values, np.take_along_axis(x, expected, axis))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("descending", [False, True])
def test_every_dtype_in_every_algorithm(dtype, descending):
    rng = np.random.default_rng(0)
    for length in (MAX_COUNTED_LENGTH, MAX_COUNTED_LENGTH + 1):
        check_sort(awkward(rng, length, dtype), descending)
    for length in (3 * MIN_ENTRIES_PER_RESULT - 1, 2003):
        check_top_k(awkward(rng, length, dtype), 3, descending)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("length", [2**16, 2**16 + 1])
@pytest.mark.parametrize("dtype", [np.int16, jnp.bfloat16])
def test_16_bit_rows_with_as_many_indices_as_fit_beside_the_keys(dtype, length):
    check_sort(awkward(np.random.default_rng(2), length, dtype)[4:7], True)


@pytest.mark.parametrize("dtype", [np.float64, large(np.int64), np.uint64])
def test_64_bit_dtypes(dtype):
    with jax.enable_x64():
        for descending, length in ((False, 20), (True, 300)):
            x = awkward(np.random.default_rng(1), length, dtype)
            check_sort(x, descending)
            check_top_k(x, 4, descending)
        check_top_k(awkward(np.random.default_rng(1), 5000, np.float32), 4, True)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("length", "ks"),
    [
        (1, [0, 1]),
        large(8, [1, 2, 3, 8]),
        (MAX_COUNTED_LENGTH, [MAX_COUNTED_LENGTH // 3, MAX_COUNTED_LENGTH // 3 + 1]),
        large(MAX_COUNTED_LENGTH + 1, [1, 2, MAX_COUNTED_LENGTH + 1]),
        (MAX_UNGROUPED_LENGTH, [5]),
        (MAX_UNGROUPED_LENGTH + 1, [1, 5]),
        large(MAX_UNGROUPED_READS, [1, 2]),
        large(MAX_UNGROUPED_READS + 1, [1]),
        (MIN_ENTRIES_PER_RESULT * 40 + 1, [40, 41]),
        large(MIN_ENTRIES_PER_RESULT * 40, [39, 40]),
        (1009, [MAX_ROUND_COUNT, MAX_ROUND_COUNT + 1]),
        large(1009, [1, 8, 9, 252, 253]),
        large(3200, [MAX_ROUND_COUNT + 1, MAX_ROUND_COUNT + 2]),
        (33 * 1024 + 1, [2, 100]),
        large(33 * 1024 + 1, [1, 16, 17]),
        large(131071, [5, 500]),
    ],
)
def test_top_k_on_both_sides_of_every_threshold(length, ks):
    x = awkward(np.random.default_rng(length), length, np.float32)
    assert len(x) >= MIN_ROW_COUNT
    for k in ks:
        check_top_k(x, k, True)
    check_top_k(x[3], ks[-1], False)


@pytest.mark.parametrize("dtype", [np.float32, large(jnp.bfloat16), np.int32])
def test_rows_that_may_be_spread_over_devices(dtype):
    x, top_indices = awkward(np.random.default_rng(2), 1000, dtype), cpu.select_top_indices
    for k, largest in ((5, True), (300, False)):
        actual = jax.jit(top_indices, static_argnums=(1, 2, 3))(x, k, largest, True)
        np.testing.assert_array_equal(actual, reference.argsort(x, -1, largest)[:, :k])


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])
def test_the_three_functions_agree_on_subnormals(dtype):
    """They may tie with 0, but then they must in all three."""
    x = np.random.default_rng(6).integers(-40, 40, (3, 400)) * 1.0
    x = (x * float(jnp.finfo(dtype).smallest_subnormal)).astype(dtype)
    for descending, mode in ((False, "smallest"), (True, "largest")):
        indices = np.asarray(jxent.argsort(x, descending=descending))
        np.testing.assert_array_equal(jxent.top_k(x, 7, mode=mode).indices, indices[:, :7])
        same_values(jxent.sort(x, descending=descending), np.take_along_axis(x, indices, -1))


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, large(np.float16)])
@pytest.mark.parametrize("largest", [False, True])
def test_xla_is_given_no_nan_to_select_from(monkeypatch, largest, dtype):
    given, top_k = [], jax.lax.top_k
    monkeypatch.setattr(jax.lax, "top_k", lambda x, k: given.append(x) or top_k(x, k))
    with jax.disable_jit():
        check_top_k(awkward(np.random.default_rng(5), 1024, dtype), 5, largest)
    seen = [x for x in given if not isinstance(x, jax.core.Tracer)]
    assert seen and not any(jnp.isnan(x).any() for x in seen)


@pytest.mark.large
def test_under_the_debugging_modes():
    x = jnp.asarray(np.float32([[0.0, -0.0, np.inf, -np.inf, *range(-98, 98)]]))

    def results(x):
        best = jxent.top_k(x, 3), jxent.top_k(x, 3, mode="smallest")
        ordered = jxent.sort(x), jxent.sort(x, descending=True), jxent.argsort(x, descending=True)
        gradient = jax.grad(lambda x: jxent.sort(x)[0, 1] + jxent.top_k(x, 3).values[0, 1])(x)
        return best, ordered, gradient, jxent.gather(x, jnp.array([1]), 1)

    with jax.checking_leaks():
        expected = jax.jit(results)(x)
    with jax.debug_nans(True), jax.disable_jit():
        jax.tree.map(same_values, results(x), expected)


@pytest.mark.parametrize("axis", [0, 1, large(-1)])
def test_axes_and_empty_arrays(axis):
    x = np.random.default_rng(3).integers(0, 9, (5, 40, 3)).astype(np.float32)
    for array in (x, x[:, :0], x[:, :0].astype(np.int32)):
        check_sort(array, True, axis)
        check_top_k(array, min(2, array.shape[axis]), True, axis)


def test_known_values():
    assert jxent.argsort(np.array([1, np.nan, -1], jnp.float8_e4m3fnuz)).tolist() == [2, 0, 1]
    assert jxent.sort(np.array([1, np.nan, -1], jnp.float8_e4m3fnuz))[0].item() == -1
    assert jxent.top_k([1, -np.nan, 3], 1).indices.tolist() == [1]
    assert jxent.argsort([0.0, -0.0, 0.0], descending=True).tolist() == [0, 1, 2]


def test_vmap_and_derivatives():
    rng = np.random.default_rng(4)
    x = np.float32(rng.normal(size=(5000, 6)))
    actual = jax.vmap(lambda column: jxent.top_k(column, 3).indices, 1)(x)
    np.testing.assert_array_equal(actual, reference.argsort(x.T, -1, True)[:, :3])
    small = {"x": rng.permutation(80).reshape(2, 40) / 10}
    reference.check_derivatives(
        lambda a: jxent.sort(a["x"]) ** 2 + jxent.top_k(a["x"], 3).values[:, 2:],
        lambda a: np.sort(a["x"]) ** 2 + np.sort(a["x"])[:, -3:-2],
        small,
        rng,
    )


@pytest.mark.parametrize("descending", [False, True])
def test_the_derivative_of_sort_follows_argsort_through_ties_and_loops(descending):
    x, weights = np.float32([[2, 0.0, 2, -0.0, 1]]), np.float32([1, 2, 3, 4, 5])
    expected = np.zeros_like(x)
    expected[0, reference.argsort(x[0], -1, descending)] = 2 * weights

    def total(x):
        rows = jax.lax.map(lambda row: jxent.sort(row, descending=descending), x)
        return (rows[0] ** 2 * weights).sum()

    close(jax.grad(total)(x), expected * x)
    close(jax.grad(lambda x: jax.grad(total)(x).sum())(x), expected)


@pytest.mark.parametrize("length", [8, large(200)])
@pytest.mark.cpu
def test_sorts_along_an_explicitly_sharded_axis_give_whole_rows(length):
    x = np.float32(np.random.default_rng(7).integers(0, 50, (8, length)))
    mesh = jax.make_mesh((2, 4), ("data", "model"), (jax.sharding.AxisType.Explicit,) * 2)

    def results(x):
        ordered, pull = jax.vjp(jxent.sort, x)
        return ordered, jxent.argsort(x, descending=True), pull(ordered + 1)[0]

    with jax.set_mesh(mesh):
        actual = jax.jit(results)(jax.device_put(x, jax.P("data", "model")))
    jax.tree.map(same_values, jax.device_get(actual), jax.jit(results)(x))
    specs = [each.sharding.spec for each in actual]
    assert specs == [jax.P("data", None), jax.P("data", None), jax.P("data", "model")]


def test_temporary_memory_is_linear():
    def needs(fn, length):
        return reference.temporary_bytes(fn, jax.ShapeDtypeStruct((4, length), np.float32))

    for fn in (jxent.sort, lambda x: jxent.top_k(x, 10)):
        assert needs(fn, 10**7) <= 11 * needs(fn, 10**6)


@pytest.mark.parametrize(
    ("indices", "axis", "batch_dims", "expected"),
    [
        (1, None, 0, lambda x, i: x[i]),
        ([[3, 0]], -1, 0, lambda x, i: x[..., i]),
        ([[2, 0], [1, 1]], None, 1, lambda x, i: np.stack([x[b][i[b]] for b in range(2)])),
        ([[3, 0], [1, 1]], 2, -1, lambda x, i: np.stack([x[b][:, i[b]] for b in range(2)])),
        ([], 1, 0, lambda x, _: x[:, :0]),
    ],
)
def test_gather(indices, axis, batch_dims, expected):
    x = np.arange(24, dtype=np.int32).reshape(2, 3, 4)
    same_values(jxent.gather(x, indices, axis, batch_dims), expected(x, np.array(indices)))


def test_gather_never_wraps():
    x = jnp.arange(300.0)
    close(jxent.gather(x, jnp.array([-1, 300, 299])), [np.nan, np.nan, 299])
    close(jxent.gather(x, jnp.int8([-1, 127])), [np.nan, 127])
    close(jxent.gather(x[:0], jnp.array([0])), [np.nan])
    close(jxent.gather(x, jnp.uint32([2**32 - 1])), [np.nan])
    assert jxent.gather([1, 2], jnp.array(-1)) == np.iinfo(np.int32).min
    close(jax.grad(lambda x: jxent.gather(x, [1, 1, 2]).sum())(x[:3]), [0, 2, 1])
