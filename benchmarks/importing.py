"""Time and memory of an import, and how they grow with the graph: python -m benchmarks.importing"""

import os
import resource
import time

import jax
import jax.numpy as jnp

from jaxq import from_onnx
from tests import pretrained
from tests.graphs import normal, parse


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


path = pretrained.minilm()
jnp.zeros(1).block_until_ready()
before, start = peak_megabytes(), time.perf_counter()
jax.block_until_ready(from_onnx(path))
seconds, added, size = time.perf_counter() - start, peak_megabytes() - before, os.path.getsize(path) / 1e6
print(f"MiniLM, {size:.0f} MB: {seconds:.2f} s, peak memory up by {added:.0f} MB ({added / size:.1f}x)")

for nodes in (1_000, 10_000):
    layers = range(nodes // 4)
    layer = "a{0} = MatMul(x{0}, w{0}) b{0} = Add(a{0}, c{0}) r{0} = Relu(b{0}) x{1} = finn.Quant(r{0}, s, z, n)"
    body = " ".join(layer.format(i, i + 1) for i in layers)
    weights = {f"w{i}": normal(4, 4, seed=i) for i in layers} | {f"c{i}": normal(4, seed=i) for i in layers}
    proto = parse(f"(float[N, 4] x0) => (float[] x{len(layers)}) {{ {body} }}", s=0.1, z=0.0, n=4.0, **weights)
    start = time.perf_counter()
    model = from_onnx(proto)
    imported = time.perf_counter()
    jax.eval_shape(model, normal(2, 4))
    print(f"{nodes:,} nodes: import {imported - start:.2f} s, trace {time.perf_counter() - imported:.2f} s")
