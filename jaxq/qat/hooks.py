"""The modules that `quantize` hangs into NNX layers, in place of functions that the layers already call."""

from collections.abc import Callable, Iterator
from typing import Any

from flax import nnx
from flax.nnx.nn.attention import dot_product_attention_weights

from jaxq.ops.arguments import Array
from jaxq.qat import layers, products
from jaxq.qat.layers import Site
from jaxq.qat.quantizer import Quantizer
from jaxq.qat.scheme import carried_over
from jaxq.qat.spec import Formats

_KINDS = ("Linear", "LinearGeneral", "Einsum", "Conv", "ConvTranspose", "Embed")


class LayerQuantizers(nnx.Module):
    """The quantizers of one product: `input` and `weight`, or those of attention."""

    def __init__(self, site: Site, formats: Formats, stack: tuple[int, ...] = (), earlier: Any = None) -> None:
        self.bias_bits = site.bias_bits(formats)
        self.names = tuple(schemes := site.schemes(formats))
        for name, scheme in schemes.items():
            is_weight, shape, axes = site.operands[name]
            quantizer = Quantizer(scheme.spec, shape, weight=is_weight, axes=axes, stack=stack)
            quantizer.label = f"the {name} of layer {site.path!r}"
            if isinstance(earlier, LayerQuantizers) and name in earlier.names:
                old = getattr(earlier, name)
                quantizer.update(carried_over(old.scheme, old.values, scheme))
            setattr(self, name, quantizer)

    @property
    def quantizers(self) -> dict[str, Quantizer]:
        return {name: getattr(self, name) for name in self.names}

    @property
    def functions(self) -> dict[str, layers.Quantize]:
        return {name: quantizer.checked for name, quantizer in self.quantizers.items()}


class KernelHook(LayerQuantizers):
    """A layer's `promote_dtype`."""

    wrapped: Callable[..., Any]
    notes_steps: bool

    def __call__(self, arrays: tuple[Any, ...], **options: Any) -> Any:
        arrays = tuple(self.wrapped(arrays, **options))
        return layers.quantize_promoted(self.functions, self.bias_bits, arrays, self.notes_steps)


class AttentionHook(LayerQuantizers):
    """A layer's `attention_fn`."""

    wrapped: Callable[..., Any]

    def __call__(self, *arrays: Array, **options: Any) -> Array:
        return layers.attend(self.functions, self.wrapped, dot_product_attention_weights, *arrays, **options)


def kind_of(layer: Any) -> str | None:
    """The Flax class that a layer is, unless a subclass computes by itself and so would bypass the hook."""
    for kind in _KINDS:
        if isinstance(layer, base := getattr(nnx, kind)):
            call = type(layer).__call__
            names = getattr(getattr(call, "__code__", None), "co_names", ("__call__",))
            return kind if call is base.__call__ or {"__call__", "promote_dtype"} & set(names) else None
    return None


def kernel_of(layer: Any) -> tuple[nnx.Variable[Array], tuple[int, ...]]:
    """A layer's kernel, and its shape without the axes that stacking added."""
    kind = kind_of(layer)
    if kind == "Embed":
        return layer.embedding, layer.embedding.shape[-2:]
    if kind == "LinearGeneral":
        rank = len(layer.batch_axis) + len(layer.in_features) + len(layer.out_features)
    else:
        rank = 2 if kind == "Linear" else len(layer.kernel_shape if kind == "Einsum" else (*layer.kernel_size, 0, 0))
    return layer.kernel, layer.kernel.shape[-rank:]


def _stack_of(layer: Any) -> tuple[int, ...]:
    kernel, shape = kernel_of(layer)
    return kernel.shape[: -len(shape)]


def sites_of(model: nnx.Module) -> Iterator[tuple[Site, Callable[[Formats], None]]]:
    """Each layer, with the function that gives it formats."""
    for parts, layer in list(nnx.iter_modules(model)):
        path = "/".join(map(str, parts))
        if kind := kind_of(layer):
            operands = layers.kernel_operands(kind, layer, kernel_of(layer)[1])
            site = Site(path, operands, getattr(layer, "bias", None) is not None)
            yield site, _installer(layer, "promote_dtype", KernelHook, site, layer)
        elif isinstance(layer, nnx.MultiHeadAttention):
            site = Site(path, layers.attention_operands(_unhooked(layer.attention_fn) is nnx.dot_product_attention))
            yield site, _installer(layer, "attention_fn", AttentionHook, site, layer.query)
        elif hasattr(layer, "quantization_sites"):  # an imported graph
            yield from layer.quantization_sites(path)


def _unhooked(function: Any) -> Any:
    return function.wrapped if isinstance(function, KernelHook | AttentionHook) else function


def _installer(layer: Any, attribute: str, hook_type: Any, site: Site, weighted: Any) -> Callable[[Formats], None]:
    """The state is stacked and sharded as the kernel of the layer `weighted` is."""

    def install(formats: Formats) -> None:
        earlier = getattr(layer, attribute)
        hook = hook_type(site, formats, _stack_of(weighted), earlier)
        hook.wrapped = _unhooked(earlier)
        for quantizer in hook.quantizers.values():
            quantizer.shard_like(kernel_of(weighted)[0], per_channel=quantizer.scheme.is_weight)
        hook.notes_steps = products.takes_steps(settings := products.settings(kind_of(layer), layer))
        for field, value in settings.items():
            setattr(layer, field, value)
        setattr(layer, attribute, nnx.data(hook) if hook.names else hook.wrapped)

    return install
