"""`/v1/approvals`: list, read and answer."""

import re

from msgspec import Struct
from msgspec.structs import replace
from starlette.datastructures import QueryParams

from gateway.api.http import Http, checked
from gateway.api.openai.chat import completion
from gateway.calls.approvals import Answer, Held
from gateway.core.errors import BadRequest, GatewayError
from gateway.core.json import JsonObject
from gateway.runtime.context import RequestContext
from gateway.turn.idempotency import Idempotency, held_request
from gateway.turn.request import Retry
from gateway.turn.services import Services
from gateway.turn.turn import Turn

_PAGE_SIZE = 100
_LARGEST_PAGE = 1000


class _Body(Struct, forbid_unknown_fields=True):
    """A field that means nothing here may mean much to its sender, such as other arguments."""

    approved: bool
    reason: str | None = None
    always: bool = False


async def list_approvals(services: Services, context: RequestContext, http: Http) -> JsonObject:
    query = QueryParams(http.scope["query_string"])
    limit = query.get("limit", str(_PAGE_SIZE))
    if not re.fullmatch(r"[0-9]{1,4}", limit) or not 1 <= int(limit) <= _LARGEST_PAGE:
        message = f'"limit" must be a whole number from 1 to {_LARGEST_PAGE}.'
        raise BadRequest(message, code="invalid_value", param="limit")
    listing = await services.approvals.waiting(context.caller.user, int(limit), query.get("after", ""))
    data = [held.describe() for held in listing.held]
    return {"object": "list", "data": data, "has_more": listing.next is not None, "next": listing.next}


async def read_approval(services: Services, context: RequestContext, http: Http) -> JsonObject:
    held = await services.approvals.read(context.caller.user, http.scope["path_params"]["id"])
    return held.describe()


async def answer_approval(services: Services, context: RequestContext, http: Http) -> JsonObject:
    body = checked(await http.json(), _Body)
    answer = Answer((http.scope["path_params"]["id"],), body.approved, body.reason or "", body.always)
    approvals = services.approvals
    with context.waiting():
        held = await approvals.decide(context, answer, "api")
    if held.round.caller.user.id != context.caller.user.id:
        return held.describe()
    try:
        continued = await _continue(services, context, http, held)
        if not held.call.result:  # An approver may have answered while the turn waited.
            held = await approvals.read(context.caller.user, held.approval.id)
    except GatewayError as error:
        # The answer is used up, so the client must learn the outcome whatever became of the model.
        return held.describe() | {"completion": None, "completion_error": error.body()["error"]}
    return held.describe() | {"completion": continued}


async def _continue(services: Services, context: RequestContext, http: Http, held: Held) -> JsonObject | None:
    request = await held_request(services.store, context.caller.user.id, held.round.id)
    if request is None:
        return None
    http.add_headers(await services.quota.admit(context))
    turn = Turn(services, context, replace(request, stream=False), Idempotency(services, context, Retry()))
    return completion(await turn.run(resume=held.round.id), context.record)
