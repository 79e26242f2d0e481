"""The exceptions that cross from one package to another.

GatewayError            reaches the client, in OpenAI's shape
  BadRequest            400
  Unauthorized          401
  Forbidden             403
  NotFound              404
  TooLarge              413
  RateLimited           429
  BackendError          502, or the backend's own status where the client can act on it
  ToolsFailed           502
  Unavailable           503
    StoreUnavailable
    Stopping
CallError               ends one call; the model reads about it
  InvalidArguments      it did not run
  ToolError             it ran, and the user is at fault
  NoAnswer              it was sent, and its end was not seen
ServiceFailed           ends one call; only the log says why
ConfigError             stops a start or a reload
SettingError            becomes a ConfigError once its line is known
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


class GatewayError(Exception):
    """An error whose message is safe to show to the client."""

    status = 500
    type = "server_error"

    def __init__(
        self,
        message: str,
        *,
        code: str,
        param: str | None = None,
        status: int | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param
        self.status = status or self.status
        self.headers = dict(headers or {})

    def body(self) -> dict[str, dict[str, str | None]]:
        return {"error": {"message": self.message, "type": self.type, "param": self.param, "code": self.code}}


class BadRequest(GatewayError):
    status = 400
    type = "invalid_request_error"


class Unauthorized(GatewayError):
    status = 401
    type = "authentication_error"


class Forbidden(GatewayError):
    status = 403
    type = "permission_error"


class NotFound(BadRequest):
    status = 404


class TooLarge(BadRequest):
    status = 413


class RateLimited(GatewayError):
    status = 429
    type = "rate_limit_error"


class BackendError(GatewayError):
    status = 502
    type = "backend_error"


class ToolsFailed(GatewayError):
    status = 502


class Unavailable(GatewayError):
    status = 503


class StoreUnavailable(Unavailable):
    """The store gave no answer in time. A commit that raises this may still have been applied."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"The gateway's store is unavailable: {cause}.", code="store_unavailable")


class Stopping(Unavailable):
    """For a request that is cancelled because it has outlasted `limits.shutdown_grace`."""

    def __init__(self) -> None:
        super().__init__("The gateway stopped before it could answer.", code="gateway_stopping")


def error_type(error: BaseException) -> str:
    """A short name for how something ended, from a small set, as spans and metrics want it."""
    if isinstance(error, GatewayError):
        return error.code
    return type(error).__name__ if isinstance(error, Exception) else "client_left"


def drop_tracebacks(error: BaseException | None) -> None:
    """For an error that is dealt with. It and its frames form a cycle, which keeps the request in memory."""
    while error:
        error.__traceback__, error = None, error.__context__


class CallError(Exception):
    """Ends one call, not the turn."""


class InvalidArguments(CallError):
    """The arguments do not fit the tool. The model reads the message."""


class ToolError(CallError):
    """Raise this from a tool when the user is at fault. The model reads the message."""


class NoAnswer(CallError):
    """A request reached a tool's service, or may have, and no answer came: a write is then `unknown`."""


class ServiceFailed(Exception):
    """A tool's service cannot be used, and the user is not at fault."""


@dataclass(frozen=True, order=True)
class Fault:
    """One thing wrong in a file. Lines and columns count from 1; 0 means the file as a whole."""

    file: str
    line: int
    column: int
    message: str

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}:{self.column}" if self.line else self.file
        return f"{place}: {self.message}"


class ConfigError(Exception):
    """Every fault that was found, one a line."""

    def __init__(self, faults: Iterable[Fault]) -> None:
        self.faults = sorted(set(faults))
        super().__init__("\n".join(map(str, self.faults)))


class SettingError(Exception):
    """A setting that proved unusable only when it was put to work, such as a tool file that does not import.

    `path` leads to it in `gateway.yaml`, so that the loader can turn this into a `Fault` with a line.
    """

    def __init__(self, message: str, *path: str | int) -> None:
        super().__init__(message)
        self.path = path
