"""Against outputs recorded from Paddle and OpenVINO by tests/data/record_vendors.py."""

import collections
import functools
import pathlib

import jax
import numpy as np
import pytest

import jaxq
from tests.support import assert_exact_everywhere


def recorded(vendor):
    cases = collections.defaultdict(list)
    with np.load(pathlib.Path(__file__).parents[1] / "data/vendors.npz") as arrays:
        for name, array in arrays.items():
            if name.startswith(vendor):
                cases[name.split(":")[1]].append(array if array.ndim else array.item())
    return list(cases.values())


@pytest.mark.parametrize("case", recorded("paddle"))
def test_paddle(case):
    x, scale, bits, axis, round_type, codes, y = case
    options = {"bit_length": bits, "quant_axis": axis}
    quantize = functools.partial(jaxq.paddle.quantize_linear, round_type=round_type, **options)
    assert_exact_everywhere(quantize, x, scale, codes)
    assert_exact_everywhere(functools.partial(jaxq.paddle.dequantize_linear, **options), codes, scale, y)


@pytest.mark.parametrize("case", recorded("openvino"))
def test_openvino(case):
    x, bounds, levels, y = case
    assert_exact_everywhere(lambda x, bounds: jaxq.fake_quantize(x, *bounds, levels), x, bounds, y)


def test_gradients_are_straight_through():
    x = np.array([-3, 0.3, 3], np.float32)
    paddle = jax.grad(lambda x: jaxq.paddle.dequantize_linear(jaxq.paddle.quantize_linear(x, 2), 2).sum())
    np.testing.assert_allclose(paddle(x), [0, 1, 0], rtol=1e-6)
    dx, dhigh = jax.grad(lambda x, high: jaxq.fake_quantize(x, -1, 1, -2, high, 5).sum(), (0, 1))(x, 2.0)
    assert (dx.tolist(), dhigh) == ([0, 2, 0], 1.75)
