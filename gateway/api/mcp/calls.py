"""A user's calls over MCP. Each is a round of its own, which is kept for them until they have its result.

MCP gives a call no id that lasts, so a call with the same tool and arguments is taken for that call.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property

from gateway.calls.approvals import Answer, Held, held_in
from gateway.calls.executor import Origin
from gateway.calls.round import ALREADY_HELD, Round, identity_of
from gateway.calls.round_store import Attachments, StoredRound
from gateway.calls.waiting import patience, wait
from gateway.core.chat import ToolCall
from gateway.core.errors import NotFound, StoreUnavailable
from gateway.core.ids import random_hex
from gateway.core.json import JsonObject, as_text, decode, digest, encode
from gateway.core.units import DAY
from gateway.runtime.context import RequestContext
from gateway.store.base import Change
from gateway.tools.base import Tool
from gateway.turn.services import Services

_LOOK_FOR_DISMISSAL = 1.0
"""Seconds between two looks."""


class McpCalls:
    """For one request."""

    def __init__(self, services: Services, context: RequestContext) -> None:
        self._services = services
        self._context = context
        self._user = context.caller.user
        context.record.conversation = f"mcp-{digest(self._user.id)[:16]}"

    @cached_property
    def search(self) -> Tool | None:
        """The tool that finds the others, if they are too many to list."""
        return None if self._context.caller.side_task else self._services.offers.search_tool(self._context)

    def permitted(self) -> list[Tool]:
        return [] if self._context.caller.side_task else self._services.offers.permitted(self._context)

    def tool(self, name: str) -> Tool | None:
        """None unless it is permitted."""
        if self.search and name == self.search.name:
            return self.search
        context = self._context
        permitted = not context.caller.side_task and name in context.snapshot.tools and context.may_use(name)
        return self._services.toolbox.offered.get(name) if permitted else None

    def identity(self, name: str, arguments: JsonObject) -> str:
        """By the arguments as sent, since a default may differ each time. Empty if it cannot run."""
        fits = len(encode(arguments)) <= self._context.settings.limits.arguments_size
        return identity_of(name, arguments) if fits and self.tool(name) else ""

    async def call(self, name: str, arguments: JsonObject, identity: str) -> StoredRound:
        """The same call, if its result is still to be collected; or else a new one."""
        try:
            if identity and (stored := await self._uncollected(identity)):
                return stored
        except StoreUnavailable:
            if not ((tool := self.tool(name)) and tool.read_only):
                raise
        round_id = f"{random_hex(12)}.1"
        attachments = Attachments(documents={_key(identity): round_id})
        origin = Origin(round_id=round_id, tools_off=self._context.caller.side_task, attachments=attachments)
        made = ToolCall(f"mcp_{random_hex(6)}", name, as_text(arguments))
        with self._context.waiting():
            stored = await self._services.executor.execute(self._context, [made], origin)
        if stored.round.calls[0].result == ALREADY_HELD:
            return await self._join_held(stored.round, identity) or stored
        return stored

    async def asked(self, approval_id: str) -> StoredRound | None:
        """The round of an approval, if this user made it over MCP."""
        try:
            stored = await self._services.approvals.open(self._user, approval_id)
        except NotFound:
            return None
        own = stored.round.caller.user.id == self._user.id and not self._context.caller.side_task
        return stored if own and stored.round.conversation == self._context.record.conversation else None

    def question(self, round: Round) -> Held | None:
        """What the user can answer in their client."""
        asks_for = self._services.approvals.asks_for
        return next((held for held in held_in(round).values() if asks_for(held, self._user, "chat")), None)

    async def answer(self, stored: StoredRound, word: object) -> None:
        """Anything but a yes, or an "always" where that was offered, is a no."""
        if held := self.question(stored.round):
            words = self._context.snapshot.policy.words
            always = held.approval.may_remember and word in words.always
            answer = Answer((held.approval.id,), always or word in words.yes, always=always)
            with self._context.waiting():
                await self._services.approvals.answer(self._context, stored, answer, "chat")

    async def dismiss(self, stored: StoredRound, elicitation_id: str) -> None:
        """Tell the request that waits for this elicitation that no answer will come. The call waits on."""
        change = Change(_dismissed_key(stored.round), digest(elicitation_id).encode(), DAY)
        await self._services.store.commit(self._user.id, [change], wait=False)

    async def wait_for_user(self, stored: StoredRound, elicitation_id: str) -> None:
        while self.question(stored.round) and not self._services.stopping.is_set():
            await self._wait(stored, _LOOK_FOR_DISMISSAL, lambda round: self.question(round) is not None)
            [dismissed] = await self._services.store.read(self._user.id, [_dismissed_key(stored.round)])
            if dismissed and dismissed.value == digest(elicitation_id).encode():
                return

    async def wait_for_result(self, stored: StoredRound) -> None:
        """For approvers, only as long as their rule's `wait` says."""
        await self._wait(stored, patience(stored.round), lambda _: True)

    async def collect(self, stored: StoredRound, identity: str) -> None:
        """The client is about to have the result, so its next such call is a new one."""
        if not (stored.in_store and stored.round.settled):
            return
        store, key = self._services.store, _key(identity)
        with suppress(StoreUnavailable):  # Then it gets this result once more, and is told so.
            [noted] = await store.read(self._user.id, [key])
            if noted and decode(noted.value) == stored.round.id:
                await store.commit(self._user.id, [Change(key, None, expect=noted.version)], wait=False)

    async def _wait(self, stored: StoredRound, seconds: float, unanswered: Callable[[Round], bool]) -> None:
        now, stopping = self._services.store.now, self._services.stopping
        until = now() + seconds
        await wait(stored, self._context, stopping, lambda round: now() < until and unanswered(round))

    async def _join_held(self, duplicate: Round, identity: str) -> StoredRound | None:
        """The call that waits was made at the same moment, or with its arguments spelt another way."""
        async for stored in self._services.rounds.unsettled(owner=self._user.id):
            round = stored.round
            if (
                round.shares_conversation(duplicate)
                and round.calls[0].identity == duplicate.calls[0].identity
            ):
                keep = max(self._context.settings.retention.hidden_rounds, DAY)
                await self._services.store.commit(
                    self._user.id, [Change(_key(identity), encode(round.id), keep)]
                )
                return stored
        return None

    async def _uncollected(self, identity: str) -> StoredRound | None:
        [noted] = await self._services.store.read(self._user.id, [_key(identity)])
        for stored in await self._services.rounds.load(self._user.id, [decode(noted.value)]) if noted else ():
            await stored.expire()
            return stored
        return None


def _dismissed_key(round: Round) -> str:
    return f"mcp-dismissed:{round.id}"


def _key(identity: str) -> str:
    return f"mcp:{identity}"
