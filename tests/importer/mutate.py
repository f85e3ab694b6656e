"""Imports and traces seeded mutations of model files. Anything but a refusal ends the process with an error.

Usage: python -m tests.importer.mutate COUNT FOLDER...
"""

import contextlib
import pathlib
import random
import sys

import jax
import onnx

import jaxq
from tests.support import read_case

ODD_NUMBERS = [0, -1, 1, 3, 255, -(2**31), 10**6, 2**40]


def mutated(data, rng):
    model = onnx.load_model_from_string(data)
    node, other = rng.choices(model.graph.node, k=2)
    tensor = rng.choice(model.graph.initializer)
    match rng.randrange(9):
        case 0:
            return data[: rng.randrange(len(data))]
        case 1 | 2:
            at = rng.randrange(len(data))
            return data[:at] + rng.randbytes(1) + data[at + 1 :]
        case 3:
            node.op_type, node.domain = other.op_type, other.domain
        case 4 if node.input:
            node.input[rng.randrange(len(node.input))] = rng.choice(["", tensor.name, other.output[0]])
        case 5 if node.attribute:
            attribute = rng.choice(node.attribute)
            attribute.i = rng.choice(ODD_NUMBERS)
            attribute.ints[:] = rng.choices(ODD_NUMBERS, k=rng.choice([len(attribute.ints), 1]))
        case 6:
            tensor.raw_data = rng.randbytes(len(tensor.raw_data))
        case 7:
            tensor.data_type = rng.randrange(30)
        case _:
            del rng.choice([node.input, node.output, node.attribute, tensor.dims])[-1:]
    return model.SerializeToString()


if __name__ == "__main__":
    import resource

    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    for folder in map(pathlib.Path, sys.argv[2:]):
        data, (inputs, _) = (folder / "model.onnx").read_bytes(), read_case(folder / "io.npz")
        for seed in range(int(sys.argv[1])):
            print(folder.name, seed, flush=True)
            with contextlib.suppress(jaxq.JaxqError):
                jax.eval_shape(jaxq.from_onnx(mutated(data, random.Random(seed)), train_scales=seed % 2), inputs)
