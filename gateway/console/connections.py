"""The Connections page: the user's own accounts at the sources of tools."""

import logging
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast
from urllib.parse import parse_qsl, quote, urlencode

from starlette.responses import Response

from gateway.calls.approvals import Held
from gateway.console.page import Page, go_to
from gateway.core.errors import GatewayError, NotFound, ServiceFailed
from gateway.core.user import Caller
from gateway.runtime.context import RequestContext

if TYPE_CHECKING:
    from gateway.connections.accounts import Accounts

log = logging.getLogger(__name__)

_MOST_CALLS = 50
_NEWS = {
    "connected": ("good", "Your {source} account is connected."),
    "revoked": ("good", "Your {source} account is disconnected."),
    "deleted": (
        "plain",
        "The gateway has deleted its tokens for {source}. The service may still list it among your apps.",
    ),
    "declined": ("wait", "Nothing was connected, because {source} did not give its consent."),
    "stale": (
        "bad",
        "Nothing was connected: that sign-in at {source} was begun by someone else, or too long ago.",
    ),
    "failed": ("bad", "Nothing was connected, because {source} gave no token. The gateway's log says why."),
}


@dataclass(frozen=True)
class Row:
    source: str
    since: float | None
    automatic: bool
    """A call that carries the user's own token connects it."""
    can_connect: bool
    scopes: tuple[str, ...]
    waiting: list[Held]


async def show(page: Page, problem: str = "") -> Response:
    """A link in a chat has the ids of the calls that wait for an account, in `id`."""
    context = await page.context()
    user, approvals, ids = context.caller.user, page.services.approvals, page.query.get("id", "").split()
    calls = []
    for approval_id in ids[:_MOST_CALLS]:
        with suppress(NotFound):
            calls.append(await approvals.read(user, approval_id))
    calls = [held for held in calls if held.round.caller.user.id == user.id]
    foreign = bool(ids) and not calls

    source, (tone, news) = page.query.get("source", ""), _NEWS.get(page.query.get("news", ""), ("", ""))
    return await page.render(
        "connections.html",
        502 if problem else 403 if foreign else 200,
        rows=[] if foreign else await _rows(page, context),
        foreign=foreign,
        gone_on=[held for held in calls if not held.approval.connecting],
        tone="bad" if problem else tone,
        news=problem or (news.format(source=source) if source in _sources(page) else ""),
    )


async def change(page: Page) -> Response:
    context, form = await page.context(), await page.form()
    user = context.caller.user.id
    if "disconnect" in form:
        accounts = _named(page, form["disconnect"])
        return go_to(_news_address(accounts, "revoked" if await accounts.disconnect(user) else "deleted"))
    accounts = _named(page, form.get("connect", ""))
    if not any(row.source == accounts.name and row.can_connect for row in await _rows(page, context)):
        raise _no_such_source()
    if accounts.exchanges:
        address = "oidc?" + urlencode({"next": "connections?" + urlencode({"exchange": accounts.name})})
    else:
        try:
            address = await accounts.begin(
                user, f"{page.base_url}/connections/{quote(accounts.name, safe='')}"
            )
        except ServiceFailed as error:
            log.warning("Nobody can connect to the source %r: %s.", accounts.name, error)
            return await show(page, f"{accounts.name} cannot be connected now: {error}.")
    # A redirect would be blocked: the pages' `form-action 'self'` also covers where a form's answer leads.
    response = await page.render("connecting.html", source=accounts.name, address=address)
    response.headers["refresh"] = f"0; url={quote(address, safe='%/:?&=+[]')}"
    return response


async def from_provider(page: Page) -> Response:
    """Each source has an address of its own, so that no OAuth server can get the code of another."""
    address = "connections"
    with suppress(GatewayError):  # An error page here would be a folder too deep for its relative links.
        accounts = _named(page, page.request.path_params["source"])
        context = await page.context()
        address = await _finish(page, context, accounts, accounts.finish(context.caller.user.id, page.query))
    return go_to(f"{page.base_url}/{address}")


async def after_sign_in(page: Page, caller: Caller, access_token: str, wanted: str) -> str:
    """Where single sign-on leads. If it was begun to get a token to exchange, that is done first."""
    name, _, query = wanted.partition("?")
    accounts = _sources(page).get(dict(parse_qsl(query)).get("exchange", ""))
    if name != "connections" or not (accounts and accounts.exchanges):
        return wanted
    context = RequestContext(caller, page.services.snapshots.current, page.record)
    page.record.user = caller.user
    return await _finish(page, context, accounts, accounts.connect_by_exchange(caller.user.id, access_token))


async def _finish(
    page: Page, context: RequestContext, accounts: "Accounts", connecting: Awaitable[str]
) -> str:
    """Let the calls that waited go on, and return the address that says how it went."""
    try:
        if (news := await connecting) != "connected":
            return _news_address(accounts, news)
    except ServiceFailed as error:
        log.warning("A user could not connect to the source %r: %s.", accounts.name, error)
        return _news_address(accounts, "failed")
    with page.running_calls(context, "/console/connections", 303):
        freed = await page.services.approvals.connected(context, accounts.name)
    return _news_address(accounts, news, freed[:_MOST_CALLS])


async def _rows(page: Page, context: RequestContext) -> list[Row]:
    user, jwt = context.caller.user, page.settings.auth.jwt

    def waits(held: Held) -> bool:
        return held.approval.connecting is not None and held.round.caller.user.id == user.id

    waiting = (await page.services.approvals.waiting(user, _MOST_CALLS, chosen=waits)).held
    rows = []
    for name, accounts in _sources(page).items():
        since = await accounts.connected_since(user.id)
        calls = [held for held in waiting if (ask := held.approval.connecting) and ask.connect == name]
        permitted = bool(calls) or _has_tools(context, accounts)  # A rule's lookup needs no role.
        if permitted or since:
            has_way = not accounts.exchanges or bool(jwt and jwt.client_id)
            rows.append(Row(name, since, accounts.exchanges, permitted and has_way, accounts.scopes, calls))
    return sorted(rows, key=lambda row: not row.waiting)


def _has_tools(context: RequestContext, accounts: "Accounts") -> bool:
    """Whether the user has one of its tools, or may turn out to."""
    tools = context.snapshot.review.catalog.of_sources([accounts.name])
    return any(context.may_use(tool.name) for tool in tools) if tools else bool(context.grant.roles)


def _sources(page: Page) -> Mapping[str, "Accounts"]:
    return cast("Mapping[str, Accounts]", page.services.toolbox.connectors)


def _named(page: Page, source: str) -> "Accounts":
    if accounts := _sources(page).get(source):
        return accounts
    raise _no_such_source()


def _no_such_source() -> NotFound:
    return NotFound("You have no such source to connect.", code="unknown_source")


def _news_address(accounts: "Accounts", news: str, approvals: list[str] | None = None) -> str:
    about = {"id": " ".join(approvals)} if approvals else {}
    return "connections?" + urlencode({"source": accounts.name, "news": news} | about)
