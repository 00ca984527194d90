"""`exp` and `log_sigmoid` from polynomials, on the platforms where those are faster than XLA's."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jxent._kernels.arithmetic import evaluate_polynomial
from jxent._kernels.autodiff import override_jvp
from jxent._kernels.dispatch import LoweringContext

# The minimax fit of `exp` on ±log(2) / 2 that is exactly 1 at 0, highest power first.
_EXP_SERIES = (0.00829030611, 0.0418979754, 0.166676366, 0.499991492, 0.999999707, 1.0)
_EXP_RANGE = 88.0  # float32 holds exp(88), and 2^-127, which -88 gives, has the bits of 0.
_EXPONENT_IN_LOW_BITS = np.float32(2**23 + 127)
# A least-squares fit of `log1p(e) / e` at Chebyshev points of [0, 1], within 2e-7 of the value.
_LOG1P_SERIES = (
    *(-0.00857468, 0.04421419, -0.10785368, 0.17757024),
    *(-0.24499612, 0.33276177, -0.49997449, 0.99999981),
)
MIN_GPU_POLYNOMIAL_SIZE = 2**22
"""With fewer elements, XLA's GPU compiler writes out the polynomial's terms before summing them."""


def compute_exp(context: LoweringContext, x: jax.Array) -> jax.Array:
    """`exp(x)`, for an `x` of at most 88."""
    return (
        approximate_exp(x) if context.platform == "cpu" and x.dtype == jnp.float32 else lax.exp(x)
    )


@jax.custom_jvp
@jax.jit
def approximate_exp(x: jax.Array) -> jax.Array:
    """`exp(x)` within a relative 4e-7 from -87 to 88. It is 0 from -88 down."""
    # Unlike `clip`, each of these is one instruction.
    x = jnp.where(x < -_EXP_RANGE, -_EXP_RANGE, x)
    x = jnp.where(x > _EXP_RANGE, _EXP_RANGE, x)
    power = lax.round(x * (1 / math.log(2)), lax.RoundingMethod.TO_NEAREST_EVEN)
    bits = lax.bitcast_convert_type(power + _EXPONENT_IN_LOW_BITS, jnp.int32) << 23
    series = evaluate_polynomial(_EXP_SERIES, x - power * math.log(2))
    return series * lax.bitcast_convert_type(bits, jnp.float32)


approximate_exp.defjvps(lambda tangent, value, _: tangent * value)


def compute_log_sigmoid(context: LoweringContext, x: jax.Array) -> jax.Array:
    """`log_sigmoid(x)`, for an `x` of at least 0."""
    is_large = context.exceeds_size(x.size, MIN_GPU_POLYNOMIAL_SIZE - 1)
    is_tuned = context.platform == "cpu" or (context.platform == "cuda" and is_large)
    if not is_tuned or x.dtype != jnp.float32:
        return jax.nn.log_sigmoid(x)
    exp = compute_exp(context, -x)
    return -override_jvp(exp * evaluate_polynomial(_LOG1P_SERIES, exp), jnp.log1p(exp))
