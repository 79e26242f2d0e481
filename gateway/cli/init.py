"""`gateway init`: a working set of files to start from."""

import secrets
import shlex
from argparse import ArgumentParser, Namespace
from importlib.resources import files
from pathlib import Path

from gateway.auth.keys import new_key
from gateway.core.errors import ConfigError, Fault
from gateway.policy.schemas import json_schemas

_FILES = ("gateway.yaml", "policy.yaml", "tools.py")


def configure(parser: ArgumentParser) -> None:
    parser.add_argument("directory", nargs="?", type=Path, default=Path(), help="default: the current one")
    parser.add_argument(
        "--schemas", action="store_true", help="only write the JSON Schemas, as after an upgrade"
    )


def run(args: Namespace) -> int:
    schemas = {args.directory / "schemas" / name: text for name, text in json_schemas().items()}
    if args.schemas:
        _write(schemas)
        return 0
    key, sha256 = new_key()
    starter = files("gateway.cli") / "starter"
    texts = {args.directory / name: (starter / name).read_text() for name in _FILES}
    path = args.directory / "gateway.yaml"
    texts[path] = texts[path].replace("HASH", sha256).replace("A_NEW_SECRET_KEY", secrets.token_urlsafe(32))
    texts |= schemas
    if taken := [each for each in texts if each.exists() or each.is_symlink()]:
        raise ConfigError(Fault(str(each), 0, 0, "exists already; name another directory") for each in taken)
    _write(texts)
    config = shlex.quote(str(path))
    print(
        f"\nYour key is shown only now; gateway.yaml has its hash.\n\n  {key}\n\n"
        f"Set your model in {config}, then:\n\n  gateway check {config}\n  gateway serve {config}\n\n"
        'Clients use that key, the base URL http://127.0.0.1:8000/v1 and the model "assistant".'
    )
    return 0


def _write(texts: dict[Path, str]) -> None:
    for path, text in texts.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch(0o600 if path.name == "gateway.yaml" else 0o666)
            path.write_text(text)
        except OSError as error:
            raise ConfigError([Fault(str(path), 0, 0, f"cannot be written: {error.strerror}")]) from None
    for path in texts:  # Only now, since a reader that has closed the pipe ends the command.
        print(f"Wrote {path}")
