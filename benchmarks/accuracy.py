"""Test accuracy on Fashion-MNIST of jaxq's defaults and of Brevitas, trained from scratch on one budget.

Usage: python -m benchmarks.accuracy [jaxq] [brevitas]. Needs Debian's package dataset-fashion-mnist.
"""

import gzip
import pathlib
import sys

import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import networks

DATA = pathlib.Path("/usr/share/datasets/fashion-mnist")
IMAGE, BATCH, EPOCHS, RATE, SEEDS = (28, 28, 1), 128, 3, 3e-3, (0, 1, 2)
PRECISIONS = {"float": None, "W4A4": 4, "W2A2": 2, "W1A1": 1, "FP8": "e4m3fn", "FP4": "e2m1"}
SETTINGS = {4: ["default", "per channel", "learned"], 2: ["default", "per channel", "learned"], 1: ["default"]}


def load(split):
    images, labels = (
        gzip.decompress(next(DATA.glob(f"{split}-{part}*")).read_bytes()) for part in ("images", "labels")
    )
    pixels = np.frombuffer(images, np.uint8, offset=16).reshape(-1, *IMAGE)
    return pixels / np.float32(255), np.frombuffer(labels, np.uint8, offset=8).astype(np.int64)


def batches(count, seed):
    rng = np.random.default_rng(seed)
    return np.concatenate([rng.permutation(count)[count % BATCH :] for _ in range(EPOCHS)]).reshape(-1, BATCH)


def train_flax(model, train, test, seed):
    order = batches(len(train[0]), seed)
    optimizer = nnx.Optimizer(model, optax.adam(optax.cosine_decay_schedule(RATE, len(order))), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, x, y):
        def loss(model):
            return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

        optimizer.update(model, nnx.grad(loss)(model))

    step = nnx.cached_partial(step, model, optimizer)
    for batch in order:
        step(train[0][batch], train[1][batch])
    model.eval()
    return float(jnp.mean(nnx.jit(lambda model, x: model(x))(model, test[0]).argmax(1) == test[1]))


def train_torch(model, train, test, seed):
    import torch

    (x, y), (test_x, test_y) = ((torch.tensor(x).movedim(3, 1), torch.tensor(y)) for x, y in (train, test))
    order = batches(len(x), seed)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(order))
    for batch in order:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return (model.eval()(test_x).argmax(1) == test_y).float().mean().item()


def show(label, accuracies):
    print(
        f"{label:38} {100 * np.mean(accuracies):.2f}%  seeds {' '.join(f'{100 * a:.2f}' for a in accuracies)}",
        flush=True,
    )


if __name__ == "__main__":
    libraries, data = sys.argv[1:] or ["jaxq", "brevitas"], (load("train"), load("t10k"))
    for label, precision in PRECISIONS.items():
        for name, layers in {"MLP": networks.MLP, "CNN": networks.CNN}.items():
            if "jaxq" in libraries:
                models = (networks.jaxq_network(layers, IMAGE, seed, precision, precision) for seed in SEEDS)
                show(f"{name} {label} jaxq", [train_flax(model, *data, seed) for model, seed in zip(models, SEEDS)])
            for setting in SETTINGS.get(precision, ["per channel"]) if "brevitas" in libraries else ():
                models = (networks.torch_network(layers, IMAGE, seed, precision, setting) for seed in SEEDS)
                accuracies = [train_torch(model, *data, seed) for model, seed in zip(models, SEEDS)]
                show(f"{name} {label} {f'Brevitas, {setting}' if precision else 'torch'}", accuracies)
