"""Cost control: requests, tokens and cost against their limits, and what each user spent."""

import asyncio
import math
import secrets
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from urllib.parse import quote

from cachetools import LRUCache
from msgspec import Struct
from msgspec.structs import replace

from gateway.core.errors import RateLimited, StoreUnavailable, error_type
from gateway.core.records import RoundRecord
from gateway.core.units import DAY
from gateway.policy.roles import DOLLAR, Limit
from gateway.runtime.context import RequestContext
from gateway.store.base import Count, Counters, Increment, Spending, Usage
from gateway.store.upkeep import repeat
from gateway.telemetry.telemetry import Telemetry

_EVERY = 0.25
_BATCH = 200
_LONGEST_RETRY = 60
"""Some SDKs cut a longer wait short and ask again in vain, so they are told not to."""
_DEAREST_ROUND = 10_000
"""Dollars. A backend's absurd count must not overflow a counter."""


class Quota:
    """The counters are in the store. While it is down, each worker counts on from what it last saw there."""

    def __init__(self, store: Counters, telemetry: Telemetry) -> None:
        self._store = store
        self._telemetry = telemetry
        self._seen: LRUCache[Increment, Count] = LRUCache(100_000)
        self._unwritten: Counter[Increment] = Counter()
        self._usage: dict[tuple[int, str, str], Usage] = {}
        self._batches: deque[Spending] = deque()
        self._writer = secrets.token_hex(12)
        self._number = 0
        self._flushing = asyncio.Lock()

    async def admit(self, context: RequestContext) -> Mapping[str, str]:
        """Count one request, and return its `x-ratelimit-*` headers. Raises `RateLimited`."""
        user, limits = context.caller.user.id, context.grant.limits
        if not limits:
            return {}
        # Shared requests come last: someone who is being refused must not use up those of the others.
        last = [limit for limit in limits if limit.shared_by and limit.unit == "requests"]
        amounts = {limit: int(limit.unit == "requests" and limit not in last) for limit in limits}
        counts = await self._count(user, amounts)
        if last and not _reached(counts, amounts):
            amounts |= dict.fromkeys(last, 1)
            counts |= await self._count(user, dict.fromkeys(last, 1))
        now = self._store.now()
        headers = _headers(counts, now)
        if reached := _reached(counts, amounts):
            self._telemetry.count("limit_refusal")
            limit = max(reached, key=lambda limit: counts[limit].resets)
            raise _refusal(limit, _wait(counts[limit], now), headers)
        return headers

    async def standing(self, user: str, limits: Sequence[Limit]) -> dict[Limit, Count]:
        """Where a user's limits stand. A count that begins here ends at once, so looking starts no period."""
        looks = [replace(_counter(user, limit), seconds=0) for limit in limits]
        return dict(zip(limits, await self._store.count(looks), strict=True)) if looks else {}

    def metered(
        self, context: RequestContext, operation: str = "chat", model: str = "", prompt: object = None
    ) -> "Metered":
        """Around one request to a model, by default the chosen one."""
        request = context.record
        record = RoundRecord(
            trace=request.trace.child(),
            user=context.caller.user,
            model=model or request.model,
            conversation=request.conversation,
            started=time.time(),
            operation=operation,
            prompt=prompt,
        )
        return Metered(self, context, record)

    async def account(self, context: RequestContext, record: RoundRecord) -> None:
        """For a round that has ended."""
        record.ended, limits = time.time(), context.grant.limits
        context.record.waited += record.ended - record.started
        self._spend(record, limits)
        self._telemetry.round(record)
        if (
            limits
            and not record.error_type
            and any(each.shared_by and each.unit != "requests" for each in limits)
        ):
            with suppress(StoreUnavailable):  # Once the turn is over, no replica may take this for unspent.
                await self.flush()

    def _spend(self, record: RoundRecord, limits: Sequence[Limit]) -> None:
        user = record.user.id
        key = (int(self._store.now() // DAY), user, record.model)
        usage = self._usage.get(key) or self._usage.setdefault(key, Usage(*key))
        usage.rounds += 1
        usage.input_tokens += record.input_tokens
        usage.output_tokens += record.output_tokens
        usage.cached_tokens += record.cached_tokens
        usage.cost += record.cost
        for limit in limits:
            if amount := _spent(record, limit):
                counter = _counter(user, limit)
                self._unwritten[counter] += amount
                self._count_here(counter, amount)

    async def flush(self) -> None:
        """Write what was spent. Raises `StoreUnavailable`, and then keeps it."""
        async with self._flushing:
            await self._send()
            increments = [replace(counter, amount=amount) for counter, amount in self._unwritten.items()]
            usage = list(self._usage.values())
            self._unwritten.clear()
            self._usage.clear()
            for start in range(0, max(len(increments), len(usage)), _BATCH):
                self._number += 1
                part = slice(start, start + _BATCH)
                self._batches.append(Spending(self._writer, self._number, increments[part], usage[part]))
            await self._send()

    async def run(self) -> None:
        await repeat(self.flush, _EVERY)

    async def _send(self) -> None:
        while self._batches:
            await self._store.spend(self._batches[0])
            self._batches.popleft()

    async def _count(self, user: str, amounts: Mapping[Limit, int]) -> dict[Limit, Count]:
        counters = {limit: _counter(user, limit) for limit in amounts}
        # What the user spent here goes along, so that their next request never gets ahead of it.
        carried = Counter(
            {counter: self._unwritten.pop(counter, 0) for counter in counters.values() if counter.owner}
        )
        increments = [replace(c, amount=amounts[limit] + carried[c]) for limit, c in counters.items()]
        try:
            counts = await self._store.count(increments)
        except StoreUnavailable:
            self._unwritten.update(+carried)
            return {limit: self._count_here(counter, amounts[limit]) for limit, counter in counters.items()}
        self._seen.update(zip(counters.values(), counts, strict=True))
        return dict(zip(counters, counts, strict=True))

    def _count_here(self, counter: Increment, amount: int) -> Count:
        now = self._store.now()
        seen = self._seen.get(counter)
        if not seen or seen.resets <= now:
            seen = Count(0, now + counter.seconds)
        count = self._seen[counter] = Count(seen.total + amount, seen.resets)
        return count


class Metered(Struct):
    """Gives the record of a round, and accounts for it however it ends."""

    quota: Quota
    context: RequestContext
    record: RoundRecord

    async def __aenter__(self) -> RoundRecord:
        return self.record

    async def __aexit__(self, _: object, error: BaseException | None, __: object) -> None:
        if error:
            self.record.error_type = error_type(error)
        await self.quota.account(self.context, self.record)


def _counter(user: str, limit: Limit) -> Increment:
    """A limit's counter, as an increment of nothing. A shared one is no user's, and outlasts `forget`."""
    name = f"{limit.unit}/{limit.rate.seconds:g}"
    if limit.shared_by:
        return Increment("", f"{name}/{quote(limit.shared_by)}", limit.rate.seconds, 0)
    return Increment(user, name, limit.rate.seconds, 0)


def _spent(record: RoundRecord, limit: Limit) -> int:
    if limit.unit == "cost":
        return round(min(record.cost, _DEAREST_ROUND) * DOLLAR)
    return record.input_tokens + record.output_tokens if limit.unit == "tokens" else 0


def _reached(counts: Mapping[Limit, Count], added: Mapping[Limit, int]) -> list[Limit]:
    """The limits that had nothing left before this request."""
    return [limit for limit, count in counts.items() if count.total - added[limit] >= limit.rate.amount]


def _headers(counts: Mapping[Limit, Count], now: float) -> dict[str, str]:
    """Of several limits with one unit, they tell of the one with the least left."""
    left = {limit: max(0, limit.rate.amount - count.total) for limit, count in counts.items()}
    headers = {}
    for limit in sorted(counts, key=lambda limit: (-left[limit], counts[limit].resets)):
        headers[f"x-ratelimit-limit-{limit.unit}"] = _number(limit.rate.amount, limit)
        headers[f"x-ratelimit-remaining-{limit.unit}"] = _number(left[limit], limit)
        headers[f"x-ratelimit-reset-{limit.unit}"] = _duration(_wait(counts[limit], now))
    return headers


def _number(amount: int, limit: Limit) -> str:
    return f"{Decimal(amount) / DOLLAR:f}" if limit.unit == "cost" else str(amount)


def _wait(count: Count, now: float) -> int:
    return max(1, math.ceil(round(count.resets - now, 1)))


def _duration(seconds: int) -> str:
    """As OpenAI writes it: `20s`, `6m0s`, `1h0m0s`."""
    hours, minutes = divmod(seconds // 60, 60)
    return f"{f'{hours}h' if hours else ''}{f'{minutes}m' if seconds >= 60 else ''}{seconds % 60}s"


def _refusal(limit: Limit, wait: int, headers: dict[str, str]) -> RateLimited:
    headers["retry-after"] = str(wait)
    if wait > _LONGEST_RETRY:
        headers["x-should-retry"] = "false"
    whose = "You have reached your"
    if limit.shared_by:
        whose = f'The role "{limit.shared_by}" has reached its shared'
    amount = f"{_number(limit.rate.amount, limit)} {'USD' if limit.unit == 'cost' else limit.unit}"
    return RateLimited(
        f"{whose} limit of {amount} in {_duration(math.ceil(limit.rate.seconds))}. "
        f"Try again in {_duration(wait)}.",
        code="rate_limit_exceeded",
        headers=headers,
    )
