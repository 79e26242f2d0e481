"""Reads an MCP server's list of tools, in which one odd tool costs only itself."""

from collections.abc import Awaitable, Callable
from typing import Any

from mcp import ClientSession, types
from mcp_types.methods import validate_server_result
from pydantic import ValidationError

from gateway.core.errors import ServiceFailed
from gateway.core.json import JsonObject

_MOST_PAGES = 1000
_USED = ("name", "title", "description", "inputSchema", "annotations")


class Lister:
    def __init__(self) -> None:
        self.left_out: dict[str, str] = {}
        """Of the last listing."""

    async def tools(self, session: ClientSession) -> list[types.Tool]:
        """Every page. An empty cursor is a cursor, and one that was seen before is the end."""
        self.left_out = {}
        tools: dict[str, types.Tool] = {}
        cursor: str | None = None
        seen: set[str | None] = set()
        while cursor not in seen:
            if len(seen) == _MOST_PAGES:
                raise ServiceFailed(f"the MCP server's list of tools has more than {_MOST_PAGES} pages")
            seen.add(cursor)
            page = await session.list_tools(params=types.PaginatedRequestParams(cursor=cursor))
            tools |= {tool.name: tool for tool in page.tools}
            cursor = page.next_cursor
        return list(tools.values())

    async def middleware(self, message: Any, send: Callable[[Any], Awaitable[JsonObject]]) -> JsonObject:
        """Takes out of a page the tools for which the SDK would refuse all of it."""
        page = await send(message)
        if message.method != "tools/list" or not isinstance(page.get("tools"), list):
            return page
        version, tools = message.context.protocol_version, list(map(_essentials, page["tools"]))
        if not _fault(page | {"tools": tools}, version):
            return page | {"tools": tools}
        if _fault(page | {"tools": []}, version):
            return page | {"tools": []}  # The page itself is at fault, which the SDK reports.
        sound = []
        for tool in tools:
            if why := _fault(page | {"tools": [tool]}, version):
                self.left_out[str(tool.get("name"))[:200]] = why
            else:
                sound.append(tool)
        return page | {"tools": sound}


def _essentials(tool: object) -> JsonObject:
    """Only the parts that we use. Arguments are an object, whether the schema says so or not."""
    kept = {key: tool[key] for key in _USED if tool.get(key) is not None} if isinstance(tool, dict) else {}
    schema = kept.get("inputSchema", {})
    return kept | {"inputSchema": {"type": "object"} | schema if isinstance(schema, dict) else schema}


def _fault(page: JsonObject, version: str) -> str:
    try:
        validate_server_result("tools/list", version, page)
    except ValidationError as error:
        first = error.errors()[0]
        return f"{'.'.join(map(str, first['loc'][2:]))}: {first['msg']}"
    return ""
