"""All that a reload replaces at once."""

from dataclasses import dataclass
from functools import cached_property

from gateway.auth.authenticator import Authenticator
from gateway.backends.router import Router
from gateway.config.load import Config
from gateway.config.settings import Settings
from gateway.core.tool import ToolLike
from gateway.policy.load import Review
from gateway.policy.policy import Policy


@dataclass(frozen=True, eq=False)
class Snapshot:
    """One version of both files. A turn keeps the one that it began with; a held call meets the latest."""

    config: Config
    review: Review
    auth: Authenticator
    router: Router

    @cached_property
    def settings(self) -> Settings:
        return self.config.settings

    @cached_property
    def policy(self) -> Policy:
        return self.review.policy

    @cached_property
    def tools(self) -> frozenset[str]:
        """Those that may run: the policy was checked against them, and no mismatch touches them."""
        return self.review.clearance.tools

    def may_run(self, tool: ToolLike) -> bool:
        """Not if its source has changed it since the policy was checked: a rule may no longer fit it."""
        if tool.name not in self.tools:
            return False
        checked = self.review.catalog.tools[tool.name]
        return checked is tool or _as_rules_see(checked) == _as_rules_see(tool)


@dataclass(slots=True)
class Snapshots:
    current: Snapshot
    refused: str = ""
    """Why the last reload failed, if it did."""


def _as_rules_see(tool: ToolLike) -> object:
    return tool.source, tool.original_name, tool.read_only, tool.definition.get("parameters")
