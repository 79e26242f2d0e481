"""What an MCP server's answer, or the lack of one, means for the call."""

import re
from base64 import b64decode, b64encode
from contextlib import suppress

from mcp import types
from mcp.shared.exceptions import MCPError, SessionNotFoundError

from gateway.core.errors import NoAnswer, ServiceFailed, ToolError
from gateway.core.json import as_text, parse_json
from gateway.core.transport import NOT_SENT, describe
from gateway.tools.base import Image, ToolResult, not_shown

_IMAGE_SIGNATURES = {
    "image/png": rb"\x89PNG\r\n\x1a\n",
    "image/jpeg": rb"\xff\xd8\xff",
    "image/gif": rb"GIF8[79]a",
    "image/webp": rb"(?s:RIFF....WEBP)",
}
# The SDK also uses these for a reply that it lost or could not read.
_INDEFINITE = (types.CONNECTION_CLOSED, types.REQUEST_TIMEOUT, types.PARSE_ERROR, types.INVALID_REQUEST)


def result_of(result: object) -> object:
    if not isinstance(result, types.CallToolResult):
        raise ServiceFailed("the MCP server asked for more input, which the gateway cannot give")
    texts: list[str] = []
    images: list[Image] = []
    # What the model reads for each piece of base64, which servers repeat in the structured content.
    stand_ins: dict[str, str] = {}
    for block in result.content:
        if binary := _binary(block):
            media_type, data = binary
            if image := None if result.is_error else _image(data):
                images.append(image)
            stand_ins[data] = f"[An image of type {image.media_type}.]" if image else not_shown(media_type)
            texts.append(stand_ins[data])
        else:
            texts.append(_text(block))
    text, structured = "\n".join(texts), _replaced(result.structured_content, stand_ins)
    if result.is_error:
        raise ToolError(
            text or ("The tool reported an error." if structured is None else as_text(structured))
        )
    if structured is None:
        value = _parsed(text) if text.startswith(("{", "[")) else text
        beside = ""
    else:
        value = structured
        beside = "" if _says_the_same(texts, structured) else text
    return ToolResult(value, beside, tuple(images)) if beside or images else value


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
    if isinstance(block, types.ResourceLink):
        return f"{block.name}: {block.uri}"
    return str(getattr(block.resource if isinstance(block, types.EmbeddedResource) else block, "text", ""))


def _binary(block: types.ContentBlock) -> tuple[str, str] | None:
    """The media type and the base64 of a block that holds bytes."""
    match block:
        case types.ImageContent() | types.AudioContent():
            return block.mime_type, block.data
        case types.EmbeddedResource(resource=types.BlobResourceContents() as resource):
            return resource.mime_type or "application/octet-stream", resource.blob
    return None


def _image(data: str) -> Image | None:
    """By what the bytes are, since a backend refuses the whole request for an image of another type."""
    with suppress(ValueError):
        content = b64decode(data)
        for media_type, signature in _IMAGE_SIGNATURES.items():
            if re.match(signature, content):
                return Image(media_type, b64encode(content).decode())
    return None


def _replaced(value: object, stand_ins: dict[str, str]) -> object:
    if stand_ins and isinstance(value, dict):
        return {key: _replaced(item, stand_ins) for key, item in value.items()}
    if stand_ins and isinstance(value, list):
        return [_replaced(item, stand_ins) for item in value]
    return stand_ins.get(value, value) if value and isinstance(value, str) else value


def _parsed(text: str) -> object:
    """As values, it can be masked by key and read by a rule."""
    try:
        return parse_json(text)
    except ValueError:
        return text


def _says_the_same(texts: list[str], structured: object) -> bool:
    """SDKs put a value that is no object under one key, and write a list as one block for each item."""
    whole, items = "\n".join(texts), list(map(_parsed, texts))
    inner = list(structured.values()) if isinstance(structured, dict) and len(structured) == 1 else []
    return any(value in (whole, _parsed(whole), texts, items) for value in (structured, *inner))
