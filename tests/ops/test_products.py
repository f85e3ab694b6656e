import jax
import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from jaxq.ops import products
from tests.graphs import assert_close, normal


@given(
    st.integers(1, 2),
    st.integers(1, 3),
    st.integers(1, 2),
    st.integers(1, 2),
    st.booleans(),
    st.sampled_from(["SAME", "VALID"]),
)
def test_tuned_convolutions_match_xlas_with_gradients_and_under_vmap(rank, taps, stride, dilation, depthwise, padding):
    x, kernel = normal(2, *[7] * rank, 3), normal(*[taps] * rank, *((1, 3) if depthwise else (3, 4)))
    options = {"lhs_dilation": (1,) * rank, "rhs_dilation": (dilation,) * rank, "precision": None}
    options["dimension_numbers"] = [("NWC", "WIO", "NWC"), ("NHWC", "HWIO", "NHWC")][rank - 1]

    def results(function):
        def conv(x, kernel):
            return function(x, kernel, (stride,) * rank, padding, feature_group_count=3 if depthwise else 1, **options)

        y, pullback = jax.vjp(conv, x, kernel)
        return y, pullback(y), jax.vmap(conv, (0, None))(np.stack([x, -x]), kernel)

    assert_close(
        *(jax.jit(results, static_argnums=0)(f) for f in (products.flax_conv, jax.lax.conv_general_dilated)), 1e-5
    )
