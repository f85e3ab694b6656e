"""Col2Im, Unfold and Pad beside ONNX Runtime and torch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxq
from benchmarks.harness import Case, ort_call, to_torch
from tests.graphs import normal, parse

# batch, channels, image, kernel, stride
GEOMETRIES = [
    (8, 32, (2048,), 5, 1),
    (8, 32, (4096,), 16, 8),
    (1, 3, (32, 32), 3, 1),
    (8, 64, (56, 56), 3, 1),
    (8, 64, (56, 56), 2, 2),
    (8, 16, (64, 64), 4, 2),
    (8, 3, (112, 112), 7, 2),
    (8, 3, (224, 224), 16, 16),
    (2, 3, (64, 64), 12, 1),
    (2, 8, (16, 32, 32), 3, 1),
    (2, 8, (32, 32, 32), 4, 4),
]


def geometries(rng):
    for batch, channels, image, kernel, stride in GEOMETRIES:
        if rng:
            kernel = int(rng.integers(2, kernel + 2))
            stride, channels = int(rng.integers(1, kernel + 1)), int(rng.integers(1, 2 * channels))
            image = tuple(int(n * rng.uniform(0.7, 1.3)) for n in image)
        name = f"{batch}x{channels}x{'x'.join(map(str, image))}, kernel {kernel}, stride {stride}"
        yield name, normal(batch, channels, *image), kernel, stride


def torch_2d(function, x, kernel, stride, *size):
    """torch has only two dimensions, which also serve for one."""
    sizes = [(1, *s) if len(s) == 1 else s for s in (*size, kernel, stride)]
    return functools.partial(function, x, *sizes[:-1], stride=sizes[-1])


def col2im(rng):
    import torch

    for name, image, kernel, stride in geometries(rng):
        size, rank = image.shape[2:], image.ndim - 2
        columns = np.array(jaxq.unfold(image, kernel, strides=stride))
        node = f"(float[] x) => (float[] y) {{ y = Col2Im<strides = {[stride] * rank}>(x, size, block) }}"
        peers = {"ONNX Runtime": ort_call(parse(node, size=size, block=[kernel] * rank), columns)}
        if rank < 3:
            peers["torch"] = torch_2d(
                torch.nn.functional.fold, to_torch(columns), (kernel,) * rank, (stride,) * rank, size
            )
        ours = jax.jit(functools.partial(jaxq.col2im, image_shape=size, block_shape=kernel, strides=stride))
        yield Case(name, functools.partial(ours, jnp.asarray(columns)), peers)


def unfold(rng):
    import torch

    for name, image, kernel, stride in geometries(rng):
        if (rank := image.ndim - 2) < 3:
            planar = to_torch(image[:, :, None] if rank == 1 else image)
            peer = torch_2d(torch.nn.functional.unfold, planar, (kernel,) * rank, (stride,) * rank)
            ours = jax.jit(functools.partial(jaxq.unfold, kernel_shape=kernel, strides=stride))
            yield Case(name, functools.partial(ours, jnp.asarray(image)), {"torch": peer})


def pad(rng):
    import torch

    for shape, width in [((16, 3, 224, 224), 3), ((8, 64, 56, 56), 1), ((1, 16, 32, 32), 2)]:
        x = normal(*(int(n * rng.uniform(1, 1.5)) if rng else n for n in shape))
        for mode, theirs in {
            "constant": "constant",
            "edge": "replicate",
            "reflect": "reflect",
            "wrap": "circular",
        }.items():
            ours = jax.jit(functools.partial(jaxq.pad, pads=[width] * 4, mode=mode, axes=[2, 3]))
            peer = functools.partial(torch.nn.functional.pad, to_torch(x), [width] * 4, theirs)
            yield Case(f"{mode} {x.shape}", functools.partial(ours, jnp.asarray(x)), {"torch": peer})
