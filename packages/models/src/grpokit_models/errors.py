"""The exception that grpokit's packages share."""


class UnsupportedError(ValueError):
    """A fast path cannot serve this model, objective or machine. The message is the reason."""
