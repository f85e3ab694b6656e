"""Fitting a clipping range to data, which comes as weighted values with a row for each scale."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxq.ops.arguments import Array
from jaxq.ops.arithmetic import bits_of, finite_or_zero

_SAMPLES = 2048  # per row
_SHRINKS = 2 ** -np.concatenate([np.arange(0, 2, 1 / 16), np.arange(2, 7, 1 / 4)], dtype=np.float32)
Bounds = tuple[Array, Array]  # low <= 0 <= high, each [rows, 1]


class Data(NamedTuple):
    values: Array  # [rows, n]
    counts: Array  # broadcasts with them
    low: Array
    high: Array


class Rows(NamedTuple):
    """A tensor with its last `shared` axes standing for one row. Reshaping it would gather it, if it is sharded."""

    x: Array
    shared: int

    @property
    def shape(self) -> tuple[int, int]:
        kept = self.x.ndim - self.shared
        return math.prod(self.x.shape[:kept]), math.prod(self.x.shape[kept:])


def extremes(rows: Rows) -> Bounds:
    finite, axes = finite_or_zero(rows.x), range(-rows.shared, 0)
    return finite.min(axes, initial=0).reshape(-1, 1), finite.max(axes, initial=0).reshape(-1, 1)


def sample(rows: Rows) -> Data:
    """Some of each row's values, and its two extremes, which a sample would miss."""
    (low, high), size = extremes(rows), rows.shape[1]
    if size <= _SAMPLES:
        return Data(finite_or_zero(rows.x).reshape(rows.shape), np.ones((1, size), np.float32), low, high)
    places = np.sort(np.random.default_rng(0).integers(size, size=_SAMPLES))
    picked = finite_or_zero(rows.x[..., *np.unravel_index(places, rows.x.shape[-rows.shared :])])
    counts = np.array([[1, 1] + [size / _SAMPLES] * _SAMPLES], np.float32)
    return Data(jnp.concatenate([low, high, picked.reshape(-1, _SAMPLES)], 1), counts, low, high)


def empty_histogram(rows: int) -> np.ndarray:
    """A bin for each value of a float32's leading bits, so that no range need be known beforehand."""
    return np.zeros((rows, 2**16 if rows == 1 else 2**13), np.float32)


def count(histogram: Array, rows: Rows) -> Array:
    shift = 33 - histogram.shape[1].bit_length()
    bins = (bits_of(finite_or_zero(rows.x)).astype(np.uint32) >> shift).astype(np.int32)
    row = jnp.arange(len(histogram)).reshape(rows.x.shape[: rows.x.ndim - rows.shared] + (1,) * rows.shared)
    # Counting in integers, because float32 stops at 2 ** 24.
    return histogram + jnp.zeros(histogram.shape, np.int32).at[row, bins].add(1).astype(np.float32)


def from_histogram(histogram: Array, low: Array, high: Array) -> Data:
    shift = 33 - histogram.shape[1].bit_length()
    centres = (np.arange(histogram.shape[1], dtype=np.uint32) << shift | 1 << shift - 1).view(np.float32)
    values = np.where(np.isfinite(centres) & (abs(centres) > 1e-37), centres, 0)
    return Data(jnp.clip(values[None], low, high), histogram, low, high)


def percentile(data: Data, percent: float) -> Bounds:
    """Cuts off as much at each end as `percent` leaves over."""
    values, counts = lax.sort_key_val(data.values, jnp.broadcast_to(data.counts, data.values.shape))
    cut = counts.sum(1, keepdims=True) * (1 - percent / 100)
    kept = (counts.cumsum(1) > cut) & (lax.cumsum(counts, 1, reverse=True) > cut)
    low, high = values.min(1, initial=0, where=kept, keepdims=True), values.max(1, initial=0, where=kept, keepdims=True)
    # A tensor may be nearly all zeros.
    return jnp.where(high > low, low, data.low), jnp.where(high > low, high, data.high)


def least_error(data: Data, quantize: Callable[[Array, Bounds], Array]) -> Bounds:
    """Tries ever narrower ranges, and keeps that with the least squared error."""
    reach = jnp.maximum(-data.low, data.high)

    def bounds(shrink: Array) -> Bounds:
        return jnp.maximum(data.low, -reach * shrink), jnp.minimum(data.high, reach * shrink)

    def error(shrink: Array) -> Array:
        relative = (quantize(data.values, bounds(shrink)) - data.values) / jnp.maximum(reach, 1e-30)
        return (jnp.square(relative) * data.counts).sum(1, keepdims=True)

    return bounds(jnp.asarray(_SHRINKS)[lax.map(error, _SHRINKS).argmin(0)])
