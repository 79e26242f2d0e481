"""Labels, and the variable `conversation`: what a conversation has read, and what its user typed."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property

from pydantic import Field

from gateway.config.values import Globs, Names, Section
from gateway.core.cel import ExpressionError
from gateway.core.decision import ConversationFacts, PastCall
from gateway.core.json import JsonObject
from gateway.core.records import Outcome
from gateway.policy.names import ToolPatterns

MOST_LABELS = 32
"""As many as one set in the store has members."""

_SEPARATOR = re.compile(r'[\s<>()\[\]{}",;\u201c\u201d\u00ab\u00bb\u3001\u3002\uff01\uff08-\uff1f]')
_UNSPACED = re.compile("[\u3040-\u30ff\u3400-\u9fff]")
_OPENING, _CLOSING = "'\u2018`*", "'\u2019`*.:!?"
"""These may stand at the edge of a word, and also inside an address."""
_MOST_MARKS = 8


class Label(Section):
    """What brings a label into a conversation."""

    tools: ToolPatterns = Field((), description="Names or globs of the gateway's tools.")
    client_tools: Names = Field((), description="Names or globs of a client's own tools, or a provider's.")
    attachments: bool | None = Field(
        None,
        description='Files, images and what a front end adds. If left out: whether client_tools has "*".',
    )

    @cached_property
    def globs(self) -> Globs:
        return Globs(self.tools)

    @cached_property
    def client_globs(self) -> Globs:
        return Globs(self.client_tools)

    @property
    def on_attachments(self) -> bool:
        return "*" in self.client_tools if self.attachments is None else self.attachments


class Labels:
    def __init__(self, defined: Mapping[str, Label]) -> None:
        self.defined = defined
        self.every = frozenset(defined)
        self.of_attachments = frozenset(name for name, label in defined.items() if label.on_attachments)

    def of_tool(self, tool: str) -> frozenset[str]:
        return frozenset(name for name, label in self.defined.items() if tool in label.globs)

    def of_client_tool(self, tool: str | None) -> frozenset[str]:
        """None stands for a result whose call is no longer in the messages, so that it may be any tool's."""
        return frozenset(
            name
            for name, label in self.defined.items()
            if (label.client_tools if tool is None else tool in label.client_globs)
        )

    def known(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Without those that an edit of the policy has removed."""
        return tuple(sorted(self.every.intersection(labels)))


def past_calls(calls: Iterable[PastCall]) -> list[PastCall]:
    """Without what never was a call that a rule could read."""
    unread = Outcome.UNKNOWN_TOOL, Outcome.INVALID_ARGUMENTS
    return [call for call in calls if call.outcome not in unread and isinstance(call.args, dict)]


def conversation_value(conversation: ConversationFacts) -> JsonObject:
    """The variable `conversation`, but for its function."""
    calls = [{"tool": c.tool, "args": c.args, "outcome": str(c.outcome)} for c in conversation.calls]
    return {"id": conversation.id, "labels": list(conversation.labels), "calls": calls}


def typed(conversation: ConversationFacts, value: object) -> bool:
    """`conversation.typed(value)`. Each answer is kept, for when the call is judged without the messages."""
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ExpressionError("typed takes text or a whole number; for a list, use all() or exists()")
    if (text := str(value)) not in conversation.typed:
        conversation.typed[text] = holds_whole(conversation.words, text)
    return conversation.typed[text]


def holds_whole(words: str, text: str) -> bool:
    """Whether `text` stands there by itself. A part of an address is another address."""
    if not text.strip():
        return False
    words, text = _lower(f" {words} "), _lower(text)
    start = words.find(text)
    while start >= 0:
        end = start + len(text)
        before = words[max(start - _MOST_MARKS, 0) : start].rstrip(_OPENING)[-1:]
        after = words[end : end + _MOST_MARKS].lstrip(_CLOSING)[:1]
        if _is_boundary(before, text[0]) and _is_boundary(after, text[-1]):
            return True
        start = words.find(text, end)
    return False


def _is_boundary(neighbour: str, edge: str) -> bool:
    """Chinese and Japanese put no space around an address."""
    return bool(_SEPARATOR.match(neighbour) or (edge.isascii() and _UNSPACED.match(neighbour)))


def _lower(text: str) -> str:
    """Only ASCII letters: the others have cases that make one address of two."""
    return text.encode(errors="replace").lower().decode()
