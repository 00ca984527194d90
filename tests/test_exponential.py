import jax
import numpy as np
import pytest
from reference import close

from jxent._kernels.approximations import approximate_exp as exp

pytestmark = pytest.mark.cpu


def test_is_near_the_true_value_over_its_whole_range():
    x = np.float32(np.random.default_rng(0).uniform(-1, 1, (3, 10**5)) * [[87], [5], [1e-3]])
    close(jax.jit(exp)(x), np.exp(np.float64(x)), 4e-7, 0)


def test_special_values():
    x = np.float32([0, -0.0, -88, -1e30, -np.inf, np.nan, 89, np.inf])
    actual = jax.jit(exp)(x)
    np.testing.assert_array_equal(actual[:6], [1, 1, 0, 0, 0, np.nan])
    assert (actual[6:] > np.exp(87.9)).all()
