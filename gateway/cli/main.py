"""Chooses the subcommand. Only the chosen one is imported, so `--help` is instant."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from gateway.core.errors import ConfigError, GatewayError

COMMANDS = {
    "demo": "serve a bookstore that needs no set-up",
    "init": "write a working gateway.yaml, policy and tool file",
    "serve": "serve the gateway",
    "check": "validate both files and run the policy's tests",
    "explain": "show why a call is decided as it is",
    "replay": "list the recorded calls that another policy would decide differently",
    "calls": "search the ledger",
    "events": "list the reloads, key changes and other events that belong to no call",
    "verify": "check that no sealed event of the ledger was changed, removed or added",
    "usage": "show tokens and cost by user and model",
    "forget": "erase one user's stored data",
    "move": "copy the whole store into an empty one",
    "withdraw": "end every held call, as is needed after a backup is restored",
    "keys": "make an API key, or list and revoke those made in the console",
}


def main(argv: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(sys.argv[1:] if argv is None else argv)
    except (ConfigError, GatewayError) as error:
        print(error, file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        _drop_output()
        return 141
    except OSError as error:
        print(f"gateway: {error}", file=sys.stderr)
        _drop_output()
        return 1


def _run(words: Sequence[str]) -> int:
    try:
        args = _parse(words)
        return int(args.run(args))
    finally:
        print(end="", flush=True)  # At exit it would be too late to handle a failure.


def _parse(words: Sequence[str]) -> argparse.Namespace:
    """Each subcommand's module has `configure(parser)` and `run(args)`, which returns the exit status."""
    parser = chosen = argparse.ArgumentParser(
        prog="gateway", description="An OpenAI-compatible gateway that runs tools under roles and approvals."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if name in words[:1]:
            module = import_module(f"gateway.cli.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
            chosen = command
    args, unknown = parser.parse_known_args(words or ["--help"])
    if unknown:  # Argparse would show the usage of `gateway`, which lists no options.
        chosen.error(f"unrecognized arguments: {' '.join(unknown)}")
    return args


def _drop_output() -> None:
    """Python flushes once more at exit, and would fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
