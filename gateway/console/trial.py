"""The Policy page's form, which explains a call without running it."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from gateway.calls.dry_run import DryRun, Mistake, check_roles, read_json
from gateway.calls.round import identity_of
from gateway.core.decision import PastCall
from gateway.core.json import JsonObject
from gateway.core.nearest import suggestion
from gateway.core.text import comma_separated
from gateway.core.tool import ToolLike
from gateway.core.user import Caller, User
from gateway.policy.checks import lookups_from
from gateway.policy.conversation import past_calls
from gateway.policy.explain import Explanation
from gateway.policy.file import ConversationCall, EarlierCall, GivenConversation
from gateway.runtime.snapshot import Snapshot
from gateway.store.base import Search
from gateway.turn.services import Services


class Trial:
    """One call to try. What the gateway knows of its user is used, and what it assumes is listed."""

    def __init__(self, services: Services, snapshot: Snapshot, form: Mapping[str, str]) -> None:
        self._services = services
        self._snapshot = snapshot
        self._policy = snapshot.policy
        self._form = form
        self._assumed: list[str] = []

    async def explained(self) -> Explanation:
        review, recent = self._snapshot.review, self._services.recent
        tool, user = self._tool(), await self._user()
        dry_run = DryRun(
            user=user,
            tool=tool,
            arguments=self._form.get("args", ""),
            now=self._services.store.now(),
            lookup=self._json("lookup", Any),
            lookups=self._json("lookups", JsonObject) or {},
            failing=self._names("failing"),
            recent=self._json("recent", list[EarlierCall]) or [],
            conversation=await self._conversation(user),
        )
        facts = dry_run.facts(review, self._snapshot.settings.limits)
        name, rules = facts.tool.name, self._policy.covering(facts)
        looked_up = {
            t
            for rule in rules
            for each in rule.lookups.values()
            for t in lookups_from(each.tool, self._policy)
        }
        recorded = {other: await recent.of(user, other, self._policy) for other in looked_up}
        recorded[name] = await recent.of(user, name, self._policy, facts.tool.client)
        repeated = await recent.has_just_made(user.id, identity_of(name, facts.args))
        explanation = await asyncio.to_thread(dry_run.explained, review, facts, recorded, repeated)
        if any("recent" in rule.uses for rule in rules):
            self._assumed.append(
                f"Of their calls of the last 24 hours, the rules count {len(recorded[name])}."
            )
        if explanation.decision.effect == "ask":
            self._assumed.append(
                "The same call does not wait already, and the user has room for another that waits."
            )
        return replace(explanation, assumed=(*self._assumed, *explanation.assumed))

    def _tool(self) -> ToolLike | str:
        name, catalog = self._form.get("tool", "").strip(), self._snapshot.review.catalog
        if name and self._form.get("client"):
            return name
        if tool := catalog.tools.get(catalog.tool_names.get(name, name)):
            return tool
        raise Mistake(f"choose one of the tools{suggestion(name[:100], catalog.tools)}")

    async def _user(self) -> User:
        name, roles = self._form.get("user", "").strip(), self._names("roles")
        check_roles(roles, self._policy)
        claims = self._json("claims", JsonObject) or {}
        known, source = await self._known(name) if name else (None, "")
        if known is None:
            if name and not roles:
                raise Mistake(f'the gateway has not seen "{name[:100]}", so give their roles too')
            self._assumed.append("The user has only the roles and claims that were given.")
            return User(name or "someone", roles, claims)
        user = User(name, roles or known.roles, known.claims | claims)
        taken = "claims" if roles else f"roles ({', '.join(user.roles) or 'none'}) and claims"
        self._assumed.append(f"The {taken} of {name} are those of {source}.")
        return user

    async def _known(self, name: str) -> tuple[User | None, str]:
        """A user as the gateway last saw them, and where that was."""
        if key := next((key for key in self._snapshot.settings.auth.keys if key.user == name), None):
            return User(name, key.roles, key.claims), "their key"
        if tokens := self._snapshot.auth.tokens:
            seen = await self._services.seen_roles.refresh(Caller(User(name), tokens.credential))
            if seen and seen.roles_as_of:
                return seen.user, f"their token of {_time(seen.roles_as_of)}"
        await self._services.ledger.flush()
        for last in await self._services.store.search(Search(user=name, limit=1)):
            return last.user, f"their call of {_time(last.at)}"
        return None, ""

    async def _conversation(self, user: User) -> GivenConversation:
        conversation, typed = self._form.get("conversation", "").strip(), self._form.get("typed", "")
        labels, entries = set(self._names("labels")), []
        if conversation and not (entries := await self._services.history.recorded(user.id, conversation)):
            raise Mistake(f"the ledger has no call of {user.id} in that conversation")
        for entry in entries:
            labels |= set(self._policy.labels.known(entry.labels))
        calls = past_calls(PastCall(entry.tool, entry.arguments, entry.outcome) for entry in entries)
        if self._policy.follows_conversations:
            so_far = f"has the ledger's {len(calls)} calls and their labels" if entries else "has had no call"
            self._assumed.append(
                f'The conversation {so_far}. Its user typed only what was given, and never "always".'
            )
        return GivenConversation(
            id=conversation or "conversation",
            labels=tuple(labels),
            calls=tuple(ConversationCall(tool=c.tool or "?", args=c.args, outcome=c.outcome) for c in calls),
            typed=(typed,) if typed else (),
        )

    def _names(self, field: str) -> tuple[str, ...]:
        return comma_separated(self._form.get(field, ""))

    def _json(self, field: str, shape: Any) -> Any:
        try:
            return read_json(self._form[field], shape) if self._form.get(field, "").strip() else None
        except Mistake as error:
            raise Mistake(f"{field}: {error}") from None


def _time(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M UTC")
