"""Writes a model to a path, so that a failure leaves what was there whole."""

import os
import pathlib
import secrets

import onnx

MOST_INLINE_BYTES = onnx.checker.MAXIMUM_PROTOBUF - 2**26  # leaves room for the graph
_LEAST_EXTERNAL_BYTES = 1024


def save(model: onnx.ModelProto, path: pathlib.Path) -> None:
    """Past 2 GB the tensors go to a file beside `path`, and `model` then refers to it."""
    path, token = pathlib.Path(os.path.realpath(path)), secrets.token_hex(4)
    # New names throughout, since the model that is there now may have its own external data.
    partial, data = (path.with_name(f"{path.name}.{token}.{suffix}") for suffix in ("partial", "data"))
    try:
        if sum(len(tensor.raw_data) for tensor in model.graph.initializer) > MOST_INLINE_BYTES:
            onnx.external_data_helper.convert_model_to_external_data(model, True, data.name, _LEAST_EXTERNAL_BYTES)
        onnx.save_model(model, partial, "protobuf")
        for written in filter(pathlib.Path.exists, (data, partial)):
            with written.open("rb+") as file:
                os.fsync(file.fileno())
        partial.replace(path)
    except BaseException as error:
        for written in filter(pathlib.Path.exists, (data, partial)):
            written.unlink()
        if isinstance(error, OSError) and error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None  # without the temporary name
        raise
