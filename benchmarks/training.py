"""One step of quantization-aware training with Adam, beside Brevitas."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from benchmarks import networks
from benchmarks.harness import Case
from tests.graphs import normal

# layers, image, batch
NETWORKS = {
    "MLP": ([(512,), (512,), (512,)], (28, 28, 1), 128),
    "CNN": ([(32, 3, 1, 1), (64, 3, 2, 1), (64, 3, 1, 1), (128, 3, 2, 1)], (32, 32, 3), 64),
    "depthwise CNN": ([(32, 3, 1, 1), (32, 3, 1, 32), (64, 1, 1, 1), (64, 3, 2, 64), (128, 1, 1, 1)], (32, 32, 3), 64),
}


def flax_step(model, x, y):
    optimizer = nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param)
    graph, state = nnx.split((model, optimizer))
    leaves, tree = jax.tree.flatten(state)

    @functools.partial(jax.jit, donate_argnums=0)
    def update(leaves, x, y):
        model, optimizer = nnx.merge(graph, tree.unflatten(leaves))
        loss, gradients = nnx.value_and_grad(lambda m: optax.softmax_cross_entropy_with_integer_labels(m(x), y).mean())(
            model
        )
        optimizer.update(model, gradients)
        return loss, jax.tree.leaves(nnx.state((model, optimizer)))

    def step():
        loss, leaves[:] = update(leaves, x, y)
        return jax.block_until_ready((loss, leaves))[0]

    def memory():
        return f"temporaries {update.lower(leaves, x, y).compile().memory_analysis().temp_size_in_bytes / 1e6:.0f} MB"

    return step, memory


def torch_step(model, x, y):
    import torch

    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)

    def step():
        optimizer.zero_grad()
        (loss := torch.nn.functional.cross_entropy(model(x), y)).backward()
        optimizer.step()
        return loss

    return step


def steps(rng):
    import torch

    for name, (layers, image, batch) in NETWORKS.items():
        batch = int(batch * rng.uniform(0.5, 1.5)) if rng else batch
        x, y = abs(normal(batch, *image)), np.arange(batch) % 10
        for label, precision in (("W4A4", 4), ("FP8", "e4m3fn")):
            ours, memory = flax_step(
                networks.jaxq_network(layers, image, 0, precision, precision), jnp.asarray(x), jnp.asarray(y)
            )
            peers = {}
            for peer, layout in {
                "Brevitas": torch.contiguous_format,
                "Brevitas, channels last": torch.channels_last,
            }.items():
                model = networks.torch_network(layers, image, 0, precision, "learned").to(memory_format=layout)
                images = torch.tensor(x).movedim(3, 1).contiguous(memory_format=layout)
                for module in model.modules():  # past the steps in which it collects statistics
                    if hasattr(module, "collect_stats_steps"):
                        module.collect_stats_steps = 1
                peers[peer] = torch_step(model, images, torch.tensor(y))
            # The libraries fit ranges differently, so that their first losses agree only roughly.
            yield Case(f"{name} {label}", ours, peers, tolerance=0.1, note=memory, warm_up=50)
