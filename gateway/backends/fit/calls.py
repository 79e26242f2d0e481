"""The calls in a conversation as its backend takes them, each followed by exactly one result."""

import hashlib
from collections.abc import Mapping

from msgspec import Raw, Struct

from gateway.backends.fit.parts import MARKER, parts_of, simplest, text_part
from gateway.backends.fit.rules import Rules
from gateway.backends.fit.tools import INPUT, Toolset
from gateway.backends.objects import without
from gateway.core.chat import INSTRUCTIONS
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject, as_text, decode, encode, parse_json

FOUND = "found_tools"
"""On a search's result, the definitions of the tools that are declared there."""

_USUAL_FIELDS = frozenset({"id", "type", "function", "custom"})
_NEVER_PASSED = _USUAL_FIELDS | {"index", MARKER}
_SIGNATURE = "__thought__"
"""litellm puts Gemini's signature in a call's id, after this."""
_LONGEST_QUOTE = 2000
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
    return value if type(value) is dict else None


def pair_calls(messages: list[JsonObject], rules: Rules, tools: Toolset, found: Found) -> list[JsonObject]:
    """Each message's `content` must be text or sound parts."""
    for first, message in enumerate(messages):
        if "tool_calls" in message or message["role"] == "tool":
            return messages[:first] + _Pairing(rules, tools, found).of(messages[first:])
    return messages


class _Pairing:
    def __init__(self, rules: Rules, tools: Toolset, found: Found) -> None:
        self._rules = rules
        self._tools = tools
        self._found = dict(found)
        self._paired: list[JsonObject] = []
        self._ids: set[str] = set()
        self._awaited: dict[str, list[_Awaited]] = {}
        self._after_results: list[JsonObject] = []
        """What may not stand between a call and its result."""

    def of(self, messages: list[JsonObject]) -> list[JsonObject]:
        for message in messages:
            if (role := message["role"]) == "tool":
                self._add_result(message)
            elif self._awaited and role in INSTRUCTIONS:
                self._after_results.append(message)
            else:
                if self._awaited or self._after_results:
                    self._end_results()
                calling = role == "assistant" and "tool_calls" in message
                self._paired.append(self._with_calls(message) if calling else message)
        self._end_results()
        return self._paired

    def _end_results(self) -> None:
        for call_id, calls in list(self._awaited.items()):
            for _ in range(len(calls)):
                self._add_result({"role": "tool", "tool_call_id": call_id, "content": _NO_RESULT})
        self._paired += self._after_results
        self._after_results.clear()

    def _with_calls(self, message: JsonObject) -> JsonObject:
        if not (calls := message["tool_calls"]):
            return without(message, "tool_calls")
        if type(calls) is not list:
            raise _nameless_call()
        return {**message, "content": message["content"] or None, "tool_calls": list(map(self._call, calls))}

    def _call(self, call: object) -> JsonObject:
        if type(call) is not dict:
            raise _nameless_call()
        kind, body, broken = self._invocation(call)
        call_id, taken = as_text(call.get("id") or ""), self._rules.call_fields
        sent_id = self._new_id(call_id)
        self._awaited.setdefault(call_id, []).append(_Awaited(sent_id, broken))
        fitted: JsonObject = {"id": sent_id, "type": kind, kind: body}
        if _USUAL_FIELDS.issuperset(call):
            return fitted
        passed = call.keys() - _NEVER_PASSED if taken is None else taken
        return fitted | {key: value for key, value in call.items() if key in passed}

    def _invocation(self, call: JsonObject) -> tuple[str, JsonObject, str]:
        """A call's kind, its name and arguments, and what the model wrote if that was no JSON object."""
        function = call.get("function")
        if type(function) is dict and type(name := function.get("name")) is str:
            arguments, broken = as_text(function.get("arguments") or "{}"), ""
            tool = self._tools.by_name.get(name)
            if arguments_of(arguments) is None:
                broken, arguments = arguments, "{}"
            elif tool and tool.aliases:
                members = decode(arguments, type=dict[str, Raw])
                arguments = as_text({tool.aliases.get(key, key): raw for key, raw in members.items()})
            alias = tool.alias if tool else self._tools.alias(name)
            return "function", {"name": alias, "arguments": arguments}, broken
        match call.get("custom"):
            case {"name": str(name), "input": text} if self._rules.custom_tools:
                return "custom", {"name": self._tools.alias(name), "input": text}, ""
            case {"name": str(name), "input": text}:
                return "function", {"name": self._tools.alias(name), "arguments": as_text({INPUT: text})}, ""
        raise _nameless_call()

    def _new_id(self, call_id: str) -> str:
        if _SIGNATURE in call_id and not self._rules.signed_ids:
            call_id = call_id.partition(_SIGNATURE)[0]
        if not call_id or (
            (allowed := self._rules.call_id) and (call_id in self._ids or not allowed.fullmatch(call_id))
        ):
            call_id = hashlib.sha256(encode([call_id, len(self._ids)])).hexdigest()[:9]
        self._ids.add(call_id)
        return call_id

    def _add_result(self, message: JsonObject) -> None:
        content, given_id = message["content"], message.get("tool_call_id")
        if not (calls := self._awaited.get(call_id := as_text(given_id or ""))):
            parts = [text_part("The result of an earlier tool call:"), *parts_of(content)]
            self._after_results.append({"role": "user", "content": simplest(parts, self._rules)})
            return
        call = calls.pop(0)
        if not calls:
            del self._awaited[call_id]
        if call.broken_arguments or type(content) is list:
            message = message | {"content": self._result(parts_of(content), call.broken_arguments)}
        if call.sent_id != given_id:
            message = message | {"tool_call_id": call.sent_id}
        if call_id in self._found and (found := self._found.pop(call_id)):
            message = message | {FOUND: found}
        self._paired.append(message)

    def _result(self, parts: list[JsonObject], broken_arguments: str) -> str | list[JsonObject]:
        if broken_arguments:
            parts.append(text_part(f"The arguments that you wrote were: {broken_arguments[:_LONGEST_QUOTE]}"))
        if not self._rules.media_in_results and (media := [part for part in parts if part["type"] != "text"]):
            heading = text_part("This is attached to a tool's result above. It does not come from the user.")
            self._after_results.append({"role": "user", "content": [heading, *media]})
            parts = [part for part in parts if part["type"] == "text"]
            parts.append(text_part("Its attachments follow the results."))
        return simplest(parts, self._rules)


def _nameless_call() -> BadRequest:
    message = "Each of a message's tool_calls should have a function with a name."
    return BadRequest(message, code="invalid_value", param="messages")
