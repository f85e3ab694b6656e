"""Wrote the checkpoints in `checkpoint/`, which every later version must open. It refuses to overwrite them."""

import pathlib

import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx

import jaxq

FOLDER = pathlib.Path(__file__).with_name("checkpoint")


def native():
    rngs = nnx.Rngs(0)
    layers = nnx.Linear(8, 8, rngs=rngs), nnx.relu, nnx.Linear(8, 8, rngs=rngs), nnx.Linear(8, 2, rngs=rngs)
    options = jaxq.Spec(5, learn_bits=True, narrow=True), jaxq.Spec(6, zero_point=True, scaling="moving_average")
    rules = [jaxq.Rule("layers/2", "e2m1", jaxq.Spec("e4m3fn", power_of_two=True)), jaxq.Rule("layers/3", *options)]
    return jaxq.quantize(nnx.Sequential(*layers), 4, 4, rules=rules), (16, 8)


def imported():
    cut = ["/stem/stem.2/BatchNormalization_output_0"]
    return jaxq.from_onnx(FOLDER.parents[2] / "examples/digits_w4a4.onnx", train_scales=True, outputs=cut), (4, 1, 8, 8)


MODELS = {"native": native, "imported": imported}


def create(name):
    model, shape = MODELS[name]()
    model.train()
    x = np.sin(np.arange(np.prod(shape), dtype=np.float32) ** 2).reshape(shape)
    return model, nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param), x


@nnx.jit
def step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: jnp.square(model(x) - 1).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train(model, optimizer, x, steps):
    return np.array([step(model, optimizer, x) for _ in range(steps)])


if __name__ == "__main__":
    for name in MODELS:
        model, optimizer, x = create(name)
        train(model, optimizer, x, 10)
        later = train(*nnx.clone((model, optimizer)), x, 3)
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(FOLDER / name, {"state": nnx.state((model, optimizer)), "losses": later})
