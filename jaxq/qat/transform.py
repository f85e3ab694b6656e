"""`quantize`: a float model in, a quantized copy out."""

from collections.abc import Sequence
from typing import Any

from flax import linen, nnx

from jaxq.qat import hooks
from jaxq.qat.linen import QuantizedLinen, warn_of_float
from jaxq.qat.quantizer import quantizers_of
from jaxq.qat.spec import Policy, Rule


def quantize(
    model: Any, weights: Any = 8, activations: Any = 8, *, bias: Any = "auto", rules: Sequence[Rule] = ()
) -> Any:
    """Returns a copy of a model in which each layer quantizes its weights and its input.

    The copy trains with the usual loop, and the model's own parameters keep their paths. Quantizing a
    quantized model changes its formats and keeps its weights.

    Args:
        model: An NNX module, a Linen module, or a model from `from_onnx`.
        weights: A bit width, a datatype, its name or a `Spec`. None leaves them in float.
        activations: Likewise, for the input of each layer and the operands of attention.
        bias: The bit width of biases, on the grid of the accumulator, or None for float. `"auto"` is 32
            where weights and inputs are both 8-bit integers with fixed scales, and otherwise None.
        rules: Other formats for some layers.

    Examples:
        >>> model = quantize(nnx.Linear(3, 2, rngs=nnx.Rngs(0)), weights=4, activations="e4m3fn")
        >>> ["/".join(path) for path, _ in nnx.to_flat_state(nnx.state(model, nnx.Param))][:3]
        ['bias', 'kernel', 'promote_dtype/input/state/e4m3fn_log_gain']
    """
    policy = Policy(weights, activations, bias, rules)
    if isinstance(model, linen.Module):
        return QuantizedLinen(model.float_model if isinstance(model, QuantizedLinen) else model, policy)
    if not isinstance(model, nnx.Module):
        raise TypeError(f"expected a Flax module, not {type(model).__name__}")

    model = nnx.clone(model)
    flags = (getattr(module, "use_running_average", None) for _, module in nnx.iter_modules(model))
    evaluating = next((flag for flag in flags if flag is not None), False)
    sites = list(hooks.sites_of(model))
    policy.check([site.path for site, _ in sites])
    placed = set(quantizers_of(model).values())
    for site, install in sites:
        install(policy.formats(site.path))
    for quantizer in quantizers_of(model).values():
        if quantizer not in placed:
            quantizer.use_running_average = evaluating
    warn_of_float(_float_shapes(model, reachable=True))
    return model


def float_parameters(model: nnx.Module) -> dict[str, tuple[int, ...]]:
    """The path and shape of each parameter that no quantizer of `quantize` covers."""
    return _float_shapes(model, reachable=False)


def _float_shapes(model: nnx.Module, reachable: bool) -> dict[str, tuple[int, ...]]:
    """With `reachable`, leaves out what stays in float only because the user said so."""
    covered: list[Any] = [
        variable for quantizer in quantizers_of(model).values() for variable in quantizer.state.values()
    ]
    stacked = {}
    layer: Any
    for path, layer in nnx.iter_modules(model):
        if hooks.kind_of(layer):
            hook, (kernel, shape) = layer.promote_dtype, hooks.kernel_of(layer)
            covered += [kernel] if reachable or "weight" in getattr(hook, "names", ()) else []
            covered += [getattr(layer, "bias", None)] if reachable or getattr(hook, "bias_bits", None) else []
            stacked[path[:1]] = kernel.ndim - len(shape)
        elif hasattr(layer, "quantized_weights"):
            covered += layer.quantized_weights(reachable)
        elif reachable and any(
            isinstance(child, hooks.Quantizer) and child.scheme.is_weight for child in vars(layer).values()
        ):
            covered += [child for child in vars(layer).values() if isinstance(child, nnx.Param)]
    known = set(map(id, covered))
    return {
        "/".join(map(str, path)): variable.shape[stacked.get(path[:1], 0) * reachable :]
        for path, variable in nnx.iter_graph(model)
        if isinstance(variable, nnx.Param) and id(variable) not in known
    }
