"""The round's state machine, under any order of answers, claims, ends and time."""

from collections import Counter

import msgspec
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from gateway.calls.approval import Approval, StoredAnswer
from gateway.calls.round import UNSEEN, CallDecision, CallResult, Round, RoundCall, State
from gateway.core.decision import Ask
from gateway.core.records import Outcome
from gateway.core.trace import Trace
from gateway.core.user import Caller, User

DECISION = CallDecision("v1")
TRACE = Trace("a" * 32, "b" * 16)
OK = CallResult(Outcome.OK, "ok")
LEASE, EXPIRY = 35, 300
picks = st.integers(0, 20)


class Machine(RuleBasedStateMachine):
    """Keeps its own account of what was answered and started, and holds the round to it."""

    @initialize(plan=st.lists(st.tuples(st.booleans(), st.integers(0, 2)), min_size=1, max_size=4))
    def begin(self, plan):
        self.now = 0.0
        self.needs = {str(i): asks for i, (_, asks) in enumerate(plan)}
        calls = tuple(
            RoundCall(
                id=str(i),
                call_id=f"c{i}",
                tool="t",
                arguments={},
                decision=DECISION,
                trace=TRACE,
                started=0,
                read_only=read,
            )
            for i, (read, _) in enumerate(plan)
        )
        self.round = Round(
            id="r", caller=Caller(User("ada")), model="m", at=0, trace=TRACE, calls=calls, lease=LEASE
        )
        self.seen = list(calls)
        self.asked, self.yeses, self.refused = {}, set(), set()
        self.starts = Counter()

    def apply(self, after):
        if after is self.round:
            return False
        for was, now in zip(self.round.calls, after.calls, strict=True):
            assert was.state is not State.DONE or was == now or was.result == UNSEEN
        after = msgspec.structs.replace(after, lease=self.now + LEASE)
        self.round = msgspec.json.decode(msgspec.json.encode(after), type=Round)
        self.seen += self.round.calls
        return True

    @rule(pick=picks, stale=st.booleans())
    def decide(self, pick, stale):
        """As the executor does, but at times with an old view of the call, as a second replica may have."""
        calls = self.seen if stale else self.round.ready() or self.seen
        call = calls[pick % len(calls)]
        if call.approval is None and self.needs[call.id]:
            asks = (Ask("rule", expires=EXPIRY),) * self.needs[call.id]
            approval = Approval(id=call.id, summary="", asks=asks, asked_at=self.now)
            if self.apply(self.round.hold(call, DECISION, approval, self.now)):
                self.asked[call.id] = self.now
        elif self.round.blocks(call):
            self.apply(self.round.hold(call, DECISION, call.approval, self.now))
        elif self.apply(self.round.start(call, DECISION, self.now)):
            self.check_start(call)

    def check_start(self, call):
        self.starts[call.id] += 1
        assert self.starts[call.id] == 1
        assert call.id not in self.refused
        assert all((call.id, position) in self.yeses for position in range(self.needs[call.id]))
        if not call.read_only:
            earlier = self.round.calls[: int(call.id)]
            assert all(each.state is State.DONE and each.outcome is not Outcome.UNKNOWN for each in earlier)
            assert all(self.starts[each.id] for each in earlier if each.id in self.asked)

    @rule(pick=picks, position=st.integers(0, 1), approved=st.sampled_from([True, True, True, False]))
    def answer(self, pick, position, approved):
        call_id = str(pick % len(self.needs))
        answer = StoredAnswer(by=Caller(User("sam")), ask=position, via="api", approved=approved, at=self.now)
        if self.apply(self.round.answer({call_id: [answer]}, self.now)):
            assert self.now < self.asked[call_id] + EXPIRY
            assert (call_id, position) not in self.yeses
            self.yeses.add((call_id, position)) if approved else self.refused.add(call_id)

    @rule(pick=picks, position=st.integers(0, 1))
    def approver_leaves(self, pick, position):
        lost = str(pick % len(self.needs)), position
        voided = self.apply(self.round.void(lambda call, answer: (call.id, answer.ask) != lost, self.now))
        assert voided == (lost in self.yeses and self.round[lost[0]].state is State.HELD)
        if voided:
            self.yeses.remove(lost)

    @rule(pick=picks, result=st.sampled_from([OK, OK, UNSEEN]))
    def finish(self, pick, result):
        call = self.round.calls[pick % len(self.needs)]
        if self.apply(self.round.finish(call.id, OK if call.read_only else result, self.now)):
            assert self.starts[call.id]

    @rule(seconds=st.sampled_from([1, 1, 40, 400]), swept=st.booleans())
    def time_passes(self, seconds, swept):
        self.now += seconds
        due = self.round.due
        if swept:
            assert self.apply(self.round.expire(self.now)) == (due is not None and due <= self.now)

    @invariant()
    def left_alone_it_settles(self):
        assert self.round.settled == (self.round.due is None)
        assert self.round.expire(self.now + 1000).settled
        assert list(self.round.results()) == [call.call_id for call in self.round.calls]


TestRound = Machine.TestCase
TestRound.settings = settings(max_examples=300, stateful_step_count=30)


def test_the_answers_of_format_1_are_read():
    stored = b"""{"id": "K7M2P9QX", "summary": "Refund", "asked_at": 1, "closed_at": 9, "status": "rejected",
        "asks": [{"rule": "confirm"}, {"rule": "large", "approvers": ["supervisor"]}],
        "answers": {"0": "ada", "1": "sam"}}"""
    approval = msgspec.json.decode(stored, type=Approval)
    answers = [(answer.by.user.id, answer.rule, answer.approved) for answer in approval.answers]
    assert answers == [("ada", "confirm", True), ("sam", "large", False)]
    assert msgspec.json.decode(msgspec.json.encode(approval), type=Approval) == approval
