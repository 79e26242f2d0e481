"""What a turn's model has read, for a policy that follows conversations.

Each turn's note has all the labels so far, so the newest is enough, whatever else the client has dropped. A
reply that has no note was edited, cut off, or written elsewhere. Nobody knows what led to it, so every label
counts.
"""

import re
from collections.abc import Iterator
from functools import cached_property
from itertools import chain

from msgspec.structs import replace

from gateway.backends.objects import objects_in
from gateway.calls.admit import read_client_arguments
from gateway.calls.executor import Origin
from gateway.calls.history import History, Reading, Texts
from gateway.calls.round import Past
from gateway.core.chat import INSTRUCTIONS, ToolCall, text_of
from gateway.core.decision import PastCall
from gateway.core.errors import InvalidArguments
from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.policy.conversation import past_calls
from gateway.runtime.context import RequestContext
from gateway.turn.answers import is_wrapped, user_words
from gateway.turn.conversation import Conversation
from gateway.turn.idempotency import Idempotency
from gateway.turn.offer import provider_tools
from gateway.turn.request import TurnRequest
from gateway.turn.transcript import Step

_TAG = re.compile(r"<(/?)([\w:-]{1,64})[\s>]")


class Labelling:
    """For one turn. Call `load` first."""

    def __init__(
        self,
        history: History,
        context: RequestContext,
        request: TurnRequest,
        conversation: Conversation,
        idempotency: Idempotency,
    ) -> None:
        self._history = history
        self._context = context
        self._policy = context.snapshot.policy
        self._request = request
        self._messages = request.messages
        self._conversation = conversation
        self._idempotency = idempotency
        self._before: frozenset[str] = frozenset()

    async def load(self) -> None:
        labels = self._policy.labels
        hosted = map(labels.of_client_tool, provider_tools(self._request))
        self._before = self._noted().union(*hosted, *(each.labels for each in self._from_client))
        if self._conversation.identified:
            self._before |= await self._history.labels(
                self._policy, self._context.caller, self._conversation.id
            )

    def add_to(self, origin: Origin) -> Origin:
        """For the round of the last step."""
        calls = self._calls() if "calls" in self._policy.conversation_fields else []
        texts = Texts(self._words, [*self._from_client, *self._from_tools()])
        return replace(origin, past=Past(self._labels(), tuple(calls)), texts=texts)

    async def keep(self) -> tuple[str, ...]:
        """The labels for the turn's note. Under a header they also outlast a summary of the history."""
        labels = self._labels()
        if self._context.caller.conversation:
            await self._history.add_labels(self._context, labels)
        return labels

    def _labels(self) -> tuple[str, ...]:
        """A turn that was taken up by an approval's id may have begun with other messages."""
        pasts = (stored.round.past for stored in self._idempotency.rounds)
        resumed = (past.labels if past else self._policy.labels.every for past in pasts)
        return self._policy.labels.known(
            self._before.union(*resumed, *(r.labels for r in self._from_tools()))
        )

    def _noted(self) -> frozenset[str]:
        replies = [
            position for position, message in enumerate(self._messages) if message["role"] == "assistant"
        ]
        if not replies:
            return frozenset()
        every, notes = self._policy.labels.every, self._conversation.matched.get(replies[-1])
        return (
            frozenset().union(*(every if n.labels is None else n.labels for n in notes)) if notes else every
        )

    def _steps(self) -> Iterator[Step]:
        return chain(*self._conversation.hidden.values(), self._idempotency.steps)

    def _from_tools(self) -> Iterator[Reading]:
        user = self._context.caller.user
        for step in self._steps():
            for call in (call for call in step.message.calls if call.id in step.results):
                outcome, theirs = step.outcomes.get(call.id, Outcome.OK), call.id in step.theirs
                if labels := self._policy.brought_by(user, call.name, outcome, theirs):
                    yield Reading(call.name, labels, step.results[call.id])

    @cached_property
    def _from_client(self) -> list[Reading]:
        labels, readings = self._policy.labels, []
        names: dict[str, str] = {}
        for message in self._messages:
            text = text_of(message.get("content"))
            if message["role"] == "assistant":
                names |= {call.id: call.name for call in _calls_in(message)}
            elif message["role"] in ("tool", "function"):
                name = names.get(str(message.get("tool_call_id")))
                readings.append(Reading(name or "?", labels.of_client_tool(name), text))
            elif _has_attachment(message):
                readings.append(Reading("", labels.of_attachments, text))
        return [reading for reading in readings if reading.labels]

    @cached_property
    def _words(self) -> str:
        return "\n".join(_typed(message) for message in self._messages if message["role"] == "user")

    def _calls(self) -> list[PastCall]:
        """With only the arguments that rules read, since they are stored with a round that waits."""
        made: dict[str, tuple[ToolCall, Outcome]] = {}
        for position, message in enumerate([*self._messages, {"role": "user"}]):
            last = position == len(self._messages)
            for step in self._idempotency.steps[:-1] if last else self._conversation.hidden.get(position, ()):
                made |= {c.id: (c, step.outcomes[c.id]) for c in step.message.calls if c.id in step.outcomes}
            if message["role"] == "assistant":
                made |= {c.id: (c, Outcome.CLIENT) for c in _calls_in(message) if c.id not in made}
        return past_calls(PastCall(c.name, self._arguments(c), outcome, c.id) for c, outcome in made.values())

    def _arguments(self, call: ToolCall) -> JsonObject:
        read = self._policy.past_arguments
        try:
            given = read_client_arguments(call, self._context.settings.limits)
        except InvalidArguments:
            return {}
        masked: JsonObject = self._policy.mask.value(
            {k: v for k, v in given.items() if read is None or k in read}, set()
        )
        return masked


def _calls_in(message: JsonObject) -> Iterator[ToolCall]:
    for call in objects_in(message.get("tool_calls")):
        custom = call.get("type") == "custom"
        if isinstance(made := call.get("custom" if custom else "function"), dict):
            arguments = made.get("input" if custom else "arguments")
            yield ToolCall(str(call.get("id")), str(made.get("name")), str(arguments or ""), custom)


def _has_attachment(message: JsonObject) -> bool:
    """Anything in a user's message but their words. Documents may stand among the instructions too."""
    content = message.get("content")
    if any("text" not in part for part in objects_in(content)):
        return True
    text = text_of(content)
    return is_wrapped(text) if message["role"] in INSTRUCTIONS else _typed(message) != text.strip()


def _typed(message: JsonObject) -> str:
    """Programs wrap documents in tags of their own. A document can hold tags too, so all between two goes."""
    whole, text = text_of(message.get("content")), user_words(message)
    names = {name for closing, name in _TAG.findall(whole) if closing}
    if tags := [tag for tag in _TAG.finditer(text) if tag[2] in names]:
        before = "" if is_wrapped(whole) or tags[0][1] else text[: tags[0].start()]
        text = f"{before}\n{text[tags[-1].end() :]}"
    return "" if is_wrapped(text) else text
