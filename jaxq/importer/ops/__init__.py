"""The operators, by family. Importing a module registers its operators."""

from jaxq.importer.ops import (  # noqa: F401
    casts,
    control,
    elementwise,
    expanded,
    indexing,
    layers,
    microsoft,
    normalization,
    packed,
    pooling,
    qonnx,
    quantization,
    random,
    recurrent,
    reductions,
    resize,
    sampling,
    sequences,
    shapes,
    signal,
)
