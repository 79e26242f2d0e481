"""The items of a conversation, as far as the gateway reads them. Their other fields are dropped."""

from typing import Any, Literal, TypeVar, cast

from msgspec import Struct

from gateway.api.http import checked
from gateway.core.json import JsonObject


class _Typed(Struct, tag_field="type", omit_defaults=True):
    pass


class InputText(_Typed, tag="input_text"):
    text: str


class OutputText(_Typed, tag="output_text"):
    text: str


class Refusal(_Typed, tag="refusal"):
    refusal: str


class Image(_Typed, tag="input_image"):
    image_url: str | None = None
    detail: str | None = None


class File(_Typed, tag="input_file"):
    file_data: str | None = None
    file_id: str | None = None
    filename: str | None = None


class Audio(_Typed, tag="input_audio"):
    input_audio: JsonObject


class AgentText(_Typed, tag="encrypted_content"):
    """What one agent told another. Only OpenAI encrypts it, so behind the gateway it is plain."""

    encrypted_content: str


Part = InputText | OutputText | Refusal | Image | File | Audio


class Message(_Typed, tag="message"):
    role: Literal["user", "assistant", "system", "developer"]
    content: str | list[Part]


class FunctionCall(_Typed, tag="function_call"):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class CustomCall(_Typed, tag="custom_tool_call"):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class FunctionOutput(_Typed, tag="function_call_output"):
    call_id: str
    output: str | list[Part]


class CustomOutput(FunctionOutput, tag="custom_tool_call_output"):
    pass


class MoreTools(_Typed, tag="additional_tools"):
    tools: list[JsonObject]


class SearchCall(_Typed, tag="tool_search_call"):
    """One that a provider ran has no `call_id`."""

    arguments: Any
    call_id: str | None = None


class SearchOutput(MoreTools, tag="tool_search_output"):
    call_id: str | None = None


class AgentMessage(_Typed, tag="agent_message"):
    author: str
    content: list[Part | AgentText]


class Compaction(_Typed, tag="compaction"):
    encrypted_content: str
    """The summary. It is plain, since the client could have asked the model for it."""


class ApprovalRequest(_Typed, tag="mcp_approval_request"):
    id: str


class ApprovalResponse(_Typed, tag="mcp_approval_response"):
    approval_request_id: str
    approve: bool
    reason: str | None = None


class GatewayCall(_Typed, tag="mcp_call"):
    """The model gets the stored call and result, never the client's copy."""

    id: str | None = None


class Reasoning(_Typed, tag="reasoning"):
    """A backend that wants its reasoning back gets it from the hidden rounds."""


class ToolList(_Typed, tag="mcp_list_tools"):
    pass


class Reference(_Typed, tag="item_reference"):
    id: str


Item = (
    Message
    | FunctionCall
    | CustomCall
    | FunctionOutput
    | CustomOutput
    | MoreTools
    | SearchCall
    | SearchOutput
    | AgentMessage
    | Compaction
    | ApprovalRequest
    | ApprovalResponse
    | GatewayCall
    | Reasoning
    | ToolList
    | Reference
)
_Kind = TypeVar("_Kind", bound=_Typed)

ASK_FOR_A_SUMMARY = Message(
    "user",
    "Summarise our conversation so far, so that you could go on from the summary alone. Keep my requests, "
    "the facts and ids that matter, which actions were taken and how they ended, and what is left to do.",
)


class _Input(Struct):
    input: list[Item]


def read_items(given: str | list[dict[str, Any]]) -> list[Item]:
    if isinstance(given, str):
        return [Message("user", given)]
    for item in given:
        if item.get("type") is None:
            item["type"] = "item_reference" if item.keys() <= {"id", "type"} else "message"
    return checked({"input": given}, _Input).input


def of_type(conversation: list[Item], *types: type[_Kind]) -> list[_Kind]:
    """Those of exactly these types. `isinstance` is slow to say no to a struct."""
    return cast(list[_Kind], [item for item in conversation if type(item) in types])


def history_length(conversation: list[Item]) -> int:
    """How many items there are up to the last one that a response said."""
    for length in range(len(conversation), 0, -1):
        match conversation[length - 1]:
            case Message(role="assistant") | FunctionCall() | CustomCall() | SearchCall() | ApprovalRequest():
                return length
    return 0
