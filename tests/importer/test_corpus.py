"""Real files, as their exporters wrote them, against the outputs of their own toolchains."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxq
from tests.support import CORPUS, corpus, read_case

QUANTIZED = [name for name in CORPUS if not name.startswith("torch_")]


def assert_close(name, actual, expected):
    assert actual.shape == expected.shape
    wrong = ~(abs(actual - expected) <= 1e-4 * max(1, abs(expected).max()))
    # Of this model's millions of activations, some lie on ties, where correct implementations differ.
    assert wrong.mean() <= (2e-4 if name == "qonnx_espcn_subpixel" else 0)


@pytest.mark.parametrize("options", [{}, {"train_scales": True}, {"frozen": True}], ids=str)
@pytest.mark.parametrize("name", CORPUS)
def test_outputs(name, options):
    model = jaxq.from_onnx(corpus(name) / "model.onnx", **options)
    for path in corpus(name).glob("io*.npz"):
        inputs, outputs = read_case(path)
        actual = nnx.jit(lambda model, inputs: model(inputs))(model, inputs)
        assert_close(name, np.asarray(actual), outputs[model.outputs[0].name])


@pytest.mark.parametrize("name", ["brevitas_cnn_w4a4_residual", "brevitas_fp4_mlp", "brevitas_fp8_cnn"])
def test_gradients(name):
    model = jaxq.from_onnx(corpus(name) / "model.onnx")
    inputs, _ = read_case(corpus(name) / "io.npz")
    stored = np.load(max(corpus(name).glob("grads*.npz")))  # the plain estimator's, where there are two
    gradients = jax.jit(jax.grad(lambda inputs: (model(inputs) * stored["cot"]).sum()))(inputs)
    for key, gradient in gradients.items():
        assert_close(name, np.asarray(gradient), stored[f"d:{key}"])


def fine_tune(model, inputs, target, steps=12, rate=1e-3):
    optimizer = nnx.Optimizer(model, optax.adam(rate), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(inputs) - target).mean())(model)
        optimizer.update(model, gradients)
        return loss, gradients

    losses, gradients = zip(*(step(model, optimizer) for _ in range(steps)))
    return np.array(losses), gradients[0]


@pytest.mark.parametrize("train_scales", [False, True])
@pytest.mark.parametrize("name", QUANTIZED)
def test_fine_tuning_lowers_the_loss(name, train_scales):
    model = jaxq.from_onnx(corpus(name) / "model.onnx", train_scales)
    inputs, outputs = read_case(max(corpus(name).glob("io*.npz")))
    (y,) = outputs.values()
    slow = name == "qonnx_espcn_subpixel"
    losses, gradients = fine_tune(model, inputs, -y / 2, *((3, 1e-3) if slow else (30, 3e-3)))
    assert losses[-1] < losses[0]
    assert all(np.isfinite(g).all() for g in jax.tree.leaves(gradients))
    assert all(np.any(g[...]) for g in gradients["weights"].values())
