"""The focal losses' factor `miss ** gamma`, where `miss` is the probability of a wrong answer.

It is `exp(gamma * log(miss))`. The power has an infinite derivative at 0 if `gamma` is below 1.
"""

import jax
import jax.numpy as jnp

from jxent._kernels.approximations import compute_exp
from jxent._kernels.arithmetic import UNDERFLOW_NATS, apply_mask
from jxent._kernels.dispatch import LoweringContext


def clip_nats(nats: jax.Array) -> jax.Array:
    """Beyond the limit, the factor's derivative of 0 would multiply a loss that overflows."""
    return jnp.where(nats > UNDERFLOW_NATS, UNDERFLOW_NATS, nats)


def compute_softmax_factor(cross_entropy: jax.Array, gamma: jax.Array) -> jax.Array:
    """The factor, for `miss = 1 - exp(-cross_entropy)`."""
    return jnp.exp(gamma * _compute_log(-jnp.expm1(-clip_nats(cross_entropy)), -UNDERFLOW_NATS))


def compute_sigmoid_factor(
    context: LoweringContext,
    magnitude: jax.Array,
    log_sigmoid: jax.Array,
    opposed: jax.Array,
    gamma: jax.Array,
) -> jax.Array:
    """The factor, for `miss = opposed * sigmoid(magnitude) + (1 - opposed) * sigmoid(-magnitude)`.

    `opposed` is the label's mass on the side that the logit does not favour.
    """
    odds = opposed + (1 - opposed) * compute_exp(context, -magnitude)
    return compute_exp(context, gamma * (log_sigmoid + _compute_log(odds, -magnitude)))


def _compute_log(x: jax.Array, fallback: jax.Array | float) -> jax.Array:
    """`log(x)` wherever its first two derivatives are finite, and else `fallback`."""
    is_large = x > 8 * float(jnp.finfo(x.dtype).tiny) ** 0.5
    return jnp.where(is_large, jnp.log(apply_mask(is_large, x, 1)), fallback)
