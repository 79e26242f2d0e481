"""The parts that every turn works with."""

from dataclasses import dataclass, field
from threading import Event

from gateway.calls.approvals import Approvals
from gateway.calls.door import Door
from gateway.calls.edition import Editions
from gateway.calls.journal import Journals
from gateway.core.clock import Clock
from gateway.store.base import Store
from gateway.store.ledger import Ledger
from gateway.telemetry.hub import Telemetry
from gateway.tools.toolbox import Toolbox
from gateway.turn.hidden import HiddenRounds
from gateway.turn.offer import Offers
from gateway.turn.quota import Quota


@dataclass(frozen=True, slots=True)
class Services:
    """One of each for a gateway. `app.py` makes them."""

    clock: Clock
    editions: Editions
    store: Store
    ledger: Ledger
    telemetry: Telemetry
    toolbox: Toolbox
    journals: Journals
    door: Door
    approvals: Approvals
    offers: Offers
    hidden: HiddenRounds
    quota: Quota
    stopping: Event = field(default_factory=Event)
    """Set when the server begins to stop. No request then waits for an approver."""

    def withheld_tools(self) -> set[str]:
        """The names of the listed tools that the running policy has not passed against."""
        return self.toolbox.tools.keys() - self.editions.current.tools
