"""What went wrong at a backend, what may be done about it, and how much of it a client may know."""

import math
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from gateway.core.errors import BackendError, BadRequest, GatewayError, RateLimited
from gateway.core.json import as_text, parse_json

_LONGEST_MESSAGE = 2000
_CODE = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) is too long|input token count.{0,40}exceeds", re.I
)
_PRIVATE = re.compile(
    r"""\b[a-z]{2,8}://[^\s"'<>]+ | \barn:[^\s"']+ | \bprojects/[^\s"']+ | \bBearer\s+\S+
    | \b\d{1,3}(\.\d{1,3}){3}(:\d+)? | \[[0-9a-f]*:[0-9a-f]*:[0-9a-f:]*\](:\d+)?
    | \b(localhost|[\w.-]+\.(internal|local|svc))\b(:\d+)? | \b[a-z][\w.-]*:\d{4,5}\b
    | \b(sk|gsk|org|proj)[-_][\w*-]{8,}""",
    re.VERBOSE,
)
_STATUS_OF_TYPE = {"invalid_request_error": 400, "rate_limit_error": 429, "overloaded_error": 503}


class RelayedError(BackendError):
    """The client reads the backend's own code. `code` stays one of ours, as it becomes a label of metrics."""

    their_code: str | None = None

    def body(self) -> dict[str, dict[str, str | None]]:
        return {"error": super().body()["error"] | {"code": self.their_code or self.code}}


class Failure(Exception):
    """One failed try. It may quote keys and addresses, so only `public` leaves this package."""

    def __init__(
        self,
        what: str,
        code: str,
        *,
        status: int = 502,
        detail: str = "",
        their_code: str | None = None,
        param: str | None = None,
        passing: bool = False,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(what)
        self.what = what
        self.code = code
        self.status = status
        """For our client."""
        self.detail = detail
        """The backend's own words."""
        self.their_code = their_code
        self.param = param
        self.passing = passing
        """Whether the same deployment may do better in a moment."""
        self.retry_after = retry_after

    @property
    def request_at_fault(self) -> bool:
        return self.status < 500 and self.status not in (404, 429)

    def public(self, model: str, secrets: Iterable[str]) -> GatewayError:
        def scrub(text: str) -> str:
            for secret in secrets:
                text = text.replace(secret, "[hidden]")
            return _PRIVATE.sub("[hidden]", text[:_LONGEST_MESSAGE])

        ending = f": {scrub(self.detail)}" if self.detail else "."
        error = RelayedError(
            f'The backend of the model "{model}" {self.what}{ending}',
            code=self.code,
            param=self.param and scrub(self.param),
            status=self.status,
            headers=None if self.retry_after is None else {"retry-after": str(math.ceil(self.retry_after))},
        )
        error.their_code = self.their_code and scrub(self.their_code)
        if self.status < 500:
            error.type = RateLimited.type if self.status == 429 else BadRequest.type
        return error


def unreachable(why: str = "could not be reached") -> Failure:
    return Failure(why, "backend_unreachable", passing=True)


def silent(seconds: float) -> Failure:
    return Failure(f"sent nothing for {seconds:g} s", "backend_timeout", status=504)


def cut_off() -> Failure:
    return Failure("broke off its reply", "backend_cut_off")


def unreadable(why: str) -> Failure:
    return Failure(f"sent a reply that cannot be read ({why})", "backend_bad_reply")


def too_large(limit: int) -> Failure:
    return Failure(f"sent more than the {limit} bytes that reply_size allows", "backend_reply_too_large")


def refused(status: int, body: str, headers: Mapping[str, str]) -> Failure:
    """An HTTP error. A body that is not JSON is some proxy's page, and is left out."""
    try:
        return reported(parse_json(body), status, _retry_after(headers))
    except ValueError:
        return reported(None, status, _retry_after(headers))


def reported(error: object, status: int | None = None, retry_after: float | None = None) -> Failure:
    """An error in any provider's JSON. One that came under status 200 may name a status of its own."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict) and error.get("error") and isinstance(error["error"], dict):
        error = error["error"]
    fields = error if isinstance(error, dict) else {"message": error}
    detail = as_text(fields.get("message") or fields.get("error") or fields.get("detail") or "")
    code, param = fields.get("code"), fields.get("param")
    if status is None:
        named = (fields.get("status_code"), code, _STATUS_OF_TYPE.get(str(fields.get("type"))))
        status = next((number for number in named if type(number) is int and 400 <= number < 600), 500)
    if status in (401, 402, 403, 407):
        # Such messages quote parts of the key, and name the account.
        what = f"refused the gateway's credentials (status {status}); check its api_key and account"
        return Failure(what, "backend_credentials")
    what, our_code, our_status = _meaning(status)
    if our_status in (400, 413, 422) and _TOO_LONG.search(detail):
        code, our_code, our_status = None, "context_length_exceeded", 400
    return Failure(
        what,
        our_code,
        their_code=code if isinstance(code, str) and _CODE.fullmatch(code) else None,
        status=our_status,
        detail=detail,
        param=param if isinstance(param, str) else None,
        passing=(status in (408, 409, 429) or status >= 500) and code != "insufficient_quota",
        retry_after=retry_after,
    )


def _meaning(status: int) -> tuple[str, str, int]:
    match status:
        case 400 | 413 | 422:
            return "refused the request", "backend_bad_request", status
        case 404:
            return "has no such model or route; check its url and model", "backend_not_found", 404
        case 429:
            return "is over its rate limit", "rate_limit_exceeded", 429
        case 408 | 504:
            return "timed out", "backend_timeout", 504
        case 503 | 529:
            return "is unavailable", "backend_unavailable", 503
        case 301 | 302 | 303 | 307 | 308:
            return "redirects, which the gateway does not follow; check its url", "backend_error", 502
    return f"failed with status {status}", "backend_error", 502


def _retry_after(headers: Mapping[str, str]) -> float | None:
    seconds = math.nan
    with suppress(ValueError, OverflowError):
        if milliseconds := headers.get("retry-after-ms"):
            seconds = float(milliseconds) / 1000
        elif text := headers.get("retry-after"):
            seconds = parsedate_to_datetime(text).timestamp() - time.time() if ":" in text else float(text)
    return max(seconds, 0.0) if math.isfinite(seconds) else None
