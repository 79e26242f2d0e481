"""Our gateway beside LiteLLM's proxy and Portkey: CPU, added latency, start time and memory."""

import asyncio
import statistics
import sys
import time

from benchmarks import chart, peers, workloads
from benchmarks.checks import Wrong, eventually, expect
from benchmarks.cost import case, measure, ratio
from benchmarks.load import Client
from benchmarks.report import at_least, table

NAMES = ["this gateway", "LiteLLM", "Portkey"]
# The work, and how many times more CPU than ours LiteLLM and Portkey should need for it.
WORK = {
    "small request": ("small", 25, 2),
    "200 KB, 199 messages": ("long", 15, 3),
    "stream of 100 chunks": ("stream", 15, None),
    "one read-only tool round": ("read", 20, 2),
    "200 KB, 199 messages, all ASCII": ("ascii", None, None),
    "200 KB, 199 messages, with \\u escapes": ("escaped", None, None),
    "stream of 100 chunks, 5 ms apart": ("drip", None, None),
}


async def run(rig):
    ours = await rig.gateway("ours")
    tools = await rig.tools_of(ours)
    litellm, portkey = await peers.litellm(rig, tools), await peers.portkey(rig, tools)
    clients = [ours, litellm, portkey]
    print(f"LiteLLM {peers.LITELLM} with tracing, and Portkey {peers.PORTKEY}.")

    starts = [
        await _start(rig, *pair) for pair in zip(clients, ["/readyz", "/health/liveliness", "/"], strict=True)
    ]
    await _check_live(rig, ours)
    streaming = [ours, *[peer for peer in (litellm, portkey) if await _can_stream(rig, peer)]]
    await case(portkey, workloads.small).run(rig.size(5000, 4))  # Node gets faster as it runs.
    await _cpu(rig, clients, streaming)
    direct = Client("direct", rig.session, f"{rig.backend}/direct", rig.backend_process, [{}], tools)
    await _latency(rig, direct, clients, streaming)
    _footprint(starts, [client.process.megabytes() for client in clients])

    await rig.check_spans(ours)
    exported = sum((await rig.control())["spans"].get("litellm", {}).values())
    expect(exported >= litellm.requests, f"LiteLLM exported {exported} spans for {litellm.requests} requests")


async def _start(rig, client, path):
    """Seconds until it is ready, and its memory then. The first start, which fills caches, is left out."""
    times = []
    for _ in range(rig.size(3, 1)):
        client.process.stop()
        client.process.start()
        times.append(await rig.ready(client.process, client.url + path))
    return statistics.median(times), client.process.megabytes()


async def _check_live(rig, client):
    """The first words must arrive while the backend still holds back the rest."""
    began = asyncio.Event()
    stream = asyncio.create_task(workloads.streamed(10, "hold")(client, next(client.refs), began.set))

    async def check():
        expect(began.is_set() or stream.done(), f"{client.name} does not pass on a stream as it arrives")

    try:
        await eventually(check, 20)
    finally:
        await rig.control(release=True)
        await stream


async def _can_stream(rig, peer):
    try:
        await _check_live(rig, peer)
    except Wrong as wrong:
        print(f"Left out of the streamed rows: {wrong}", file=sys.stderr)
        return False
    return True


async def _cpu(rig, clients, streaming):
    rows, panels = [], {}
    for work, (name, *targets) in WORK.items():
        able = streaming if name in ("stream", "drip") else clients
        cases = [case(client, workloads.WORKLOADS[name]) if client in able else None for client in clients]
        await measure(rig, filter(None, cases))
        ours, *others = cases
        gains = [
            at_least(ratio(peer, ours), n) if peer else "" for peer, n in zip(others, targets, strict=True)
        ]
        rows.append([work, *(each.ms if each else "fails" for each in cases), *gains])
        if any(targets):
            panels[work] = {label: each and each.ms for label, each in zip(NAMES, cases, strict=True)}
    table("CPU per job, ms", ["work", *NAMES, "LiteLLM / ours", "Portkey / ours"], rows)
    rig.options.chart.write_text(chart.draw("CPU time per job on one core (less is better)", panels))
    print(f"\nThe chart is in {rig.options.chart}.", file=sys.stderr)


async def _latency(rig, direct, clients, streaming):
    whole = await _percentiles(rig, [direct, *clients], _whole_answer, rig.size(200, 3))
    first = await _percentiles(rig, [direct, *streaming], _first_token, rig.size(60, 3))
    rows = [
        [label, *(times[c.name][n] - times["direct"][n] if c.name in times else "fails" for c in clients)]
        for label, times, n in [
            ("small request, p50", whole, 50),
            ("small request, p99", whole, 99),
            ("first token, p50", first, 50),
            ("first token, p99", first, 99),
        ]
    ]
    table("Time added to a lone request, ms", ["until", *NAMES], rows)


async def _percentiles(rig, clients, timer, block):
    """They take turns in blocks, so that one's work after its answer does not delay another's request."""
    times = {client.name: [] for client in clients}
    for _ in range(rig.size(5, 1)):
        for client in clients:
            times[client.name] += [await timer(client) * 1000 for _ in range(block)]
            await rig.settle()
    return {
        name: dict(enumerate(statistics.quantiles(samples, n=100, method="inclusive"), 1))
        for name, samples in times.items()
    }


async def _whole_answer(client):
    return await client.timed(workloads.small)


async def _first_token(client):
    marks = [time.perf_counter()]
    await workloads.streamed(5)(client, next(client.refs), lambda: marks.append(time.perf_counter()))
    await asyncio.sleep(0.005)  # Its work after one stream should not delay the next.
    return marks[1] - marks[0]


def _footprint(starts, loaded):
    seconds, idle = zip(*starts, strict=True)
    rows = [
        ["ready after, s", *seconds, at_least(seconds[1] / seconds[0], 8)],
        ["memory when ready, MB", *idle, at_least(idle[1] / idle[0], 4)],
        ["memory after the load, MB", *loaded, at_least(loaded[1] / loaded[0], 4)],
    ]
    table("Start and memory", ["", *NAMES, "LiteLLM / ours"], rows)
