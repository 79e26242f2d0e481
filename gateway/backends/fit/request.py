"""The one step from a round to the request that one backend gets for it."""

import re

from msgspec import Struct
from msgspec.structs import replace

from gateway.backends.apis.base import APIS
from gateway.backends.fit.calls import FOUND, Found
from gateway.backends.fit.history import fit_history
from gateway.backends.fit.markers import fit_markers
from gateway.backends.fit.reasoning import BINDING_BETA, effort_of, fit_effort, fit_thinking
from gateway.backends.fit.rules import STEERING, UNSEEN, Rules
from gateway.backends.fit.schemas import closed
from gateway.backends.fit.tools import Toolset, name_of, toolset_of
from gateway.backends.objects import without
from gateway.core.chat import INSTRUCTIONS, Message, Native, RoundRequest
from gateway.core.json import JsonObject, as_text

BETAS = "anthropic-beta"

_CLAUDES_FIELDS = ("cache_control", "context_management", "output_config", "thinking", "top_k")
"""Those of a Messages request that Claude takes wherever it is served."""
_NOT_NATIVE = STEERING | UNSEEN | {"mcp_servers", "stream", "tool_choice", "tools", *_CLAUDES_FIELDS}
_BETA = re.compile(r"[\w.-]{1,100}", re.ASCII)


class Fitted(Struct, frozen=True):
    rules: Rules
    body: JsonObject
    """In the backend's API, without `model` and `stream`."""
    tools: Toolset
    betas: tuple[str, ...] = ()

    def headers(self, configured: dict[str, str]) -> dict[str, str]:
        """The configured headers, whose names are in lower case, with what this request adds."""
        if not self.betas:
            return configured
        betas = [*filter(None, configured.get(BETAS, "").split(",")), *self.betas]
        return configured | {BETAS: ",".join(dict.fromkeys(map(str.strip, betas)))}


def fit(request: RoundRequest, rules: Rules, model: str) -> Fitted:
    """`model` is the configured one that the request goes to. Raises `BadRequest`, and changes no input."""
    native = request.native
    body = {name: value for name, value in request.fields.items() if name not in rules.dropped}
    body.pop(FOUND, None)
    if native and native.api == "messages":
        rules = _take_from_messages(native, body, rules)
    for theirs, ours in rules.renamed:
        if (value := body.pop(theirs, None)) is not None:
            body[ours] = value
    tools = toolset_of(body.pop("tools", None), rules)
    messages = _with_format(body, rules, request.messages) if "response_format" in body else request.messages
    if note := _fit_tool_choice(body, rules, tools):
        messages = [*messages, {"role": "system", "content": note}]
    in_place = request.found is not None and rules.tools_in_place and rules.api in APIS and "tools" in body
    found = _found(request, body, tools) if in_place else {}
    body["messages"] = fit_history(messages, rules, tools, model, found)
    if in_place:
        body[FOUND] = [tool for message in body["messages"] for tool in message.get(FOUND, ())]
        placed = set(map(name_of, body[FOUND]))
        body["tools"] = [tool for tool in body["tools"] if name_of(tool) not in placed]
    fit_markers(body, rules)
    if rules.claude:
        fit_thinking(body, rules)
    else:
        fit_effort(body, rules)
    betas = _betas(native, body) if rules.claude else ()
    if api := APIS.get(rules.api):
        body = api.request(body, rules)
    elif body.get("tools") is tools.definitions:
        body["tools"] = tools.encoded
    if native and native.api == rules.api:
        _add_native(native.fields, body)
    return Fitted(rules, body, tools, betas)


def _take_from_messages(native: Native, body: JsonObject, rules: Rules) -> Rules:
    """A Messages client writes for Claude, whatever serves it, so only Claude gets what is Claude's."""
    if rules.claude:
        body |= {name: native.fields[name] for name in _CLAUDES_FIELDS if native.fields.get(name) is not None}
        if not rules.efforts and isinstance(config := body.get("output_config"), dict) and rules.thinking:
            body["output_config"] = without(config, "effort")
    elif rules.efforts and (effort := effort_of(native.fields)):
        body.setdefault("reasoning_effort", effort)
    return (
        replace(rules, cache_markers="drop") if rules.cache_markers == "keep" and not rules.claude else rules
    )


def _add_native(fields: JsonObject, body: JsonObject) -> None:
    for name, value in fields.items():
        if name not in _NOT_NATIVE:
            ours = body.setdefault(name, value)
            if isinstance(ours, dict) and isinstance(value, dict):
                body[name] = value | ours


def _found(request: RoundRequest, body: JsonObject, tools: Toolset) -> Found:
    """Each tool at the first search that found it. One that `tool_choice` names must stay at the top."""
    unplaced = {name_of(tool): tool for tool in body["tools"]}
    unplaced.pop(name_of(body.get("tool_choice")), None)
    return {
        call_id: [unplaced.pop(alias) for alias in map(tools.alias, names) if alias in unplaced]
        for call_id, names in (request.found or {}).items()
    }


def _betas(native: Native | None, body: JsonObject) -> tuple[str, ...]:
    betas = list(filter(_BETA.fullmatch, map(str.strip, native.betas if native else ())))
    if "block_binding" in body.get("thinking", ()):
        betas.append(BINDING_BETA)
    return tuple(betas)


def _with_format(body: JsonObject, rules: Rules, messages: list[Message]) -> list[Message]:
    """A format that the backend cannot enforce is asked for in the system prompt."""
    match body["response_format"]:
        case {"type": "json_schema", "json_schema": {"schema": schema} as named} if (
            "json_schema" in rules.formats
        ):
            if rules.claude:
                body["response_format"] = {
                    "type": "json_schema",
                    "json_schema": named | {"schema": closed(schema)},
                }
            return messages
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            note = f"Answer with nothing but JSON that fits this schema: {as_text(schema)}"
        case {"type": "json_object"} if "json_object" not in rules.formats:
            note = "Answer with nothing but a JSON object."
        case _:
            return messages
    del body["response_format"]
    if "json_object" in rules.formats:
        body["response_format"] = {"type": "json_object"}
    leading = (isinstance(message, dict) and message["role"] in INSTRUCTIONS for message in messages)
    end = next((position for position, is_leading in enumerate(leading) if not is_leading), len(messages))
    return [*messages[:end], {"role": "system", "content": note}, *messages[end:]]


def _fit_tool_choice(body: JsonObject, rules: Rules, tools: Toolset) -> str | None:
    """Puts the tools in the body. Returns what to tell a model whose backend cannot enforce the choice."""
    choice, definitions = body.pop("tool_choice", None), tools.definitions
    if choice is None and definitions:
        body["tools"] = definitions
        return None
    match choice:
        case {"type": "allowed_tools", "allowed_tools": {"tools": list(listed)} as allowed}:
            listed = [_chosen(each, tools) for each in listed]
            if "allowed_tools" in rules.tool_choices:
                choice = {"type": "allowed_tools", "allowed_tools": allowed | {"tools": listed}}
            else:
                names = set(map(name_of, listed))
                choice, definitions = allowed.get("mode"), [d for d in definitions if name_of(d) in names]
        case _:
            choice = _chosen(choice, tools)
    if not definitions:
        body.pop("parallel_tool_calls", None)
        if choice not in (None, "auto", "none"):
            body["tool_choice"] = choice  # It cannot be met, and the backend says so.
        return None
    body["tools"] = definitions
    thinks = rules.thinking_bars_forcing and body.get("thinking") != {"type": "disabled"}
    if choice == "none" and "none" not in rules.tool_choices:
        return "Call no tool now. Answer with what you have."
    if (choice == "required" or name_of(choice)) and (thinks or "required" not in rules.tool_choices):
        return f"Answer by calling {name_of(choice) or 'one of the tools'}."
    if choice is not None:  # The mode of `allowed_tools` may be missing.
        body["tool_choice"] = choice
    return None


def _chosen(choice: object, tools: Toolset) -> object:
    if not (isinstance(choice, dict) and (tool := tools.by_name.get(name_of(choice) or ""))):
        return choice
    kind = "function" if tool.emulated else choice.get("type", "function")
    return {"type": kind, kind: {"name": tool.alias}}
