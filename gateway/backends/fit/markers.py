"""Cache markers: `cache_control`, with which a request tells Claude how much of its prompt to keep."""

from itertools import chain

from gateway.backends.fit.parts import MARKER, parts_of
from gateway.backends.fit.rules import Rules
from gateway.backends.objects import without
from gateway.core.json import JsonObject

_FIVE_MINUTES = {"type": "ephemeral"}


def fit_markers(body: JsonObject, rules: Rules) -> None:
    """Changes the body and its list of messages, but no message or tool, which others may hold too."""
    messages = body["messages"]
    if rules.cache_markers == "drop" or not messages:
        body.pop(MARKER, None)
        return
    if rules.cache_markers == "set" and not _has_marker(body):
        _set_markers(body)
    if rules.api == "litellm" and (marker := body.pop(MARKER, None)):
        messages[-1] = {MARKER: marker} | messages[-1]
    if rules.api != "messages" and MARKER in chain.from_iterable(messages):
        _move_into_parts(messages, rules)


def _has_marker(body: JsonObject) -> bool:
    holders = [body, *body.get("tools", ())]
    for message in body["messages"]:
        holders += [message, *message.get("tool_calls", ())]
        if type(message["content"]) is list:
            holders += message["content"]
    return any(holder.get(MARKER) for holder in holders)


def _set_markers(body: JsonObject) -> None:
    """On what conversations share, on the end of this prompt, and on the end of the one before it.

    A marker finds only what was cached within twenty blocks of it, and one round can add more.
    """
    messages, tools = body["messages"], body.get("tools")
    roles = [message["role"] for message in messages]
    places = set()
    if roles[0] == "system" and messages[0]["content"]:
        places.add(0)
    elif tools:
        body["tools"] = [*tools[:-1], tools[-1] | {MARKER: _FIVE_MINUTES}]
    if "assistant" in roles[1:]:
        places.add(len(roles) - 2 - roles[::-1].index("assistant"))
    # Writing costs a quarter more, which a single question never earns back.
    if tools or "assistant" in roles:
        places.add(len(roles) - 1)
    for place in places:
        messages[place] = messages[place] | {MARKER: _FIVE_MINUTES}


def _move_into_parts(messages: list[JsonObject], rules: Rules) -> None:
    """Over Chat Completions a marker is on a part. That of a message without parts goes to the next one."""
    marker = None
    for place, message in enumerate(messages):
        if not (marker := message.get(MARKER) or marker):
            continue
        message = messages[place] = without(message, MARKER)
        if rules.api == "litellm" and message["role"] == "tool":
            message[MARKER], marker = marker, None
        elif parts := parts_of(message["content"]):
            message["content"], marker = [*parts[:-1], parts[-1] | {MARKER: marker}], None
