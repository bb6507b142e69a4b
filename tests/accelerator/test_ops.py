"""Each accelerator path against the plain operation, in value and in gradient."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcovid import ops
from jaxcovid.models import Target
from tests.helpers import assert_same, random, relative_error

FLOAT32, BFLOAT16 = (ops.Policy(rounds, target=Target("gpu")) for rounds in (False, True))


@pytest.mark.parametrize("ties", [False, True])
@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(2, 2, 0), (3, 2, 1), (3, 2, 0), (3, 1, 1)]
)
def test_max_pool(size, stride, padding, ties):
    x = random(2, 9, 12, 4)
    pool = functools.partial(ops.max_pool, size=size, stride=stride, padding=padding)
    assert_same(pool, (x.round() if ties else x,), FLOAT32, 1e-6)


@pytest.mark.parametrize("cells", [4, 17])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_grid_pooling_rounds_nothing(dtype, cells):
    def by_definition(x):
        fine = x.astype(jnp.float32).repeat(cells, 1).repeat(cells, 2)
        return fine.reshape(2, cells, 21, cells, 19, 3).mean((2, 4))

    x, dy = jnp.asarray(random(2, 21, 19, 3), dtype), random(2, cells, cells, 3)
    y, pullback = jax.vjp(lambda x: ops.pool_to_grid(x, cells, FLOAT32), x)
    expected, expected_pullback = jax.vjp(by_definition, x)
    assert relative_error(y, expected) < 1e-5
    assert relative_error(*pullback(dy), *expected_pullback(dy)) < 1e-5 + jnp.finfo(dtype).eps


def test_the_gradient_of_a_bias_is_summed_in_float32():
    x, bias = jnp.asarray(random(50, 9, 9, 2), jnp.bfloat16), random(2)
    y, pullback = jax.vjp(lambda *both: ops.add_to_each(*both, BFLOAT16), x, bias)
    assert (y.dtype, relative_error(y, np.float32(x) + bias) < 2**-7) == (jnp.bfloat16, True)
    dx, dbias = pullback(x)
    np.testing.assert_array_equal(dx, x)
    assert relative_error(dbias, np.float64(x).sum((0, 1, 2))) < 1e-5


def test_relu():
    x = np.float32([-2, -0.0, 0, 1e-30, 3, np.inf, -np.inf])
    ours, plain = (jax.vmap(jax.value_and_grad(relu))(x) for relu in (ops.relu, jax.nn.relu))
    np.testing.assert_array_equal(ours, plain)
    assert np.isnan(ops.relu(np.float32("nan")))


@pytest.mark.parametrize("policy", [FLOAT32, ops.Policy(target=Target("cpu"))])
@pytest.mark.parametrize(("below", "expected"), [(0, 1), (4, 5), (100, 27)])
def test_a_loop_stops_at_its_condition_or_its_limit(policy, below, expected):
    def advance(number, total, twice):
        return twice + number  # 1, 2, 5, 12, 27, 58

    assert ops.repeat_while(lambda n: n < below, advance, lambda n: 2 * n, 1, 4, policy) == expected


def test_moments_in_one_pass_equal_those_in_two_far_from_zero():
    x, mask = random(10, 3, 3, 2) + 1000, np.float32([1] * 9 + [0])
    running, weights = (np.float32([998, 1001]), np.ones(2, np.float32)), random(2, 2)

    def one_pass(x):
        return jnp.stack(ops.BatchContext(mask).moments(x, running, near=running[0]))

    def two_passes(x):
        return jnp.stack([x[:9].mean((0, 1, 2)), x[:9].var((0, 1, 2))])

    (ours, pullback), (plain, plain_pullback) = (jax.vjp(f, x) for f in (one_pass, two_passes))
    np.testing.assert_allclose(ours, plain, rtol=1e-5)
    assert relative_error(*pullback(weights), *plain_pullback(weights)) < 1e-3
