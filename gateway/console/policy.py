"""The running policy, and a form to try a call against it."""

import asyncio
from collections.abc import Mapping

from starlette.responses import Response

from gateway.calls.dry_run import Mistake
from gateway.console.page import Page
from gateway.console.trial import Trial
from gateway.core.errors import Forbidden
from gateway.core.tool import ToolLike
from gateway.policy.explain import Access, access
from gateway.policy.load import Review

_MOST_ROWS = 300
_EFFECTS = ("allow", "ask", "deny", "withheld")


async def show(page: Page) -> Response:
    context = await page.context()
    if not context.grant.audit:
        raise Forbidden("The policy is shown only to roles with audit: true.", code="audit_only")
    review, toolbox = context.snapshot.review, page.services.toolbox
    policy, clearance, tools = review.policy, review.clearance, toolbox.tools
    form = await page.form() if page.request.method == "POST" else {}
    explanation, mistake = None, ""
    try:
        explanation = await Trial(page.services, context.snapshot, form).explained() if form else None
    except Mistake as error:
        mistake = f"This call cannot be tried: {error}"
    roles = [role for role in policy.roles if page.query.get("role", "") in ("", role)]
    table = await asyncio.to_thread(_table, review, tools, roles, page.query)
    return await page.render(
        "policy.html",
        policy=policy,
        refused=page.services.snapshots.refused,
        mismatches="\n".join(map(str, clearance.mismatches + clearance.pending)),
        warnings="\n".join(str(each) for each in review.warnings if each not in clearance.pending),
        problems=toolbox.problems(),
        changes=list(reversed(toolbox.changes)),
        tools=tools,
        roles=roles,
        effects=_EFFECTS,
        query=page.query,
        table=dict(table[:_MOST_ROWS]),
        found=len(table),
        form=form,
        explanation=explanation,
        mistake=mistake,
    )


def _table(
    review: Review, tools: Mapping[str, ToolLike], roles: list[str], query: Mapping[str, str]
) -> list[tuple[str, list[Access]]]:
    """The tools that the filters let through, each with what can become of the roles' calls."""
    words, effect = query.get("search", "").casefold().split(), query.get("effect", "")
    named = (
        t for _, t in sorted(tools.items()) if all(w in f"{t.name} {t.source}".casefold() for w in words)
    )
    rows = (
        (t.name, [access(review.policy, (role,), t, review.clearance.tools) for role in roles]) for t in named
    )
    return [(name, row) for name, row in rows if not effect or any(effect in cell.effects for cell in row)]
