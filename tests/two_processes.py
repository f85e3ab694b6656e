"""One of two processes that calibrate and train together, and compare that with doing it alone."""

import sys

import jax
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxq
from tests.graphs import assert_close, normal, parse

if __name__ == "__main__":
    address, rank = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    mesh = jax.make_mesh((2,), ("hosts",), (jax.sharding.AxisType.Auto,))
    graph = "(float[N, 8] x) => (float[N, 4] y) { h = BatchNormalization(x, g, b, m, v) y = MatMul(h, w) }"
    proto = parse(graph, w=normal(8, 4), **{name: abs(normal(8, seed=seed)) for seed, name in enumerate("gbmv")})
    x = normal(16, 8) * np.arange(16, dtype=np.float32)[:, None]  # the second host sees the larger values
    mine = jax.make_array_from_process_local_data(NamedSharding(mesh, P("hosts")), x[8 * rank : 8 * rank + 8])

    def run(x, **options):
        model = jaxq.quantize(jaxq.from_onnx(proto, **options), 4, 4)
        model.train()
        jaxq.calibrate(model, [x])
        loss, gradients = nnx.jit(nnx.value_and_grad(lambda model, x: (model(x) ** 2).mean()))(model, x)
        model.eval()
        return loss, gradients, nnx.state(model)

    expected = run(x)
    actual = run(mine, sharding=lambda _, shape: NamedSharding(mesh, P(None, "hosts") if len(shape) == 2 else P()))
    assert not any(leaf.is_fully_addressable for leaf in jax.tree.leaves(actual))
    assert_close(jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))(actual), expected)
    assert_close(jaxq.int_quant(mine, abs(mine) + 1).addressable_data(0), jaxq.int_quant(x, abs(x) + 1)[8 * rank :][:8])
    print(f"step 1: loss {float(actual[0])}")
