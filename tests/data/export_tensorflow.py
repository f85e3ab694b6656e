"""Writes small models with random weights through tf2onnx, into exported/. Run by `nox -s exports`."""

import pathlib

import keras
import tensorflow as tf
import tf2onnx
from keras import layers

keras.utils.set_random_seed(0)


def cnn():
    x = keras.Input((12, 12, 3))
    y = layers.ReLU(6.0)(layers.BatchNormalization()(layers.Conv2D(6, 3, 2, "same")(x)))
    y = y + layers.DepthwiseConv2D(3, padding="same", activation="swish")(y)
    y = layers.Conv2DTranspose(4, 3, 2, "same")(layers.UpSampling2D(interpolation="bilinear")(layers.MaxPool2D()(y)))
    return keras.Model(x, layers.Dense(3, "softmax")(layers.GlobalAveragePooling2D()(y)))


def recurrent():
    x = keras.Input((5, 4))
    y = layers.Bidirectional(layers.LSTM(4, return_sequences=True))(x)
    y = layers.LayerNormalization()(y + layers.MultiHeadAttention(2, 4)(y, y))
    return keras.Model(x, layers.Dense(2)(layers.GRU(4)(y)))


def fake_quantized():
    x = keras.Input((8, 8, 3))
    y = x
    for layer in (layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(3)):
        y = layer(layers.Lambda(lambda t: tf.quantization.fake_quant_with_min_max_args(t, -2, 3))(y))
    return keras.Model(x, y)


for build, opset in [(cnn, 11), (recurrent, 15), (fake_quantized, 13)]:
    model = build()
    for weight in model.weights:
        weight.assign(weight + tf.random.uniform(weight.shape, 0, 0.1))
    signature = [tf.TensorSpec(model.input_shape, name="x")]
    path = pathlib.Path(__file__).parent / f"exported/tf2onnx_{build.__name__}.onnx"
    tf2onnx.convert.from_function(tf.function(model), signature, opset, output_path=str(path))
