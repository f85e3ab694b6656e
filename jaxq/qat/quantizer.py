"""The quantizer as an NNX module."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from flax.errors import TraceContextError
from jax import lax

from jaxq.errors import JaxqError
from jaxq.ops import sharding
from jaxq.ops.arguments import Array, is_traced
from jaxq.qat.scheme import PARAMETERS, Mode, Result, State, scheme_for
from jaxq.qat.spec import Spec, spec_of

_SHARDING_METADATA = ("out_sharding", "sharding_rules", "mesh")


class Range(nnx.BatchStat):
    """What a quantizer has seen of its data."""


class Quantizer(nnx.Module):
    """Quantizes whatever passes through it.

    An activation's range is set by `calibrate`, or by the first calls in train mode. Eval mode changes no state.

    Args:
        format: A bit width, a datatype, its name or a `Spec`.
        shape: The shape of a weight, or `(features,)` for an activation. Only scales per channel need it.
        weight: Whether the tensor is a weight.
        axes: The axes that the following product sums over. By default all but the last of a weight, and
            the last of an activation. Blocks run along the last one listed.
        stack: The leading axes that the state needs for a layer that was stacked by `nnx.vmap`.

    Examples:
        >>> quantizer = Quantizer(Spec(2, method="minmax"))
        >>> quantizer(jnp.array([0.0, 0.9, 2.2, 3.0]))
        Array([0., 1., 2., 3.], dtype=float32)
    """

    def __init__(
        self,
        format: Any = 8,
        shape: tuple[int, ...] | None = None,
        *,
        weight: bool = False,
        axes: tuple[int, ...] | None = None,
        stack: tuple[int, ...] = (),
    ) -> None:
        if (spec := spec_of(format)) is None:
            raise JaxqError("a Quantizer needs a format, not None")
        if axes is None:
            axes = tuple(range(-len(shape), -1)) if weight and shape else (-2,) if weight else (-1,)
        self.scheme = scheme_for(spec, weight, None if shape is None else tuple(shape), axes)
        self.stack = stack
        self.size = int(np.prod((*stack, *shape))) if weight and shape is not None else None
        self.label = "a Quantizer"
        self.mode: Mode = "train"
        self.has_seen_data = False  # as far as is known outside jit
        self.is_calibrated = False
        self.state: dict[str, nnx.Variable[Array]] = nnx.data({})
        self.add_state()

    def shard_like(self, kernel: nnx.Variable[Array], per_channel: bool) -> None:
        """Puts the state on the kernel's devices. With `per_channel`, it is split along the kernel's axes."""
        for variable in self.state.values():
            shared = variable.ndim if per_channel and variable.ndim == kernel.ndim else len(self.stack)
            axes = [
                axis if axis < shared and n == kernel.shape[axis] else None for axis, n in enumerate(variable.shape)
            ]
            metadata = {key: value for key, value in kernel.get_metadata().items() if key in _SHARDING_METADATA}
            if names := metadata.get("out_sharding"):
                variable.set_metadata(**metadata | {"out_sharding": sharding.pick(getattr(names, "spec", names), axes)})
            variable.set_value(sharding.placed_like(variable.get_value(), kernel.get_value(), axes))
            if names and is_traced(kernel.get_value()) and jax.sharding.get_abstract_mesh().auto_axes:
                spec = nnx.get_partition_spec(variable).get_value()
                variable.set_value(lax.with_sharding_constraint(variable.get_value(), spec))

    def add_state(self, calibrating: bool = False) -> None:
        for name, value in self.scheme.initial(calibrating).items():
            if name not in self.parts:
                stacked = jnp.asarray(np.broadcast_to(value, (*self.stack, *value.shape)))
                self.state[self.scheme.stored_name(name)] = (nnx.Param if name in PARAMETERS else Range)(stacked)

    @property
    def spec(self) -> Spec:
        return self.scheme.spec

    @property
    def parts(self) -> dict[str, nnx.Variable[Array]]:
        """The state, by names without the format."""
        self.scheme.check_stored(self.label, self.state)
        prefix = self.scheme.stored_name("")
        return {name.removeprefix(prefix): variable for name, variable in self.state.items()}

    @property
    def values(self) -> State:
        return {name: variable.get_value() for name, variable in self.parts.items()}

    def update(self, values: State) -> None:
        parts = self.parts
        try:
            for name, value in values.items():
                parts[name].set_value(value)
        except TraceContextError as error:
            error.add_note(
                f"{self.label} sets its range in train mode: use nnx.jit and nnx.grad, or jaxq.calibrate first"
            )
            raise

    @property
    def bits(self) -> Array:
        """The bit width. A learned one is an array with a gradient."""
        return self.scheme.bits(self.values)

    @property
    def use_running_average(self) -> bool:
        """What `train()` and `eval()` set."""
        return self.mode == "eval"

    @use_running_average.setter
    def use_running_average(self, value: bool) -> None:
        self.mode = "eval" if value else "train"
        steps = self.values.get("steps", 1)
        self.has_seen_data = bool(value and isinstance(steps, jax.Array) and not is_traced(steps) and np.all(steps))

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`.

        Args:
            use_running_average: Whether the range stays as it is.
        """
        if use_running_average is not None:
            self.use_running_average = use_running_average

    @property
    def is_observing(self) -> bool:
        """Whether a call changes the state."""
        settled = self.is_calibrated and self.spec.scaling == "learned"
        return self.mode == "calibrate" or (self.mode == "train" and self.scheme.has_range and not settled)

    def check_range(self) -> None:
        if self.is_observing or self.has_seen_data or self.is_calibrated or not self.scheme.has_range:
            return
        # Under jit the state may have been restored since `eval()`, so that only the running program can tell.
        check, steps = functools.partial(check_steps, self.label), self.values["steps"]
        if not is_traced(steps):
            return check(steps)
        # A callback would stall an accelerator at each layer. There the result is NaN.
        lax.platform_dependent(steps, cpu=lambda steps: jax.debug.callback(check, steps), default=lambda _: None)

    def apply(self, x: Array, least: Array | None = None) -> Result:
        """The quantized values with their scale, which is at least `least`."""
        if self.stack and any(self.parts[name].shape != v.shape for name, v in self.scheme.initial().items()):
            raise JaxqError(f"{self.label} is stacked, so it must be called under nnx.scan or nnx.vmap")
        result = self.scheme(self.values, jnp.asarray(x), self.mode if self.is_observing else "eval", least)
        self.update(result.updates)
        return result

    def __call__(self, x: Array) -> jax.Array:
        return self.checked(x).values

    def checked(self, x: Array, least: Array | None = None) -> Result:
        self.check_range()
        return self.apply(x, least)


def check_steps(label: str, steps: Array) -> None:
    if not np.all(np.asarray(steps) > 0):
        raise JaxqError(f"the range of {label} was never set: call jaxq.calibrate, or train the model first")


def quantizers_of(model: nnx.Module) -> dict[tuple[Any, ...], Quantizer]:
    return {path: module for path, module in nnx.iter_modules(model) if isinstance(module, Quantizer)}
