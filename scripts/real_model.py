"""The run behind `scripts/real-model`: llama-server, a gateway in front of it, and OpenAI's client."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx
import openai

from benchmarks.checks import expect
from benchmarks.process import free_port
from benchmarks.sections.finding import leaderboard
from gateway.core.tool import portable
from gateway.demo.bookstore import KEYS
from gateway.testing import ScriptedModel, raw
from tests.support.chat import Chat
from tests.support.otlp import Receiver
from tests.support.running import Running, write_files

MODEL = "granite"


@contextmanager
def running(command, ready_url, log, **environment):
    with log.open("w") as output:
        process = subprocess.Popen(
            list(map(str, command)), env=os.environ | environment, stdout=output, stderr=output
        )
    try:
        deadline = time.monotonic() + 120
        while not answers(ready_url):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"{command[0]} did not start. See {log}.")
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait()


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def say(chat, text):
    reply = chat.say(text).content
    print(f"\nada:   {text}\nreply: {reply}")
    return reply


def bookstore(cache, model_url):
    """No worked example and no forced tool: the model makes every call by itself."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    demo = [sys.executable, "-m", "gateway", "demo", "--port", port, "--model", MODEL, "--url", model_url]
    with (
        Receiver() as receiver,
        running(demo, f"{url}/readyz", cache / "gateway.log", **receiver.environment),
    ):
        chat = Chat(openai.OpenAI(base_url=f"{url}/v1", api_key=KEYS["ada"]), model=MODEL, max_tokens=120)
        say(chat, "What is the status of order 1042? Answer in one word.")
        expect("Refactoring" in say(chat, "What is the title of that book?"), "the follow-up found no title")
        say(chat, "Cancel order 1042.")
        say(chat, "yes")
        say(chat, "Refund 150 dollars on order 1042.")
        headers = {"authorization": f"Bearer {KEYS['sam']}"}
        answer = httpx.post(f"{url}/v1/approvals/{chat.approval}", json={"approved": True}, headers=headers)
        print(f"\nsam approves: {answer.json()['outcome']}")
        say(chat, "How much has been refunded?")

    calls = [span.attributes for span in receiver.spans() if span.name.startswith("execute_tool")]
    made = [(call["gen_ai.tool.name"], call["gateway.tool.outcome"]) for call in calls]
    named = [span.attributes.get("gen_ai.conversation.id") for span in receiver.spans()]
    print(f"\nCalls: {made}\nConversation ids on {len(named)} spans: {set(named)}")
    expect({("cancel_order", "ok"), ("refund_order", "ok")} <= set(made), "a write did not run")
    expect(len(set(named) - {None}) == 1, "the spans name several conversations")


def stand_in(function):
    """A tool with a leaderboard function's name and description. It takes any arguments."""
    parameters = {
        name: {"description": each.get("description", "")}
        for name, each in function["parameters"]["properties"].items()
    }
    return {
        "description": function["description"],
        "method": "GET",
        "parameters": {"type": "object", "properties": parameters},
    }


def among_a_thousand(model_url, count=10):
    """A question takes about 20 seconds of one core, most of it to read the ten tools that are shown."""
    functions, questions = leaderboard()
    logging.getLogger("gateway").setLevel(logging.ERROR)  # Nobody will mend these tools.
    declared = {
        portable(name): stand_in(each) | {"url": f"{model_url}/models"} for name, each in functions.items()
    }
    policy = {"rules": [{"name": "only-show", "when": 'tool.source == "pool"', "then": "ask"}]}
    verdicts = Counter()
    with tempfile.TemporaryDirectory() as folder, ScriptedModel() as relay:
        relay.respond = partial(pass_on, model_url)
        settings = {"tools": {"pool": {"http": declared}}, "loop": {"max_rounds": 3}}
        with Running(write_files(Path(folder), relay.url, settings, policy)) as gateway:
            for words, name in questions[1 :: len(questions) // count // 2 * 2][:count]:
                message = Chat(gateway.client(), max_tokens=150).say(words)
                called = [approval["tool"] for approval in getattr(message, "approvals", ())]
                shown = {
                    tool["function"]["name"] for body in relay.requests for tool in body.get("tools", ())
                }
                relay.requests.clear()
                miss = "shown, but not chosen" if portable(name) in shown else "not shown"
                verdict = "right" if portable(name) in called else miss
                verdicts[verdict] += 1
                print(f"{verdict}: {words[:70]!r} wants {name}, and it called {called}")
    print(f"\nOf {count} questions among {len(functions):,} tools: {dict(verdicts)}")
    expect(verdicts["right"], "the model found no tool")


def pass_on(model_url, body):
    """The real model's answer. Standing between it and the gateway, we see which tools it is shown."""
    response = httpx.post(f"{model_url}/chat/completions", json=body, timeout=300)
    return raw(response.json(), response.status_code)


def main(cache):
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    llama = ["llama-server", "--model", cache / "granite.gguf", "--host", "127.0.0.1", "--port", port]
    llama += ["--offline", "--jinja", "--temp", 0, "--ctx-size", 16384, "--parallel", 1]
    with running(llama, f"{url}/health", cache / "llama-server.log"):
        bookstore(cache, f"{url}/v1")
        among_a_thousand(f"{url}/v1")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
