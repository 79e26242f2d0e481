"""A conversation as its backend takes it.

Each message is fitted by what it is and by what came before it. So when a conversation grows at its end, so
does the prompt, and the provider's cache of it stays good.
"""

from gateway.backends.fit.calls import Found, pair_calls
from gateway.backends.fit.parts import MARKER, as_users, fit_parts, parts_of, simplest
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.tools import Toolset
from gateway.core.chat import INSTRUCTIONS, Message, text_of
from gateway.core.json import JsonObject

_OF_A_TEXT = frozenset({"role", "content"})
_OF_A_RESULT = _OF_A_TEXT | {"tool_call_id"}
_ALWAYS = _OF_A_RESULT | {"tool_calls"}
_FOR_CLIENTS = frozenset({"annotations", "approvals", "channel", "parsed"})
"""What a reply has, and no server wants back."""
_ANOTHERS = _FOR_CLIENTS | {"content_blocks", "is_error", "phase", "reasoning_items", "thinking_blocks"}
_NOT_USERS = ("assistant", "tool", *INSTRUCTIONS)

_OPENING = "(The conversation starts here.)"
_NOTED = "(Noted.)"
_EMPTY = "(Empty.)"


def fit_history(
    messages: list[Message], rules: Rules, tools: Toolset, model: str, found: Found
) -> list[JsonObject]:
    """`model` is the configured one that will read it, which alone gets back what it attached.

    Each step mends one thing, and only for a backend that needs it. None changes a message that it was given.
    """
    fitted = pair_calls(_with_known_fields(messages, rules, model), rules, tools, found)
    if not rules.empty_messages:
        fitted = list(filter(_says_something, fitted))
    if not rules.later_system:
        fitted = _with_one_system_message(fitted, rules)
    if not (rules.empty_messages and rules.media):
        fitted = [each if each["role"] in _NOT_USERS else _fit_users(each, rules) for each in fitted]
    if rules.reasoning == "required":
        blank = {rules.reasoning_field: ""}
        fitted = [blank | each if each["role"] == "assistant" else each for each in fitted]
    if rules.user_first:
        _open_with_user(fitted)
    return fitted if rules.user_after_tool else _with_results_noted(fitted)


def _with_known_fields(messages: list[Message], rules: Rules, model: str) -> list[JsonObject]:
    fitted = []
    for message in messages:
        if not isinstance(message, dict):
            own = message.origin == model
            # Its cache marker is the client's, whoever said the message.
            marker = {MARKER: message.extra[MARKER]} if MARKER in message.extra else {}
            message = _known_fields(message.wire(extra=own) | marker, rules, own)
        elif (
            message.keys() != (_OF_A_RESULT if message["role"] == "tool" else _OF_A_TEXT)
            or type(message["content"]) is not str
        ):
            message = _known_fields(message, rules, False)
        fitted.append(message)
    return fitted


def _known_fields(message: JsonObject, rules: Rules, own: bool) -> JsonObject:
    """A copy whose `content` is text or sound parts."""
    fitted: JsonObject = {}
    for key, value in message.items():
        if value is not None and (key in _ALWAYS or _takes(key, rules, own)):
            fitted[key] = value
    content = fitted.setdefault("content", "")
    if type(content) is not str:
        parts = fitted["content"] = fit_parts(content, rules)
        if message["role"] == "assistant" and not own and rules.api != "messages":
            fitted["content"] = simplest([part for part in parts if part["type"] == "text"], rules, "")
    elif "refusal" in message and not (content or "refusal" in fitted) and type(message["refusal"]) is str:
        fitted["content"] = message["refusal"]
    return fitted


def _takes(key: str, rules: Rules, own: bool) -> bool:
    if key == MARKER:
        return rules.cache_markers != "drop"
    if key == rules.reasoning_field and rules.reasoning == "refused":
        return False
    if rules.message_fields is None:
        return key not in (_FOR_CLIENTS if own else _ANOTHERS)
    return key in rules.message_fields or (own and key in rules.own_fields)


def _says_something(message: JsonObject) -> bool:
    """False for an assistant's message that can be left out."""
    if message["role"] != "assistant" or "tool_calls" in message or "content_blocks" in message:
        return True
    return not _is_blank(message["content"])


def _with_one_system_message(messages: list[JsonObject], rules: Rules) -> list[JsonObject]:
    """The leading ones become one. At the top, a later one would change all that the provider has cached."""
    fitted: list[JsonObject] = []
    for message in messages:
        if message["role"] not in INSTRUCTIONS:
            fitted.append(message)
        elif not fitted:
            content = text if type(text := message["content"]) is str else simplest(text, rules)
            fitted.append(message | {"role": "system", "content": content})
        elif len(fitted) == 1 and (first := fitted[0])["role"] == "system":
            parts = [*parts_of(first["content"]), *parts_of(message["content"])]
            fitted[0] = first | message | {"role": "system", "content": simplest(parts, rules)}
        elif rules.system_turns and rules.api == "messages":
            fitted.append(message | {"role": "system"})
        else:
            message = as_users(message)
            fitted.append(message | {"content": simplest(message["content"], rules)})
    return fitted


def _fit_users(message: JsonObject, rules: Rules) -> JsonObject:
    content = message["content"]
    if not rules.empty_messages and _is_blank(content):
        return message | {"content": _EMPTY}
    if not rules.media and type(content) is list:
        return message | {"content": simplest(content, rules)}
    return message


def _open_with_user(messages: list[JsonObject]) -> None:
    first = next((place for place, each in enumerate(messages) if each["role"] not in INSTRUCTIONS), None)
    if first is not None and messages[first]["role"] == "assistant":
        messages.insert(first, {"role": "user", "content": _OPENING})


def _with_results_noted(messages: list[JsonObject]) -> list[JsonObject]:
    """With a word of the assistant's between a result and the user's next message."""
    fitted: list[JsonObject] = []
    for message in messages:
        if fitted and fitted[-1]["role"] == "tool" and message["role"] not in _NOT_USERS:
            fitted.append({"role": "assistant", "content": _NOTED})
        fitted.append(message)
    return fitted


def _is_blank(content: str | list[JsonObject]) -> bool:
    only_text = isinstance(content, str) or all(part["type"] == "text" for part in content)
    return only_text and not text_of(content).strip()
