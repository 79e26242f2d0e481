"""What a service's reply means for the call."""

import re

import httpx2

from gateway.core.errors import NoAnswer, ServiceFailed, ToolError
from gateway.core.json import parse_json

_TEXT = re.compile(r"text/.*|.*[/+-](?:json|ndjson|xml|yaml|urlencoded|javascript)")
_JSON = re.compile(r".*[/+]json")
_OURS = (401, 403, 407)


def result_of(response: httpx2.Response, body: bytes, limit: int, *, is_write: bool) -> object:
    status = f"{response.status_code} {httpx2.codes.get_reason_phrase(response.status_code)}".strip()
    kind = response.headers.get("content-type", "text/plain").partition(";")[0].strip().lower()
    if response.is_client_error and response.status_code not in _OURS:
        raise ToolError(f"The service answered {status}. {_text(response, kind, body, limit)}".strip())
    if is_write and response.status_code in (301, 302):
        raise NoAnswer(f"the service answered {status}, which does not say whether it acted")
    if not (response.is_success or (is_write and response.status_code == 303)):
        cure = "; only a few redirects, on the same host, are followed" if response.is_redirect else ""
        raise ServiceFailed(f"the service answered {status}{cure}")
    if not body or not response.is_success:
        return f"The service answered {status}."
    if len(body) > limit or not _JSON.fullmatch(kind):
        return _text(response, kind, body, limit)
    try:
        return parse_json(body)
    except ValueError:
        if is_write:  # It went through, and a failure would invite the model to try again.
            return f"The service answered {status}, with a body that is not valid JSON."
        raise ServiceFailed("the service's reply is not valid JSON") from None


def _text(response: httpx2.Response, kind: str, body: bytes, limit: int) -> str:
    if not _TEXT.fullmatch(kind):
        return not_shown(kind)
    text = body[:limit].decode(response.encoding or "utf-8", errors="replace")
    return f"{text}\n[Cut at {limit} bytes (limits.result_size).]" if len(body) > limit else text


def not_shown(kind: str) -> str:
    return f"[Content of type {kind[:100]}, which cannot be shown as text.]"
