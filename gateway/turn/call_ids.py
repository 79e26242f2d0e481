"""Makes sure that each call in a conversation has an id of its own."""

import secrets
import string

from gateway.core.chat import Message, ToolCall

_ID_CHARACTERS = string.ascii_letters + string.digits
_ID_LENGTH = 9
"""What Mistral demands of a call's id."""


def mend_ids(calls: list[ToolCall], messages: list[Message]) -> None:
    """Give a new id to each call whose id is empty, or already stands for another call."""
    taken = {str(m.get("tool_call_id")) for m in messages if isinstance(m, dict) and m["role"] == "tool"}
    for call in calls:
        while not call.id or call.id in taken:
            call.id = "".join(secrets.choice(_ID_CHARACTERS) for _ in range(_ID_LENGTH))
        taken.add(call.id)
