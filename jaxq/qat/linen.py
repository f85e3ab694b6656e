"""Quantization of Linen models, by intercepting their layers' calls.

All of a quantizer's state is in the "params" collection, the only one that a user's `nn.scan` is sure to carry.
"""

import functools
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, traverse_util

from jaxq.errors import JaxqError
from jaxq.ops.arguments import Array, is_traced
from jaxq.qat import layers, products
from jaxq.qat.layers import Site
from jaxq.qat.quantizer import check_steps
from jaxq.qat.scheme import Result, Scheme
from jaxq.qat.spec import Policy

SUFFIX = "_quantizer"
_KINDS = {"Dense": "Linear", "DenseGeneral": "LinearGeneral"} | {
    k: k for k in ("Einsum", "Conv", "ConvTranspose", "Embed")
}
_LEAST_REPORTED = 256  # elements in a float parameter that is worth a warning


def is_state(path: tuple[str, ...]) -> bool:
    """Whether a path in "params" is a quantizer's."""
    return len(path) > 1 and path[-2].endswith(SUFFIX)


def warn_of_float(shapes: Mapping[str, tuple[int, ...]]) -> None:
    large = [path for path, s in shapes.items() if sum(n > 1 for n in s) > 1 and math.prod(s) >= _LEAST_REPORTED]
    if large:
        listed = ", ".join(f"{path!r} {shapes[path]}" for path in large)
        warnings.warn(f"no layer that jaxq knows uses these, so they stay in float: {listed}", stacklevel=3)


class QuantizedLinen(linen.Module):
    """A Linen model under a policy. It shares the model's scope, so that parameters keep their paths."""

    float_model: linen.Module
    policy: Policy
    calibration: Callable[[Scheme], Scheme] | None = None

    def setup(self) -> None:
        linen.share_scope(self, self.float_model)

    @linen.nowrap
    def apply(self, variables: Any, *args: Any, method: Any = None, **kwargs: Any) -> Any:
        """As Linen's own. A `method` is one of the float model's."""
        return super().apply(
            variables, *args, method=functools.partial(type(self).__call__, method=method or "__call__"), **kwargs
        )

    def __call__(self, *args: Any, method: str | Callable[..., Any] = "__call__", **kwargs: Any) -> Any:
        function = (
            getattr(self.float_model, method)
            if isinstance(method, str)
            else functools.partial(method, self.float_model)
        )
        paths: list[str] = []
        with linen.intercept_methods(functools.partial(self._intercept, paths)):
            result = function(*args, **kwargs)
        if self.is_initializing() or self.calibration:
            self.policy.check(list(dict.fromkeys(paths)))
            shapes = traverse_util.flatten_dict(jax.tree.map(jnp.shape, self.variables.get("params", {})), sep="/")
            reached = tuple(
                f"{path}/".removeprefix("/") + name for path in paths for name in ("kernel", "embedding", "bias")
            )
            warn_of_float(
                {
                    p: s
                    for p, s in shapes.items()
                    if p not in reached and SUFFIX not in p and not p.endswith(("/scale", "/bias"))
                }
            )
        return result

    @linen.nowrap
    def _intercept(self, paths: list[str], call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        layer: Any = context.module
        kind = next((kind for name, kind in _KINDS.items() if isinstance(layer, getattr(linen, name))), None)
        is_attention = isinstance(layer, linen.MultiHeadDotProductAttention)
        if context.method_name not in ("__call__", "attend") or not (kind or is_attention) or layer.scope is None:
            return call(*args, **kwargs)
        paths.append(path := "/".join(layer.path[len(self.path) :]))
        formats = self.policy.formats(path)
        field = "attention_fn" if is_attention else "promote_dtype"
        original = getattr(layer, field)

        def quantizers(site: Site) -> dict[str, Any]:
            schemes = site.schemes(formats)
            return {
                name: functools.partial(self._quantize, layer, path, name, scheme) for name, scheme in schemes.items()
            }

        def promote(*arrays: Any, **options: Any) -> Any:
            arrays = original(*arrays, **options)
            kernel, has_bias = arrays[min(1, len(arrays) - 1)], len(arrays) > 2 and arrays[2] is not None
            site = Site(path, layers.kernel_operands(kind or "", layer, kernel.shape), has_bias)
            return layers.quantize_promoted(
                quantizers(site), site.bias_bits(formats), arrays, products.takes_steps(fields)
            )

        @functools.wraps(original)  # the layer passes the keywords that it finds in the signature
        def attention(*arrays: Array, **options: Any) -> Array:
            site = Site(path, layers.attention_operands(original is linen.dot_product_attention))
            if not formats.activations:
                return original(*arrays, **options)
            return layers.attend(quantizers(site), original, _attention_weights, *arrays, **options)

        fields = {field: attention if is_attention else promote} | products.settings(kind, layer)
        before = {name: getattr(layer, name) for name in fields}
        vars(layer).update(fields)  # on this call's bound copy
        try:
            return call(*args, **kwargs)
        finally:
            vars(layer).update(before)

    @linen.nowrap
    def _quantize(
        self, layer: linen.Module, path: str, name: str, scheme: Scheme, x: Array, least: Array | None = None
    ) -> Result:
        label, key, writable = f"the {name} of layer {path!r}", name + SUFFIX, layer.is_mutable_collection("params")
        if scheme.spec.scaling == "moving_average":
            raise JaxqError(f"{label}: a Linen model has no moving averages; use a learned or dynamic scale")
        scheme = self.calibration(scheme) if self.calibration else scheme
        initial = scheme.initial(bool(self.calibration))
        stored: Mapping[str, Array] = layer.get_variable("params", key, {})
        if not writable:
            scheme.check_stored(label, stored)
        if not writable and set(map(scheme.stored_name, initial)) - stored.keys():
            raise JaxqError(f"{label} has no state in these variables: get them from jaxq.calibrate or from init")
        state = {part: jnp.asarray(stored.get(scheme.stored_name(part), value)) for part, value in initial.items()}
        if not writable and scheme.has_range and not is_traced(state["steps"]):
            check_steps(label, state["steps"])
        # The dummy input that `init` often gets says nothing about ranges.
        observed = writable and (self.calibration or is_traced(x) or x.min() < x.max())
        result = scheme(state, x, "calibrate" if self.calibration else "train" if observed else "eval", least)
        if writable and initial:
            state |= result.updates
            layer.put_variable("params", key, {scheme.stored_name(part): value for part, value in state.items()})
        return Result(x, None, {}) if writable and not self.calibration else result


def _attention_weights(*arrays: Array, **options: Any) -> Array:
    accepted = inspect.signature(linen.dot_product_attention_weights).parameters
    if unknown := [name for name, value in options.items() if name not in accepted and value is not None]:
        raise JaxqError(f"quantized attention does not support {unknown[0]}")
    return linen.dot_product_attention_weights(*arrays, **{k: v for k, v in options.items() if k in accepted})
