"""Runs the tests and the docstring examples under the strictest settings that users have."""

import collections
import contextlib
import gc
import zlib

import jax
import jax.numpy as jnp
import pytest

import jxent
from jxent._kernels.dispatch import platform_override

jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
gc.set_threshold(200_000, 50, 100)  # Tracing makes so many objects that this saves a tenth.


def pytest_addoption(parser):
    parser.addoption("--half", type=int, choices=(0, 1), help="run one of two halves of the tests")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(n)`, marks all cases but every n-th as `large`."""
    turns = collections.Counter()
    for item in items:
        if mark := item.get_closest_marker("sampled"):
            if turns[item.function] % mark.args[0]:
                item.add_marker("large")
            turns[item.function] += 1
    if (half := config.getoption("half")) is not None:
        items[:] = [item for item in items if zlib.crc32(item.nodeid.encode()) % 2 == half]


def pytest_runtest_setup(item):
    if item.get_closest_marker("cpu") and jax.default_backend() != "cpu":
        pytest.skip("needs the CPU")


@pytest.fixture(scope="module", params=["tuned", "reference"])
def backend(request):
    """Runs a test with the platform's implementations, and again with the references.

    Given `"gpu"` by an indirect parameter, any platform runs the GPU's implementations.
    """
    return request.param


@pytest.fixture(autouse=True)
def _select_backend(request):
    name = request.getfixturevalue("backend") if "backend" in request.fixturenames else "tuned"
    contexts = {
        "tuned": contextlib.nullcontext,
        "reference": jxent.force_reference,
        "gpu": lambda: platform_override("cuda"),
    }
    with contexts[name]():
        yield


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jxent=jxent)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_programs():
    # Each holds memory mappings, of which a process may have only so many.
    yield
    jax.clear_caches()
