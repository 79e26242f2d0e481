"""The jobs. Each is `async (client, ref)`, and checks its answer.

`ref` is a number that no other job on that gateway has. It is in every message and in the answer, so no two
requests are alike and no answer can come from a cache.
"""

import base64
import json
import random
import re

from msgspec import Raw
from msgspec.json import decode, encode

from benchmarks.checks import expect
from benchmarks.servers.model import words

SYSTEM = {"role": "system", "content": "You help the customers of a bookstore. Be brief and friendly."}
VOCABULARY = (
    'the a my order book parcel arrived late, yesterday. refund please "paperback" edition café author '
    "delivery thanks!\n where when address changed and of to is was can you it's for with 42 €"
)


def prose(seed, length):
    return " ".join(random.Random(seed).choices(VOCABULARY.split(" "), k=length // 6))


def opening(order):
    return [SYSTEM, {"role": "user", "content": f"{order} Could you tell me where my parcel is, please?"}]


def check_words(client, text, count, ref, messages):
    wanted = "".join(words(count, ref, messages, client.offered))
    expect(text == wanted, f"{client.name} answered {text!r}, not {wanted!r}")


def check_result(client, message, ref):
    """The model repeats a tool's result, and every tool returns its order's number."""
    found = re.match(rf'{{\s*"order_id": ?{ref}\b', message["content"] or "")
    expect(found, f"{client.name} did not return the result for order {ref}: {message}")


async def small(client, ref):
    message = await client.chat(ref, opening(f"say 20 {ref}"))
    check_words(client, message["content"], 20, ref, 2)


def streamed(count, verb="say"):
    async def job(client, ref, on_first_text=None):
        text = await client.stream(ref, opening(f"{verb} {count} {ref}"), on_first_text)
        check_words(client, text, count, ref, 2)

    return job


def conversation(count, spell=encode):
    """`count` messages of 1 KB on average. Each has quotes, line breaks and characters outside ASCII."""
    lengths = random.Random(count)
    earlier = [
        {"role": ("user", "assistant")[n % 2], "content": f"(REF) {prose(n, lengths.randint(200, 1780))}"}
        for n in range(count - 1)
    ]
    template = spell(earlier)[:-1]

    async def job(client, ref):
        last = encode(opening(f"say 20 {ref}")[-1])
        message = await client.chat(ref, Raw(b"%b,%b]" % (template.replace(b"REF", b"%d" % ref), last)))
        check_words(client, message["content"], 20, ref, count)

    return job


def image(size):
    """A picture whose base64 text has `size` bytes."""
    data = base64.b64encode(random.Random(size).randbytes(size * 3 // 4))

    async def job(client, ref):
        picture = {"url": Raw(b'"data:image/png;base64,%08d%b"' % (ref, data))}
        parts = [{"type": "text", "text": f"say 20 {ref} What?"}, {"type": "image_url", "image_url": picture}]
        message = await client.chat(ref, [{"role": "user", "content": parts}])
        check_words(client, message["content"], 20, ref, 1)

    return job


def tool_round(tool):
    """Through a gateway that runs no tools, the client runs it and makes a second request."""

    async def job(client, ref):
        messages = opening(f"call {tool} {ref}")
        message = await client.chat(ref, messages)
        if client.tools:
            (call,) = message["tool_calls"]
            result = encode({**decode(call["function"]["arguments"]), "status": "Processing"}).decode()
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            message = await client.chat(ref, messages)
        client.calls += 1
        check_result(client, message, ref)

    return job


async def question(client, ref):
    """The conversation up to the gateway's question about a cancellation."""
    messages = opening(f"call cancel_order {ref}")
    message = await client.chat(ref, messages)
    expect(message.get("approvals"), f"{client.name} did not ask before cancelling: {message}")
    return [*messages, {"role": "assistant", "content": message["content"]}]


async def approval(client, ref):
    messages = [*await question(client, ref), {"role": "user", "content": "yes"}]
    check_result(client, await client.chat(ref, messages), ref)
    client.calls += 2  # One span when it is held, and one when it runs.


def responses(store):
    async def job(client, ref):
        system, user = opening(f"say 20 {ref}")
        body = {"instructions": system["content"], "input": user["content"], "store": store}
        async with client.post(ref, body, "responses") as response:
            text = decode(await response.read())["output"][0]["content"][0]["text"]
        check_words(client, text, 20, ref, 2)

    return job


read = tool_round("get_order_status")
write = tool_round("resend_receipt")

WORKLOADS = {
    "small": small,
    "long": conversation(199),
    "ascii": conversation(199, lambda messages: encode(messages).decode().encode("ascii", "replace")),
    "escaped": conversation(199, lambda messages: json.dumps(messages).encode()),
    "stream": streamed(100),
    "drip": streamed(100, "drip"),
    "read": read,
    "write": write,
    "approval": approval,
    "responses": responses(store=True),
}
