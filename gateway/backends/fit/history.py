"""A conversation as its backend takes it.

Each message is fitted by what it is and by what came before it. So when a conversation grows at its end, so
does the prompt, and the provider's cache of it stays good.
"""

import hashlib
from collections.abc import Mapping

from msgspec import Raw, Struct

from gateway.backends.fit.parts import MARKER, as_users, fit_parts, parts_of, simplest, text_part
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.tools import INPUT, Toolset
from gateway.core.chat import Message, text_of
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject, as_text, decode, encode, parse_json

INSTRUCTIONS = ("system", "developer")
FOUND = "found_tools"
"""On a search's result, the definitions of the tools that are declared there."""

_OF_A_TEXT = frozenset({"role", "content"})
_OF_A_RESULT = _OF_A_TEXT | {"tool_call_id"}
_ALWAYS = _OF_A_RESULT | {"tool_calls"}
_FOR_CLIENTS = frozenset({"annotations", "approvals", "channel", "parsed"})
"""What a reply has, and no server wants back."""
_ANOTHERS = _FOR_CLIENTS | {"content_blocks", "is_error", "phase", "reasoning_items", "thinking_blocks"}
_USUAL_CALL_FIELDS = frozenset({"id", "type", "function", "custom"})
_NOT_CALL_FIELDS = _USUAL_CALL_FIELDS | {"index", MARKER}
_SIGNATURE = "__thought__"
"""litellm puts Gemini's signature in a call's id, after this."""
_LONGEST_QUOTE = 2000

_OPENING = "(The conversation starts here.)"
_NOTED = "(Noted.)"
_EMPTY = "(Empty.)"
_NO_RESULT = "Error: this call has no result."


Found = Mapping[str, list[JsonObject]]
"""Definitions of tools, by the id of the call that found them."""


class _Awaited(Struct, gc=False):
    """A call whose result has not come yet."""

    sent_id: str
    broken_arguments: str = ""


def arguments_of(text: str) -> JsonObject | None:
    """None unless the text is a JSON object."""
    try:
        value = parse_json(text)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def fit_history(
    messages: list[Message], rules: Rules, tools: Toolset, model: str, found: Found
) -> list[JsonObject]:
    """`model` is the configured one that will read it, which alone gets back what it attached."""
    history = _History(rules, tools, found)
    for message in messages:
        if isinstance(message, dict):
            history.add(message, False)
        else:
            own = message.origin == model
            # Its cache marker is the client's, whoever said the message.
            marker = {MARKER: message.extra[MARKER]} if MARKER in message.extra else {}
            history.add(message.wire(extra=own) | marker, own)
    history.end_results()
    return history.messages


class _History:
    def __init__(self, rules: Rules, tools: Toolset, found: Found) -> None:
        self.messages: list[JsonObject] = []
        self._rules = rules
        self._tools = tools
        self._found = dict(found)
        self._begun = False
        self._ids: set[str] = set()
        self._awaited: dict[str, list[_Awaited]] = {}
        self._after_results: list[JsonObject] = []

    def add(self, message: JsonObject, own: bool) -> None:
        role = message["role"]
        plain = message.keys() == (_OF_A_RESULT if role == "tool" else _OF_A_TEXT)
        if not plain or type(message["content"]) is not str:
            message = self._known_fields(message, own)
        if role == "tool":
            self._add_result(message)
        elif role in INSTRUCTIONS:
            self._add_instructions(message)
        else:
            if self._awaited or self._after_results:
                self.end_results()
            if role == "assistant":
                self._add_assistant(message, own)
            else:
                self._add_user(message)

    def end_results(self) -> None:
        """Every call has exactly one result, and nothing stands between them."""
        for call_id, calls in list(self._awaited.items()):
            for _ in range(len(calls)):
                self._add_result({"role": "tool", "tool_call_id": call_id, "content": _NO_RESULT})
        later, self._after_results = self._after_results, []
        for message in later:
            self.add(message, False)

    def _known_fields(self, message: JsonObject, own: bool) -> JsonObject:
        """A copy whose `content` is text or sound parts."""
        rules = self._rules
        fitted = {
            key: value
            for key, value in message.items()
            if value is not None and (key in _ALWAYS or self._takes(key, own))
        }
        content = fitted.setdefault("content", "")
        if type(content) is not str:
            fitted["content"] = fit_parts(content, rules)
        elif not content and "refusal" not in fitted and isinstance(message.get("refusal"), str):
            fitted["content"] = message["refusal"]
        return fitted

    def _takes(self, key: str, own: bool) -> bool:
        rules = self._rules
        if key == MARKER:
            return rules.cache_markers != "drop"
        if key == rules.reasoning_field and rules.reasoning == "refused":
            return False
        if rules.message_fields is None:
            return key not in (_FOR_CLIENTS if own else _ANOTHERS)
        return key in rules.message_fields or (own and key in rules.own_fields)

    def _add_instructions(self, message: JsonObject) -> None:
        rules, content = self._rules, message["content"]
        if self._awaited:
            self._after_results.append(message)
            return
        self.end_results()
        if rules.later_system:
            self.messages.append(message)
        elif self._begun and rules.system_turns and rules.api == "messages":
            self.messages.append(message | {"role": "system"})
        elif self._begun:
            # At the top it would change all that the provider has cached.
            message = as_users(message)
            self._add_user(message | {"content": simplest(message["content"], rules)})
        elif self.messages:
            first = self.messages.pop()
            parts = [*parts_of(first["content"]), *parts_of(content)]
            self.messages.append(first | message | {"role": "system", "content": simplest(parts, rules)})
        else:
            content = content if isinstance(content, str) else simplest(content, rules)
            self.messages.append(message | {"role": "system", "content": content})

    def _add_user(self, message: JsonObject) -> None:
        rules, content = self._rules, message["content"]
        if not rules.empty_messages and _is_blank(content):
            message = message | {"content": _EMPTY}
        elif not rules.media and type(content) is list:
            message = message | {"content": simplest(content, rules)}
        if not rules.user_after_tool and self.messages and self.messages[-1]["role"] == "tool":
            self.messages.append({"role": "assistant", "content": _NOTED})
        self._begun = True
        self.messages.append(message)

    def _add_assistant(self, message: JsonObject, own: bool) -> None:
        rules, content = self._rules, message["content"]
        if type(content) is list and not own and rules.api != "messages":
            content = message["content"] = simplest(
                [part for part in content if part["type"] == "text"], rules, ""
            )
        if calls := message.pop("tool_calls", None):
            calls = calls if isinstance(calls, list) else [None]
            message["content"], message["tool_calls"] = content or None, list(map(self._call, calls))
        elif not rules.empty_messages and _is_blank(content) and "content_blocks" not in message:
            return
        if rules.reasoning == "required":
            message = {rules.reasoning_field: ""} | message
        if rules.user_first and not self._begun:
            self.messages.append({"role": "user", "content": _OPENING})
        self._begun = True
        self.messages.append(message)

    def _call(self, call: object) -> JsonObject:
        if not isinstance(call, dict):
            raise _nameless_call()
        kind, body, broken = self._invocation(call)
        call_id, rules = as_text(call.get("id") or ""), self._rules
        sent_id = self._new_id(call_id)
        self._awaited.setdefault(call_id, []).append(_Awaited(sent_id, broken))
        fitted: JsonObject = {"id": sent_id, "type": kind, kind: body}
        if call.keys() <= _USUAL_CALL_FIELDS:
            return fitted
        taken = call.keys() - _NOT_CALL_FIELDS if rules.call_fields is None else rules.call_fields
        return fitted | {key: value for key, value in call.items() if key in taken}

    def _invocation(self, call: JsonObject) -> tuple[str, JsonObject, str]:
        """A call's kind, its name and arguments, and what the model wrote if that was no JSON object."""
        function = call.get("function")
        if isinstance(function, dict) and isinstance(name := function.get("name"), str):
            arguments, broken = as_text(function.get("arguments") or "{}"), ""
            if arguments_of(arguments) is None:
                broken, arguments = arguments, "{}"
            elif (tool := self._tools.by_name.get(name)) and tool.aliases:
                members = decode(arguments, type=dict[str, Raw])
                arguments = as_text({tool.aliases.get(key, key): raw for key, raw in members.items()})
            return "function", {"name": self._tools.alias(name), "arguments": arguments}, broken
        match call.get("custom"):
            case {"name": str(name), "input": text} if self._rules.custom_tools:
                return "custom", {"name": self._tools.alias(name), "input": text}, ""
            case {"name": str(name), "input": text}:
                return "function", {"name": self._tools.alias(name), "arguments": as_text({INPUT: text})}, ""
        raise _nameless_call()

    def _new_id(self, given: str) -> str:
        call_id = given if self._rules.signed_ids else given.partition(_SIGNATURE)[0]
        if not call_id or (
            (allowed := self._rules.call_id) and (call_id in self._ids or not allowed.fullmatch(call_id))
        ):
            call_id = hashlib.sha256(encode([call_id, len(self._ids)])).hexdigest()[:9]
        self._ids.add(call_id)
        return call_id

    def _add_result(self, message: JsonObject) -> None:
        content, call_id = message["content"], as_text(message.get("tool_call_id") or "")
        if not (calls := self._awaited.get(call_id)):
            parts = [text_part("The result of an earlier tool call:"), *parts_of(content)]
            self._after_results.append({"role": "user", "content": simplest(parts, self._rules)})
            return
        call = calls.pop(0)
        if not calls:
            del self._awaited[call_id]
        if call.broken_arguments:
            quote = f"The arguments that you wrote were: {call.broken_arguments[:_LONGEST_QUOTE]}"
            content = [*parts_of(content), text_part(quote)]
        if type(content) is list:
            parts = content if self._rules.media_in_results else self._without_media(content)
            content = simplest(parts, self._rules)
        if found := self._found.pop(call_id, None):
            message = message | {FOUND: found}
        if content is not message["content"] or call.sent_id != message.get("tool_call_id"):
            message = message | {"tool_call_id": call.sent_id, "content": content}
        self.messages.append(message)

    def _without_media(self, parts: list[JsonObject]) -> list[JsonObject]:
        if not (media := [part for part in parts if part["type"] != "text"]):
            return parts
        heading = text_part("This is attached to a tool's result above. It does not come from the user.")
        self._after_results.append({"role": "user", "content": [heading, *media]})
        texts = [part for part in parts if part["type"] == "text"]
        return [*texts, text_part("Its attachments follow the results.")]


def _nameless_call() -> BadRequest:
    message = "Each of a message's tool_calls should have a function with a name."
    return BadRequest(message, code="invalid_value", param="messages")


def _is_blank(content: str | list[JsonObject]) -> bool:
    only_text = isinstance(content, str) or all(part["type"] == "text" for part in content)
    return only_text and not text_of(content).strip()
