"""Reads the errors that providers send, in all their shapes."""

import re
from collections.abc import Mapping

from gateway.backends.failure import BAD_CALL, Failure
from gateway.core.json import as_text, parse_json
from gateway.core.retry_after import retry_after

_CODE = re.compile(r"[A-Za-z][\w.-]{0,63}", re.ASCII)
_TOO_LONG = re.compile(
    r"context[ _](length|window|size|limit)|(prompt|input) (is )?too long|input token count.{0,40}exceeds"
    r"|maximum (prompt|model) length|too many (input )?tokens(?!, please wait)|exceeded model token limit"
    r"|reduce the length of the messages|input tokens exceed|`max_new_tokens` must be <=",
    re.I,
)
_ACCOUNT = re.compile(
    r"credit balance is too low|specified API usage limits|API key (not valid|expired)", re.I
)
_MODERATED = re.compile(r"requires moderation|input was flagged", re.I)
_STATUS_OF_NAME = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "rate_limit_error": 429,
    "rate_limit_exceeded": 429,
    "insufficient_quota": 429,
    "overloaded_error": 503,
}


def refused(status: int, body: str, headers: Mapping[str, str]) -> Failure:
    """An HTTP error. A body that is not JSON is some proxy's page, and is left out."""
    try:
        return reported(parse_json(body), status, retry_after(headers))
    except ValueError:
        return reported(None, status, retry_after(headers))


def reported(error: object, status: int | None = None, wait: float | None = None) -> Failure:
    """An error in any provider's JSON. One that came under status 200 may name a status of its own."""
    if isinstance(error, list) and error:
        error = error[0]
    if isinstance(error, dict) and error.get("error") and isinstance(error["error"], dict):
        error = error["error"]
    fields = error if isinstance(error, dict) else {"message": error}
    detail = as_text(fields.get("message") or fields.get("error") or fields.get("detail") or "")
    code, param = fields.get("code"), fields.get("param")
    if status is None:
        names = (_STATUS_OF_NAME.get(str(name)) for name in (code, fields.get("type")))
        named = (fields.get("status_code"), code, *names)
        status = next((number for number in named if type(number) is int and 400 <= number < 600), 500)
    said = f"{code} {detail}"
    if status == 403 and _MODERATED.search(said):
        return Failure("refused the request", "content_filter", status=400, detail=detail)
    if code == "tool_use_failed":
        return Failure("failed to make a call", BAD_CALL, their_code=code, detail=detail, passing=True)
    if status == 413 and code == "rate_limit_exceeded":
        status = 429
    if status in (401, 402, 403, 407) or (status == 400 and _ACCOUNT.search(said)):
        # Such messages quote parts of the key, and name the account.
        what = f"refused the gateway's credentials (status {status}); check its api_key and account"
        return Failure(what, "backend_credentials")
    what, our_code, our_status = _meaning(status)
    if status in (400, 413, 422, 500) and _TOO_LONG.search(said):
        what, code, our_code, our_status = "refused the request", None, "context_length_exceeded", 400
    return Failure(
        what,
        our_code,
        their_code=code if isinstance(code, str) and _CODE.fullmatch(code) else None,
        status=our_status,
        detail=detail,
        param=param if isinstance(param, str) else None,
        passing=(status in (408, 409, 429) or status >= 500) and code != "insufficient_quota",
        retry_after=wait,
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
