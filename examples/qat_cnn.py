"""Trains a 4-bit CNN in NNX with one extra line, and exports it for an FPGA flow."""

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jaxq


class CNN(nnx.Module):
    def __init__(self, rngs):
        self.conv, self.norm = nnx.Conv(1, 16, (3, 3), rngs=rngs), nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(4 * 4 * 16, 10, rngs=rngs)

    def __call__(self, x):
        x = nnx.max_pool(nnx.relu(self.norm(self.conv(x))), (2, 2), (2, 2))
        return self.head(x.reshape(x.shape[0], -1))


digits = load_digits()
images, labels = (digits.images[..., None] / 16).astype(np.float32), digits.target

model = jaxq.quantize(CNN(nnx.Rngs(0)), weights=4, activations=4, rules=[jaxq.Rule("head", weights=8)])
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, x, y):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


for batch in np.random.default_rng(0).integers(1400, size=(400, 64)):
    step(model, optimizer, images[batch], labels[batch])  # the first steps set the activations' ranges
model.eval()
print(f"test accuracy: {np.mean(model(images[1400:]).argmax(-1) == labels[1400:]):.1%}")
print("exported:", *(node.op_type for node in jaxq.to_onnx(model, images[:1], channels_first=True).graph.node))
