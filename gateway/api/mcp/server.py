"""What the MCP server offers and answers: tools, results, and questions as elicitations."""

import asyncio
from dataclasses import dataclass, field
from importlib.metadata import version

from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import validate_mcp_param_headers
from mcp_types import (
    INVALID_PARAMS,
    CallToolRequestParams,
    CallToolResult,
    ClientCapabilities,
    ContentBlock,
    ElicitRequest,
    ElicitRequestFormParams,
    ElicitResult,
    ImageContent,
    InputRequiredResult,
    ListToolsResult,
    PaginatedRequestParams,
    RequestId,
    TextContent,
    ToolAnnotations,
)
from mcp_types import Tool as McpTool
from mcp_types.version import MODERN_PROTOCOL_VERSIONS
from pydantic import BaseModel
from starlette.datastructures import Headers

from gateway.api.http import Http
from gateway.api.mcp.calls import McpCalls
from gateway.calls.admit import no_such_tool
from gateway.calls.approval import Approval
from gateway.calls.approvals import Held
from gateway.calls.question import awaited, describe, show
from gateway.calls.round import PENDING, CallResult, Round
from gateway.calls.round_store import StoredRound
from gateway.core.ids import random_hex
from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.policy.words import Words
from gateway.runtime.context import RequestContext
from gateway.tools.base import Tool
from gateway.turn.services import Services

_NAME = "tool-gateway"
_ANSWER = "answer"

_CALL_AGAIN = (
    "To learn how it stands, call the tool again with the same arguments. That will not run it twice."
)
_EARLIER = "The same call was made {time} ago, and this is how it ended. Calling again makes a new call."


@dataclass(slots=True)
class Exchange:
    """One request of a client, as the handlers need it."""

    services: Services
    context: RequestContext
    http: Http
    calls: McpCalls
    request_id: RequestId | None = None
    outbox: asyncio.Queue[JsonObject | None] = field(default_factory=asyncio.Queue)
    """Messages that go to the client before the response."""

    @property
    def words(self) -> Words:
        return self.context.snapshot.policy.words


class _InnerCall(BaseModel, extra="forbid"):
    name: str
    arguments: JsonObject = {}


def make_server() -> Server[Exchange]:
    server = Server[Exchange](
        _NAME, version=version(_NAME), on_list_tools=_list_tools, on_call_tool=_call_tool
    )
    server.middleware.clear()  # It would make spans of its own, beside those of the request and the call.
    return server


def can_elicit(capabilities: ClientCapabilities | None) -> bool:
    """A client that names no mode has forms."""
    modes = capabilities.elicitation if capabilities else None
    return modes is not None and (modes.form is not None or modes.url is None)


async def take_answer(exchange: Exchange, elicitation_id: str, result: ElicitResult) -> None:
    """The response to an elicitation that this replica or another one sent."""
    if (stored := await exchange.calls.asked(elicitation_id.partition("-")[0])) is None:
        return
    if result.action == "cancel":
        await exchange.calls.dismiss(stored, elicitation_id)
    else:
        await exchange.calls.answer(stored, _chosen(result))


async def _list_tools(
    ctx: ServerRequestContext[Exchange], _: PaginatedRequestParams | None
) -> ListToolsResult:
    calls = ctx.lifespan_context.calls
    if calls.search:
        return ListToolsResult(tools=[_describe_tool(calls.search), _describe_caller(calls, calls.search)])
    return ListToolsResult(tools=[_describe_tool(tool) for tool in calls.permitted()])


def _caller_name(calls: McpCalls) -> str:
    """Clients call only what is listed, so a tool that a search has found is called through this one."""
    return "call_gateway_tool" if calls.tool("call_tool") else "call_tool"


def _describe_caller(calls: McpCalls, search: Tool) -> McpTool:
    properties = {
        "name": {"type": "string"},
        "arguments": {"type": "object", "description": "As the tool's parameters say."},
    }
    return McpTool(
        name=_caller_name(calls),
        description=f"Call a tool that {search.name} has found.",
        input_schema={"type": "object", "properties": properties, "required": ["name"]},
    )


def _describe_tool(tool: Tool) -> McpTool:
    return McpTool(
        name=tool.name,
        description=tool.definition.get("description"),
        input_schema=tool.definition["parameters"],
        annotations=ToolAnnotations(read_only_hint=tool.read_only),
    )


async def _call_tool(
    ctx: ServerRequestContext[Exchange], params: CallToolRequestParams
) -> CallToolResult | InputRequiredResult:
    exchange, calls = ctx.lifespan_context, ctx.lifespan_context.calls
    began = exchange.services.store.now()
    repeats_with_answers = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
    if calls.search and params.name == _caller_name(calls):
        params = _unwrapped(params)
    elif repeats_with_answers and (tool := calls.tool(params.name)):
        _check_headers(tool, params, exchange.http)

    identity = calls.identity(params.name, params.arguments or {})
    if params.request_state is not None:
        stored = await _go_on(exchange, params, identity)
    else:
        exchange.http.add_headers(await exchange.services.quota.admit(exchange.context))
        stored = await calls.call(params.name, params.arguments or {}, identity)
    if calls.tool(params.name) is None:  # The executor has recorded the attempt.
        raise MCPError(INVALID_PARAMS, f"Error: {no_such_tool(params.name)}")

    may_ask = can_elicit(ctx.session.client_capabilities) and _response(params) is None
    if may_ask and (held := calls.question(stored.round)):
        approval_id, elicitation = held.approval.id, _elicitation(held, exchange.words)
        if repeats_with_answers:
            state = f"{approval_id}-{identity}"
            return InputRequiredResult(input_requests={_ANSWER: elicitation}, request_state=state)
        envelope = {"jsonrpc": "2.0", "id": f"{approval_id}-{random_hex(4)}"}
        exchange.outbox.put_nowait(envelope | elicitation.model_dump(by_alias=True, exclude_none=True))
        await calls.wait_for_user(stored, envelope["id"])

    await calls.wait_for_result(stored)
    await calls.collect(stored, identity)
    return _result(exchange, stored.round, earlier=params.request_state is None and stored.round.at < began)


def _unwrapped(params: CallToolRequestParams) -> CallToolRequestParams:
    inner = _InnerCall.model_validate(params.arguments or {})
    return params.model_copy(update={"name": inner.name, "arguments": inner.arguments})


def _check_headers(tool: Tool, params: CallToolRequestParams, http: Http) -> None:
    """A source's schema may ask clients to repeat arguments in headers, on which proxies then rely."""
    schema, headers = tool.definition["parameters"], Headers(scope=http.scope)
    if refused := validate_mcp_param_headers(schema, params.arguments or {}, headers):
        raise MCPError(refused.code, refused.message)


async def _go_on(exchange: Exchange, params: CallToolRequestParams, identity: str) -> StoredRound:
    """A call that comes back with the answer to its question. It never makes a new one."""
    calls = exchange.calls
    approval_id, _, asked_about = (params.request_state or "").partition("-")
    stored = await calls.asked(approval_id) if identity and identity == asked_about else None
    if stored is None or stored.round.calls[0].tool != params.name:
        raise MCPError(INVALID_PARAMS, "The requestState is not that of this call. Call again without it.")
    if (result := _response(params)) and result.action != "cancel":
        await calls.answer(stored, _chosen(result))
    return stored


def _response(params: CallToolRequestParams) -> ElicitResult | None:
    response = (params.input_responses or {}).get(_ANSWER)
    return response if isinstance(response, ElicitResult) else None


def _elicitation(held: Held, words: Words) -> ElicitRequest:
    """The form has a field without a default, since some clients accept an empty form unseen."""
    answers = [words.no[0], words.yes[0], *(words.always[:1] if held.approval.may_remember else ())]
    choice = {"type": "string", "title": held.approval.summary, "enum": answers}
    schema = {"type": "object", "properties": {_ANSWER: choice}, "required": [_ANSWER]}
    message = show(held.call, held.approval)
    return ElicitRequest(params=ElicitRequestFormParams(message=message, requested_schema=schema))


def _chosen(result: ElicitResult) -> object:
    return (result.content or {}).get(_ANSWER) if result.action == "accept" else None


def _result(exchange: Exchange, round: Round, *, earlier: bool) -> CallToolResult:
    [call], now = round.calls, exchange.services.store.now()
    meta: JsonObject = {f"{_NAME}/outcome": call.outcome}
    if call.approval:
        meta[f"{_NAME}/approval"] = describe(call, call.approval)
    content: list[ContentBlock] = []
    if call.result:
        content += _content(call.result)
        if earlier:
            content.append(TextContent(text=_EARLIER.format(time=exchange.words.duration(now - round.at))))
    elif call.approval:
        content.append(TextContent(text=_waiting(exchange, round, call.approval)))
    return CallToolResult(content=content, is_error=call.outcome is not Outcome.OK, _meta=meta)


def _content(result: CallResult) -> list[ContentBlock]:
    images = (url.removeprefix("data:").split(";base64,") for url in result.images)
    return [
        TextContent(text=result.text),
        *(ImageContent(mime_type=kind, data=data) for kind, data in images),
    ]


def _waiting(exchange: Exchange, round: Round, approval: Approval) -> str:
    settings, words = exchange.context.settings, exchange.words
    left = words.duration(approval.expires_at - exchange.services.store.now())
    if ask := approval.connecting:
        connect = words.connect.format(source=ask.connect, link=ask.link, time=left)
        return f"This call has not run. Tell the user: {connect} ({approval.id})\n\n{_CALL_AGAIN}"
    who = ", ".join(awaited(approval, round.caller.user.id))
    parts = [PENDING, f"{words.waiting.format(approvers=who, time=left)} ({approval.id})"]
    if settings.console.enabled:
        link = f"{exchange.context.base_url}/console/approval?id={approval.id}"
        parts.append(f"Give the user this link to it: {link}")
    return "\n\n".join([*parts, _CALL_AGAIN])
