"""The running policy, and a form to try a call against it."""

import asyncio
from collections.abc import Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError
from starlette.responses import Response

from gateway.console.page import Page
from gateway.core.cel import ExpressionError
from gateway.core.decision import Facts
from gateway.core.errors import BadRequest, Forbidden, InvalidArguments
from gateway.core.json import JsonObject
from gateway.core.nearest import suggestion
from gateway.core.tool import facts_of
from gateway.core.user import User
from gateway.policy.explain import access_table, explain
from gateway.policy.file import EarlierCall, as_recent
from gateway.tools.arguments import read_arguments
from gateway.turn.visit import Visit


async def show(page: Page) -> Response:
    visit = await page.visit()
    if not visit.grant.audit:
        raise Forbidden("The policy is shown only to roles with audit: true.", code="audit_only")
    policy, toolbox = visit.edition.policy, page.services.toolbox
    form = await page.form() if page.request.method == "POST" else {}
    explanation, mistake = None, ""
    try:
        explanation = explain(policy, _facts(visit, form)) if form else None
    except BadRequest as error:
        mistake = error.message
    tools = toolbox.tools
    return await page.render(
        "policy.html",
        policy=policy,
        refused=page.services.editions.refused,
        problems=toolbox.problems(),
        tools=tools,
        table=await asyncio.to_thread(access_table, policy, tools),
        form=form,
        explanation=explanation,
        mistake=mistake,
    )


def _facts(visit: Visit, form: Mapping[str, str]) -> Facts:
    policy, now = visit.edition.policy, visit.services.store.now()
    tool = visit.services.toolbox.tools.get(form.get("tool", ""))
    if tool is None:
        raise _mistake("Choose one of the tools.")
    roles = tuple(filter(None, map(str.strip, form.get("roles", "").split(","))))
    for role in roles:
        if role not in policy.roles:
            raise _mistake(
                f'The policy has no role "{role[:100]}"{suggestion(role[:100], policy.roles) or "."}'
            )
    user = User(form.get("user", "someone"), roles, _json(form, "claims", JsonObject) or {})
    arguments = {}
    if policy.grant(roles).allows_tool(tool.name):
        try:
            arguments = tool.check(read_arguments(form.get("args", ""), visit.edition.settings.limits), user)
        except (InvalidArguments, ExpressionError) as error:
            raise _mistake(f"The arguments would be refused before any rule is judged: {error}") from None
    lookup = _json(form, "lookup", Any)
    lookups = {rule.name: lookup for rule in policy.rules if rule.lookup and lookup is not None}
    recent = as_recent(_json(form, "recent", list[EarlierCall]) or [], now)
    return Facts(user, facts_of(tool), arguments, now, recent, lookups)


def _json(form: Mapping[str, str], field: str, shape: Any) -> Any:
    try:
        return TypeAdapter(shape).validate_json(form[field]) if form.get(field, "").strip() else None
    except ValidationError as error:
        first = error.errors()[0]
        raise _mistake(f"In {'.'.join(map(str, (field, *first['loc'])))}: {first['msg']}.") from None


def _mistake(message: str) -> BadRequest:
    return BadRequest(message, code="invalid_form")
