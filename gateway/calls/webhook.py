"""Announces held calls and their ends, signed as Standard Webhooks. No request ever waits for it.

An event goes into the store in the commit that it tells of, and stays there until it is delivered.
"""

import asyncio
import io
import logging
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from html import escape
from importlib import import_module
from typing import TYPE_CHECKING

import msgspec
import standardwebhooks
from msgspec import Struct
from msgspec.structs import replace

from gateway.config.webhook import WebhookSettings
from gateway.core.errors import StoreUnavailable
from gateway.core.json import JsonObject, as_text, encode
from gateway.core.records import ApprovalRecord, CallRecord, Outcome
from gateway.core.retry_after import retry_after
from gateway.core.tasks import Tasks
from gateway.core.text import printable
from gateway.core.units import DAY
from gateway.runtime.snapshot import Snapshots
from gateway.store.base import ANY, Change, Document, Documents
from gateway.store.upkeep import repeat

if TYPE_CHECKING:
    from aiohttp import ClientSession

log = logging.getLogger(__name__)

QUEUE = "webhook"
"""Its events are in the order of their next try."""
_AT_ONCE = 8
_DEADLINE = 10.0
_LEASE = _DEADLINE + 5
"""For so long the others leave an event to the worker that has taken it."""
_FIRST_PAUSE, _LONGEST_PAUSE, _GIVE_UP_AFTER = 0.5, 60.0, DAY
_LOOK_EVERY = 1.0
"""For events that are due again, or that another worker has left."""
_LAST_DELIVERIES = 5.0
_SLACK_LONGEST = 3000
_CUT = " … (cut)"


class _Event(Struct, frozen=True):
    approval: str
    outcome: Outcome
    body: str
    at: float
    pause: float = _FIRST_PAUSE

    @property
    def name(self) -> str:
        return f"{self.approval}-{self.outcome}"

    @property
    def key(self) -> str:
        return f"webhook:{self.name}"

    def queued(self, at: float, expect: str = ANY) -> Change:
        return Change(self.key, encode(self), 2 * _GIVE_UP_AFTER, expect, queues={QUEUE: at})


class Webhook:
    def __init__(self, store: Documents, snapshots: Snapshots) -> None:
        self._store = store
        self._snapshots = snapshots
        self._tasks = Tasks()
        self._sending: set[str] = set()
        self._woken = asyncio.Event()
        self._session: ClientSession | None = None

    def outgoing(self, records: Iterable[CallRecord]) -> Iterator[Change]:
        """The events for calls that were held or have ended, to be committed with them."""
        settings = self._snapshots.current.settings.webhook
        if settings is None:
            return
        for_slack = settings.format == "slack"
        for record in records:
            if (approval := record.approval) is None:
                continue
            if record.outcome is Outcome.PENDING and approval.wait is not None:
                continue  # It is approved, and only waits for its turn.
            if for_slack and not approval.approvers:
                continue  # A channel has no business with what users confirm for themselves.
            body = (_slack_body if for_slack else _standard_body)(record, approval, self._link(approval.id))
            now = self._store.now()
            yield _Event(approval.id, record.outcome, as_text(body), now).queued(now)

    def wake(self) -> None:
        """There may be something to send."""
        self._woken.set()

    async def run(self) -> None:
        await repeat(self._send_what_is_due, 0)

    async def close(self) -> None:
        """Call it after `run` has ended. What is not under way by then stays for another worker."""
        await self._tasks.finish(_LAST_DELIVERIES)
        if self._session:
            await self._session.close()

    def _link(self, approval_id: str) -> str | None:
        settings = self._snapshots.current.settings
        if settings.public_url and settings.console.enabled:
            return f"{settings.public_url}/console/approval?id={approval_id}"
        return None

    async def _send_what_is_due(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_EVERY):
                await self._woken.wait()
        self._woken.clear()
        settings = self._snapshots.current.settings.webhook
        if not settings or len(self._sending) >= _AT_ONCE:
            return
        for queued in await self._store.queue(QUEUE, limit=_AT_ONCE):
            key = queued.document.key
            if queued.at <= self._store.now() and key not in self._sending and len(self._sending) < _AT_ONCE:
                self._sending.add(key)
                self._tasks.spawn(self._send(settings, queued.document))

    async def _send(self, settings: WebhookSettings, document: Document) -> None:
        try:
            with suppress(StoreUnavailable):  # The event is still there, and its lease will end.
                await self._try(settings, document)
        finally:
            self._sending.remove(document.key)

    async def _try(self, settings: WebhookSettings, document: Document) -> None:
        store, owner, event = self._store, document.owner, msgspec.json.decode(document.value, type=_Event)
        held = replace(event, outcome=Outcome.PENDING)
        # An approval's end is not sent before its beginning has been.
        if event != held and any(await store.read(owner, [held.key])):
            await self._postpone(owner, event, document.version)
            self.wake()
            return
        version = await store.commit(
            owner, [event.queued(store.now() + _LEASE, document.version)], wait=False
        )
        if version is None:
            return
        problem, asked_for = await self._post(settings, event.name, event.body.encode())
        if problem and store.now() < event.at + _GIVE_UP_AFTER:
            if event.pause == _FIRST_PAUSE:
                log.warning("The webhook's event %s will be tried again: %s.", event.name, problem)
            await self._postpone(owner, event, version, asked_for)
            return
        if problem:
            log.error("The webhook's event %s was not delivered: %s.", event.name, problem)
        await store.commit(owner, [Change(event.key, None, expect=version)], wait=False)
        self.wake()  # Only now, so that a receiver which is down gets just a few tries a second.

    async def _postpone(self, owner: str, event: _Event, version: str, at_least: float = 0.0) -> None:
        pause = min(max(event.pause * random.uniform(0.5, 1), at_least), _LONGEST_PAUSE)
        later = replace(event, pause=min(2 * event.pause, _LONGEST_PAUSE))
        await self._store.commit(owner, [later.queued(self._store.now() + pause, version)], wait=False)

    async def _post(self, settings: WebhookSettings, name: str, body: bytes) -> tuple[str, float]:
        """One try: what went wrong, and how many seconds the receiver asked us to wait."""
        if self._session is None:
            await asyncio.to_thread(import_module, "aiohttp")  # Many gateways never need it.
        import aiohttp

        if self._session is None:  # Another delivery may have made it meanwhile.
            jar = aiohttp.DummyCookieJar()
            self._session = aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(total=_DEADLINE), cookie_jar=jar, trust_env=True
            )
        url = settings.url.get_secret_value()
        try:
            async with self._session.post(
                url, data=io.BytesIO(body), headers=_headers(settings, name, body), allow_redirects=False
            ) as response:
                problem = "" if 200 <= response.status < 300 else f"status {response.status}"
                return problem, retry_after(response.headers) or 0.0
        except (aiohttp.ClientError, TimeoutError) as error:
            return type(error).__name__, 0.0  # Its message may hold the URL.


def _headers(settings: WebhookSettings, name: str, body: bytes) -> dict[str, str]:
    now = datetime.now(UTC)
    headers = {
        "content-type": "application/json",
        "webhook-id": name,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if settings.secret:
        signer = standardwebhooks.Webhook(settings.secret.get_secret_value())
        headers["webhook-signature"] = signer.sign(name, now, body)
    return headers


def _standard_body(record: CallRecord, approval: ApprovalRecord, link: str | None) -> JsonObject:
    return {
        "type": "approval.held" if record.outcome is Outcome.PENDING else "approval.decided",
        "timestamp": datetime.fromtimestamp(record.ended or record.started, UTC),
        "data": {
            "id": approval.id,
            "user": record.user.id,
            "tool": record.tool,
            "arguments": record.arguments,
            "summary": approval.summary,
            "rule": record.rule,
            "approvers": approval.approvers,
            "answered_by": approval.answered_by,
            "outcome": record.outcome,
            "expires_at": int(approval.expires_at),
            "trace_id": record.trace.trace_id,
            "url": link,
        },
    }


def _slack_body(record: CallRecord, approval: ApprovalRecord, link: str | None) -> JsonObject:
    """What a user or a model wrote goes only into plain-text blocks, where it cannot link or mention."""
    facts = [f"Asked by {record.user.id}"]
    if record.outcome is Outcome.PENDING:
        headline = f"Approval {approval.id} is waiting"
        facts.append(f"For {', '.join(approval.approvers)}")
    else:
        headline = f"Approval {approval.id} has ended: {record.outcome}"
        if approval.answered_by:
            facts.append(f"Answered by {', '.join(approval.answered_by)}")
    opening = f"*{headline}*  <{link}|Open in the console>" if link else f"*{headline}*"
    return {
        "text": headline,
        "blocks": [
            {"type": "section", "text": {"type": "mrkdwn", "text": opening, "verbatim": True}},
            {"type": "section", "text": _plain(approval.summary or record.tool)},
            {"type": "section", "text": _plain(f"{record.tool} {as_text(record.arguments)}")},
            {"type": "context", "elements": [_plain(fact) for fact in facts]},
        ],
        "unfurl_links": False,
    }


def _plain(text: str) -> JsonObject:
    shown = escape(printable(text[: _SLACK_LONGEST + 1]), quote=False)
    if len(shown) > _SLACK_LONGEST:
        shown = shown[: _SLACK_LONGEST - len(_CUT)] + _CUT
    return {"type": "plain_text", "text": shown, "emoji": False}
