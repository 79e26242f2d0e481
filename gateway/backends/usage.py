"""How many tokens a round took: as the backend counted them, or else as we estimate."""

from collections.abc import Iterable

from gateway.backends.objects import objects_in
from gateway.core.chat import Choice, Message, RoundRequest, fields_of, text_of
from gateway.core.json import JsonObject, as_text

_NUMBERS, _MOST = (int, float), 2**40
_CHARACTERS_PER_TOKEN = 4
_TOKENS_PER_ATTACHMENT = 1500
_ATTACHMENTS = ("document", "file", "image", "image_url")
_ALSO_CALLED = {
    "cached_tokens": "cached_tokens",
    "num_cached_tokens": "cached_tokens",
    "prompt_cache_hit_tokens": "cached_tokens",
    "cache_creation_input_tokens": "cache_write_tokens",
}
"""What others put beside the three counts, with its name in OpenAI's `prompt_tokens_details`."""


def count(value: object) -> int:
    return int(value) if isinstance(value, _NUMBERS) and 0 < value < _MOST else 0


def read_usage(usage: object) -> JsonObject | None:
    """The backend's usage in OpenAI's dialect, with sound counts, or None if it counted nothing."""
    if not isinstance(usage, dict):
        return None
    prompt = usage["prompt_tokens"] = count(usage.get("prompt_tokens"))
    completion, total = count(usage.get("completion_tokens")), count(usage.get("total_tokens"))
    if total < prompt + completion:
        total = prompt + completion
    elif prompt:  # xAI and Gemini bill reasoning as output, and count it only in the total.
        completion = total - prompt
    usage["completion_tokens"], usage["total_tokens"] = completion, total
    if len(usage) > 3:  # It has more than these counts.
        _read_details(usage)
    return usage if total else None


def _read_details(usage: JsonObject) -> None:
    for name in ("prompt_tokens_details", "completion_tokens_details"):
        if usage.get(name) is not None and not isinstance(usage[name], dict):
            del usage[name]
    for other, name in _ALSO_CALLED.items():
        if other in usage and not (details := usage.get("prompt_tokens_details") or {}).get(name):
            usage["prompt_tokens_details"] = details | {name: count(usage[other])}


def estimate(texts: Iterable[str]) -> int:
    return -(-sum(map(len, texts)) // _CHARACTERS_PER_TOKEN)


def estimate_input(request: RoundRequest) -> int:
    """An image or a file counts a flat figure, since the length of its data says little about its tokens."""
    parts = (part for each in request.messages for part in objects_in(fields_of(each).get("content")))
    attachments = sum(part.get("type") in _ATTACHMENTS for part in parts)
    text = estimate([*map(_text, request.messages), as_text(request.fields.get("tools") or "")])
    return text + attachments * _TOKENS_PER_ATTACHMENT


def estimate_output(choices: list[Choice]) -> int:
    return estimate(_text(choice.message) for choice in choices)


def _text(message: Message) -> str:
    fields = fields_of(message)
    others = (fields.get(name) or "" for name in ("tool_calls", "reasoning_content", "reasoning", "refusal"))
    return text_of(fields.get("content")) + "".join(map(as_text, others))
