"""A conversation as the client sends it, and as the model gets it, with the hidden rounds put back."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import accumulate

from msgspec import Raw, Struct, field
from msgspec.structs import replace
from xxhash import xxh3_64_hexdigest

from gateway.calls.admit import no_such_tool
from gateway.calls.approval import APPROVAL_ID
from gateway.calls.round import PENDING, CallResult, Round
from gateway.core.chat import INSTRUCTIONS, AssistantMessage, Message, ToolCall, text_of
from gateway.core.json import JsonObject, encode
from gateway.core.records import Outcome

BLANKS = " \t\r\n\xa0\u3000"

_WIDE_BLANKS = tuple(blank.encode() for blank in BLANKS if not blank.isascii())
_REASONING = (
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ('<details type="reasoning"', "</details>"),
)
_MOST_BLOCKS = 16

_CODE = re.compile(rf"\(({APPROVAL_ID.pattern})\)")
_CODE_LENGTH = 10

_LOOK_BACK = 8
"""How many of the exchanges before a turn are compared when the start of its history is gone."""

_SHORT_RESULT = 100
_NOT_HANDED_OVER = "Error: not run."
_NO_LONGER_PERMITTED = (
    "[The call ended as {}. Its result is not shown, because its tool is not available now.]"
)
_SHORTENED = "[The call ended as {}. Its result is no longer shown, to keep the conversation short.]"
_LATE = "The call that was waiting for approval has ended. This is that same call, with its result."


_Content = str | list[JsonObject]


class Exchange(Struct, frozen=True, gc=False):
    """An assistant message and the message that it answered.

    Digests are only ever compared within one user's data, so a fast hash is enough.
    """

    position: int
    key: str
    """A digest of both texts. For a question, its code."""
    path: str
    """A digest of every key from the start of the history to this one."""
    depth: int
    """How many keys lie before it on that path."""
    prompt: str
    """A digest of the message that it answered."""
    question: str = ""
    """The text, if it ends like a question."""


class Step(Struct, omit_defaults=True):
    """One hidden round: what the model said, and the results of those calls that were ours."""

    id: str
    message: AssistantMessage = field(name="said")
    results: dict[str, str] = {}
    round: str = field(default="", name="open_round")
    """The stored round of its calls, if they have one. The results are then kept there alone."""
    outcomes: dict[str, Outcome] = {}
    images: dict[str, tuple[str, ...]] = {}
    theirs: tuple[str, ...] = ()
    """The ids of the client's calls that the policy judged. One that was handed over has no result here."""

    def take_results(self, round: Round) -> None:
        self.results, self.outcomes, self.images = round.results(), {}, {}
        for call in round.calls:
            self.outcomes[call.call_id] = call.outcome
            if call.result and call.result.images:
                self.images[call.call_id] = call.result.images

    def size_of(self, call_id: str) -> int:
        """Of a result that is worth shortening; otherwise zero."""
        size = len(self.results[call_id]) + sum(map(len, self.images.get(call_id, ())))
        return size if size > _SHORT_RESULT else 0


class Transcript:
    """The client's messages, and the exchanges in them."""

    def __init__(self, messages: list[JsonObject], *, last_line: bool) -> None:
        self.messages = messages
        self.exchanges: list[Exchange] = []
        self.unanswered: dict[int, str] = {}
        """By position, the `opening` of each user's message that another follows with no reply between."""
        self.has_replies = False
        self._last_line = last_line
        self._followed: list[Exchange] = []
        """Those of the exchanges that the history goes on from."""
        self._path = ""
        self._prompt: JsonObject | None = None
        self._prompt_digest = ""
        self._read()

    @property
    def prompt(self) -> str:
        """A digest of the last message that is no reply, worked out once however many replies follow."""
        return self._prompt_digest or self._digest_prompt()

    @property
    def opening(self) -> str:
        """Names the turn that the history opens, whatever its reply will be."""
        return f"{self._path}{self.prompt}"

    def opening_of(self, exchange: Exchange) -> str:
        return f"{self._followed[exchange.depth - 1].path if exchange.depth else ''}{exchange.prompt}"

    def next_exchange(self, reply: JsonObject) -> Exchange:
        """The exchange that the reply makes as the next message."""
        return self._exchange(len(self.messages), reply)

    def before(self, exchange: Exchange) -> str:
        """The last few keys that lead to an exchange, cut short."""
        earlier = self._followed[max(0, exchange.depth - _LOOK_BACK) : exchange.depth]
        return "".join([each.key[:8] for each in earlier])

    def _read(self) -> None:
        previous = question = None
        for position, message in enumerate(self.messages):
            if (role := message["role"]) == "assistant":
                self.has_replies, exchange = True, self._exchange(position, message)
                if exchange.question:
                    self.exchanges.append(question := exchange)
                elif self._prompt:  # Without it, the exchange was cut in two when old messages went.
                    self.exchanges.append(exchange)
                    self._followed.append(exchange)
                    self._path, question = exchange.path, None
            elif role not in INSTRUCTIONS:
                if previous is self._prompt and position and role == "user":
                    self.unanswered[position - 1] = self.opening
                if question:  # One answered outside the chat may be left out, so it counts only from here.
                    self._followed.append(question)
                    self._path, question = question.path, None
                self._prompt, self._prompt_digest = message, ""
            previous = message

    def _digest_prompt(self) -> str:
        message = self._prompt or {}
        asked = last_line_of(message) if self._last_line else visible_text(message)
        self._prompt_digest = xxh3_64_hexdigest(words_in(asked))
        return self._prompt_digest

    def _exchange(self, position: int, reply: JsonObject) -> Exchange:
        text, prompt = visible_text(reply), self._prompt_digest or self._digest_prompt()
        words = words_in(without_reasoning(text)) if text else b""
        question = text.strip(BLANKS) if words.endswith(b")") else ""
        if not (key := question and code_at_end(question)):
            key, question = xxh3_64_hexdigest(b"".join((prompt.encode(), words, call_ids(reply)))), ""
        path = xxh3_64_hexdigest(f"{self._path}{key}".encode())
        return Exchange(position, key, path, len(self._followed), prompt, question)


class Prompt:
    """What the model reads. From round to round and turn to turn it only grows at its end, for the cache."""

    def __init__(
        self,
        messages: list[JsonObject],
        hidden: Mapping[int, Sequence[Step]],
        seen_waiting: Mapping[str, int],
        may_use: Callable[[str], bool],
        shortened: str,
    ) -> None:
        self.shortened = shortened
        """The newest step whose long results have given way, with those of all before it."""
        self.waiting: list[str] = []
        """The calls of earlier turns that the model was last told are waiting."""
        self.answers: Collection[int] = ()
        """The positions of the messages that the gateway took as answers."""
        self._messages = messages
        self._hidden = hidden
        self._seen_waiting = seen_waiting
        self._may_use = may_use

    def build(self, current: Sequence[Step]) -> list[Message]:
        """With the hidden rounds in the place of what was shown for them, and `current` at the end."""
        if not (self._hidden or current):
            return list(self._messages)
        placed, end = self._placed(current), len(self._messages)
        short, start = self._short(placed), min([*placed, *self.answers])
        built: list[Message] = list(self._messages[:start])
        late: dict[int, list[Message]] = {}
        due: list[Message] = []
        from_client: dict[str, JsonObject] = {}
        self.waiting, marker, handled = [], None, -1
        for position, message in enumerate([*self._messages[start:], {"role": "user"}], start):
            if message["role"] != "tool":
                built += due
                due = []
            stays = handled < position < end and position not in self.answers
            if position in placed:
                if stays and message["role"] != "assistant":  # Behind it lies a turn that broke off.
                    built.append(message)
                following = self._results_after(position)
                handled, from_client = position + len(following), from_client | following
                for step in placed[position]:
                    results = self._shown(step, short=step.id in short)
                    self._defer_late_results(step, position, results, late)
                    built += _messages_of(step, results, from_client)
                # If the rounds have gone to a later place, the client's results follow them there.
                left, from_client = (from_client, {}) if placed[position] else ({}, from_client)
                built += left.values()
                if built and (marker := _cache_marker(message) or marker):
                    built[-1], marker = _marked(built[-1], marker), None
            elif position in self.answers:
                marker = _cache_marker(message)
            elif stays:
                built.append(message)
            due += late.pop(position, ())
        return built

    def shorten(self, current: Sequence[Step]) -> bool:
        """Let the older half of the long results give way. False if none is left but the last round's."""
        placed = self._placed(current)
        kept = self._short(placed).union(step.id for step in current[-1:])
        sizes = {
            step.id: sum(map(step.size_of, step.results))
            for steps in placed.values()
            for step in steps
            if step.id not in kept
        }
        to_free = sum(sizes.values()) / 2
        if not to_free:
            return False
        freed = zip(sizes, accumulate(sizes.values()), strict=True)
        self.shortened = next(step_id for step_id, size in freed if size >= to_free)
        return True

    def _placed(self, current: Sequence[Step]) -> dict[int, list[Step]]:
        """A round behind several messages, such as a question and what followed its answer, goes last."""
        behind = {**self._hidden, len(self._messages): current} if current else self._hidden
        place = {step.id: position for position, steps in behind.items() for step in steps}
        return {at: [step for step in steps if place[step.id] == at] for at, steps in behind.items()}

    def _short(self, placed: Mapping[int, Sequence[Step]]) -> set[str]:
        ids = [step.id for steps in placed.values() for step in steps] if self.shortened else []
        return set(ids[: ids.index(self.shortened) + 1]) if self.shortened in ids else set()

    def _shown(self, step: Step, *, short: bool) -> dict[str, _Content]:
        results: dict[str, _Content] = dict(step.results)
        for call in step.message.calls:
            if (result := step.results.get(call.id)) is None:
                continue
            outcome = step.outcomes.get(call.id, "an error" if result.startswith("Error: ") else "ok")
            if not (self._may_use(call.name) or call.id in step.theirs):
                if result not in (PENDING, CallResult.error(Outcome.DENIED, no_such_tool(call.name)).text):
                    results[call.id] = _NO_LONGER_PERMITTED.format(outcome)
            elif short and step.size_of(call.id):
                results[call.id] = _SHORTENED.format(outcome)
            elif urls := step.images.get(call.id):
                images = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
                results[call.id] = [{"type": "text", "text": result}, *images]
        return results

    def _defer_late_results(
        self, step: Step, position: int, results: dict[str, _Content], late: dict[int, list[Message]]
    ) -> None:
        """What the model once read stays. The result of a call that it saw waiting follows that turn."""
        if position == len(self._messages):
            return
        for call in step.message.calls:
            if results.get(call.id) == PENDING:
                self.waiting.append(call.id)
            elif (seen := self._seen_waiting.get(call.id, -1)) > position and call.id in results:
                again = ToolCall(xxh3_64_hexdigest(call.id.encode())[:9], call.name, call.arguments)
                late.setdefault(seen, []).extend(
                    [AssistantMessage(_LATE, [again]), _tool_message(again, results[call.id])]
                )
                results[call.id] = PENDING

    def _results_after(self, position: int) -> dict[str, JsonObject]:
        results: dict[str, JsonObject] = {}
        for later in range(position + 1, len(self._messages)):
            message = self._messages[later]
            if message["role"] != "tool" or (call_id := str(message.get("tool_call_id"))) in results:
                break
            results[call_id] = message
        return results


def _messages_of(
    step: Step, results: Mapping[str, _Content], from_client: dict[str, JsonObject]
) -> Iterator[Message]:
    """With exactly one result for each call, in the order of the calls."""
    yield step.message
    for call in step.message.calls:
        if call.id not in results and call.id in from_client:
            yield from_client.pop(call.id)
        else:
            yield _tool_message(call, results.get(call.id, _NOT_HANDED_OVER))


def _tool_message(call: ToolCall, result: _Content) -> JsonObject:
    return {"role": "tool", "tool_call_id": call.id, "content": result}


def _cache_marker(message: JsonObject) -> object:
    content = message.get("content")
    for holder in [message, *content] if isinstance(content, list) else [message]:
        if isinstance(holder, dict) and (marker := holder.get("cache_control")):
            return marker
    return None


def _marked(message: Message, marker: object) -> Message:
    if isinstance(message, dict):
        return message | {"cache_control": marker}
    return replace(message, extra=message.extra | {"cache_control": marker})


def code_at_end(text: str) -> str | None:
    """The id that closes a question."""
    found = _CODE.fullmatch(text[-_CODE_LENGTH:])
    return found[1] if found else None


def visible_text(message: JsonObject) -> str:
    """A message's words, as a client shows them and sends them back."""
    text = content if type(content := message.get("content")) is str else text_of(content)
    return text + text_of(message["refusal"]) if "refusal" in message else text


def last_line_of(message: JsonObject) -> str:
    """Some front ends put attachments before the user's words only while the message is the latest."""
    content = message.get("content")
    return (
        text_of(content[-1:] if isinstance(content, list) else content).rstrip().rpartition("\n")[2].strip()
    )


def words_in(text: str) -> bytes:
    """What counts of a text. Front ends trim it, add blank lines, and change line ends."""
    # Unlike `str.encode`, `Raw` leaves the UTF-8 with the text, where the JSON encoder finds it again.
    words = bytes(Raw(text)).strip(b" \t\r\n")
    if words.startswith(_WIDE_BLANKS) or words.endswith(_WIDE_BLANKS):
        words = text.strip(BLANKS).encode()
    return words.replace(b"\n", b"").replace(b"\r", b"")


def without_reasoning(text: str) -> str:
    """Front ends take these blocks out of a message, or put them in."""
    if "<" not in text:
        return text
    for opening, closing in _REASONING:
        first, *rest = text.split(opening, _MOST_BLOCKS)
        text = first + "".join(part.split(closing, 1)[-1].lstrip() for part in rest)
    return text


def call_ids(reply: JsonObject) -> bytes:
    calls = reply.get("tool_calls")
    if not (calls and isinstance(calls, list)):
        return b""
    return encode([call.get("id") for call in calls if isinstance(call, dict)])
