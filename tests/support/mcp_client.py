"""The official SDK's client for `/mcp`, for tests that are not async, and bare requests beside it."""

from contextlib import ExitStack, asynccontextmanager
from functools import partial
from itertools import cycle

import httpx2
from anyio.from_thread import start_blocking_portal
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import ElicitResult

from gateway.calls.round import identity_of
from tests.support.running import key

CURRENT, PREVIOUS = "2026-07-28", "2025-11-25"


def answer(word):
    return ElicitResult(action="accept", content={"answer": word})


YES = answer("yes")


class McpClient(ExitStack):
    """Sends each request to the next of the gateways. It elicits if it has an `answer` function."""

    def __init__(self, gateways, revision=CURRENT, user="ada", answer=None, headers=None):
        super().__init__()
        self.questions = []
        self._answer = answer
        self._portal = self.enter_context(start_blocking_portal())
        headers = {"authorization": f"Bearer {key(user)}"} | (headers or {})
        connected = self._connect([gateway.url for gateway in gateways], revision, headers)
        self._client = self.enter_context(self._portal.wrap_async_context_manager(connected))
        assert self._client.protocol_version == revision

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def call(self, name, /, **arguments):
        return self.begin(name, **arguments).result()

    def begin(self, name, /, **arguments):
        """Returns a future."""
        return self._portal.start_task_soon(partial(self._client.call_tool, name, arguments))

    @asynccontextmanager
    async def _connect(self, urls, revision, headers):
        ports = cycle(httpx2.URL(url).port for url in urls)

        async def balance(request):
            request.url = request.url.copy_with(port=next(ports))

        async def elicit(_, params):
            self.questions.append(params)
            return self._answer(params)

        hooks = {"request": [balance]}
        async with (
            httpx2.AsyncClient(headers=headers, event_hooks=hooks, timeout=60, verify=False) as http,
            Client(
                streamable_http_client(f"{urls[0]}/mcp", http_client=http),
                mode="auto" if revision == CURRENT else "legacy",
                elicitation_callback=elicit if self._answer else None,
            ) as client,
        ):
            yield client


def text(result):
    return "\n".join(block.text for block in result.content if block.type == "text")


def outcome(result):
    return result.meta["tool-gateway/outcome"]


def approval_id(result):
    return result.meta["tool-gateway/approval"]["id"]


def bare(method, elicits=False, headers=None, **params):
    """The arguments of httpx's `post`, for one request of the current revision."""
    meta = {
        "io.modelcontextprotocol/protocolVersion": CURRENT,
        "io.modelcontextprotocol/clientCapabilities": {"elicitation": {}} if elicits else {},
    }
    usual = {"mcp-protocol-version": CURRENT, "mcp-method": method, "mcp-name": params.get("name", "")}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": {"_meta": meta} | params}
    return {"url": "/mcp", "json": body, "headers": usual | (headers or {})}


def bare_yes(approval, name, arguments):
    answers, state = (
        {"answer": YES.model_dump(exclude_none=True)},
        f"{approval}-{identity_of(name, arguments)}",
    )
    return bare("tools/call", name=name, arguments=arguments, requestState=state, inputResponses=answers)
