"""Trains a 4-bit MLP on all the devices that there are, and resumes from its last checkpoint if it is run again.

python examples/distributed.py FOLDER         # a laptop, or one host with several accelerators
srun python examples/distributed.py FOLDER    # a cluster; all hosts must see FOLDER
"""

import os
import pathlib
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits

import jaxq

if {"SLURM_STEP_NODELIST", "OMPI_COMM_WORLD_SIZE", "TPU_WORKER_ID", "JAX_COORDINATOR_ADDRESS"} & os.environ.keys():
    jax.distributed.initialize()

# The batch is split over "data", and the hidden features over "model".
ways = 2 if jax.device_count() % 2 == 0 else 1
mesh = jax.make_mesh((jax.device_count() // ways, ways), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)
digits, rows = load_digits(), 64 * mesh.shape["data"] // np.gcd(64, mesh.shape["data"])
images = (digits.data / 16).astype(np.float32)


def batch(step):
    """Each host makes the shards of its own devices."""
    chosen, split = np.random.default_rng(step).integers(len(images), size=rows), NamedSharding(mesh, P("data"))
    return [
        jax.make_array_from_callback(x.shape, split, x.__getitem__) for x in (images[chosen], digits.target[chosen])
    ]


@nnx.jit
def create():
    def layer(inputs, outputs, *axes):
        return nnx.Linear(inputs, outputs, kernel_metadata={"out_sharding": axes}, rngs=rngs)

    rngs = nnx.Rngs(0)
    layers = layer(64, 128, None, "model"), nnx.BatchNorm(128, rngs=rngs), nnx.relu, layer(128, 10, "model", None)
    model = jaxq.quantize(nnx.Sequential(*layers), weights=4, activations=4)
    return model, nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)


@nnx.jit
def train(model, optimizer, x, y):
    def loss_of(model):
        return optax.softmax_cross_entropy_with_integer_labels(model(x), y).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


folder = pathlib.Path(sys.argv[1] if len(sys.argv) > 1 else "checkpoints").resolve()
with jax.set_mesh(mesh):
    model, optimizer = create()
with ocp.CheckpointManager(folder, options=ocp.CheckpointManagerOptions(max_to_keep=2)) as manager:
    if (first := manager.latest_step() or 0) > 0:
        restored = manager.restore(first, args=ocp.args.StandardRestore(nnx.state((model, optimizer))))
        nnx.update((model, optimizer), restored)
    for step in range(first + 1, 121):
        loss = train(model, optimizer, *batch(step))
        if step % 40 == 0:
            manager.save(step, args=ocp.args.StandardSave(nnx.state((model, optimizer))))
        if (step == 1 or step % 20 == 0) and jax.process_index() == 0:
            print(f"step {step}: loss {float(loss):.9g}", flush=True)
