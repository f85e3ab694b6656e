"""What integer and minifloat quantizers share: scale, snap to a grid, scale back; and its gradient."""

import functools
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax

from jaxq.ops.arguments import Array, choice
from jaxq.ops.arithmetic import divide, fence, finite_or_zero, nonzero, perturbed

Clamp = Literal["masked", "straight_through"]
# (x / scale + zero_point, low, high, *details) -> (the code, the value that is tested against the bounds)
Snap = Callable[..., tuple[Array, Array]]


def is_masked(clamp: Clamp) -> bool:
    return choice("clamp", clamp, ("masked", "straight_through")) == "masked"


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def to_grid(
    snap: Snap,
    masked: bool,
    x: Array,
    scale: Array,
    zero_point: Array,
    low: Array,
    high: Array,
    *details: Array,
) -> Array:
    code, _ = snap(divide(x, scale) + zero_point, low, high, *details)
    return fence((code - zero_point) * scale)


def _to_grid_jvp(snap: Snap, masked: bool, primals: Any, tangents: Any) -> tuple[Array, Array]:
    x, scale, zero_point, low, high, *details = primals
    dx, dscale, dzero_point, dlow, dhigh = tangents[:5]
    y = to_grid(snap, masked, *primals)
    # The two signs cancel. They keep XLA from storing the forward quotient to reuse it here.
    _, rounded = snap(zero_point - divide(-x, scale), low, high, *details)

    inside = jnp.broadcast_to(dx, y.shape) if perturbed(dx) else jnp.zeros_like(y)
    everywhere = 0
    if perturbed(dscale):
        # dy/dscale is (y - x) / scale inside the range and y / scale outside it. In this form its
        # sum reads only arrays that exist anyway, and needs no temporary.
        relative = jnp.broadcast_to(dscale / nonzero(scale), y.shape)
        inside += (_negated_finite(x) if masked else -finite_or_zero(x)) * relative
        everywhere = y * relative
    if not masked:
        return y, inside + everywhere

    dy = jnp.where((rounded >= low) & (rounded <= high), inside, 0) + everywhere
    for clipped, dbound in ((rounded < low, dlow), (rounded > high, dhigh)):
        if perturbed(dbound):
            dy += jnp.where(clipped, dbound * scale, 0)
        if perturbed(dzero_point):
            dy -= jnp.where(clipped, dzero_point * scale, 0)
    return y, dy


to_grid.defjvp(_to_grid_jvp, symbolic_zeros=True)


def _negated_finite(x: Array) -> Array:
    """-x without infinities, in operations that XLA's CPU reductions absorb; a clamp or select is not."""
    lowest = jnp.finfo(x.dtype).min
    return lax.max(-lax.max(x, lowest), lowest)
