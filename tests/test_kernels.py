"""The choice of an implementation, the GPU's elementwise kernels, and the package's layers."""

import ast
import functools
import re
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
import reference
from jax.extend.core import jaxprs_in_params

import jxent
from jxent._kernels.approximations import MIN_GPU_POLYNOMIAL_SIZE

PACKAGE = Path(jxent.__file__).parent
LAYERS = ["_kernels", "_ops", "_inputs"]
X = np.float32(np.random.default_rng(0).normal(size=(8, 1000)))


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
@pytest.mark.parametrize("size", [MIN_GPU_POLYNOMIAL_SIZE - 1, MIN_GPU_POLYNOMIAL_SIZE])
def test_the_sigmoid_loss_of_gpus(backend, size):
    x = np.linspace(-80, 80, size, dtype=np.float32)
    x[0], x[-1] = -np.inf, np.inf
    loss = functools.partial(jxent.sigmoid_binary_cross_entropy, labels=1)
    value, slope = jax.jvp(loss, (x,), (np.ones_like(x),))
    reference.close(value, np.logaddexp(0, -np.float64(x)), 2e-6, 0)
    reference.close(slope, -1 / (1 + np.exp(np.float64(x))), 2e-6, 0)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_the_binary_metrics_of_gpus(backend):
    predicted, labels = X > 0, X[::-1] > 0.5
    expected = 2 * (predicted & labels).sum(1) / (predicted.sum(1) + labels.sum(1))
    reference.close(jxent.evaluate_binary(X, labels, axis=0).f1, expected)


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
@pytest.mark.parametrize(
    ("loss", "labels", "definition"),
    [
        (jxent.softmax_cross_entropy_with_integer_labels, np.arange(8), "log_softmax"),
        (jxent.softmax_cross_entropy, X > 1, "log_softmax"),
        (jxent.sigmoid_binary_cross_entropy, X > 1, "log_sigmoid"),
    ],
    ids=["integer", "dense", "sigmoid"],
)
def test_a_tpu_or_force_reference_runs_the_reference(platform, loss, labels, definition, backend):
    step = jax.jit(
        jax.value_and_grad(functools.partial(loss, label_smoothing=0.1, reduction="mean"))
    )
    text = jax.export.export(step, platforms=[platform])(X, labels).mlir_module()
    assert (f"call @{definition}" in text) == (platform != "cpu" or backend == "reference")


@pytest.mark.cpu
def test_force_reference_retraces_a_jitted_function_and_ends_with_its_block():
    loss = jax.jit(functools.partial(jxent.softmax_cross_entropy, labels=X > 1))
    assert "log_softmax" not in loss.lower(X).as_text()
    with jxent.force_reference():
        assert "log_softmax" in loss.lower(X).as_text()
    assert "log_softmax" not in loss.lower(X).as_text()


def count_equations(jaxpr):
    inner = (x for equation in jaxpr.eqns for x in jaxprs_in_params(equation.params))
    return len(jaxpr.eqns) + sum(map(count_equations, inner))


def test_the_commonest_call_traces_at_most_twice_the_equations_of_optax():
    losses = (
        functools.partial(jxent.softmax_cross_entropy_with_integer_labels, reduction="mean"),
        lambda x, y: optax.softmax_cross_entropy_with_integer_labels(x, y).mean(),
    )
    traces = (jax.make_jaxpr(jax.value_and_grad(loss))(X, np.arange(8)) for loss in losses)
    ours, baseline = (count_equations(trace.jaxpr) for trace in traces)
    assert ours <= 2 * baseline


def list_imports(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{name.name}" for name in node.names)
        elif isinstance(node, ast.Import):
            yield from (name.name for name in node.names)


def get_layer_index(name):
    return LAYERS.index(name) if name in LAYERS else len(LAYERS)


def test_imports_point_downward_and_unstable_jax_stays_in_one_module():
    for path in PACKAGE.rglob("*.py"):
        module = path.relative_to(PACKAGE)
        for name in list_imports(path):
            if name.startswith("jxent."):
                layer = get_layer_index(name.split(".")[1])
                assert layer <= get_layer_index(module.parts[0]), (module, name)
        unstable = re.findall(
            r"jax\.(core|interpreters|extend|_src|config\.values)", path.read_text()
        )
        assert "_src" not in unstable, module
        assert not unstable or module == Path("_kernels/dispatch.py"), module
