"""SiLU on a CPU as one rational function, which takes half the time of XLA's exponential."""

import functools

import jax
import jax.numpy as jnp

# tanh(x / 2) = x P(x^2) / Q(x^2): a minimax fit, within 6e-9 up to LIMIT. Highest powers first.
P = (2.94172896e-11, 1.70102625e-07, 1.11379673e-04, 1.6797732e-02, 0.499999985)
Q = (3.30218697e-09, 5.3112009e-06, 1.63349942e-03, 0.116928766, 1.0)
# Past this, the sigmoid is 0 or 1 to within float32's rounding.
LIMIT = 16.0


@jax.custom_jvp
def rational_silu(x: jax.Array) -> jax.Array:
    x = jnp.maximum(x, -LIMIT)
    above, below = _sigmoid_ratio(jnp.minimum(x, LIMIT))
    # Dividing last keeps it all in one loop: XLA ends a fusion at a quotient that is used again.
    return x * above / below


@rational_silu.defjvp
def _tangent(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    x = jnp.clip(primals[0], -LIMIT, LIMIT)
    above, below = _sigmoid_ratio(x)
    slope = above * (below + x * (below - above)) / (below * below)
    return rational_silu(*primals), tangents[0] * slope


def _sigmoid_ratio(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    square = x * x
    p, q = (
        functools.reduce(lambda y, c: y * square + c, terms[2:], terms[0] * square + terms[1])
        for terms in (P, Q)
    )
    return x * p + q, 2 * q
