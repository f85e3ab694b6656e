"""Writes small models with random weights through paddle2onnx, into exported/. Run by `nox -s exports`."""

import pathlib
import tempfile

import paddle
import paddle2onnx
from paddle import nn

paddle.seed(0)
MODELS = {
    "cnn": (
        nn.Sequential(
            *(nn.Conv2D(3, 6, 3, padding=1), nn.BatchNorm2D(6), nn.Hardswish(), nn.MaxPool2D(2)),
            *(nn.Conv2D(6, 6, 3, groups=6), nn.PReLU(6), nn.Upsample([8, 8]), nn.AdaptiveAvgPool2D(1)),
            *(nn.Flatten(), nn.Dropout(), nn.Linear(6, 3)),
        ),
        [None, 3, 12, 12],
    ),
    "transformer": (nn.TransformerEncoderLayer(8, 2, 12, activation="gelu"), [None, 5, 8]),
}

for name, (model, shape) in MODELS.items():
    model.eval()
    with tempfile.TemporaryDirectory() as folder:
        paddle.jit.save(model, f"{folder}/model", [paddle.static.InputSpec(shape, name="x")])
        path = pathlib.Path(__file__).parent / f"exported/paddle2onnx_{name}.onnx"
        paddle2onnx.export(f"{folder}/model.json", f"{folder}/model.pdiparams", str(path), optimize_tool="None")
