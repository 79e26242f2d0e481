import asyncio
import gzip
import json
import re
import socket
from itertools import pairwise
from random import Random

import pytest

from gateway.core.errors import GatewayError, SettingError
from tests.support.relay import relay, tunnel
from tests.support.wire import DONE, delta

STREAM_HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
END = b"0\r\n\r\n"
HI = json.dumps({"choices": [{"message": {"content": "Hi"}}]}).encode()


@pytest.fixture(params=[False, True], ids=["asyncio", "uvloop"])
def anyio_backend(request):
    return "asyncio", {"use_uvloop": request.param}


def framed(text):
    return b"%x\r\n%s\r\n" % (len(text.encode()), text.encode())


def whole(headers=b"", body=HI):
    head = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n" % len(body)
    return head + headers + b"\r\n" + body


async def request(reader):
    head = await reader.readuntil(b"\r\n\r\n")
    await reader.readexactly(int(re.search(rb"content-length: (\d+)", head, re.I)[1]))
    return head.lower()


async def test_a_connection_is_used_again_when_its_stream_ends_only_after_done(route, listen):
    peers, answered = [], asyncio.Queue()

    async def backend(reader, writer):
        peers.append(writer)
        while await request(reader):
            writer.write(STREAM_HEAD + framed(delta("stop", content="Hi") + DONE))
            await answered.get()
            writer.write(END)
            answered.task_done()

    rounds = await route({"url": await listen(backend)})
    for _ in range(3):
        assert await rounds.text(stream=True) == "Hi"
        answered.put_nowait(None)
        await answered.join()
        await asyncio.sleep(0.01)  # The end is in our socket by now; this lets the loop read it.
    assert len(peers) == 1


async def test_a_stream_that_stays_open_after_done_is_answered_and_then_closed(route, listen):
    closed = asyncio.Event()

    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD + framed(delta(content="Hi") + DONE))
        await reader.read()
        closed.set()

    rounds = await route({"url": await listen(backend)})
    assert await rounds.text(stream=True) == "Hi"
    await closed.wait()


async def test_a_pool_of_stale_connections_fails_no_request(route, listen, stream):
    async def backend(reader, writer):
        await request(reader)
        writer.write(whole())
        await request(reader)

    rounds = await route({"url": await listen(backend), "retries": 0})
    for _ in range(2):
        assert await asyncio.gather(*(rounds.text(stream) for _ in range(5))) == ["Hi"] * 5


async def test_hundreds_of_rounds_are_open_at_once(route, listen):
    together = asyncio.Barrier(300)

    async def backend(reader, writer):
        await request(reader)
        await together.wait()
        writer.write(whole())
        await reader.read()

    rounds = await route({"url": await listen(backend)})
    assert set(await asyncio.gather(*(rounds.text() for _ in range(300)))) == {"Hi"}


async def test_new_connections_share_a_lookup_unless_it_has_failed(route, listen, monkeypatch):
    url, loop, asked = await listen(answering(whole())), asyncio.get_running_loop(), []
    look_up = loop.getaddrinfo

    async def resolver(host, port, **options):
        asked.append(host)
        if len(asked) == 1:
            raise socket.gaierror
        return await look_up("127.0.0.1", port, **options)

    monkeypatch.setattr(loop, "getaddrinfo", resolver)
    rounds = await route({"url": url.replace("127.0.0.1", "localhost"), "retries": 0})
    with pytest.raises(GatewayError, match="did not resolve"):
        await rounds.text()
    assert await asyncio.gather(*(rounds.text() for _ in range(20))) == ["Hi"] * 20
    assert asked.count("localhost") == 2


async def test_a_backends_cookie_is_not_sent_with_the_next_request(route, listen):
    heads = []

    async def backend(reader, writer):
        while True:
            heads.append(await request(reader))
            writer.write(whole(b"set-cookie: session=ada\r\n"))

    rounds = await route({"url": (await listen(backend)).replace("127.0.0.1", "localhost")})
    await rounds.text()
    await rounds.text()
    assert b"cookie" not in heads[1]


async def test_a_slow_reader_holds_back_its_own_backend_and_no_other(route, listen):
    blocked = asyncio.Event()

    async def flood(writer):
        writer.write(STREAM_HEAD)
        for _ in range(1000):
            writer.write(framed(delta(content="x" * 100_000)))
            try:
                await asyncio.wait_for(writer.drain(), 0.3)
            except TimeoutError:
                return blocked.set()
        return None

    async def backend(reader, writer):
        await request(reader)
        writer.write(whole()) if blocked.is_set() else await flood(writer)
        await reader.read()

    rounds = await route({"url": await listen(backend)})
    events = rounds.stream()
    await anext(events)
    await asyncio.wait_for(blocked.wait(), 60)
    assert await rounds.text() == "Hi"
    await events.aclose()


@pytest.mark.parametrize("piece", ["x" * 10_000, delta(content="x" * 10_000)], ids=["line", "events"])
async def test_an_endless_reply_is_ended_at_reply_size(route, listen, stream, piece):
    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD)
        for _ in range(10_000):
            writer.write(framed(piece))
            await writer.drain()

    rounds = await route({"url": await listen(backend), "reply_size": "1MiB"})
    with pytest.raises(GatewayError, match="reply_size"):
        await rounds.text(stream)


async def test_a_connection_lost_after_the_finish_reason_loses_nothing(route, listen):
    seen = asyncio.Event()

    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD + framed(delta("stop", content="Hi")))
        await seen.wait()

    events = (await route({"url": await listen(backend)})).stream()
    await anext(events)
    seen.set()
    [reply] = [event async for event in events]
    assert reply.choices[0].message.content == "Hi"


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"SSH-2.0\r\n\r\n",
        whole()[:-5],
        STREAM_HEAD + b"zz\r\n",
        STREAM_HEAD + framed(delta(content="a")),
    ],
    ids=["nothing", "no http", "short body", "bad framing", "no end"],
)
async def test_broken_http_is_a_bad_gateway(route, listen, stream, sent):
    async def backend(reader, writer):
        await request(reader)
        writer.write(sent)

    rounds = await route({"url": await listen(backend), "retries": 0})
    with pytest.raises(GatewayError) as caught:
        await rounds.text(stream)
    assert caught.value.status == 502


async def test_a_backend_that_never_reads_a_large_body_times_out(route, listen):
    rounds = await route({"url": await listen(lambda *_: asyncio.Event().wait()), "timeout": "300ms"})
    with pytest.raises(GatewayError) as caught:
        await rounds.text(messages=[{"role": "user", "content": "x" * 20_000_000}])
    assert caught.value.status == 504


async def test_the_usual_proxy_variables_are_obeyed(route, listen, dead_url, monkeypatch):
    heads = []

    async def proxy(reader, writer):
        heads.append(await request(reader))
        writer.write(whole())
        await reader.read()

    monkeypatch.setenv("http_proxy", (await listen(proxy)).removesuffix("/v1"))
    monkeypatch.setenv("no_proxy", "")
    assert await (await route({"url": dead_url})).text() == "Hi"
    assert heads[0].startswith(f"post {dead_url}/chat/completions".encode())
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(GatewayError, match="could not be reached"):
        await (await route({"url": dead_url, "retries": 0})).text()


def answering(answer, heads=None):
    async def backend(reader, writer):
        while head := await request(reader):
            if heads is not None:
                heads.append((writer, head))
            writer.write(answer)

    return backend


FORMS = {
    "length": whole(),
    "chunks and a trailer": STREAM_HEAD.replace(b"text/event-stream", b"application/json")
    + framed(HI[:9].decode())
    + framed(HI[9:].decode())
    + b"0\r\nx-cost: 1\r\n\r\n",
    "until the end": b"HTTP/1.0 200 OK\r\ncontent-type: application/json\r\n\r\n" + HI,
    "after signs of life": b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 103 Hints\r\nlink: </a>\r\n\r\n" + whole(),
    "compressed": whole(b"Content-Encoding: GZIP\r\n", gzip.compress(HI)),
}


@pytest.mark.parametrize("form", FORMS)
async def test_a_response_of_any_form_is_read_wherever_it_is_split(route, listen, stream, form):
    answer, chance = FORMS[form], Random(form)

    async def backend(reader, writer):
        await request(reader)
        for start, end in pairwise([0, *sorted(chance.sample(range(len(answer)), 4)), len(answer)]):
            writer.write(answer[start:end])
            await asyncio.sleep(0.001)
        writer.close()
        await writer.wait_closed()

    rounds = await route({"url": await listen(backend), "retries": 0})
    for _ in range(10):
        assert await rounds.text(stream) == "Hi"


@pytest.mark.parametrize(
    ("answer", "connections"),
    [
        (whole(), 1),
        (whole(b"connection: close\r\n"), 3),
        (whole() + whole(body=HI.replace(b"Hi", b"No")), 3),
        (whole() + b"HTTP/1.1 2", 3),
        (whole() + b"junk", 3),
    ],
    ids=["clean", "closing", "a second response", "the start of one", "junk"],
)
async def test_a_connection_is_used_again_only_after_a_clean_end(route, listen, answer, connections):
    """What is left on a connection would be taken for the answer to another user."""
    rounds = await route({"url": await listen(answering(answer, heads := [])), "retries": 0})
    assert [await rounds.text() for _ in range(3)] == ["Hi"] * 3
    assert len({writer for writer, _ in heads}) == connections


async def test_what_arrives_on_an_idle_connection_answers_no_request(route, listen):
    rounds = await route({"url": await listen(answering(whole(), heads := [])), "retries": 0})
    await rounds.text()
    [(writer, _)] = heads
    writer.write(whole(body=HI.replace(b"Hi", b"No")))
    while not writer.is_closing():  # noqa: ASYNC110 - The server offers no event for it.
        await asyncio.sleep(0.01)
    assert await rounds.text() == "Hi"


async def test_the_answer_to_a_round_that_was_left_reaches_no_other(route, listen):
    asked, answer = asyncio.Event(), asyncio.Event()

    async def backend(reader, writer):
        await request(reader)
        late = not asked.is_set()
        asked.set()
        await answer.wait()
        writer.write(whole(body=HI.replace(b"Hi", b"No") if late else HI))
        await reader.read()

    rounds = await route({"url": await listen(backend)})
    left = asyncio.create_task(rounds.text())
    await asked.wait()
    left.cancel()
    await asyncio.wait([left])
    answer.set()
    assert await rounds.text() == "Hi"


async def test_a_stream_may_last_longer_than_the_silence_and_so_may_its_reader(route, listen):
    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD)
        while not enough.is_set():
            writer.write(framed(delta(content="a")))
            await asyncio.sleep(0.01)
        writer.write(framed(DONE) + END)
        await reader.read()

    enough = asyncio.Event()
    events = (await route({"url": await listen(backend), "timeout": "500ms"})).stream()
    await anext(events)
    await asyncio.sleep(0.6)
    for _ in range(60):
        await anext(events)
    enough.set()
    assert [event async for event in events][-1].choices[0].finish_reason == "stop"


async def test_a_huge_body_arrives_whole_and_an_early_refusal_of_one_is_heard(route, listen):
    async def backend(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        if (size := int(re.search(rb"content-length: (\d+)", head)[1])) > 10_000_000:
            writer.write(whole(body=b'{"error": "Too much."}').replace(b"200", b"413", 1))
            await asyncio.Event().wait()
        text = json.loads(await reader.readexactly(size))["messages"][0]["content"]
        writer.write(whole(body=HI.replace(b"Hi", b"%d" % len(text))))
        await reader.read()

    rounds = await route({"url": await listen(backend)})
    with pytest.raises(GatewayError, match="Too much"):
        await rounds.text(messages=[{"role": "user", "content": "x" * 30_000_000}])
    assert await rounds.text(messages=[{"role": "user", "content": "x" * 5_000_000}]) == "5000000"


@pytest.mark.parametrize(
    ("answer", "why"),
    [
        (b"HTTP/1.1 200 OK\r\n" + b"x-more: 1\r\n" * 100_000, "headers are too long"),
        (whole(b"content-encoding: gzip\r\n", gzip.compress(b" " * 2_000_000)), "reply_size"),
        (whole(b"content-encoding: gzip\r\n"), "compression is broken"),
    ],
    ids=["endless headers", "unpacks to too much", "not compressed"],
)
async def test_a_response_that_cannot_be_taken_says_why(route, listen, answer, why):
    rounds = await route({"url": await listen(answering(answer)), "retries": 0, "reply_size": "1MiB"})
    with pytest.raises(GatewayError, match=why):
        await rounds.text()


@pytest.fixture
async def secure(listen, tls):
    """The address of a backend behind TLS, and the requests that have reached it."""
    url = await listen(answering(whole(), heads := []))
    async with relay(url.removesuffix("/v1"), tls) as address:
        yield address, heads


async def test_only_a_trusted_certificate_of_the_right_name_gets_a_request(secure, route):
    address, heads = secure
    with pytest.raises(GatewayError, match="TLS handshake"):
        await (await route({"url": f"https://{address}/v1".replace("127.0.0.1", "localhost")})).text()
    assert not heads
    rounds = await route({"url": f"https://{address}/v1"})
    await rounds.text()
    assert await rounds.text(messages=[{"role": "user", "content": "x" * 3_000_000}]) == "Hi"
    assert len({writer for writer, _ in heads}) == 1


async def test_a_certificate_from_nobody_known_gets_no_request(secure, route, monkeypatch):
    address, heads = secure
    monkeypatch.delenv("SSL_CERT_FILE")
    with pytest.raises(GatewayError, match="TLS handshake"):
        await (await route({"url": f"https://{address}/v1"})).text()
    assert not heads


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(
    "opened", [b"HTTP/1.1 200 OK\r\n\r\n", b"HTTP/1.0 200 OK\r\ncontent-length: 0\r\n\r\n"]
)
async def test_a_proxy_gets_its_own_password_and_nothing_of_a_secure_request(
    secure, tls, route, monkeypatch, scheme, opened
):
    (address, heads), asked = secure, []

    async def greet(reader, writer):
        asked.append(await reader.readuntil(b"\r\n\r\n"))
        writer.write(opened)

    async with relay(address, tls if scheme == "https" else None, greet) as proxy:
        monkeypatch.setenv("https_proxy", f"{scheme}://ada:open%20sesame@{proxy}")
        monkeypatch.setenv("no_proxy", "")
        rounds = await route({"url": f"https://{address}/v1", "api_key": "secret"})
        assert [await rounds.text(), await rounds.text()] == ["Hi", "Hi"]
        await rounds.connections.close()
    password = "proxy-authorization: Basic YWRhOm9wZW4gc2VzYW1l"
    assert asked == [f"CONNECT {address} HTTP/1.1\r\nhost: {address}\r\n{password}\r\n\r\n".encode()]
    assert all(b"bearer secret" in head and b"proxy-" not in head for _, head in heads)


async def test_a_proxy_that_refuses_or_is_no_http_proxy_is_named(secure, route, monkeypatch):
    address, heads = secure
    monkeypatch.setenv("no_proxy", "")
    async with relay(address, greet=tunnel(407, [])) as proxy:
        monkeypatch.setenv("https_proxy", proxy)
        with pytest.raises(GatewayError, match="the proxy answered 407"):
            await (await route({"url": f"https://{address}/v1", "retries": 0})).text()
    monkeypatch.setenv("https_proxy", f"socks5://{proxy}")
    with pytest.raises(SettingError, match="HTTPS_PROXY"):
        await route({"url": f"https://{address}/v1"})
    assert not heads


async def test_a_fault_in_the_sink_reaches_the_request_and_ends_the_backends_work(route, listen):
    heard, stopped, deltas = asyncio.Event(), asyncio.Event(), []

    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD + framed(delta(content="One")))
        await heard.wait()
        writer.write(framed(delta(content="Two")))
        await reader.read()
        stopped.set()

    def sink(each):
        deltas.append(each)
        heard.set()
        if len(deltas) == 2:
            raise LookupError("a bug")

    rounds = await route({"url": await listen(backend)})
    with pytest.raises(LookupError, match="a bug"):
        await rounds.router.stream(*rounds.begin(True), sink)
    await stopped.wait()
    assert rounds.record.output_tokens > 0


async def test_chunks_that_keep_coming_put_off_the_silence_until_they_stop(route, listen):
    async def backend(reader, writer):
        await request(reader)
        writer.write(STREAM_HEAD)
        for _ in range(75):
            writer.write(framed(delta(content="x")))
            await asyncio.sleep(0.02)
        await reader.read()

    rounds, words = await route({"url": await listen(backend), "timeout": "1s"}), []
    with pytest.raises(GatewayError) as caught:
        await rounds.router.stream(*rounds.begin(True), lambda each: words.extend(each.chunks))
    assert (len(words), caught.value.status) == (75, 504)
