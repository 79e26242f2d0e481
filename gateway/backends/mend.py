"""Gives a model's calls their real names, and mends a slip in them that has only one meaning.

Nothing is added or guessed: a call that was cut short stays broken, and is refused further on.
"""

import json
import re
from typing import Any

from msgspec import Raw

from gateway.backends.fit.calls import arguments_of
from gateway.backends.fit.schemas import resolved
from gateway.backends.fit.tools import INPUT, OfferedTool, Toolset
from gateway.core.chat import AssistantMessage, ToolCall, text_of
from gateway.core.json import JsonObject, as_text, decode, encode, parse_json

_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)
_STRING_OR_LAST_COMMA = re.compile(r'"(?:[^"\\]|\\.)*+"?|[\[{]\s*+,|,(?=\s*+[\]}])', re.DOTALL)
_CONTROL = re.compile(r"[\n\r\t]")
_MARKERS = (
    re.compile(r"<(tool_call>|function[= ]|invoke |\|(python_tag|tool_call\w*)\|>)").search,
    re.compile(r"\[TOOL_CALLS\]").search,
    re.compile(r"to(ol▁call|=functions\.)").search,
    re.compile(
        r'\s*(```(json)?\s*)?\[?\s*\{\s*("type":\s*"function",\s*)?"name"'
        r'(?=:\s*"[^"]*",\s*"(arguments|parameters)")'
    ).match,
)
"""How models begin a call. As one pattern, they would be tried at each character of every reply."""
_NAME_WITHIN = 200
_TYPES = {dict: "object", list: "array", str: "string", type(None): "null"}


def mend(call: ToolCall, tools: Toolset, *, passed_on: bool = False) -> None:
    """Arguments that a client has already been given stay as they are."""
    if call.name not in tools.by_alias:
        call.name = call.name.partition("<|")[0].strip().removeprefix("functions.") or call.name
    if tool := tools.by_alias.get(call.name) or tools.by_name.get(call.name):
        call.name = tool.name
    if call.custom or passed_on:
        return
    text = call.arguments
    if (arguments := arguments_of(text)) is None:
        text = _well_formed(text)
        if (arguments := arguments_of(text)) is None:
            return
    if tool and tool.emulated and isinstance(arguments.get(INPUT), str):
        call.custom, call.arguments = True, arguments[INPUT]
    else:
        call.arguments = _mended_arguments(text, arguments, tool) if tool else text


def has_call_as_text(message: AssistantMessage, tools: Toolset) -> bool:
    """Whether the text has what a server's tool parser would have made a call of."""
    if message.calls or not tools.by_alias:
        return False
    text = text_of(message.content)
    for find in _MARKERS:
        if marker := find(text):
            following = text[marker.end() : marker.end() + _NAME_WITHIN]
            if any(word in tools.by_alias for word in re.findall(r"[\w-]+", following)):
                return True
    return False


def _well_formed(text: str) -> str:
    """Without a code fence, a second encoding, a last comma, or a bare line break in a string."""

    def tidy(token: re.Match[str]) -> str:
        if token[0].startswith('"'):
            return _CONTROL.sub(lambda control: json.dumps(control[0])[1:-1], token[0])
        return "" if token[0] == "," else token[0]

    if fenced := _FENCE.fullmatch(text.strip()):
        text = fenced[1].strip()
    text = _STRING_OR_LAST_COMMA.sub(tidy, text)
    return inner if isinstance(inner := _parsed(text), str) else text


def _mended_arguments(text: str, arguments: JsonObject, tool: OfferedTool) -> str:
    real = {
        alias: name for name, alias in tool.aliases.items() if alias in arguments and name not in arguments
    }
    if real and not _has_a_key_twice(text):
        text = as_text({real.get(key, key): raw for key, raw in decode(text, type=dict[str, Raw]).items()})
        arguments = {real.get(key, key): value for key, value in arguments.items()}
    mended = _mended(Raw(text), arguments, tool.schema, tool.schema)
    return text if mended is None or _has_a_key_twice(text) else bytes(mended).decode()


def _mended(raw: Raw, value: Any, schema: Any, root: Any) -> Raw | None:
    """None if there is nothing to mend. What needs no mending keeps its spelling, so no digit is lost."""
    if isinstance(value, str):
        if not value.startswith(("{", "[")) or _allows(schema, "string", root):
            return None
        inner = _parsed(value)
        if inner is None or not _allows(schema, _TYPES[type(inner)], root):
            return None
        return _mended(Raw(value), inner, schema, root) or Raw(value)
    if isinstance(value, dict):
        return _mended_object(raw, value, _branch(schema, "object", root), root)
    if not isinstance(value, list) or not (each := _branch(schema, "array", root).get("items")):
        return None
    raws = decode(raw, type=list[Raw])
    mended = [_mended(item, inner, each, root) for item, inner in zip(raws, value, strict=True)]
    return Raw(encode([new or old for new, old in zip(mended, raws, strict=True)])) if any(mended) else None


def _mended_object(raw: Raw, value: JsonObject, schema: JsonObject, root: Any) -> Raw | None:
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict):
        return None
    members, changed = decode(raw, type=dict[str, Raw]), False
    for name in value.keys() & properties.keys():
        if value[name] is None:
            optional = not (isinstance(required, list) and name in required)
            if optional and not _allows(properties[name], "null", root):
                del members[name]
                changed = True
        elif mended := _mended(members[name], value[name], properties[name], root):
            members[name], changed = mended, True
    return Raw(encode(members)) if changed else None


def _branches(schema: Any, root: Any) -> list[JsonObject]:
    schema = resolved(schema, root)
    branches = schema.get("anyOf") or schema.get("oneOf")
    if "type" in schema or not isinstance(branches, list):
        return [schema]
    return [resolved(branch, root) for branch in branches]


def _is_of(schema: JsonObject, kind: str) -> bool:
    """When in doubt, it is."""
    stated = schema.get("type")
    if kind == "null" and schema.get("nullable"):
        return True
    if stated is None and kind == "null" and isinstance(values := schema.get("enum"), list):
        return None in values
    return stated in (None, kind) or (isinstance(stated, list) and kind in stated)


def _allows(schema: Any, kind: str, root: Any) -> bool:
    return any(_is_of(branch, kind) for branch in _branches(schema, root))


def _branch(schema: Any, kind: str, root: Any) -> JsonObject:
    """The schema for a value of this type, if there is only one."""
    fitting = [branch for branch in _branches(schema, root) if _is_of(branch, kind)]
    return fitting[0] if len(fitting) == 1 else {}


def _parsed(text: str) -> Any:
    try:
        return parse_json(text)
    except ValueError:
        return None


def _has_a_key_twice(text: str) -> bool:
    """Such arguments have two meanings. Writing them again would choose one."""
    twice = []
    json.loads(
        text, object_pairs_hook=lambda pairs: twice.append(len(pairs) > len(dict(pairs))), parse_int=str
    )
    return any(twice)
