"""Create, compact, retrieve and delete. A new response is stored, and sent whole or as numbered events."""

from collections.abc import Iterator
from secrets import token_hex

from msgspec import to_builtins

from gateway.api.endpoint import begin_turn, make_turn
from gateway.api.http import Http, check_amount, check_length
from gateway.api.openai.responses import items
from gateway.api.openai.responses.archive import Archive, TurnIds
from gateway.api.openai.responses.options import Options
from gateway.api.openai.responses.output import Builder, usage_of
from gateway.api.openai.responses.tools import Tools
from gateway.api.openai.responses.transcript import Transcript
from gateway.api.side_tasks import CODEXS_HEADER, mark_side_task
from gateway.api.stream import COMMENT, EventStream, named_event
from gateway.calls.approval import APPROVAL_ID
from gateway.core.chat import INSTRUCTIONS, text_of
from gateway.core.errors import BackendError, BadRequest, GatewayError, StoreUnavailable
from gateway.core.json import JsonObject
from gateway.core.sink import Backlog, Sink, discard
from gateway.runtime.context import RequestContext
from gateway.turn.events import Event
from gateway.turn.idempotency import Idempotency
from gateway.turn.request import TurnRequest
from gateway.turn.services import Services
from gateway.turn.turn import Turn

_CODEXS_KEEP_ALIVE = named_event({"type": "keepalive"})
"""Codex counts no comment as a sign of life, and other clients may refuse an event that they do not know."""


async def create_response(
    services: Services, context: RequestContext, http: Http
) -> JsonObject | EventStream:
    idempotency = await begin_turn(services, context, http)
    options, archive = Options(await http.json()), Archive(services, context)
    delivery = await prepare(services, context, http, idempotency, options, archive)
    if not options.body.stream:
        return await delivery.whole()
    return EventStream(delivery.run, Events.take, delivery.failure, keep_alive(http))


async def prepare(
    services: Services,
    context: RequestContext,
    http: Http,
    idempotency: Idempotency,
    options: Options,
    archive: Archive,
) -> "Delivery":
    body, conversation = options.body, await read_conversation(context, options, archive)
    tools = Tools(body.tools, conversation)
    request = await _turn_request(services, context, options, archive, conversation)
    request.fields = options.for_chat(tools)
    mark_side_task(context, http.headers, request)
    turn = make_turn(services, context, http, request, idempotency)
    shown = {item.id for item in items.of_type(conversation, items.GatewayCall)}
    events = Events(wanted=body.stream)
    return Delivery(context, turn, Builder(context, options, tools, shown, events.add), events, archive)


def keep_alive(http: Http) -> bytes:
    return _CODEXS_KEEP_ALIVE if CODEXS_HEADER in http.headers else COMMENT


async def compact_response(services: Services, context: RequestContext, http: Http) -> JsonObject:
    """The model's summary, which stands for all of a conversation but its instructions and tools."""
    idempotency = await begin_turn(services, context, http)
    options, archive = Options(await http.json()), Archive(services, context)
    conversation = await read_conversation(context, options, archive)
    if not conversation:
        raise BadRequest("input has nothing to compact.", code="invalid_value", param="input")
    request = await _turn_request(
        services, context, options, archive, [*conversation, items.ASK_FOR_A_SUMMARY]
    )
    request.fields, request.stream, request.answers = {"tool_choice": "none"}, False, ()
    reply = (await Turn(services, context, request, idempotency).run()).reply
    summary = text_of(reply.choices[0].message.content)
    if reply.choices[0].finish_reason != "stop" or not summary.strip():
        raise BackendError(
            "The model wrote no whole summary. Keep the conversation.", code="compaction_failed"
        )
    name = token_hex(16)
    output = [*_standing(conversation), to_builtins(items.Compaction(summary))]
    return {
        "id": f"resp_{name}",
        "object": "response.compaction",
        "created_at": int(context.record.started),
        "output": [item | {"id": f"cmp_{name}_{index}"} for index, item in enumerate(output)],
        "usage": usage_of(reply.usage),
    }


async def read_response(services: Services, context: RequestContext, http: Http) -> JsonObject:
    if b"stream=true" in http.scope["query_string"]:
        message = "A stored response cannot be streamed again. Retrieve it whole."
        raise BadRequest(message, code="unsupported_parameter", param="stream")
    return await Archive(services, context).response(http.scope["path_params"]["id"])


async def delete_response(services: Services, context: RequestContext, http: Http) -> JsonObject:
    response_id = http.scope["path_params"]["id"]
    await Archive(services, context).delete(response_id)
    return {"id": response_id, "object": "response.deleted", "deleted": True}


async def read_conversation(context: RequestContext, options: Options, archive: Archive) -> list[items.Item]:
    body = options.body
    check_length(body.input, context.settings.limits)
    return await archive.conversation(body.previous_response_id, items.read_items(body.input))


def _standing(conversation: list[items.Item]) -> Iterator[JsonObject]:
    """The items that go on steering the model, however old they are."""
    for item in conversation:
        if isinstance(item, items.MoreTools):
            yield {"type": "additional_tools", "role": "developer", "tools": item.tools}
        elif isinstance(item, items.Message) and item.role in INSTRUCTIONS:
            parts = [items.InputText(item.content)] if isinstance(item.content, str) else item.content
            yield to_builtins(item) | {"content": to_builtins(parts), "status": "completed"}


async def _turn_request(
    services: Services,
    context: RequestContext,
    options: Options,
    archive: Archive,
    conversation: list[items.Item],
) -> TurnRequest:
    body = options.body
    instructions = [items.Message("system", body.instructions)] if body.instructions else []
    transcript = Transcript([*instructions, *conversation], await _questions(services, context, conversation))
    messages, answers = transcript.messages, tuple(transcript.answers.values())
    if not (messages or answers):
        raise BadRequest("input has no message for the model.", code="invalid_value", param="input")
    if len(answers) > (limit := context.settings.limits.pending_approvals):
        message = f"input answers more than {limit} approval requests at once (limits.pending_approvals)."
        raise BadRequest(message, code="invalid_value", param="input")
    return TurnRequest(
        model=body.model,
        messages=messages,
        fields={},
        native=options.native(),
        stream=body.stream,
        answers=answers,
        answered=frozenset(transcript.answered),
        end_user=options.end_user or archive.previous.end_user,
        follows=archive.previous.note,
    )


async def _questions(
    services: Services, context: RequestContext, conversation: list[items.Item]
) -> dict[str, str]:
    asked = [item.id for item in items.of_type(conversation, items.ApprovalRequest)]
    if not (codes := list(filter(APPROVAL_ID.fullmatch, set(asked)))):
        return {}
    try:
        questions = await services.conversations.questions(context.caller.user.id, codes)
    except StoreUnavailable:
        if isinstance(conversation[items.history_length(conversation) - 1], items.ApprovalRequest):
            raise  # What follows it may be an answer, which the model must not take for small talk.
        return {}
    check_amount(sum(len(questions.get(code, "")) for code in asked), "size", context.settings.limits)
    return questions


class Events:
    """Each is encoded at once, because the items that it holds go on changing."""

    def __init__(self, *, wanted: bool) -> None:
        self._wanted = wanted
        self._count = 0
        self._unsent: list[bytes] = []

    def add(self, kind: str, fields: JsonObject) -> None:
        if self._wanted:
            fields["type"], fields["sequence_number"] = kind, self._count
            self._unsent.append(named_event(fields))
            self._count += 1

    def take(self) -> bytes:
        unsent, self._unsent = self._unsent, []
        return b"".join(unsent)


class Delivery:
    def __init__(
        self, context: RequestContext, turn: Turn, builder: Builder, events: Events, archive: Archive
    ) -> None:
        self._context = context
        self._turn = turn
        self._builder = builder
        self._response = builder.response
        self._events = events
        self._archive = archive

    async def whole(self) -> JsonObject:
        await self.run(discard)
        return self._response

    async def run(self, sink: Sink[Events]) -> Events:
        """Tells the sink whenever there may be events to take."""

        def add(event: Event) -> Backlog:
            self._builder.add(event)
            return sink(self._events)

        self._announce("created")
        self._announce("in_progress")
        finished = await self._turn.run(add)
        self._builder.add(finished)
        # Saved first, so that a client can go on as soon as it hears.
        turn = TurnIds(finished.note, finished.steps, self._context.caller.end_user, finished.turn)
        self._response["store"] = await self._archive.save(self._response, turn)
        self._announce(self._response["status"])
        return self._events

    def failure(self, error: GatewayError) -> bytes:
        self._builder.fail(error)
        # The SDKs' type for this event has the fields flat, but they raise only for a nested `error`.
        cause = error.body()["error"]
        self._events.add("error", {**cause, "error": cause})
        self._announce("failed")
        return self._events.take()

    def _announce(self, state: str) -> None:
        self._events.add(f"response.{state}", {"response": self._response})
