"""Each API beside Chat Completions, and what a backend's API and a model's price add."""

from benchmarks import config, workloads
from benchmarks.cost import case, measure, ratio
from benchmarks.dialects import CHAT, MESSAGES, RESPONSES, UNSTORED
from benchmarks.load import MODEL
from benchmarks.report import at_most, table

WORK = {
    "small request": "small",
    "200 KB, with escapes": "escaped",
    "a coding agent's 200 KB": "agent",
    "100 chunks, 5 ms apart": "drip",
    "one read-only tool round": "read",
}
DIALECTS = (CHAT, RESPONSES, UNSTORED, MESSAGES)


async def run(rig):
    ours, rows = await rig.gateway("apis"), []
    for work, name in WORK.items():
        chat, *others = cases = [case(ours, workloads.WORKLOADS[name], dialect=each) for each in DIALECTS]
        await measure(rig, cases)
        rows.append([work, chat.ms, *(at_most(ratio(other, chat), 1.3) for other in others)])
    table(
        "APIs: CPU per job, as a multiple of Chat's",
        ["work", "Chat, ms", *(d.name for d in DIALECTS[1:])],
        rows,
    )

    url = f"{rig.backend}/claude"
    model = {"provider": "anthropic", "model": "claude-sonnet-4-5", "url": url, "api_key": "unused"}
    claude = await rig.gateway("claude", {"models": {MODEL: model}})
    plain = config.settings(f"{rig.backend}/priced")["models"][MODEL]
    priced = await rig.gateway("priced", {"models": {MODEL: plain | {"price": {"input": 1, "output": 2}}}})
    with_price = case(priced, workloads.small)
    chat, anthropic = case(ours, workloads.small), case(claude, workloads.small)
    mcp, tool_round = case(ours, workloads.over_mcp("get_order_status")), case(ours, workloads.read)
    await measure(rig, [chat, anthropic, with_price, mcp, tool_round])
    await rig.check_spans(ours, claude, priced)
    rows = [
        ["a call over MCP", mcp.ms, "a tool round", tool_round.ms, at_most(ratio(mcp, tool_round), 1)],
        [
            "a small request to Anthropic",
            anthropic.ms,
            "to OpenAI",
            chat.ms,
            at_most(ratio(anthropic, chat), None),
        ],
        ["a model with a price", with_price.ms, "without", chat.ms, at_most(ratio(with_price, chat), None)],
    ]
    table("MCP, Anthropic and prices: CPU per job", ["case", "ms", "compared with", "ms", "ratio"], rows)
