import jax
import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import jaxq
from jaxq.ops.linear import CODE_TYPES
from tests.support import assert_exact_everywhere, assert_same, beside

f32 = np.float32


def reference(op_type, *arrays, **attributes):
    names = [f"x{i}" for i in range(len(arrays))]
    node = onnx.helper.make_node(op_type, names, ["y"], **attributes)
    return ReferenceEvaluator(node).run(None, dict(zip(names, map(np.asarray, arrays))))[0]


@pytest.mark.parametrize("dtype", CODE_TYPES.values(), ids=str)
@pytest.mark.parametrize(
    ("shape", "options"), [((), {}), ((3,), {"axis": 0}), ((3, 58), {"axis": -1, "block_size": 7})]
)
def test_round_trip_matches_onnx(dtype, shape, options):
    rng = np.random.default_rng(0)
    scale = rng.uniform(0.01, 2, shape).astype(f32)
    zero_point = rng.integers(0, 1 if "float" in dtype.name else 2, shape).astype(dtype)
    spread = np.repeat(scale, 7, 1)[:, :400] if scale.ndim == 2 else scale.reshape(-1, 1)
    x = (rng.integers(-64, 64, (3, 400)) / 8 * 4.0 ** rng.integers(0, 8, (3, 400))).astype(f32) * spread
    expected = reference("QuantizeLinear", x, scale, zero_point, **options)
    codes = jaxq.quantize_linear(x, scale, zero_point, **options)
    assert codes.dtype == (f32 if "float6" in dtype.name else dtype)
    assert_same(codes, expected)
    restored = reference("DequantizeLinear", expected, scale, zero_point, **options)
    assert_same(jaxq.dequantize_linear(codes, scale, zero_point, **options), restored)
    assert_same(jaxq.dequantize_linear(expected, scale, zero_point, **options), restored)


def test_boundaries_in_every_context():
    scale, zero_point = f32(0.07), np.int8(3)
    x = beside(np.arange(-140, 140, 0.5) * scale)
    expected = reference("QuantizeLinear", x, scale, zero_point)
    assert_exact_everywhere(lambda x, s: jaxq.quantize_linear(x, s, zero_point), x, scale, expected)


def test_rulings():
    special = np.array([3e9, np.inf, -np.inf, np.nan], f32)
    assert jaxq.quantize_linear(special, 1, dtype="int8").tolist() == [127, 127, -128, -128]
    assert_same(jaxq.quantize_linear(special, 1, dtype="e4m3fnuz"), [240, 240, -240, np.nan])
    assert_same(jaxq.quantize_linear(special, 1, dtype="e2m1", saturate=False), [6, 6, -6, 0])
    assert_same(jaxq.quantize_linear([464, 480], 1, dtype="e4m3fn", saturate=False), [448, np.nan])
    assert_same(jaxq.quantize_linear([61440], 1, dtype=ml_dtypes.float8_e5m2, saturate=False), [np.inf])
    assert jaxq.quantize_linear(0.5, 1, 1) == 1
    assert jaxq.quantize_linear(f32(2.5004), np.float16(1)) == 2
    assert jaxq.quantize_linear(f32(2.5004), np.float16(1), precision=f32) == 3
    assert jaxq.dequantize_linear(np.int16(2049), np.float16(3)) == 6148
    assert jaxq.dequantize_linear(np.int32(2**30), 0.5) == 2**29


def test_half_precision_divides_in_the_scales_type():
    x, scale = np.random.default_rng(0).uniform(0, 20, 5000).astype(np.float16), np.float16(0.09)
    assert_same(jax.jit(jaxq.quantize_linear)(x, scale), np.rint(x / scale))


def test_round_trip_has_the_gradients_of_int_quant():
    def round_trip(x, scale, zero_point):
        codes = jaxq.quantize_linear(x, scale, zero_point, dtype="int4", float_codes=True)
        return jaxq.dequantize_linear(codes, scale, zero_point).sum()

    arrays = (np.random.default_rng(0).normal(0, 3, 50).astype(f32), 0.3, 2.0)
    expected = jax.grad(lambda *a: jaxq.int_quant(*a, 4).sum(), (0, 1, 2))(*arrays)
    for actual, wanted in zip(jax.grad(round_trip, (0, 1, 2))(*arrays), expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-5)
