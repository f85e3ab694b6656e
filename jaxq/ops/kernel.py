"""Compiled bodies of the public functions.

Each is a `jax.jit` of its own. An eager call is then one fused loop, a repeated call is traced once,
and the exporter can recognise the call in a jaxpr by its name.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax

_CALLS: dict[str, tuple[str, dict[str, Any]]] = {}


def kernel(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `body`. Positional arguments are arrays, and keywords are hashable, static options."""

    @functools.cache
    def specialize(**options: Any) -> Callable[..., Any]:
        def call(*arrays: Any) -> Any:
            return body(*arrays, **options)

        function = body.__name__.lstrip("_")
        call.__name__ = f"jaxq_{function}_{len(_CALLS)}"
        _CALLS[call.__name__] = function, options
        return jax.jit(call)

    return lambda *arrays, **options: specialize(**options)(*arrays)


def identify(jit_name: str) -> tuple[str, dict[str, Any]] | None:
    """The kernel and the options behind a `jit` equation's name, if it is one of ours."""
    return _CALLS.get(jit_name)
