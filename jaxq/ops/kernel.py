"""Compiled bodies of the public functions.

Each is a `jax.jit` of its own. An eager call is then one fused loop, a repeated call is traced once,
and the exporter can recognise the call in a jaxpr by its name.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Call(NamedTuple):
    kernel: str
    options: dict[str, Any]
    shapes: tuple[tuple[int, ...], ...]  # of the arrays that are not None, before any vmap


_CALLS: dict[str, Call] = {}
_NUMBERS = itertools.count()


def kernel(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `body`. Positional arguments are arrays, and keywords are hashable, static options."""

    @functools.cache
    def specialize(shapes: Any, **options: Any) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            return body(*arrays, **options)

        name = body.__name__.lstrip("_")
        call.__name__ = f"jaxq_{name}_{next(_NUMBERS)}"
        _CALLS[call.__name__] = Call(name, options, shapes)
        return jax.jit(call)

    @functools.wraps(body)
    def run(*arrays: Any, **options: Any) -> Any:
        return specialize(tuple(np.shape(x) for x in arrays if x is not None), **options)(*arrays)

    return run


def identify(jit_name: str) -> Call | None:
    """What is behind a `jit` equation's name, if it is one of ours."""
    return _CALLS.get(jit_name)
