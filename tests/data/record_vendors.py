"""Records what Paddle's and OpenVINO's own kernels give, into vendors.npz. Run by `nox -s vendors`."""

import pathlib

import numpy as np
import openvino
import openvino.opset13 as opset
import paddle

f32 = np.float32


def with_neighbours(x):
    x = x.astype(f32)
    x = np.concatenate([np.nextafter(x, f32(-np.inf)), x, np.nextafter(x, f32(np.inf))], axis=-1)
    return np.where(abs(x) < 1e-30, f32(0), x)


def run_paddle(function, x, scale, bits, axis, round_type):
    qmax = 2 ** (bits - 1) - 1
    options = {
        "quant_axis": axis,
        "bit_length": bits,
        "qmin": -qmax - 1,
        "qmax": qmax,
        "round_type": round_type,
    }
    tensors = map(paddle.to_tensor, (x, scale, np.zeros_like(scale)))
    return function(*tensors, *(item for pair in options.items() for item in pair)).numpy()


def record_paddle():
    for bits, axis, scale in [(8, -1, [2.7]), (4, 0, [0.31, 127, 0]), (6, 1, [1.1, 0.02])]:
        scale, qmax = np.array(scale, f32), 2 ** (bits - 1) - 1
        x = with_neighbours(np.arange(-qmax - 3.5, qmax + 3) * scale[:, None] / qmax)
        x = np.ascontiguousarray(x.T) if axis == 1 else x
        for round_type in (0, 1):
            codes = run_paddle(paddle._legacy_C_ops.quantize_linear, x, scale, bits, axis, round_type)
            y = run_paddle(paddle._legacy_C_ops.dequantize_linear, codes, scale, bits, axis, round_type)
            yield "paddle", (x, scale, bits, axis, round_type, codes, y)


def record_openvino():
    ranges = [(-1, 1, -1, 1, 3), (-0.73, 2.1, -3.3, 0.9, 256), (0.4, 0.4, -1, 1, 2), (1.5, -0.2, 0, 1, 16)]
    for *bounds, levels in ranges:
        bounds = np.array(bounds, f32)
        x = with_neighbours(bounds[0] + np.arange(-2, levels + 1, 0.5) / (levels - 1) * (bounds[1] - bounds[0]))
        parameter = opset.parameter(x.shape, f32)
        node = opset.fake_quantize(parameter, *(opset.constant(bound) for bound in bounds), levels)
        y = openvino.Tensor(openvino.Type.f32, x.shape)
        openvino.Model([node], [parameter]).evaluate([y], [openvino.Tensor(x)])
        yield "openvino", (x, bounds, levels, y.data.copy())


cases = [*record_paddle(), *record_openvino()]
arrays = {f"{vendor}:{i}:{j}": array for i, (vendor, case) in enumerate(cases) for j, array in enumerate(case)}
np.savez_compressed(pathlib.Path(__file__).with_name("vendors.npz"), **arrays)
