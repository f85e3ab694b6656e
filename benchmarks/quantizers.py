"""Elementwise quantizers: forward beside a jitted `x + 1`, and with gradients beside torch and Brevitas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.harness import Case, to_torch

QUANTIZERS = {
    "int_quant": lambda x, s: jaxq.int_quant(x, s, 0, 4),
    "float_quant": lambda x, s: jaxq.float_quant(x, s, 4, 3, 7, 448),
    "bipolar_quant": jaxq.bipolar_quant,
    "trunc": lambda x, s: jaxq.trunc(x, s, 0, 8, 4, out_scale=16 * s),
    "multi_threshold": lambda x, s: jaxq.multi_threshold(x, s * jnp.arange(3), axis=0),
    "quantize_linear": lambda x, s: jaxq.quantize_linear(x, s[:, 0], axis=0, dtype="int8"),
    "dequantize_linear": lambda x, s: jaxq.dequantize_linear(x, s[:, 0], axis=0),
    "fake_quantize": lambda x, s: jaxq.fake_quantize(x, -s, s, -s, s, 16),
    "paddle.quantize_linear": lambda x, s: jaxq.paddle.quantize_linear(x, s[:, 0], quant_axis=0),
}


def operands(size, rng):
    """Values, a scale per row and a cotangent. With `rng`, of a fresh shape."""
    rows = int(size**0.5 * (rng.uniform(0.2, 3) if rng else 1))
    numbers = np.random.default_rng(0)
    x, cotangent = numbers.standard_normal((2, rows, -(-size // rows)), np.float32)
    return x, numbers.uniform(0.2, 0.4, (rows, 1)).astype(np.float32), cotangent


def forward(rng):
    for size in (2**20, 2**24):
        x, scale, _ = map(jnp.asarray, operands(size, rng))
        floor = functools.partial(jax.jit(lambda x: x + 1), x)
        for name, quantizer in QUANTIZERS.items():
            yield Case(
                f"{name} {x.shape}",
                functools.partial(jax.jit(quantizer), x, scale),
                {"x + 1": floor},
                compared=0,
            )


def torch_quantizers(compiled):
    import torch
    from brevitas.core.quant import IntQuant
    from brevitas.nn import QuantIdentity
    from brevitas.quant.float_quant_ocp import Fp8e4m3OCPActPerTensorFloat

    integer, zero, four = IntQuant(False, True, torch.nn.Identity()), to_torch(np.float32(0)), to_torch(np.float32(4))
    fp8 = QuantIdentity(Fp8e4m3OCPActPerTensorFloat).to(zero.device).act_quant.fused_activation_quant_proxy.tensor_quant

    def minifloat(x, s):
        mantissa = fp8.compute_max_mantissa(fp8.mantissa_bit_width_impl())
        codes = fp8.float_clamp_impl(
            fp8.quantize(x, s)[0], fp8.exponent_bit_width_impl(), mantissa, fp8.exponent_bias_impl()
        )
        return fp8.dequantize(codes[0], s)

    def learnable(x, s):
        return torch._fake_quantize_learnable_per_channel_affine(x, s[:, 0], torch.zeros_like(s[:, 0]), 0, -8, 7, 1.0)

    eager = {"int_quant": lambda x, s: integer(s, zero, four, x), "float_quant": minifloat}
    peers = {name: {"Brevitas": f} for name, f in eager.items()}
    for name, f in eager.items() if compiled else ():
        peers[name]["compiled Brevitas"] = torch.compile(f, dynamic=False)
    peers["int_quant"]["torch"] = learnable
    return peers


def with_gradients(rng, compiled):
    import torch

    def ours(quantizer, x, scale, cotangent):
        y, pullback = jax.vjp(quantizer, x, scale)
        return y, *pullback(cotangent)

    def theirs(quantizer, x, scale, cotangent):
        y = quantizer(x, scale)
        return y, *torch.autograd.grad(y, (x, scale), cotangent)

    for name, peers in torch_quantizers(compiled).items():
        for size in (2**12, 2**16, 2**20, 2**24):
            arrays = operands(size, rng)
            tensors = [to_torch(array).requires_grad_(i < 2) for i, array in enumerate(arrays)]
            yield Case(
                f"{name} {arrays[0].shape}",
                functools.partial(jax.jit(functools.partial(ours, QUANTIZERS[name])), *map(jnp.asarray, arrays)),
                {peer: functools.partial(theirs, quantizer, *tensors) for peer, quantizer in peers.items()},
                tolerance=5e-3,  # torch multiplies by 1 / scale, which moves a few codes
                compared=1 if name == "float_quant" else None,  # Brevitas has another slope for minifloats
            )
