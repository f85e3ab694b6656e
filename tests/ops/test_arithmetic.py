"""These rest on what XLA's optimizer does, so that a new JAX can break them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxq.ops.arithmetic import divide, exp2, multiply
from tests.support import assert_exact_everywhere, assert_same

X, Y, Z = np.random.default_rng(0).uniform(0.1, 9, (3, 32, 64)).astype(np.float32)


@pytest.mark.parametrize("divisor", [np.float32(0.7), Y[:1], Y[:, :1], Y, X])
def test_division_is_ieee(divisor):
    assert_exact_everywhere(divide, X, divisor, X / divisor)


def test_divisions_are_not_regrouped():
    assert_same(jax.jit(lambda x, y, z: divide(divide(x, y), z))(X, Y, Z), X / Y / Z)
    assert_same(jax.jit(lambda x, y, z: divide(x, divide(y, z)))(X, Y, Z), X / (Y / Z))


@pytest.mark.parametrize("shape", [(), (64,), (64, 1), (8, 64)])
def test_division_of_a_filled_array(shape):
    for arguments in [(), (45.5,), (45.5, 7.0)]:
        quotient = jax.jit(lambda x=45.5, y=7.0: divide(jnp.full(shape, x), y))(*arguments)
        assert_same(quotient, np.full(shape, 6.5))


def test_product_is_rounded_before_a_sum():
    assert_same(jax.jit(lambda x, y, z: multiply(x, y) + z)(X, Y, Z), X * Y + Z)
    assert_same(jax.jit(lambda x, y: multiply(x, y) + 3.3)(X, Y), X * Y + np.float32(3.3))


def test_whole_powers_of_two():
    exponents = np.arange(-126, 128, dtype=np.float32)
    assert_same(jax.jit(exp2)(exponents), 2.0 ** exponents.astype(float))


def test_division_has_the_usual_derivatives_where_operands_are_equal():
    assert jax.grad(divide, (0, 1))(jnp.float32(2), jnp.float32(2)) == (0.5, -0.5)
    assert jax.hessian(divide, 1)(jnp.float32(2), jnp.float32(2)) == 0.5
