"""`gateway demo`: a bookstore that needs no key, model or server."""

import json
import logging
import shlex
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress

from pydantic import ValidationError

from gateway.cli.options import port, text
from gateway.cli.serve import address, listen, serve
from gateway.config.faults import complaint
from gateway.config.models import ModelSettings
from gateway.core.records import CallRecord
from gateway.core.text import printable
from gateway.demo.bookstore import KEYS, SCRIPTED, bookstore
from gateway.telemetry.logs import configure_logging

_OLLAMA = "http://127.0.0.1:11434/v1"

WELCOME = """\
The bookstore is open at {url}/v1, with {described}.

  user   key         who they are
  ada    {keys[ada]:<11} a customer, with the orders 1041 (shipped) and 1042
  grace  {keys[grace]:<11} a customer, with the order 1043
  sam    {keys[sam]:<11} a supervisor, who approves refunds above 100

In a browser: sign in at {url}/console as ada, and ask "Where is order 1042?",
"Cancel order 1042" or "Refund 120 on order 1042". Approve that refund as sam, in a private window.
Then ask "What do readers say about order 1042?". A review has a planted instruction, which is caught.

In Python, after `pip install openai`:

from openai import OpenAI
client = OpenAI(base_url="{url}/v1", api_key="{keys[ada]}")
messages = [{{"role": "user", "content": "Where is order 1042?"}}]
print(client.chat.completions.create(model={model}, messages=messages).choices[0].message.content)

In other programs, with docs/clients.md, docs/mcp.md and docs/open-webui.md for the details:

  Claude Code    ANTHROPIC_BASE_URL={url} ANTHROPIC_API_KEY={keys[ada]} ANTHROPIC_MODEL={shell_model} claude
  Anthropic SDK  the same URL, key and model
  Codex          GATEWAY_KEY={keys[ada]} codex -m {shell_model} -c model_provider=gateway \\
                   -c 'model_providers.gateway={{name="Gateway",base_url="{url}/v1",env_key="GATEWAY_KEY"}}'
  An MCP client  {url}/mcp, with the header "Authorization: Bearer {keys[ada]}"
  Open WebUI     an OpenAI connection to {url}/v1, with the key {keys[ada]}

Each call is shown here as it happens. Ctrl-C stops the demo and discards its data.
"""


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=port, default=8000, help="on 127.0.0.1; default: %(default)s")
    parser.add_argument("--model", type=text, help="a real model's name, in place of the scripted model")
    parser.add_argument(
        "--url",
        type=text,
        help=f"where that model is served; default: Ollama's, {_OLLAMA}; a key goes in GATEWAY_DEMO_API_KEY",
    )


def run(args: Namespace) -> int:
    if args.url and not args.model:
        sys.exit("--url needs the model's name too, as in: --model qwen3:4b")
    url = (args.url or _OLLAMA) if args.model else None
    try:
        ModelSettings(url=url, model=args.model)
    except ValidationError as error:
        sys.exit("\n".join(f"--{found['loc'][0]} {complaint(found)}" for found in error.errors()))
    model = args.model or SCRIPTED
    described = f"the model {model} at {url}" if url else "a scripted model in place of a real one"
    configure_logging()
    for name in "gateway.calls", "gateway.seals":  # `show` prints each call instead.
        logging.getLogger(name).setLevel(logging.WARNING)
    with listen("127.0.0.1", args.port) as listener, bookstore(model, url) as gateway:
        gateway.on_call(show)
        welcome = WELCOME.format(
            url=address(listener),
            described=described,
            keys=KEYS,
            model=json.dumps(model),
            shell_model=shlex.quote(model),
        )
        print(welcome, flush=True)
        return serve(gateway, listener)


def show(record: CallRecord) -> None:
    notes = ["a lookup for a rule"] if record.lookup_for else []
    notes += [f"rule {record.rule}"] if record.rule else []
    notes += [f"answered by {user}" for user in record.approval.answered_by] if record.approval else []
    call = printable(f"{record.tool} {json.dumps(record.arguments)}")
    with suppress(BrokenPipeError):  # The bookstore stays open without a reader.
        print(f"{record.user.id:<6} {record.outcome:<10} {call}  {', '.join(notes)}".rstrip(), flush=True)
