"""The error that jaxq raises when it refuses something."""


class JaxqError(ValueError):
    """A refusal. The message names the argument, layer or node, and the cause."""
