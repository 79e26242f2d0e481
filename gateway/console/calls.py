"""The ledger: my own calls or, with `audit`, everyone's."""

import asyncio
import math
import sys
from collections.abc import AsyncIterator
from datetime import UTC, date, datetime, time

from msgspec.structs import replace
from starlette.responses import Response, StreamingResponse

from gateway.calls.spreadsheet import csv_heading, csv_line
from gateway.console.page import Page
from gateway.core.errors import BadRequest, NotFound
from gateway.core.json import as_text
from gateway.core.records import RAN, CallRecord, Outcome
from gateway.core.text import cut
from gateway.core.units import DAY, HOUR
from gateway.runtime.context import RequestContext
from gateway.store.base import Search
from gateway.store.ledger import entries, past_retention, with_text

PAGE_SIZE = 50
MOST_COUNTED = 10_000
_FILTERS = ("search", "from", "to", "user", "tool", "rule", "approver", "outcome", "period", "conversation")
_PERIODS = {"last_hour": HOUR, "last_day": DAY, "last_week": 7 * DAY, "last_30_days": 30 * DAY}
_LONGEST_ARGUMENTS = 8192
_LINES_AT_A_TIME = 100


async def show(page: Page) -> Response:
    store = page.services.store
    filters, search = await _asked(page)
    found, count = await asyncio.gather(
        store.search(replace(search, limit=PAGE_SIZE + 1)),
        store.count_entries(replace(search, before=None, limit=MOST_COUNTED + 1)),
    )
    shown = found[:PAGE_SIZE]
    return await page.render(
        "calls.html",
        entries=[_shortened(entry) for entry in shown],
        count=f"More than {MOST_COUNTED:,}" if count > MOST_COUNTED else f"{count:,}",
        filters=filters,
        gone=past_retention(search.since, search.until, store.now() - page.settings.retention.ledger),
        older=f"{shown[-1].at!r}~{shown[-1].id}" if len(found) > PAGE_SIZE else None,
        paged=search.before is not None,
        outcomes=list(Outcome),
        periods=_PERIODS,
        ran=RAN,
        link=page.settings.telemetry.link,
    )


async def show_one(page: Page) -> Response:
    search = Search(id=page.query.get("id", ""), user=_only(await page.context()))
    found = await page.services.store.search(search)
    if not found:
        raise NotFound("The ledger has no such call that you may see.", code="call_not_found")
    return await page.render("call.html", entry=found[0], ran=RAN, link=page.settings.telemetry.link)


async def export(page: Page) -> Response:
    _, search = await _asked(page)
    await page.services.store.ping()  # Once the file has begun, an error can only cut it short.

    async def pieces() -> AsyncIterator[str]:
        lines = ["\ufeff", csv_heading()]  # Without the mark, Excel does not read it as UTF-8.
        async for entry in entries(page.services.store, replace(search, limit=sys.maxsize)):
            lines.append(csv_line(entry))
            if len(lines) >= _LINES_AT_A_TIME:
                yield "".join(lines)
                lines.clear()
                await asyncio.sleep(0)
        yield "".join(lines)

    headers = {"content-disposition": 'attachment; filename="calls.csv"'}
    return StreamingResponse(pieces(), media_type="text/csv", headers=headers)


async def _asked(page: Page) -> tuple[dict[str, str], Search]:
    """The filters in the address, and the search that they make."""
    store, only = page.services.store, _only(await page.context())
    filters = {name: value for name in _FILTERS if (value := page.query.get(name, "").strip())}
    if only is not None:
        filters.pop("user", None)
    try:
        starts = [_start_of(filters["from"])] if "from" in filters else []
        starts += [store.now() - _PERIODS[filters["period"]]] if "period" in filters else []
        search = Search(
            user=filters.get("user", only),
            tool=filters.get("tool"),
            conversation=filters.get("conversation"),
            rule=filters.get("rule"),
            approver=filters.get("approver"),
            outcomes=frozenset({Outcome(filters["outcome"])}) if "outcome" in filters else None,
            since=max(starts, default=None),
            until=_start_of(filters["to"]) + DAY if "to" in filters else None,
            before=_place(page.query["before"]) if "before" in page.query else None,
        )
    except (KeyError, ValueError):
        raise BadRequest(
            "This address has a filter that the form does not offer.", code="invalid_filter"
        ) from None
    return filters, await with_text(store, search, filters.get("search"))


def _only(context: RequestContext) -> str | None:
    """The one user whose calls the viewer may see, or None if they may see all."""
    return None if context.grant.audit else context.caller.user.id


def _start_of(day: str) -> float:
    return datetime.combine(date.fromisoformat(day), time(), UTC).timestamp()


def _place(text: str) -> tuple[float, str]:
    at, call = text.split("~")
    if not math.isfinite(float(at)):
        raise ValueError(text)
    return float(at), call


def _shortened(entry: CallRecord) -> CallRecord:
    """Fifty calls with the largest arguments would make a page of many megabytes."""
    text = as_text(entry.arguments)
    return (
        entry if len(text) <= _LONGEST_ARGUMENTS else replace(entry, arguments=cut(text, _LONGEST_ARGUMENTS))
    )
