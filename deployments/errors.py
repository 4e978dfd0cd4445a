"""Errors whose message is written for the person who will read it.

They keep their type and fields across a Ray handle. Any other exception is a bug: it is logged,
and the client is told only that something failed.
"""


class FleetError(Exception):
    """An expected failure. Its message holds no traceback and no prompt text."""


class InvalidRequest(FleetError):
    """The request cannot be served as written. `field` names the part at fault."""

    def __init__(self, message: str, field: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.field = field
        self.code = code


class UnknownModel(InvalidRequest):
    """The fleet has no such model."""


class AdapterRefused(InvalidRequest):
    """The adapter's files cannot be served."""

    @classmethod
    def because(cls, name: str, cause: str) -> "AdapterRefused":
        return cls(f"adapter '{name}' cannot be served: {cause}", "model", "adapter_refused")


class PromptTooLong(InvalidRequest):
    """`tokens` is an estimate when the text was too long to tokenise."""

    def __init__(
        self, message: str, field: str | None = None, tokens: int = 0, maximum: int = 0
    ) -> None:
        super().__init__(message, field, "context_length_exceeded")
        self.tokens = tokens
        self.maximum = maximum


class TooLarge(InvalidRequest):
    """An upload is over a limit of size or of duration."""


class Overloaded(FleetError):
    """The model's queue is full."""


class Unavailable(FleetError):
    """No replica of the model can take the request."""


class Yielded(FleetError):
    """A replica has no room for a background call just now. The ingress sends it again."""


class DeadlineExceeded(FleetError):
    """The request's deadline passed before its answer was ready."""


class EngineFailure(FleetError):
    """The model failed while it worked on the request."""


class LoadError(FleetError):
    """A model cannot be found, read or loaded. For the operator: it may name local paths."""

    def __init__(self, message: str, transient: bool = False) -> None:
        super().__init__(message)
        self.transient = transient


class HandOver(LoadError):
    """A backend that `auto` chose finds at load that `backend` must run the model."""

    def __init__(self, message: str, backend: str) -> None:
        super().__init__(message)
        self.backend = backend
