"""`calibrate`: ranges from data, in one pass and in constant memory."""

import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util
from rich.console import Console
from rich.progress import track

from jaxq.errors import JaxqError
from jaxq.ops.sharding import placed_like
from jaxq.qat.linen import QuantizedLinen, is_state
from jaxq.qat.quantizer import quantizers_of
from jaxq.qat.scheme import SCRATCH, Scheme


def calibrate(
    model: Any,
    batches: Iterable[Any],
    variables: Any = None,
    *,
    method: str | None = None,
    percentile: float | None = None,
    **call_options: Any,
) -> Any:
    """Sets the ranges of a quantized model from data. That alone is post-training quantization.

    An NNX model changes in place; nothing but its quantizers does. Dropout is off, and batch norms stay in
    the mode that they are in.

    Args:
        model: What `quantize` returned, or a module with `Quantizer`s.
        batches: Each an array, or a tuple of the model's arguments. They hold no labels.
        variables: For a Linen model, its variables. Those of the float model will do.
        method: `"mse"`, `"percentile"` or `"minmax"`, in place of each `Spec`'s own.
        percentile: Likewise. It implies the method.
        **call_options: Keywords for the model, or for a Linen model's `apply`.

    Returns:
        For a Linen model, the variables with the quantizers' state. Otherwise None.
    """
    changes = {"method": method or (percentile and "percentile"), "percentile": percentile}

    def with_method(scheme: Scheme) -> Scheme:
        given: dict[str, Any] = {name: value for name, value in changes.items() if value is not None}
        return dataclasses.replace(scheme, spec=dataclasses.replace(scheme.spec, **given))

    if hasattr(batches, "shape"):
        raise JaxqError("batches must be an iterable of batches; for one array, pass [x]")
    if isinstance(model, QuantizedLinen):
        if variables is None:
            raise JaxqError("a Linen model needs its variables: variables = calibrate(model, batches, variables)")
        return _calibrate_linen(model.clone(calibration=with_method), _arguments(batches), variables, call_options)
    if not isinstance(model, nnx.Module) or not quantizers_of(model):
        raise JaxqError("the model has no quantizers: calibrate what jaxq.quantize returned")
    return _calibrate_nnx(model, _arguments(batches), with_method, call_options)


def _arguments(batches: Iterable[Any]) -> Iterator[tuple[Any, ...]]:
    console, count, finite, varied = Console(stderr=True), 0, False, False
    for batch in track(batches, "Calibrating", console=console, transient=True, disable=not console.is_terminal):
        count += 1
        batch = jax.tree.map(lambda x: np.asarray(x) if _is_foreign(x) else x, batch)
        for x in () if varied else jax.tree.leaves(batch):
            finite |= bool(jnp.isfinite(x).any())
            varied |= bool((jnp.isfinite(x) & (x != 0)).any())
        yield batch if isinstance(batch, tuple) else (batch,)
    if not finite:
        raise JaxqError("calibrate got no finite value" if count else "calibrate got no batches")
    if not varied:
        warnings.warn("calibrate got only zeros, so that the first ranges are empty", stacklevel=4)


def _is_foreign(x: Any) -> bool:
    """As a torch tensor is."""
    return hasattr(x, "__array__") and not isinstance(x, jax.Array | np.ndarray)


def _calibrate_nnx(
    model: nnx.Module, batches: Iterable[Any], with_method: Callable[[Scheme], Scheme], options: Any
) -> None:
    observer = nnx.clone(model)
    observer.set_attributes(deterministic=True, raise_if_not_found=False)
    for quantizer in quantizers_of(observer).values():
        quantizer.scheme, quantizer.mode = with_method(quantizer.scheme), "calibrate"
        quantizer.add_state(calibrating=True)

    @nnx.jit
    def observe(observer: Any, batch: Any) -> None:
        try:
            observer(*batch, **options)
        except TypeError as error:
            error.add_note(f"calibrate passed {len(batch)} argument(s): a tuple is spread, so leave labels out of it")
            raise

    for batch in batches:
        observe(observer, batch)
        jax.block_until_ready(nnx.state(observer))  # or batches would pile up in the queue

    for quantizer, observed in zip(quantizers_of(model).values(), quantizers_of(observer).values()):
        found = observed.values
        quantizer.update({name: placed_like(found[name], old) for name, old in quantizer.values.items()})
        quantizer.is_calibrated = bool(np.all(quantizer.values.get("steps", 1)))


def _calibrate_linen(model: QuantizedLinen, batches: Iterator[Any], variables: Any, options: Any) -> Any:
    @jax.jit
    def observe(variables: Any, batch: Any) -> Any:
        return model.apply(variables, *batch, mutable=True, **options)[1]["params"]

    def only(params: Any, is_kept: Callable[[tuple[str, ...]], bool]) -> Any:
        flat = traverse_util.flatten_dict(params)
        return traverse_util.unflatten_dict({p: x for p, x in flat.items() if not is_state(p) or is_kept(p)})

    # State for other formats goes. What was learned for these formats, such as bit widths, stays.
    first = next(batches)
    own = jax.eval_shape(observe, {**variables, "params": only(variables["params"], lambda _: False)}, first)
    params = only(variables["params"], traverse_util.flatten_dict(own).__contains__)
    for batch in itertools.chain([first], batches):
        params = jax.block_until_ready(observe({**variables, "params": params}, batch))
    return {**variables, "params": only(params, lambda path: not path[-1].endswith(SCRATCH))}
