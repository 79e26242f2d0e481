"""The jobs. Each is `async (client, ref, dialect)`, and checks its answer.

`ref` is a number that no other job on that gateway has. It is in every message and in the answer, so no two
requests are alike and no answer can come from a cache.
"""

import asyncio
import base64
import json
import random
import re
from functools import cache

from msgspec import Raw
from msgspec.json import decode, encode

from benchmarks.checks import expect
from benchmarks.dialects import CHAT
from benchmarks.servers.model import prose, words

SYSTEM = {"role": "system", "content": "You help the customers of a bookstore. Be brief and friendly."}
_OWN_TOOLS = 20
_MCP_CLIENT = {"protocolVersion": "2026-07-28", "clientCapabilities": {}}


def opening(order):
    return [SYSTEM, {"role": "user", "content": f"{order} Could you tell me where my parcel is, please?"}]


def check_words(client, text, count, ref, messages, own_tools=0):
    wanted = "".join(words(count, ref, messages, client.offered + own_tools))
    expect(text == wanted, f"{client.name} answered {text!r}, not {wanted!r}")


def check_result(client, message, ref):
    """The model repeats a tool's result, which has its order's number. TensorZero quotes it."""
    found = re.match(rf'"?{{\s*\\?"order_id\\?": ?{ref}\b', message["content"] or "")
    expect(found, f"{client.name} did not return the result for order {ref}: {message}")


async def small(client, ref, dialect=CHAT):
    reply = await client.whole(ref, encode(client.body(opening(f"say 20 {ref}"), dialect)), dialect)
    check_words(client, dialect.text(reply), 20, ref, 2)


def streamed(count, verb="say"):
    async def job(client, ref, dialect=CHAT, on_first_text=None):
        text = await client.stream(ref, opening(f"{verb} {count} {ref}"), dialect, on_first_text)
        check_words(client, text, count, ref, 2)

    return job


def escaped(body):
    """As Python's own library spells JSON: with blanks, and with an escape for all that is not ASCII."""
    return json.dumps(body).encode()


def after(earlier, spell=encode, own_tools=(), user=None):
    """A request at the end of a long history. Its body is encoded once, and then gets each job's number."""
    messages = [*earlier, opening("say 20 #REF")[-1]]

    @cache
    def template(client, dialect):
        return spell(client.body(messages, dialect, own_tools))

    async def job(client, ref, dialect=CHAT):
        data = template(client, dialect).replace(b"#REF", b"%d" % ref)
        reply = await client.whole(ref if user is None else user, data, dialect)
        check_words(client, dialect.text(reply), 20, ref, len(messages), len(own_tools))

    return job


def lengths(count):
    """1 KB on average."""
    return random.Random(count).choices(range(200, 1780), k=count)


def conversation(count, spell=encode):
    """One that the gateway has never seen. Each text has quotes, line breaks and accents, and ends blank."""
    texts = (f"(#REF) {prose(n, length)} " for n, length in enumerate(lengths(count - 1)))
    return after(
        [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)], spell
    )


def served(count):
    """One whose every turn has gone through the gateway, which therefore finds them all in its store."""
    earlier, sizes = [], lengths(count - 1)
    for n, (asked, told) in enumerate(zip(sizes[::2], sizes[1::2], strict=True)):
        earlier.append({"role": "user", "content": f"tell {told} {n} {prose(-n, asked)} "})
        earlier.append({"role": "assistant", "content": prose(n, told)})
    last_turn = after(earlier, escaped, user=0)

    async def serve(client):
        for end in range(1, len(earlier), 2):
            message = await client.chat(0, earlier[:end])
            expect(message["content"] == earlier[end]["content"], f"{client.name} answered {message}")

    serving = cache(lambda client: asyncio.create_task(serve(client)))

    async def job(client, ref, dialect=CHAT):
        await serving(client)
        await last_turn(client, ref, dialect)

    return job


def agent(calls):
    """A coding agent: tools of its own, and that many calls of them, with source code for results."""
    text = {"type": "string", "description": prose(0, 150)}
    parameters = {"type": "object", "properties": dict.fromkeys(("path", "pattern", "command"), text)}
    functions = (
        {"name": f"tool_{n}", "description": prose(n, 400), "parameters": parameters}
        for n in range(_OWN_TOOLS)
    )
    earlier = [SYSTEM, {"role": "user", "content": "Please mend the failing test #REF."}]
    for n, length in enumerate(lengths(calls)):
        function = {"name": f"tool_{n % _OWN_TOOLS}", "arguments": json.dumps({"path": f"src/file_{n}.py"})}
        call = {"id": f"call_#REF_{n}", "type": "function", "function": function}
        lines = (f'{line:4}\t    print("{prose(n + line, 40)}")' for line in range(length // 35))
        earlier.append({"role": "assistant", "content": None, "tool_calls": [call]})
        earlier.append({"role": "tool", "tool_call_id": call["id"], "content": "\n".join(lines) + "\n"})
    return after(earlier, own_tools=[{"type": "function", "function": function} for function in functions])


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

    async def job(client, ref, dialect=CHAT):
        messages = opening(f"call {tool} {ref}")
        if not client.tools:
            reply = await client.whole(ref, encode(client.body(messages, dialect)), dialect)
            message = {"content": dialect.text(reply)}
        else:
            (call,) = (await client.chat(ref, messages))["tool_calls"]
            call = {key: call[key] for key in ("id", "type", "function")}
            result = encode({**decode(call["function"]["arguments"]), "status": "Processing"}).decode()
            messages.append({"role": "assistant", "content": None, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})
            message = await client.chat(ref, messages)
        client.calls += 1
        check_result(client, message, ref)

    return job


async def mcp_call(client, ref, tool, arguments):
    """The text of the result."""
    meta = {f"io.modelcontextprotocol/{key}": value for key, value in _MCP_CLIENT.items()}
    headers = {
        "mcp-protocol-version": _MCP_CLIENT["protocolVersion"],
        "mcp-method": "tools/call",
        "mcp-name": tool,
    }
    headers["accept"] = "application/json, text/event-stream"
    params = {"name": tool, "arguments": arguments, "_meta": meta}
    data = encode({"jsonrpc": "2.0", "id": ref, "method": "tools/call", "params": params})
    async with client.post_to("mcp", ref, data, headers) as response:
        body = await response.read()
    if response.content_type == "text/event-stream":  # A slow call ends as the last event of a stream.
        body = body.rpartition(b"\ndata: ")[2]
    reply = decode(body)
    client.calls += 1
    expect("result" in reply, f"{client.name} answered {reply}")
    return reply["result"]["content"][0]["text"]


def over_mcp(tool):
    async def job(client, ref):
        check_result(client, {"content": await mcp_call(client, ref, tool, {"order_id": ref})}, ref)

    return job


async def question(client, ref):
    """The conversation up to the gateway's question about a cancellation."""
    messages = opening(f"call cancel_order {ref}")
    message = await client.chat(ref, messages)
    expect(message.get("approvals"), f"{client.name} did not ask before cancelling: {message}")
    return [*messages, {"role": "assistant", "content": message["content"]}]


async def approval(client, ref, dialect=CHAT):
    expect(dialect is CHAT, "the approval is a job for Chat alone")
    messages = [*await question(client, ref), {"role": "user", "content": "yes"}]
    check_result(client, await client.chat(ref, messages), ref)
    client.calls += 2  # One span when it is held, and one when it runs.


read = tool_round("get_order_status")
write = tool_round("resend_receipt")

WORKLOADS = {
    "small": small,
    "long": conversation(199),
    "escaped": conversation(199, escaped),
    "served": served(199),
    "agent": agent(80),
    "stream": streamed(100),
    "drip": streamed(100, "drip"),
    "read": read,
    "write": write,
    "approval": approval,
}
