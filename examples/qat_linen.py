"""Takes a float Linen model to 2 bits: calibrates it, then trains on."""

import jax
import numpy as np
import optax
from flax import linen as nn
from flax.training.train_state import TrainState
from sklearn.datasets import load_digits

import jaxq

digits = load_digits()
images, labels = (digits.data / 16).astype(np.float32), digits.target


def train(model, params):
    @jax.jit
    def step(state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply({"params": params}, x), y).mean()

        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    state = TrainState.create(
        apply_fn=model.apply, params=params, tx=optax.adam(optax.cosine_decay_schedule(1e-2, 400))
    )
    for batch in np.random.default_rng(0).integers(1400, size=(400, 64)):
        state = step(state, images[batch], labels[batch])
    return state.params


def report(stage, model, params):
    print(f"{stage}: {np.mean(model.apply({'params': params}, images[1400:]).argmax(-1) == labels[1400:]):.1%}")


model = nn.Sequential([nn.Dense(32), nn.relu, nn.Dense(10)])
params = train(model, model.init(jax.random.key(0), images[:1])["params"])
report("float", model, params)

model = jaxq.quantize(model, weights=2, activations=2)
params = jaxq.calibrate(model, [images[:1400]], {"params": params})["params"]
report("calibrated", model, params)
report("trained on", model, train(model, params))
