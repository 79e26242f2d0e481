"""What an MCP server's answer, or the lack of one, means for the call."""

from contextlib import suppress

from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from gateway.core.errors import NoAnswer, ServiceFailed, ToolError
from gateway.core.json import as_text, parse_json
from gateway.tools.http.reply import not_shown
from gateway.tools.http.service import NOT_SENT, describe

# The SDK also uses these for a reply that it lost or could not read.
_INDEFINITE = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST)


def result_of(result: object) -> object:
    if not isinstance(result, types.CallToolResult):
        raise ServiceFailed("the MCP server asked for more input, which the gateway cannot give")
    text = "\n".join(map(_text, result.content))
    structured = result.structured_content
    if result.is_error:
        raise ToolError(
            text or ("The tool reported an error." if structured is None else as_text(structured))
        )
    if structured is not None:
        return structured
    if text.startswith(("{", "[")):  # As values, it can be masked by key and read by a rule.
        with suppress(ValueError):
            return parse_json(text)
    return text


def failure(error: MCPError) -> Exception:
    if isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, NOT_SENT):
        return ServiceFailed(f"the MCP server did not take the call: {reason(error)}")
    if error.code in _INDEFINITE:
        return NoAnswer(f"the MCP server gave no whole answer: {reason(error)}")
    if error.code == types.INVALID_PARAMS:
        return ToolError(error.message)
    return ServiceFailed(f"the MCP server answered with the error {error.code}: {reason(error)}")


def reason(error: MCPError) -> str:
    return describe(error.__cause__) if error.__cause__ else error.message.partition("\n")[0][:300]


def _text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.ResourceLink():
            return f"{block.name}: {block.uri}"
        case types.EmbeddedResource(resource=types.TextResourceContents(text=text)):
            return text
        case types.EmbeddedResource():
            return not_shown(block.resource.mime_type or "application/octet-stream")
    return not_shown(block.mime_type)
