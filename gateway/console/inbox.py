"""The inbox: what waits for me, and my answers."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlencode

from starlette.responses import JSONResponse, Response

from gateway.calls.approvals import Answer, Held
from gateway.console.page import Page, go_to
from gateway.core.decision import Via
from gateway.core.errors import BadRequest, NotFound
from gateway.core.json import as_text, digest
from gateway.core.records import Outcome
from gateway.core.text import cut
from gateway.runtime.context import RequestContext

_PAGE_SIZE = 50
_MOST_COUNTED = 200
_MOST_WATCHED = 300
_LONGEST_ERROR = 1000
_VIEWS = {"": "All", "to-answer": "For me to answer", "own": "My own calls"}


@dataclass(frozen=True)
class Card:
    """A held call, as one person can act on it."""

    held: Held
    own: bool
    ways: frozenset[Via]
    """The ways in which they can answer it now."""
    left: int
    """Seconds until it expires."""
    error: str
    """Why it did not end well. Only the asker sees what a call returned."""

    @property
    def revision(self) -> str:
        """Changes whenever the card does, so that an open page is sent only the cards that changed."""
        approval = self.held.approval
        answers = [answer.counts for answer in approval.answers]
        return digest([approval.summary, approval.status, self.held.outcome, answers, sorted(self.ways)])[:8]


async def show(page: Page) -> Response:
    cards, more = await _listed(page, await page.context())
    return await page.render("inbox.html", cards=cards, more=more, query=page.query, views=_VIEWS)


async def show_one(page: Page) -> Response:
    card = await _read(page, await page.context(), page.query.get("id", ""))
    return await page.render("approval.html", item=card, uncounted=False)


async def waiting(page: Page) -> Response:
    """What an open page polls: the cards that it lacks or shows in an older state, and the count.

    `shown` is a list of `ID.REVISION`. With `list`, the other parameters are those of the inbox.
    """
    context = await page.context()
    pairs = (each.partition(".") for each in page.query.get("shown", "").split()[:_MOST_WATCHED])
    shown = {approval_id: revision for approval_id, _, revision in pairs}
    listed, more = await _listed(page, context) if "list" in page.query else ([], None)
    cards = {card.held.approval.id: card for card in listed}
    for approval_id in shown.keys() - cards.keys():
        with suppress(NotFound):
            cards[approval_id] = await _read(page, context, approval_id)
    changed = [card for approval_id, card in cards.items() if card.revision != shown.get(approval_id)]
    return JSONResponse(
        {
            "count": await _count(page, context),
            "html": await page.html("changed.html", cards=changed, uncounted=False),
            "gone": sorted(shown.keys() - cards.keys()),
            "more": more,
        }
    )


async def answer(page: Page) -> Response:
    """A script gets the card back, to put in place. A plain form leads to the call's own page."""
    context, form = await page.context(), await page.form()
    if form.get("answer") not in ("approve", "always", "reject"):
        raise BadRequest("The answer must be approve, always or reject.", code="invalid_form")
    approval_id = page.query.get("id", "")
    given = Answer(
        (approval_id,), form["answer"] != "reject", form.get("reason", "").strip(), form["answer"] == "always"
    )
    try:
        with page.running_calls(context, "/console/approval", 200 if page.wants_json else 303):
            held = await page.services.approvals.decide(context, given, "console")
        card, uncounted = _card(page, context, held), False
    except NotFound:  # If they may see the call at all, they should see what became of it.
        card, uncounted = await _read(page, context, approval_id), True
    if page.wants_json:
        html = await page.html("changed.html", cards=[card], uncounted=uncounted)
        return JSONResponse({"html": html}, 409 if uncounted else 200)
    if uncounted:
        return await page.render("approval.html", 409, item=card, uncounted=True)
    return go_to(f"approval?id={approval_id}")


async def _listed(page: Page, context: RequestContext) -> tuple[list[Card], str | None]:
    """A page of the inbox, and the address of the next."""
    filters = {name: page.query[name] for name in ("view", "search") if page.query.get(name)}
    listing = await page.services.approvals.waiting(
        context.caller.user, _PAGE_SIZE, page.query.get("after", ""), _filter(page, context, **filters)
    )
    more = listing.next and f"inbox?{urlencode(filters | {'after': listing.next})}"
    return [_card(page, context, held) for held in listing.held], more


async def _count(page: Page, context: RequestContext) -> str:
    to_answer = _filter(page, context, view="to-answer")
    listing = await page.services.approvals.waiting(context.caller.user, _MOST_COUNTED, chosen=to_answer)
    return f"{len(listing.held) or ''}{'+' if listing.next else ''}"


def _filter(page: Page, context: RequestContext, view: str = "", search: str = "") -> Callable[[Held], bool]:
    if view not in _VIEWS:
        raise BadRequest("The view must be to-answer or own.", code="invalid_form")
    user, words = context.caller.user, search.casefold().split()

    def chosen(held: Held) -> bool:
        if view == "own" and held.round.caller.user.id != user.id:
            return False
        if view == "to-answer" and not page.services.approvals.asks_for(held, user):
            return False
        text = _searched(held) if words else ""
        return all(word in text for word in words)

    return chosen


def _searched(held: Held) -> str:
    approval, call = held.approval, held.call
    return as_text(
        [approval.id, approval.summary, held.round.caller.user.id, call.tool, call.arguments]
    ).casefold()


async def _read(page: Page, context: RequestContext, approval_id: str) -> Card:
    return _card(page, context, await page.services.approvals.read(context.caller.user, approval_id))


def _card(page: Page, context: RequestContext, held: Held) -> Card:
    user, approval, result = context.caller.user, held.approval, held.call.result
    own, error = held.round.caller.user.id == user.id, ""
    if result and (result.outcome is Outcome.WITHDRAWN or (own and result.outcome is not Outcome.OK)):
        text = cut(result.text.removeprefix("Error: "), _LONGEST_ERROR)
        error = context.snapshot.policy.mask.text(text, set(held.call.secrets))
    asks = page.services.approvals.asks_for(held, user)
    return Card(
        held,
        own=own,
        ways=frozenset(way for position in asks for way in approval.asks[position].via),
        left=int(approval.expires_at - page.services.store.now()),
        error=error,
    )
