"""On the CPU, the fused layer never needs more temporary memory than its plain twin."""

import jax
import numpy as np
import pytest
import twins
from reference import temporary_bytes
from twins import Step

import jxent

BF16, F32 = ("bfloat16",) * 2, ("float32",) * 2


def needs(step):
    arguments = step.arguments(jax.ShapeDtypeStruct)
    return [temporary_bytes(step.function(fused), *arguments) for fused in (True, False)]


@pytest.mark.sampled(11)
@pytest.mark.parametrize("step", list(twins.steps(42, seed=0)), ids=str)
def test_never_more_than_the_plain_twin(step):
    fused, plain = needs(step)
    assert fused <= plain + step.allowance()


@pytest.mark.parametrize("job", ["mean", "loss alone"])
def test_the_classes_are_cut_if_the_tokens_make_one_block(job):
    fused, plain = needs(Step(job, "jit", 128, 64, 262144, BF16, False, False, 1))
    assert fused < plain / 3


def test_the_gradient_of_a_few_tokens_of_a_narrow_model_is_cut():
    fused, plain = needs(Step("mean", "jit", 71, 20, 120049, F32, True, True, 1))
    assert fused < plain


def test_a_loop_keeps_no_kernel_for_each_step():
    fused, plain = needs(Step("mean", "scan", 32, 512, 32000, F32, False, False, copies=128))
    assert fused < plain / 3


@pytest.mark.parametrize("tied", [False, True])
def test_a_real_model_in_bfloat16_keeps_nothing_of_the_kernels_size(tied):
    assert needs(Step("mean", "jit", 2048, 4096, 128256, BF16, False, tied, 1))[0] < 2**27


def test_a_few_tokens_need_no_copy_of_an_embedding_that_the_caller_transposes():
    sizes, dtypes = ((256, 768), (50257, 768), (256,)), (np.float32, np.float32, np.int32)
    step = jax.grad(lambda h, e, y: jxent.linear_softmax_cross_entropy(h, e.T, y).mean())
    needed = temporary_bytes(step, *map(jax.ShapeDtypeStruct, sizes, dtypes, strict=True))
    assert needed < 1.05 * 256 * 50257 * 4
