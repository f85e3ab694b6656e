"""Draws the manual's pictures from jaxq's own functions: python docs/draw.py"""

import pathlib
import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot
from sklearn.datasets import load_digits

import jaxq

ROOT = pathlib.Path(__file__).parents[1]
QUANTIZERS = {
    "int_quant(x, s, 0, 3)": lambda x, s: jaxq.int_quant(x, s, 0, 3),
    "float_quant(x, s / 2, 2, 1)": lambda x, s: jaxq.float_quant(x, s / 2, 2, 1),
    "bipolar_quant(x, s)": jaxq.bipolar_quant,
    "trunc(x, s / 4, 0, 8, 3, out_scale=s)": lambda x, s: jaxq.trunc(x, s / 4, 0, 8, 3, out_scale=s),
    "multi_threshold(x, [[-s, s / 2, 2 * s]])": lambda x, s: jaxq.multi_threshold(x, [[-s, s / 2, 2 * s]]),
    "quantize_linear(x, s, dtype='int2')": lambda x, s: jaxq.quantize_linear(x, s, dtype="int2", float_codes=True),
    "dequantize_linear(x, s, 1)": lambda x, s: jaxq.dequantize_linear(x, s, 1.0),
    "fake_quantize(x, -3 * s, 3 * s, -2, 2, 5)": lambda x, s: jaxq.fake_quantize(x, -3 * s, 3 * s, -2, 2, 5),
    "paddle.quantize_linear(x, 3 * s, bit_length=3)": lambda x, s: jaxq.paddle.quantize_linear(x, 3 * s, bit_length=3),
}


def quantizers():
    figure, axes = pyplot.subplots(3, 3, figsize=(10, 7.5), sharex=True, layout="constrained")
    x = jnp.linspace(-5.5, 5.5, 2201)
    for plot, (title, function) in zip(axes.flat, QUANTIZERS.items(), strict=True):
        y, slopes = jax.vmap(jax.value_and_grad(function, (0, 1)), (0, None))(x, 1.0)
        for curve, label, width in zip((y, *slopes), ("result", "slope in x", "slope in s"), (2.2, 1.4, 1)):
            plot.plot(x, curve, label=label, linewidth=width)
        plot.set_title(textwrap.fill(title, 34), fontsize=9, family="monospace")
        plot.grid(alpha=0.3)
    figure.legend(*plot.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("x, with s = 1")
    return figure


def patches():
    image = np.arange(1, 10).reshape(1, 1, 3, 3)
    columns = jaxq.unfold(image, 2)
    arrays = {
        "x": image,
        'pad(x, [0, 1, 0, 1],\n"reflect", axes=[2, 3])': jaxq.pad(image, [0, 1, 0, 1], "reflect", axes=[2, 3]),
        "unfold(x, 2)": columns,
        "col2im(unfold(x, 2),\n(3, 3), 2)": jaxq.col2im(columns, (3, 3), 2),
    }
    figure, axes = pyplot.subplots(1, 4, figsize=(10, 3.2), layout="constrained")
    for plot, (title, array) in zip(axes, arrays.items()):
        plot.imshow(array := np.squeeze(array), cmap="Blues", vmin=0, vmax=30)
        for (row, column), value in np.ndenumerate(array):
            plot.text(column, row, value, ha="center", va="center")
        plot.set_title(title, fontsize=9, family="monospace")
        plot.set_axis_off()
    return figure


if __name__ == "__main__":
    digits = load_digits().images[:200, None].astype(np.float32) / 16
    summary = jaxq.summary(jaxq.from_onnx(ROOT / "examples/digits_w4a4.onnx"), digits)
    figures = {"quantizers": quantizers(), "patches": patches(), "errors": summary.plot_errors()}
    for name, figure in (figures | {"distributions": summary.plot_distributions("/(stem|block).*")}).items():
        figure.savefig(ROOT / f"docs/images/{name}.png", dpi=90)
