"""One client request: find its past, act on its answers, then loop over the model and its calls."""

import asyncio
import logging
import secrets
import string
from itertools import chain

from msgspec.structs import replace

from gateway.calls.question import Question, show, write_question
from gateway.calls.round import HANDED_OVER, INTERRUPTED, CallResult, Round
from gateway.calls.round_store import Overtaken, StoredRound
from gateway.calls.waiting import patience, wait
from gateway.core.chat import AssistantMessage, Choice, Delta, Message, Reply, RoundRequest, ToolCall
from gateway.core.errors import GatewayError, Stopping, StoreUnavailable, ToolsFailed, drop_tracebacks
from gateway.core.ids import rising_hex
from gateway.core.records import RAN, Outcome, RoundRecord
from gateway.core.sink import Sink, discard
from gateway.runtime.context import RequestContext
from gateway.turn.answers import Answers
from gateway.turn.cache import CacheSlot
from gateway.turn.conversation import Conversation
from gateway.turn.events import Asked, CallEnded, Event, Finished
from gateway.turn.idempotency import Idempotency
from gateway.turn.labels import Labelling
from gateway.turn.reply import ReplyBuilder, answered_ids, as_delta, gateway_reply
from gateway.turn.request import TurnRequest
from gateway.turn.services import Services
from gateway.turn.transcript import Prompt, Step, Transcript

log = logging.getLogger(__name__)

_CUT_SHORT = ("length", "content_filter")
_OUR_FAULT = (Outcome.FAILED, Outcome.TIMEOUT)

_MOST_REPEATS = 5
"""Rounds with the same calls and the same results, after which the model is going round in circles."""

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""What Mistral demands of a call's id."""


class Turn:
    """Making one checks the request against the config and the policy. It can then be run once."""

    def __init__(
        self, services: Services, context: RequestContext, request: TurnRequest, idempotency: Idempotency
    ) -> None:
        self._model = context.choose_model(request.model)
        if request.end_user:
            context.caller = replace(context.caller, end_user=request.end_user)
        self._services = services
        self._context = context
        self._request = request
        self._idempotency = idempotency
        self._steps = idempotency.steps
        self._offer = services.offers.make(request, context)
        self._transcript = Transcript(request.messages, last_line=context.caller.answers_on_last_line)
        self._reply = ReplyBuilder(request.fields, more_rounds=self._offer.has_ours)
        self._conversation: Conversation
        self._prompt: Prompt
        self._labelling: Labelling | None = None
        self._cache: CacheSlot | None = None
        self._notices = idempotency.notices
        self._streamed_question: Question | None = None
        self._closed = False
        self._rounds = 0
        self._failures = 0
        self._seen: list[list[tuple[str, str, str | None]]] = []
        """Each round's calls, with their results."""

    async def run(self, sink: Sink[Event] = discard, resume: str | None = None) -> Finished:
        """The loop. The sink gets each event but the last, which is returned.

        With `resume`, it goes on from that stored round, whose question was answered elsewhere.
        """
        try:
            state = await self._open(resume)
            for delta in self._first_deltas(state):
                sink(delta)
            if isinstance(state, Finished):
                return state
            while not isinstance(state, Finished):
                state = await (self._see_through(state, sink) if state else self._ask_model(sink))
            for delta in self._reply.held_back():
                sink(delta)
            return await self._close(state)
        except GatewayError as error:
            raise self._with_what_happened(error) from None
        except asyncio.CancelledError:
            if not self._services.stopping.is_set():
                raise
            raise self._with_what_happened(Stopping()) from None
        finally:
            if not self._closed and (self._context.writes or self._idempotency.stored_steps):
                caller, stored = self._context.caller, self._idempotency.stored_steps
                self._services.conversations.keep_broken_off(caller, self._transcript, self._steps, stored)

    async def preview(self) -> RoundRequest:
        """What the model would be asked first. This acts on no answer, and stores nothing."""
        await self._find_past()
        return self._round_request()

    # Before the model is asked.

    async def _find_past(self) -> Conversation:
        conversation = self._conversation = await self._recall()
        self._context.record.conversation = conversation.id
        self._prompt = Prompt(
            self._request.messages,
            conversation.hidden,
            conversation.seen_waiting,
            self._context.may_use,
            conversation.shortened,
        )
        return conversation

    async def _open(self, resume: str | None) -> StoredRound | Finished | None:
        """A reply that needs no model; or a stored round to go on from; or None, for a fresh start."""
        context, request = self._context, self._request
        conversation = await self._find_past()
        if context.snapshot.policy.follows_conversations:
            self._labelling = Labelling(
                self._services.history, context, request, conversation, self._idempotency
            )
            await self._labelling.load()
        answers = Answers(self._services.approvals, context, request, self._transcript, conversation)
        start = await (self._idempotency.resume(resume) if resume else self._join_or_answer(answers))
        if isinstance(start, StoredRound) and start.round.conversation and not conversation.identified:
            conversation.id = context.record.conversation = start.round.conversation
        conversation.take_results()
        await self._offer.prepare()
        self._prompt.answers = answers.positions(resumed=isinstance(start, StoredRound))
        if start is None and self._model.cache and not self._notices:
            self._cache = CacheSlot(self._services.store, context, self._round_request())
            if cached := await self._cache.get():
                self._services.telemetry.count("cache_hit")
                return await self._close(Finished(cached), from_model=False)
        return start

    async def _recall(self) -> Conversation:
        caller, exchanges = self._context.caller, self._transcript.exchanges
        if (exchanges or self._transcript.unanswered) and not caller.side_task:
            try:
                return await self._services.conversations.recall(
                    caller, self._transcript, self._request.follows
                )
            except StoreUnavailable:
                if (
                    exchanges and exchanges[-1].question
                ):  # A "yes" must not reach the model as if it were small talk.
                    raise
        return Conversation.unknown(caller, self._transcript)

    async def _join_or_answer(self, answers: Answers) -> StoredRound | Finished | None:
        if self._idempotency.is_retry and (first_try := await self._idempotency.join()):
            return first_try
        if self._context.caller.side_task:
            return None
        may_withdraw = self._model.tools != () and not self._offer.tools_off
        answered = await answers.handle_answer(may_withdraw=may_withdraw)
        if isinstance(answered, str):
            return await self._close(Finished(gateway_reply(answered)), from_model=False)
        if may_withdraw and (self._conversation.identified or self._conversation.matched):
            try:
                await answers.withdraw_replaced(self._services.rounds, answered)
            except StoreUnavailable as error:
                log.warning("Calls of replaced turns could not be looked for. %s", error)
        words = self._context.snapshot.policy.words
        for held in answers.withdrawn:
            self._idempotency.tell(words.withdrawn.format(summary=show(held.call, held.approval)))
        return await self._idempotency.resume(answered.round.id) if answered else None

    def _first_deltas(self, start: StoredRound | Finished | None) -> list[Delta]:
        if isinstance(start, Finished):
            return [as_delta(start.reply)] if self._request.stream else []
        deltas = list(map(self._reply.add_notice, self._notices))
        return deltas if self._request.stream else []

    # A round at the model.

    async def _ask_model(self, sink: Sink[Event]) -> StoredRound | Finished | None:
        router = self._context.snapshot.router
        while True:
            asked = self._round_request()
            try:
                async with self._services.quota.metered(self._context, prompt=asked.messages) as record:
                    if asked.stream:
                        reply = await router.stream(asked, record, self._reply.begin_stream(asked, sink))
                    else:
                        reply = await router.complete(asked, record)
                    record.completion = reply
            except GatewayError as error:
                self._make_room(error, record)
            else:
                return await self._after_reply(reply, asked.messages)

    def _round_request(self) -> RoundRequest:
        fields, found = self._offer.fields(chain(*self._conversation.hidden.values(), self._steps))
        if self._why_no_more_rounds(self._rounds + 1) and fields.get("tools"):
            fields = {**fields, "tool_choice": "none"}
        elif self._steps and self._offer.forced:
            fields = {**fields, "tool_choice": "auto"}
        request = self._request
        messages = self._prompt.build(self._steps)
        return RoundRequest(messages, fields, request.stream, self._streamed_tools(), request.native, found)

    def _streamed_tools(self) -> frozenset[str]:
        """Those of the client's tools whose calls it gets as they arrive, so that nothing can stop them."""
        request = self._request
        streams = request.stream and (request.fields.get("n") or 1) == 1
        return self._offer.theirs - self._offer.ruled if streams else frozenset()

    def _make_room(self, error: GatewayError, record: RoundRecord) -> None:
        """Raises the error, unless the prompt was too long and old results can give way."""
        begun = record.first_chunk is not None
        if begun or error.code != "context_length_exceeded" or not self._prompt.shorten(self._steps):
            raise error
        drop_tracebacks(error)

    # The calls of a round.

    async def _after_reply(self, reply: Reply, messages: list[Message]) -> StoredRound | Finished | None:
        self._rounds += 1
        self._reply.add_round(reply)
        choice, record_unrun = reply.choices[0], self._services.executor.record_unrun
        calls = [call for each in reply.choices for call in each.message.calls]
        ours = []
        if calls:
            _mend_ids(calls, messages)
            # With several choices none of our tools was offered, and the loop could follow only one anyway.
            ours = [call for call in calls if self._offer.is_judged(call.name) and len(reply.choices) == 1]
        if not ours:
            if self._steps or self._notices or _is_wanted_back(choice.message):
                self._add_step(choice.message)
            if calls:
                await record_unrun(self._context, calls, HANDED_OVER)
            return Finished(self._reply.build(choice.message.calls, choice.finish_reason))

        step = self._add_step(choice.message)
        step.theirs = tuple([call.id for call in ours if call.name in self._offer.ruled])
        if not (reason := self._why_none_runs(choice, ours)):
            return await self._execute(ours)
        skipped = CallResult.error(Outcome.SKIPPED, f"not run, because {reason}.")
        cut_short = choice.finish_reason in _CUT_SHORT
        streamed = calls[: self._reply.streamed_calls]
        await record_unrun(self._context, calls[len(streamed) :] if cut_short else ours, skipped)
        step.results = {call.id: skipped.text for call in ours}
        step.outcomes = dict.fromkeys(step.results, Outcome.SKIPPED)
        if cut_short:
            await record_unrun(self._context, streamed, HANDED_OVER)
            return Finished(self._reply.build(streamed, choice.finish_reason))
        out_of_rounds = self._why_no_more_rounds(self._rounds)
        return await self._hand_over(step) or (
            Finished(self._reply.build([], "stop")) if out_of_rounds else None
        )

    def _add_step(self, message: AssistantMessage) -> Step:
        self._steps.append(Step(rising_hex(self._context.record.started, 6), message))
        return self._steps[-1]

    async def _execute(self, calls: list[ToolCall]) -> StoredRound | None:
        """The round of the calls; or, if another request has served this turn, where that one stands."""
        executor, idempotency = self._services.executor, self._idempotency
        try:
            if not await self._clear_to_run(calls):
                await executor.record_unrun(self._context, calls, INTERRUPTED)
                raise Overtaken
            origin = idempotency.origin(
                self._request, self._conversation.place(self._transcript), tools_off=self._offer.tools_off
            )
            origin = replace(origin, client_tools=self._offer.ruled)
            if self._labelling:
                origin = self._labelling.add_to(origin)
            with self._context.waiting():
                stored = await executor.execute(self._context, calls, origin)
        except Overtaken:
            if self._reply.streamed_calls:  # The client has a call that the other request's round has not.
                raise
            self._steps.pop()
            await idempotency.clear_to_write()
            return await idempotency.resume()
        idempotency.executed(stored)
        return stored

    async def _clear_to_run(self, calls: list[ToolCall]) -> bool:
        tools = self._services.toolbox.offered
        if all(call.name not in tools or tools[call.name].read_only for call in calls):
            return True
        try:
            return await self._idempotency.clear_to_write()
        except StoreUnavailable:
            await self._services.executor.record_unrun(self._context, calls, INTERRUPTED)
            raise

    async def _see_through(self, stored: StoredRound, sink: Sink[Event]) -> Finished | None:
        """Wait until the round is settled, or waits only for people and its rules' `wait` is over."""
        if notice := await self._announce_wait(stored.round):
            sink(notice)
        if not stored.round.settled:
            now = self._services.store.now
            until = now() + self._patience(stored.round)
            await wait(stored, self._context, self._services.stopping, lambda _: now() < until)
        step = self._steps[-1]
        step.take_results(stored.round)
        for call in stored.round.calls:
            if call.result and not call.client:
                sink(CallEnded(call, step.results[call.call_id]))
        return await self._after_calls(stored.round)

    def _patience(self, round: Round) -> float:
        return 0.0 if round.settled or self._reply.streamed_calls else patience(round)

    async def _announce_wait(self, round: Round) -> Delta | None:
        """A stream says what it waits for. The client may stop reading there, so the turn is noted now."""
        if not (self._request.stream and self._patience(round)) or self._wants_no_prose:
            return None
        if not (question := self._question(round)).notice:
            return None
        if not question.asked:
            self._streamed_question = question
            await self._keep(question)
        return self._reply.add_notice(question.notice)

    async def _after_calls(self, round: Round) -> Finished | None:
        streamed, self._streamed_question = self._streamed_question, None
        step = self._steps[-1]
        if not round.settled:
            if self._reply.streamed_calls:  # The client must answer those first, and is asked when it has.
                await self._idempotency.hold_request(round, None)
                return await self._hand_over(step, round)
            unjudged = [call for call in self._unanswered(step) if call.id not in step.outcomes]
            await self._services.executor.record_beside(self._context, unjudged, round, handed_over=False)
            if not answered_ids(self._request.messages).isdisjoint(call.id for call in step.message.calls):
                await self._idempotency.hold_request(round, self._request)
            asked = Asked(self._question(round), as_refusal=self._wants_no_prose)
            if streamed and streamed.approvals == asked.question.approvals:
                asked = Asked(streamed, streamed=True)
            return Finished(self._reply.build([], "stop"), asked)
        self._seen.append([(c.name, c.arguments, step.results.get(c.id)) for c in step.message.calls])
        self._failures = self._failures + 1 if any(call.outcome in _OUR_FAULT for call in round.calls) else 0
        if self._failures >= self._context.settings.loop.max_consecutive_errors:
            message = f"A tool failed in {self._failures} rounds in a row (loop.max_consecutive_errors)."
            raise ToolsFailed(message, code="tool_failed")
        return await self._hand_over(step, round)

    async def _hand_over(self, step: Step, round: Round | None = None) -> Finished | None:
        """End the turn if the round has calls of the client's own that it has yet to answer."""
        if not (theirs := self._unanswered(step)):
            return None
        executor, unjudged = (
            self._services.executor,
            [call for call in theirs if call.id not in step.outcomes],
        )
        if round and any(call.approval for call in round.calls):
            await executor.record_beside(self._context, unjudged, round, handed_over=True)
        else:
            await executor.record_unrun(self._context, unjudged, HANDED_OVER)
        return Finished(self._reply.build(theirs, "tool_calls"))

    def _unanswered(self, step: Step) -> list[ToolCall]:
        if not (theirs := [call for call in step.message.calls if call.id not in step.results]):
            return []
        answered = answered_ids(self._request.messages)
        return [call for call in theirs if call.id not in answered]

    def _why_none_runs(self, choice: Choice, calls: list[ToolCall]) -> str | None:
        if choice.finish_reason in _CUT_SHORT:
            return "the reply that made this call was cut short"
        if len(calls) > (limit := self._context.settings.limits.calls_per_round):
            return f"a round may have at most {limit} calls (limits.calls_per_round)"
        return self._why_no_more_rounds(self._rounds)

    def _why_no_more_rounds(self, number: int) -> str | None:
        """Why the round of that number may call no tool."""
        if number > self._context.settings.loop.max_rounds:
            return "the turn has used all of its rounds (loop.max_rounds)"
        if self._seen and self._seen.count(self._seen[-1]) >= _MOST_REPEATS:
            return f"the same calls have had the same results {_MOST_REPEATS} times"
        return None

    @property
    def _wants_no_prose(self) -> bool:
        return self._reply.structured or self._offer.forced

    def _question(self, round: Round) -> Question:
        return write_question(round, self._context.snapshot.policy.words, self._services.store.now())

    # After the reply.

    async def _close(self, finished: Finished, *, from_model: bool = True) -> Finished:
        """Store what later turns and retries need."""
        reply, asked, self._closed = finished.reply, finished.asked, True
        finished.streamed_calls = self._reply.streamed_calls
        try:
            finished.note = await self._keep(asked.question if asked else reply.choices[0].message)
            finished.steps = tuple([step.id for step in self._steps])
            if from_model and self._cache and not self._steps:
                await self._cache.put(reply)
            if from_model and not asked:
                await self._idempotency.close(finished)
        except StoreUnavailable as error:
            if asked:
                raise
            log.warning("A turn's hidden rounds were not stored. %s", error)
        return finished

    async def _keep(self, ending: AssistantMessage | Question) -> str:
        caller = self._context.caller
        if not self._steps and (caller.side_task or not (self._services.toolbox.tools or self._labelling)):
            return ""
        return await self._services.conversations.keep(
            caller,
            self._conversation,
            self._transcript,
            self._prompt,
            ending,
            self._steps,
            self._idempotency.stored_steps,
            await self._labelling.keep() if self._labelling else None,
        )

    def _with_what_happened(self, error: GatewayError) -> GatewayError:
        """An error says what it cannot undo. After a write, it tells SDKs not to send the request again."""
        writes = self._context.writes | {
            call.id: (call.tool, call.outcome)
            for stored in self._idempotency.rounds
            for call in stored.round.calls
            if not call.read_only and call.outcome in RAN
        }
        if writes:
            ran = ", ".join(f"{tool} ({outcome})" for tool, outcome in writes.values())
            error.message += f" These calls had already run: {ran}."
            error.headers["x-should-retry"] = "false"
        error.message = " ".join([error.message, *self._notices])
        return error


def _is_wanted_back(message: AssistantMessage) -> bool:
    """Whether a message without calls of ours holds something for its backend that a client may drop."""
    return message.wanted_back or (bool(message.calls) and message.has_state)


def _mend_ids(calls: list[ToolCall], messages: list[Message]) -> None:
    """Give a new id to each call whose id is empty, or already stands for another call."""
    taken = answered_ids(messages)
    for call in calls:
        while not call.id or call.id in taken:
            call.id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        taken.add(call.id)
