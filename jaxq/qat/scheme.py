"""One quantizer as a pure function of its state, for NNX, Linen and imported models alike.

A scale is a range, divided by the highest code, times a learned gain. A weight's range follows its
current values, so that it suits whatever is loaded or learned later. An activation's range is state.
"""

import dataclasses
import functools
import math
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq import ops
from jaxq.errors import JaxqError
from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import binade, clip, divide, fence, with_gradient_of
from jaxq.ops.integer import int_range
from jaxq.ops.minifloat import round_mantissa
from jaxq.ops.rounding import round_through
from jaxq.ops.sharding import on_auto_axes, partition_of
from jaxq.qat import ranges
from jaxq.qat.ranges import Bounds
from jaxq.qat.spec import Grid, Spec

WARM_UP = 50  # calls in training that set a learned activation range
_PACE = 3.0  # how much faster than a weight a log gain or a bit width moves under Adam
_MOST_LOG_GAIN = 8.0
_LEAST_SCALE = 2.0**-60  # for tensors of zeros; the product of two is still a normal number
# The highest code's least-error place for normal data, in standard deviations, by signed bit width.
_NORMAL_REACH = {1: 0.8, 2: 1.05, 3: 1.8, 4: 2.4, 5: 2.9}

PARAMETERS = ("log_gain", "bit_shift")  # the rest of the state is not trained
SCRATCH = ("histogram", "extremes", "fitted")  # state that exists only during calibration
State = dict[str, Array]
Mode = Literal["eval", "train", "calibrate"]


class Result(NamedTuple):
    values: Array
    scale: Array | None  # None for blocks, and for activations during calibration
    updates: State
    code_bits: int | None = None  # see `Scheme.code_bits`


@dataclasses.dataclass(frozen=True)
class Scheme:
    spec: Spec
    is_weight: bool
    axes: tuple[int, ...]  # that the layer sums over, counted from the end
    channels: tuple[int, ...] = ()  # the shape of a scale per channel

    def __post_init__(self) -> None:
        if self.is_weight and (self.spec.scaling == "moving_average" or self.spec.granularity == "token"):
            raise JaxqError("moving averages and scales per token are for activations, not for weights")

    @property
    def granularity(self) -> str:
        return self.spec.granularity or ("channel" if self.is_weight else "tensor")

    @functools.cached_property
    def grid(self) -> Grid:
        grid = self.spec.grid
        if grid.signed is None and (self.spec.zero_point or not self.has_range):
            return grid._replace(signed=not self.spec.zero_point)
        return grid

    @property
    def has_range(self) -> bool:
        return not (self.is_weight or self.spec.scaling == "dynamic" or self.spec.grid.step)

    @property
    def code_bits(self) -> int | None:
        """7 if int8 holds `values / scale` with a code to spare, 8 if bfloat16 holds it, and otherwise None."""
        grid = self.grid
        if grid.minifloat:
            return 8 if grid.minifloat.mantissa_bits < 8 else None
        bits = grid.bits * (2 if self.spec.learn_bits else 1)
        return None if bits > 8 else 8 if bits == 8 or grid.step else 7

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.channels if self.granularity == "channel" else ()

    def stored_name(self, part: str) -> str:
        """What a part of the state is called in a checkpoint. It names the format, so that no other can misread it."""
        grid, spec = self.grid, self.spec
        kind = {None: "auto", True: "int", False: "uint"}[grid.signed]
        words = re.findall(r"\w+", grid.minifloat.name.lower()) if grid.minifloat else [f"{kind}{grid.bits}"]
        options = {"narrow": grid.narrow, "zp": spec.zero_point, "pow2": spec.power_of_two, "bits": spec.learn_bits}
        options |= {"avg": spec.scaling == "moving_average", "channel": self.granularity == "channel"}
        return "_".join([*words, *(word for word, used in options.items() if used), part])

    def check_stored(self, label: str, stored: Iterable[str]) -> None:
        own = set(map(self.stored_name, self.initial(calibrating=True)))
        if foreign := sorted(set(stored) - own):
            raise JaxqError(
                f"{label} got the state {foreign[0]!r}, which is for another format than {self.stored_name('')[:-1]}: "
                "restore into a model with the checkpoint's formats, then change them with jaxq.quantize"
            )

    def initial(self, calibrating: bool = False) -> dict[str, np.ndarray]:
        learned = self.spec.scaling == "learned" and not self.grid.step
        shapes = {"log_gain": self._shape} if learned else {}
        shapes |= {"bit_shift": ()} if self.spec.learn_bits else {}
        shapes |= {"low": self._shape, "high": self._shape, "steps": ()} if self.has_range else {}
        if calibrating and self.has_range:
            histogram = ranges.empty_histogram(math.prod(self._shape)).shape
            shapes |= {"histogram": histogram, "extremes": (2, histogram[0], 1)}
        elif calibrating and learned:
            shapes |= {"fitted": ()}
        return {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}

    def bits(self, state: State) -> Array:
        if "bit_shift" not in state:
            return self.grid.bits
        return round_through(clip(self.grid.bits + _paced(state["bit_shift"]), 2, min(2 * self.grid.bits, 32)))

    def signed(self, state: State) -> Array:
        return (state["low"] < 0).any() if self.grid.signed is None else self.grid.signed

    def __call__(self, state: State, x: Array, mode: Mode, least: Array | None = None) -> Result:
        if not jnp.issubdtype(x.dtype, jnp.floating):
            x = x.astype(np.float32)
        if self._shape and not all(
            c in (1, n) for c, n in zip(self._shape[::-1], (*x.shape[::-1], *[0] * len(self._shape)))
        ):
            raise JaxqError(f"a quantizer with scales of shape {self._shape} got a tensor of shape {x.shape}")
        return _apply(self, state | {"least": least}, x, mode)._replace(code_bits=self.code_bits)

    def _apply(self, state: State, x: Array, mode: Mode) -> Result:
        fixed = lax.stop_gradient(x).astype(np.float32)
        updates: State = {}
        if mode != "eval" and (self.has_range or "fitted" in state):
            observe = on_auto_axes(self._observe, lambda updates: {name: partition_of(state[name]) for name in updates})
            updates = observe(lax.stop_gradient(state), fixed)
        state = state | updates
        if mode == "calibrate" and not self.is_weight:
            return Result(x, None, updates)  # later layers should see unquantized values
        if self.granularity == "block":
            return Result(self._in_blocks(state, x), None, updates)
        if self.has_range:
            usable = (state["steps"] > 0) | (mode == "train")  # in training, only zeros leave a range unset
            low, high = (jnp.where(usable, lax.stop_gradient(state[end]), np.nan) for end in ("low", "high"))
        else:
            low, high = self._current_range(fixed, self._shared_axes(x.ndim))
        return Result(*self._quantize(state, x, (low, high)), updates)

    def _shared_axes(self, rank: int) -> tuple[int, ...]:
        """The axes along which elements share a scale."""
        summed = tuple(axis % rank for axis in self.axes) if rank else ()
        if self.granularity == "tensor":
            return tuple(range(rank))
        if self.granularity == "token" or self.is_weight:
            return summed
        return tuple(axis for axis in range(rank) if axis not in summed[-1:])

    def _current_range(self, x: Array, axes: tuple[int, ...]) -> Bounds:
        spec, grid, keep = self.spec, self.grid, self.granularity != "tensor"
        if grid.step:
            return np.float32(0), np.float32(0)
        if spec.zero_point or not grid.signed:
            return x.min(axes, initial=0, keepdims=keep), x.max(axes, initial=0, keepdims=keep)
        narrow_enough = grid.bits in _NORMAL_REACH and not (grid.minifloat or spec.learn_bits)
        if narrow_enough and (spec.scaling == "learned" or grid.bits == 1):
            reach = jnp.sqrt(jnp.square(x).mean(axes, keepdims=keep)) * _NORMAL_REACH[grid.bits]
            reach = round_mantissa(reach, bits=7, mode="ROUND")  # so that the order of the sum does not show
        else:
            reach = abs(x).max(axes, initial=0, keepdims=keep)
        return -reach, reach

    def _quantize(self, state: State, x: Array, bounds: Bounds) -> tuple[Array, Array]:
        spec, grid, bits, signed, (low, high) = self.spec, self.grid, self.bits(state), self.signed(state), bounds
        zero_point: Array = 0
        last: Array
        if grid.minifloat:
            first, last = -grid.minifloat.max, grid.minifloat.max
        else:
            first, last = int_range(jnp.asarray(bits, np.float32), signed, grid.narrow)
            last = jnp.maximum(last, 1)
        if grid.step:
            scale = jnp.float32(grid.step)
        elif spec.is_mx:  # the specification's rule: the largest element's exponent becomes the format's highest
            scale = jnp.maximum(
                binade(high) * 2.0 ** (1 - math.frexp(grid.minifloat.max if grid.minifloat else 127)[1]),
                jnp.finfo(np.float32).tiny,
            )
        else:
            reach, steps = (high - low, last - first) if spec.zero_point else (jnp.maximum(-low * signed, high), last)
            scale = jnp.maximum(divide(reach, jnp.asarray(steps, np.float32)), _LEAST_SCALE)
            if spec.zero_point:
                zero_point = jnp.clip(round_through(first - lax.stop_gradient(divide(low, scale))), first, last)
            scale = self._adjusted(state, scale)

        clamp: Any = (
            "masked" if "log_gain" in state or not (self.is_weight or spec.scaling == "dynamic") else "straight_through"
        )
        if number := grid.minifloat:
            fields = number.exponent_bits, number.mantissa_bits, number.exponent_bias, number.max
            return ops.float_quant(x, scale, *fields, rounding_mode=spec.rounding_mode, clamp=clamp), scale
        options = {"narrow": grid.narrow, "rounding_mode": spec.rounding_mode, "shift_after_rounding": spec.zero_point}
        return ops.int_quant(x, scale, zero_point, bits, signed=signed, clamp=clamp, **options), scale  # type: ignore[arg-type]

    def _adjusted(self, state: State, scale: Array) -> Array:
        if "log_gain" in state:
            scale = fence(scale) * jnp.exp(clip(_paced(state["log_gain"]), -_MOST_LOG_GAIN, _MOST_LOG_GAIN))
        if (least := state.get("least")) is not None:
            scale = jnp.maximum(scale, least.reshape(scale.shape) if least.size == scale.size else least.max())
        if "log_gain" in state:
            # The last bits of exp differ between devices and between programs. Rounding up never adds clipping.
            scale = with_gradient_of(round_mantissa(scale, bits=11, mode="CEIL"), scale)
        if self.spec.power_of_two:
            mode = "ROUND" if "log_gain" in state else "CEIL"
            scale = with_gradient_of(round_mantissa(scale, bits=0, mode=mode), scale)
        return scale

    def _in_blocks(self, state: State, x: Array) -> Array:
        axis, block = self.axes[-1] % x.ndim, self.spec.block_size or 0
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        block = min(block, size)
        padded = ops.pad(x, [0, -size % block], axes=[axis]) if size % block else x
        blocks = padded.reshape(*before, padded.shape[axis] // block, block, *after)
        bounds = self._current_range(lax.stop_gradient(blocks).astype(np.float32), (axis + 1,))
        return lax.slice_in_dim(self._quantize(state, blocks, bounds)[0].reshape(padded.shape), 0, size, axis=axis)

    def _observe(self, state: State, x: Array) -> State:
        """What `x` changes in the state."""
        shared = self._shared_axes(x.ndim)

        def rows() -> ranges.Rows:
            return ranges.Rows(x.transpose(*(a for a in range(x.ndim) if a not in shared), *shared), len(shared))

        if "fitted" in state:
            return lax.cond(
                state["fitted"] > 0,
                lambda: {k: state[k] for k in ("log_gain", "fitted")},
                lambda: self._fit_gain(state, x, rows()),
            )
        if "histogram" in state:
            low, high = ranges.extremes(rows())
            extremes = jnp.stack([jnp.minimum(state["extremes"][0], low), jnp.maximum(state["extremes"][1], high)])
            histogram = ranges.count(state["histogram"], rows())
            low, high = self._fit(state, ranges.from_histogram(histogram, *extremes))
            updates = {
                "low": low,
                "high": high,
                "steps": jnp.float32(WARM_UP),
                "histogram": histogram,
                "extremes": extremes,
            }
            return updates | {name: jnp.zeros_like(state[name]) for name in ("log_gain",) if name in state}

        kept, averages = {name: state[name] for name in ("low", "high", "steps")}, self.spec.scaling == "moving_average"

        def follow() -> State:
            low, high = self._fit(state, ranges.sample(rows()))
            seen = (high > low).any()  # zeros, like a recurrent layer's first state, say nothing
            rate = seen * jnp.maximum(1 / (state["steps"] + 1), 1 - self.spec.momentum if averages else 0.1)
            moved = {"low": low, "high": high}
            return {end: kept[end] + rate * (moved[end] - kept[end]) for end in moved} | {"steps": kept["steps"] + seen}

        return follow() if averages else lax.cond(state["steps"] < WARM_UP, follow, lambda: kept)

    def _fit(self, state: State, data: ranges.Data) -> Bounds:
        low, high = data.low, data.high
        if self.spec.method == "percentile":
            low, high = ranges.percentile(data, self.spec.percentile)
        elif self.spec.method == "mse":
            plain = {name: state[name] for name in ("bit_shift",) if name in state} | {"low": low}
            low, high = ranges.least_error(data, lambda values, bounds: self._quantize(plain, values, bounds)[0])
        return low.reshape(self._shape), high.reshape(self._shape)

    def _fit_gain(self, state: State, x: Array, rows: ranges.Rows) -> State:
        """The gain that turns a weight's current range into the fitted one."""
        plain = {name: state[name] for name in ("bit_shift",) if name in state}
        fitted, current = self._fit(state, ranges.sample(rows)), self._current_range(x, self._shared_axes(x.ndim))
        wanted, found = (self._quantize(plain, x, bounds)[1] for bounds in (fitted, current))
        return {"log_gain": jnp.log(wanted / found).reshape(self._shape) / _PACE, "fitted": jnp.float32(1)}


_apply = jax.jit(Scheme._apply, static_argnums=(0, 3))  # layers of one shape are then traced once


def _paced(parameter: Array) -> Array:
    """`_PACE` times the parameter, with a gradient that leaves SGD's steps as they would be without it."""
    return with_gradient_of(_PACE * parameter, parameter / _PACE)


def scheme_for(spec: Spec, is_weight: bool, shape: tuple[int, ...] | None, axes: tuple[int, ...]) -> Scheme:
    """`shape` is the tensor's, or for an activation that of its last axes as far as the channels."""
    scheme = Scheme(spec, is_weight, tuple(axis - len(shape or ()) if axis >= 0 else axis for axis in axes))
    if scheme.granularity != "channel" or spec.scaling == "dynamic" or spec.grid.step:
        return scheme
    if shape is None:
        raise JaxqError("learning a scale per channel needs the tensor's shape")
    shared = scheme._shared_axes(len(shape))
    return dataclasses.replace(scheme, channels=tuple(1 if axis in shared else n for axis, n in enumerate(shape)))


def carried_over(old: Scheme, state: State, new: Scheme) -> State:
    """The range that an activation had under another format, as a first estimate for the new one."""
    if not (old.has_range and new.has_range and old._shape == new._shape):
        return {}

    def reach(grid: Grid) -> float:
        return 6.0 if grid.minifloat else _NORMAL_REACH.get(grid.bits + 1, 0.55 * grid.bits + 0.3)

    gain = jnp.exp(_PACE * state.get("log_gain", 0.0)) * min(reach(new.grid) / reach(old.grid), 1)
    return {"low": state["low"] * gain, "high": state["high"] * gain, "steps": jnp.minimum(state["steps"], 1)}
