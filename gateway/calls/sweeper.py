"""What happens to rounds as time passes, without any request."""

from contextlib import suppress

from gateway.calls.round_store import ASKED, EVERY_ROUND, RoundStore
from gateway.core.errors import StoreUnavailable
from gateway.core.units import DAY
from gateway.store.base import UPGRADED, Change
from gateway.store.upkeep import repeat
from gateway.telemetry.telemetry import Telemetry

_SWEEP_EVERY = 1.0
_SWEEPS_BETWEEN_COUNTS = 5
_LISTED = "approvals-listed"
"""The document which says that the approvals left by format 1 are in their queues."""


class Sweeper:
    """Moves rounds on that nobody touches. Every worker does this; the compare-and-set lets one win."""

    def __init__(self, rounds: RoundStore, telemetry: Telemetry) -> None:
        self._rounds = rounds
        self._telemetry = telemetry
        self._sweeps = 0
        self._listed = False

    async def run(self) -> None:
        with suppress(StoreUnavailable):
            await self._list_format_1()
        await repeat(self._sweep, _SWEEP_EVERY)

    async def _sweep(self) -> None:
        """Expire what nobody answered, and write off the work of replicas that died."""
        self._rounds.recorder.record_reads(started_by=self._rounds.store.now() - _SWEEP_EVERY)
        try:
            await self._list_format_1()
            async for stored in self._rounds.unsettled(due_by=self._rounds.store.now()):
                await stored.expire()
            if self._sweeps % _SWEEPS_BETWEEN_COUNTS == 0:
                await self._count()
        except StoreUnavailable:
            self._telemetry.count("store_error")
        self._sweeps += 1

    async def _count(self) -> None:
        store = self._rounds.store
        oldest = await store.queue(ASKED, limit=1)
        self._telemetry.approvals(
            await store.queue_length(ASKED), store.now() - oldest[0].at if oldest else 0.0
        )

    async def _list_format_1(self) -> None:
        store = self._rounds.store
        if not self._listed and await store.find(UPGRADED) and not await store.find(_LISTED):
            async for stored in self._rounds.unsettled(limit=EVERY_ROUND):
                await stored.list_approvals()
            await store.commit("", [Change(_LISTED, b"", 365 * DAY, public=True)])
        self._listed = True
