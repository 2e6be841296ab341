"""Every error that Perdure raises.

PerdureError
├── ConfigurationError           a tool, agent, skill or setting is wrong
│   ├── UnknownAgentError
│   └── WrongStoreError
├── InvalidInputError            a message, id, cursor or file is wrong
│   ├── TooLargeError
│   └── NothingToResumeError
├── NotFoundError                no such session, turn or approval request, for this owner
├── NotAllowedError              the principal lacks the role
├── ConflictError                the session's state rules the request out
│   ├── SessionBusyError
│   └── AlreadyDecidedError
├── UnavailableError             Temporal, the store or a toolset cannot be reached
├── ToolCallError                raised by a tool: the model sees the text and can try again
├── OutcomeUnknown               raised by a tool: its effect may or may not have happened
├── ApprovalRequiredError        `agent.run` met a call that nobody can decide
├── BudgetExceededError
├── AgentCodeError               a hook, callback or instructions function raised
└── ModelError
    ├── ModelConnectionError, ModelRateLimitError, ModelServerError, ModelTimeoutError    retried
    ├── ModelAuthError, ModelBadRequestError, ModelContextLengthError
    └── ModelOutputError
        └── ModelOutputTruncatedError
"""

from typing import Self

from pydantic import BaseModel, ValidationError

from perdure.text import shorten, well_formed


class PerdureError(Exception):
    """`retryable` says that the cause may pass, and `retry_after` how many seconds to wait at least."""

    retryable: bool = False
    retry_after: float | None = None


class ConfigurationError(PerdureError, ValueError):
    pass


class UnknownAgentError(ConfigurationError):
    pass


class WrongStoreError(ConfigurationError):
    pass


class InvalidInputError(PerdureError, ValueError):
    pass


class TooLargeError(InvalidInputError):
    pass


class NothingToResumeError(InvalidInputError):
    pass


class NotFoundError(PerdureError, LookupError):
    pass


class NotAllowedError(PerdureError):
    pass


class ConflictError(PerdureError):
    pass


class SessionBusyError(ConflictError):
    pass


class AlreadyDecidedError(ConflictError):
    pass


class UnavailableError(PerdureError):
    retryable = True


class ToolCallError(PerdureError):
    pass


class OutcomeUnknown(PerdureError):
    pass


class ApprovalRequiredError(PerdureError):
    pass


class BudgetExceededError(PerdureError):
    pass


class AgentCodeError(PerdureError):
    pass


class ModelError(PerdureError):
    """A model call failed. `retry_after` is the wait in seconds that the provider asked for."""

    def __init__(
        self,
        message: str = "",
        *,
        retryable: bool | None = None,
        retry_after: float | None = None,
        status: int | None = None,
    ) -> None:
        super().__init__(message)
        if retryable is not None:
            self.retryable = retryable
        self.retry_after = retry_after
        self.status = status


class ModelConnectionError(ModelError):
    retryable = True


class ModelRateLimitError(ModelError):
    retryable = True


class ModelServerError(ModelError):
    retryable = True


class ModelTimeoutError(ModelError):
    retryable = True


class ModelAuthError(ModelError):
    pass


class ModelBadRequestError(ModelError):
    pass


class ModelContextLengthError(ModelError):
    pass


class ModelOutputError(ModelError):
    pass


class ModelOutputTruncatedError(ModelOutputError):
    pass


class Failure(BaseModel, frozen=True):
    """An error as data, so that a client can raise what a worker raised."""

    type: str
    message: str
    retryable: bool = False
    retry_after: float | None = None
    status: int | None = None

    @classmethod
    def of(cls, error: PerdureError) -> Self:
        # A user's subclass may not exist in the client, so its nearest ancestor here stands in.
        kind = next(base for base in type(error).__mro__ if base.__module__ == __name__)
        return cls(
            type=kind.__name__,
            message=well_formed(shorten(str(error), 8000)),
            retryable=error.retryable,
            retry_after=error.retry_after,
            status=error.status if isinstance(error, ModelError) else None,
        )

    def to_error(self) -> PerdureError:
        kind: type[PerdureError] = globals().get(self.type, PerdureError)
        error = kind(self.message, status=self.status) if issubclass(kind, ModelError) else kind(self.message)
        error.retryable, error.retry_after = self.retryable, self.retry_after
        return error


def explain(error: ValidationError) -> str:
    """Name each wrong field and its cause, without echoing the input."""
    faults = error.errors(include_url=False, include_input=False)
    lines = [": ".join(filter(None, (".".join(map(str, f["loc"])), f["msg"]))) for f in faults[:10]]
    return "; ".join(lines) + (f"; and {len(faults) - 10} more" if len(faults) > 10 else "")
