"""The imported module: roles, modes, batch sizes, and its life among Flax's transformations."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import linen, nnx

import jaxq
from tests.graphs import QONNX, assert_close, fine_tune, jitted, normal, parse, run_ort

NORM = {"g": np.ones(3), "b": np.zeros(3)}


def mlp(batch="N"):
    return parse(
        f"(float[{batch}, 4] x) => (float[{batch}, 2] y) {{ a = MatMul(x, v) h = BatchNormalization(a, g, b, b, g)"
        " d = Dropout(h) y = MatMul(d, w) }",
        v=normal(4, 3),
        w=normal(3, 2),
        **NORM,
    )


def shapes(variables):
    return {key: variable.shape for key, variable in variables.items()}


def test_merged_constants_come_apart_and_tied_weights_stay_tied():
    body = """a = MatMul(x, w) h = LayerNormalization(a, g, b) c = MatMul(h, w) g2 = Identity(g)
              n = LayerNormalization(c, g2, b) y = onnx.brevitas.Quant(n, g, b, four)"""
    model = jaxq.from_onnx(parse(f"(float[N, 3] x) => (float[] y) {{ {body} }}", w=normal(3, 3), four=4.0, **NORM))
    assert model.onnx_names == {
        ("weights", k): name for k, name in {"w": "w", "g": "g", "b": "b", "g2": "g2", "b_1": "b"}.items()
    }
    fine_tune(model, [normal(8, 3)], 1.0)
    assert (model(normal(8, 3)) % 1 == 0).all()  # scale and zero point did not move with the norm


def test_literals_masks_and_preprocessing_do_not_train():
    body = """p = Sub(x, offset) q = Mul(p, spread) a = MatMul(q, w) h = Add(a, t1) s = Mul(h, half) m = Add(s, t2)
              k = Mul(m, t3) c = Clip(k, low, half) y = Mul(c, t4)"""
    lower = np.tril(np.ones((3, 3)))
    constants = {
        "offset": normal(3),
        "spread": normal(3, seed=1),
        "w": normal(3, 3),
        "half": 0.5,
        "low": -1.0,
    }
    proto = parse(
        f"(float[3, 3] x) => (float[] y) {{ {body} }}",
        t1=np.zeros(3),
        t2=(lower - 1) * 1e4,
        t3=lower,
        t4=np.ones(3),
        **constants,
    )
    assert list(jaxq.from_onnx(proto).weights) == ["w", "t1", "t4"]
    assert list(jaxq.from_onnx(proto, trainable="offset", frozen="t.").weights) == ["offset", "w"]
    with pytest.raises(jaxq.JaxqError, match="matches the whole name of no constant"):
        jaxq.from_onnx(proto, frozen="head")


def test_scales_that_were_merged_learn_apart_but_a_pair_keeps_one():
    def pair(x, y):
        return f"{y}q = QuantizeLinear({x}, s, z) {y} = DequantizeLinear({y}q, s, z)"

    body = f"{pair('x', 'a')} t = Transpose(a) {pair('t', 'b')} c = MatMul(b, w) {pair('c', 'y')}"
    proto = parse(f"(float[3, 3] x) => (float[] y) {{ {body} }}", s=0.1, z=np.int8(0), w=normal(3, 3))
    model = jaxq.from_onnx(proto, train_scales=True)
    assert list(model.log_gains) == ["s", "s_1"]
    for gain in (-1e9, 1e9):
        model.log_gains["s"][...] = jnp.float32(gain)
        assert 0 < model.plan.stored_tensors(model.variables())["s"] < np.inf


@pytest.mark.parametrize(("train_scales", "slope"), [(False, 1), (True, 0)])
def test_a_clipped_weight_keeps_its_gradient_unless_scales_are_learned(train_scales, slope):
    body = f"q = {QONNX}.Quant(w, s, z, bits) y = MatMul(x, q)"
    model = jaxq.from_onnx(
        parse(f"(float[1, 1] x) => (float[] y) {{ {body} }}", w=[[50.0]], s=1.0, z=0.0, bits=4.0),
        train_scales,
    )
    assert nnx.grad(lambda model: model(jnp.ones((1, 1))).sum())(model)["weights"]["w"][...] == slope


def test_half_precision_weights_train_in_float32():
    proto = parse("(float16[N, 4] x) => (float16[] y) { y = MatMul(x, w) }", w=normal(4, 3).astype(np.float16))
    model, x = jaxq.from_onnx(proto), normal(5, 4).astype(np.float16)
    assert (model.weights["w"].dtype, model(x).dtype) == (np.float32, np.float16)
    assert_close(model(x), run_ort(proto, x), 1e-3)


def test_float64_needs_x64_or_a_downcast():
    proto = parse("(double[N, 1] x) => (double[] y) <double[1, 1] w = {0.1}> { y = MatMul(x, w) }")
    with pytest.raises(jaxq.JaxqError, match=r'tensor "w".*downcast=True'):
        jaxq.from_onnx(proto)
    assert jaxq.from_onnx(proto, downcast=True)([[1.0]]) == np.float32(0.1)
    with jax.enable_x64(True):
        assert jaxq.from_onnx(proto)([[1.0]]).item() == 0.1


@pytest.mark.parametrize("batch", ["N", 1, 2, 7])
def test_train_mode_uses_statistics_of_the_whole_batch(batch):
    model, x = jaxq.from_onnx(mlp(batch)), normal(5, 4)
    a = x @ normal(4, 3)
    assert_close(model(x), a / np.sqrt(1 + 1e-5) @ normal(3, 2))
    model.train()
    h, dropped = nnx.jit(lambda model: model(x, outputs=["h", "d"]))(model)
    assert_close(h, (a - a.mean(0)) / np.sqrt(a.var(0) + 1e-5))
    assert_close([v[...] for v in model.statistics.values()], [0.1 * a.mean(0), 0.9 + 0.1 * a.var(0)])
    assert_close(dropped, np.where(dropped == 0, 0, 2 * h))
    assert len({tuple(row) for row in np.asarray(dropped == 0)}) > 2
    assert not np.array_equal(model(x), model(x))
    model.eval()
    before = jax.tree.leaves(nnx.state(model, nnx.BatchStat))
    assert np.array_equal(model(x), model(x))
    assert_close(jax.tree.leaves(nnx.state(model, nnx.BatchStat)), before, 0)


@pytest.mark.parametrize("declared", [1, 2])
@pytest.mark.parametrize("rows", [1, 4, 5])
def test_a_baked_batch_size_takes_any_other(declared, rows):
    body = """f = Reshape(x, flat) c = Concat<axis = 1>(token, f) n = Softmax(c) y = Transpose(n)
              q, s, z = DynamicQuantizeLinear(x) r = Reshape(x, rows) p = MatMul(r, w) back = Reshape(p, flat)"""

    def graph(size):
        text = f"(float[{size}, 2, 3] x) => (float[] y, float[] back) {{ {body} }}"
        return parse(text, flat=[size, -1], rows=[2 * size, 3], token=np.ones((size, 1)), w=normal(3, 3))

    x = normal(rows, 2, 3)
    assert_close(jitted(jaxq.from_onnx(graph(declared)), x), run_ort(graph(rows), x))


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax<axis = 0>(x)",
        "t = Transpose(x) y = MatMul(x, t)",
        "y = ReduceMean(x)",
        "t = Transpose(x) y = MatMul(t, w)",
    ],
)
def test_a_graph_that_mixes_rows_refuses_another_batch_size(body):
    model = jaxq.from_onnx(parse(f"(float[2, 3] x) => (float[] y) {{ {body} }}", w=normal(2, 2)))
    with pytest.raises(jaxq.JaxqError, match="batch size must be"):
        model(normal(4, 3))


def test_a_cut_graph_takes_a_new_head():
    proto = mlp()
    proto.graph.node[-1].op_type = "Unheard"

    class Classifier(nnx.Module):
        def __init__(self):
            self.body, self.head = jaxq.from_onnx(proto, outputs=["h"]), nnx.Linear(3, 5, rngs=nnx.Rngs(0))

        def __call__(self, x):
            return self.head(self.body(x))

    model = Classifier()
    assert set(model.body.weights) == {"v", "g", "b"}
    losses, gradients = fine_tune(model, [normal(8, 4)], 1.0)
    assert losses[-1] < losses[0] and gradients["body"]["weights"]["v"][...].any()


def test_inside_a_linen_model():
    class Outer(linen.Module):
        @linen.compact
        def __call__(self, x):
            return linen.Dense(1)(nnx.bridge.to_linen(jaxq.from_onnx, mlp().SerializeToString(), name="body")(x))

    x = normal(5, 4)
    variables = Outer().init(jax.random.key(0), x)
    gradients = jax.jit(jax.grad(lambda params: Outer().apply({**variables, "params": params}, x).sum()))(
        variables["params"]
    )
    assert gradients["body"]["weights"]["v"].any()


def test_copies_share_one_compiled_program():
    model, x, traces = jaxq.from_onnx(mlp()), normal(5, 4), []
    run = nnx.jit(lambda model: (traces.append(1), model(x))[1])
    for copy in (model, nnx.clone(model), pickle.loads(pickle.dumps(model)), jaxq.from_onnx(mlp())):
        assert_close(run(copy), model(x), 0)
    assert len(traces) == 1


@pytest.mark.parametrize("frozen", [False, True])
def test_weights_are_arguments_of_the_program(frozen):
    model = jaxq.from_onnx(
        parse("(float[N, 64] x) => (float[] y) { y = MatMul(x, w) }", w=normal(64, 64)), frozen=frozen
    )
    assert shapes(model.frozen if frozen else model.weights) == {"w": (64, 64)}
    assert len(jax.jit(lambda model, x: model(x)).lower(model, normal(1, 64)).as_text()) < 4000


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((), r'expected the 2 inputs "x": float32\[.N., 3\]; "i": int64\[1\], but got 0'),
        (({"x": 0, "j": 0},), 'but got "x", "j"'),
        ((np.ones(3), [0]), r'expected the input "x".*but got float64\[3\]'),
        ((np.ones((1, 4)), [0]), r"but got shape \[1, 4\]"),
        ((np.ones((1, 3), np.uint8), [0]), "but got uint8"),
        ((np.ones((1, 3)), [0.5]), 'expected the input "i"'),
        ((np.ones((1, 3)), [2**32]), "4294967296, which does not fit in int32"),
    ],
)
def test_wrong_inputs_say_what_was_expected(inputs, message):
    model = jaxq.from_onnx(parse("(float[N, 3] x, int64[1] i) => (float[] y) { y = Gather(x, i) }"))
    with pytest.raises(jaxq.JaxqError, match=message):
        model(*inputs)


def test_untidy_files_are_no_error(tmp_path):
    proto, x = mlp(), normal(5, 4)
    expected = jaxq.from_onnx(proto)(x)
    proto.graph.node.reverse()
    proto.graph.input.extend(onnx.helper.make_empty_tensor_value_info(t.name) for t in proto.graph.initializer)
    proto.graph.input[0].type.tensor_type.ClearField("shape")
    onnx.save(proto, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0, location="weights.bin")
    assert_close(jaxq.from_onnx(tmp_path / "model.onnx")(x), expected, 0)
    (snapshot := tmp_path / "snapshot").mkdir()  # as a download cache lays files out
    for name in ("model.onnx", "weights.bin"):
        (snapshot / name).symlink_to(tmp_path / name)
    assert_close(jaxq.from_onnx(str(snapshot / "model.onnx"))({"x": x}), expected, 0)


def test_a_deep_graph_meets_no_recursion_limit():
    body = " ".join(f"t{i + 1} = Neg(t{i})" for i in range(3000))
    model = jaxq.from_onnx(parse(f"(float[N] t0) => (float[] t3000) {{ {body} }}"))
    assert jax.eval_shape(pickle.loads(pickle.dumps(model)), normal(2)).shape == (2,)
