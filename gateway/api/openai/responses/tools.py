"""The client's tools, as the one flat list that Chat has, and the way back from a call to its item."""

from collections.abc import Iterator
from typing import Any

from gateway.api.openai.responses import items
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject

SERVER_LABEL = "gateway"
SEARCH = "tool_search"
"""The function that stands for a tool search which the client runs."""

_DEFAULT_NAMESPACE = "functions"


class Tools:
    """Those of the request, and those that the conversation's items have brought. A later one replaces."""

    def __init__(self, declared: list[JsonObject], conversation: list[items.Item]) -> None:
        self.takes_approval_items = False
        self.searches = False
        self._own: dict[str, JsonObject] = {}
        self._hosted: list[JsonObject] = []
        self._places: dict[str, JsonObject] = {}
        brought = (item.tools for item in items.of_type(conversation, items.MoreTools, items.SearchOutput))
        for tools in declared, *brought:
            for tool in tools:
                self._add(tool)

    def for_chat(self) -> list[JsonObject]:
        return [*self._own.values(), *self._hosted]

    def place_of(self, name: str) -> JsonObject:
        """The `name` and `namespace` by which the client knows a tool."""
        return self._places.get(name) or {"name": name}

    def _add(self, tool: JsonObject) -> None:
        match tool:
            case {"type": "mcp", "server_label": label} if label == SERVER_LABEL:
                self.takes_approval_items = True
            case {"type": "namespace", "name": str(namespace), "tools": list()}:
                for member in _members(tool):
                    self._add_own(member, namespace)
            case {"type": "tool_search", "execution": "client"}:
                self.searches = True
                self._add_own(tool | {"type": "function", "name": SEARCH}, None)
            case {"type": str(kind)} if kind not in ("function", "custom", "namespace"):
                self._hosted.append(tool)
            case _:
                self._add_own(tool, None)

    def _add_own(self, tool: JsonObject, namespace: str | None) -> None:
        if not (tool.get("type") in ("function", "custom") and isinstance(tool.get("name"), str)):
            raise _invalid()
        name = flat_name(tool["name"], namespace)
        place = {"name": tool["name"], "namespace": namespace} if namespace else {"name": tool["name"]}
        if self._places.setdefault(name, place)["name"] != tool["name"]:
            message = f"Two tools are both {name[:100]!a} once their namespaces are joined on. Rename one."
            raise BadRequest(message, code="invalid_value", param="tools")
        self._own[name] = _in_chats_shape(tool | {"name": name})


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace and namespace != _DEFAULT_NAMESPACE else name


def names_in(tools: list[JsonObject]) -> list[str]:
    """As the model knows them."""
    return list(Tools(tools, [])._own)


def choice_for_chat(choice: Any) -> Any:
    match choice:
        case "auto":
            return None
        case {"type": "function" | "custom", "name": str(name)}:
            return nested(choice | {"name": flat_name(name, choice.get("namespace"))}, "name")
        case {"type": "mcp", "server_label": label} if label == SERVER_LABEL:
            name = choice.get("name")
            return {"type": "function", "function": {"name": name}} if name else "required"
        case {"type": "allowed_tools", "tools": list(tools), **rest}:
            allowed = {"mode": rest.get("mode", "auto"), "tools": list(map(choice_for_chat, tools))}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return choice


def echoed(tool: JsonObject) -> JsonObject:
    match tool.get("type"):
        case "mcp":  # Its declaration may hold a credential, which must not be stored.
            return {"type": "mcp", "server_label": tool.get("server_label")}
        case "function":
            return {"description": None, "parameters": None, "strict": None} | tool
    return tool


def nested(flat: JsonObject, *names: str) -> JsonObject:
    """Chat puts under the type's name what Responses puts beside it."""
    kind = flat["type"]
    return {"type": kind, kind: {name: flat[name] for name in names if flat.get(name) is not None}}


def _members(namespace: JsonObject) -> Iterator[JsonObject]:
    """The first one also says what the namespace is for."""
    for position, tool in enumerate(namespace["tools"]):
        if not isinstance(tool, dict):
            raise _invalid()
        said = filter(None, (namespace.get("description"), tool.get("description")))
        yield tool if position else tool | {"description": "\n\n".join(map(str, said)) or None}


def _in_chats_shape(tool: JsonObject) -> JsonObject:
    match tool:
        case {"type": "function"}:
            return nested(tool, "name", "description", "parameters", "strict")
        case {"format": {"type": "grammar"} as grammar}:
            tool = tool | {"format": nested(grammar, "syntax", "definition")}
            return nested(tool, "name", "description", "format")
    return nested(tool, "name", "description")


def _invalid() -> BadRequest:
    message = 'Each of tools needs a "type", and a function, custom tool or namespace its "name" beside that.'
    return BadRequest(message, code="invalid_value", param="tools")
