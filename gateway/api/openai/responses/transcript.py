"""Turns items into the messages of a chat.

Hidden rounds are found by an assistant message's text and call ids. So the items of one response become the
one message that Chat Completions would have given for that turn.
"""

from collections.abc import Mapping

from msgspec import Struct, to_builtins

from gateway.api.openai.responses import items
from gateway.api.openai.responses.tools import SEARCH, flat_name, names_in
from gateway.calls.approvals import Answer
from gateway.core.chat import ToolCall, text_of
from gateway.core.errors import BadRequest
from gateway.core.json import JsonObject, as_text, encode
from gateway.turn.events import PARAGRAPH
from gateway.turn.transcript import code_at_end

_TEXTS = items.OutputText, items.InputText


class _Turn(Struct):
    """An assistant message in the making."""

    texts: list[str] = []
    refusals: list[str] = []
    calls: list[JsonObject] = []
    asks: bool = False

    def message(self) -> JsonObject:
        message: JsonObject = {"role": "assistant", "content": "".join(self.texts)}
        if refusal := "".join(self.refusals):
            message["refusal"] = refusal
        if self.calls:
            message["tool_calls"] = self.calls
        return message


class Transcript:
    """`questions` has, by its code, the text that a chat would have shown in place of approval requests."""

    def __init__(self, conversation: list[items.Item], questions: Mapping[str, str]) -> None:
        self.messages: list[JsonObject] = []
        self.answers: dict[str, Answer] = {}
        """Those that no response has followed yet."""
        self.answered: set[int] = set()
        """The positions of the messages that an answering item follows."""
        self._questions = questions
        self._turn: _Turn | None = None
        for item in conversation:
            self._add(item)
        self._end_turn()

    def _add(self, item: items.Item) -> None:  # noqa: C901
        match item:
            case items.Message():
                self._add_message(item)
            case items.FunctionOutput():
                self._add_result(item.call_id, _content(item.output))
            case items.FunctionCall():
                self._add_call(ToolCall(item.call_id, flat_name(item.name, item.namespace), item.arguments))
            case items.CustomCall():
                name = flat_name(item.name, item.namespace)
                self._add_call(ToolCall(item.call_id, name, item.input, custom=True))
            case items.SearchCall(call_id=str(call_id)):
                self._add_call(ToolCall(call_id, SEARCH, as_text(item.arguments)))
            case items.SearchOutput(call_id=str(call_id)):
                found = ", ".join(names_in(item.tools)) or "none"
                self._add_result(call_id, f"Tools that were found, and can now be called: {found}.")
            case items.AgentMessage():
                self._end_turn()
                self.messages.append({"role": "user", "content": _from_an_agent(item)})
            case items.ApprovalRequest():
                self._add_question(item.id)
            case items.ApprovalResponse(approval_request_id=asked):
                self._end_turn()
                self.answered.add(len(self.messages) - 1)
                self.answers.setdefault(asked, Answer((asked,), item.approve, item.reason or ""))
            case items.Compaction():
                # As the exchange that made it, by which the gateway knows the conversation again.
                self._add_message(items.ASK_FOR_A_SUMMARY)
                self._add_words(item.encrypted_content)
                self._end_turn()

    def _add_message(self, message: items.Message) -> None:
        if message.role != "assistant":
            self._end_turn()
            # Few backends know the developer's role, and those that do take the system's for it.
            role = "user" if message.role == "user" else "system"
            self.messages.append({"role": role, "content": _content(message.content)})
        elif isinstance(parts := message.content, str):
            self._add_words(parts)
        else:
            self._add_words("".join([part.text for part in parts if isinstance(part, _TEXTS)]))
            self._assistant().refusals += [part.refusal for part in parts if isinstance(part, items.Refusal)]

    def _add_call(self, call: ToolCall) -> None:
        self._assistant().calls.append(call.wire())

    def _add_result(self, call_id: str, result: str | list[JsonObject]) -> None:
        self._end_turn()
        self.messages.append({"role": "tool", "tool_call_id": call_id, "content": result})

    def _add_words(self, text: str) -> None:
        # A turn has a paragraph break between the texts of its rounds, and ends with its question.
        # One with calls goes on until their results.
        turn = self._turn
        before = "".join(turn.texts[-1:] + turn.refusals[-1:]) if turn and not turn.calls else ""
        if before and (code_at_end(before) or (text and not before.endswith(PARAGRAPH))):
            self._end_turn()
        self._assistant().texts.append(text)

    def _add_question(self, approval_id: str) -> None:
        self.answers.clear()
        if (question := self._questions.get(approval_id)) and not (turn := self._assistant()).asks:
            turn.texts.append(PARAGRAPH + question if turn.texts else question)
            turn.refusals.clear()
            turn.asks = True

    def _assistant(self) -> _Turn:
        if self._turn is None:
            self._turn = _Turn()
            self.answers.clear()
        return self._turn

    def _end_turn(self) -> None:
        if self._turn:
            self.messages.append(self._turn.message())
            self._turn = None


def _content(content: str | list[items.Part]) -> str | list[JsonObject]:
    match content:
        case str():
            return content
        case [items.InputText(text)]:  # Some backends take no parts at all.
            return text
    return list(map(_part, content))


def _from_an_agent(message: items.AgentMessage) -> list[JsonObject]:
    """Marked as a note, because another model's "yes" is not the user's."""
    parts = [
        _part(items.InputText(part.encrypted_content) if isinstance(part, items.AgentText) else part)
        for part in message.content
    ]
    note = f"<agent_message from={encode(message.author).decode()}>\n{text_of(parts)}\n</agent_message>"
    return [{"type": "text", "text": note}, *(part for part in parts if part["type"] != "text")]


def _part(part: items.Part) -> JsonObject:
    match part:
        case items.InputText(text) | items.OutputText(text) | items.Refusal(text):
            return {"type": "text", "text": text}
        case items.Image(str(url), detail):
            return {"type": "image_url", "image_url": {"url": url} | ({"detail": detail} if detail else {})}
        case items.File() if part.file_data or part.file_id:
            file = to_builtins(part)
            del file["type"]
            return {"type": "file", "file": file}
        case items.Audio(audio):
            return {"type": "input_audio", "input_audio": audio}
    message = "The gateway keeps and fetches no files. Give an image as image_url, and a file as file_data."
    raise BadRequest(message, code="unsupported_value", param="input")
