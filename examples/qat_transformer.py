"""Trains a small transformer to reverse sequences, in FP8. `weights="mxfp4"` works as well."""

import numpy as np
import optax
from flax import nnx

import jaxq


class Transformer(nnx.Module):
    def __init__(self, rngs):
        self.tokens, self.positions = nnx.Embed(10, 32, rngs=rngs), nnx.Embed(8, 32, rngs=rngs)
        self.norm, self.attention = nnx.LayerNorm(32, rngs=rngs), nnx.MultiHeadAttention(2, 32, decode=False, rngs=rngs)
        self.head = nnx.Linear(32, 10, rngs=rngs)

    def __call__(self, ids):
        x = self.tokens(ids) + self.positions(np.arange(8))
        return self.head(x + self.attention(self.norm(x)))


model = jaxq.quantize(Transformer(nnx.Rngs(0)), weights="e4m3fn", activations="e4m3fn")
optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


@nnx.jit
def step(model, optimizer, ids):
    def loss(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(ids), ids[:, ::-1]).mean()

    optimizer.update(model, nnx.grad(loss)(model))


test, *batches = np.random.default_rng(0).integers(10, size=(300, 64, 8))
for ids in batches:
    step(model, optimizer, ids)
model.eval()
print(f"tokens right: {np.mean(model(test).argmax(-1) == test[:, ::-1]):.1%}")
