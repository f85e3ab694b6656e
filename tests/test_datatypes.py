import jax
import ml_dtypes
import numpy as np
import pytest

import jaxq
from tests.ops.test_minifloat import TYPES, grid_of, probes_of
from tests.support import peer

NAMES = [
    "INT1",
    "INT4",
    "UINT1",
    "UINT3",
    "INT32",
    "BINARY",
    "BIPOLAR",
    "TERNARY",
    "FIXED<8,3>",
    "FLOAT<2,1>",
]


@pytest.mark.parametrize("name", [*NAMES, "FLOAT<4,3,9>"])
def test_matches_qonnx(name):
    ours, theirs = jaxq.datatype(name), peer("qonnx.core.datatype").DataType[name]
    assert (ours.name, ours.min, ours.max, ours.bits) == (
        theirs.name,
        theirs.min(),
        theirs.max(),
        theirs.bitwidth(),
    )
    values = np.arange(-9, 9, 1 / 64)
    expected = [bool(theirs.allowed(value)) for value in values]
    assert ours.contains(values).tolist() == jax.jit(ours.contains)(values).tolist() == expected


@pytest.mark.parametrize("dtype", TYPES)
def test_named_floats_match_ml_dtypes(dtype):
    named, info, x = jaxq.datatype(dtype), ml_dtypes.finfo(dtype), probes_of(dtype)
    assert (named.bits, named.max) == (info.bits, float(info.max))
    x = x[np.isfinite(x)]
    np.testing.assert_array_equal(named.contains(x), np.isin(x, grid_of(dtype)))


def test_rulings():
    assert jaxq.datatype("FLOAT<4,3,0>").exponent_bias == 0
    assert jaxq.datatype("FLOAT<4,3>").max == 480
    assert jaxq.datatype("uint1") == jaxq.datatype("BINARY")
    assert jaxq.datatype("SCALEDINT<5>").bits == 5
    with pytest.raises(jaxq.JaxqError, match="no range"):
        jaxq.datatype("SCALEDINT<5>").contains(1)


@pytest.mark.parametrize("name", ["INT0", "int", "FIXED<4,4>", "FLOAT<40,3>", "e9m9"])
def test_unknown_names_are_refused(name):
    with pytest.raises(jaxq.JaxqError):
        jaxq.datatype(name)
