"""Stores of each kind, and things to put in them."""

import asyncio
import gzip
import json
import secrets
import sqlite3
import subprocess
import time
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
from pydantic import SecretStr

from gateway.config.settings import Settings
from gateway.core.clock import Clock
from gateway.core.errors import SettingError, StoreUnavailable
from gateway.core.records import CallRecord, Outcome
from gateway.core.trace import Trace
from gateway.core.user import User
from gateway.store.base import FORMAT
from gateway.store.open import make_store
from gateway.store.signer import Signer
from tests.support.postgres import program, shared_server
from tests.support.redis import RedisServer

KINDS = ("sqlite", "redis", "postgresql")
SAMPLES = Path(__file__).parent.parent / "store/formats"
SECRET_KEY = "the-secret-key-of-these-tests-0123456789"
SIGNER = Signer(SecretStr(SECRET_KEY))
THEN = 1_800_000_000
"""When the samples were written, on their own clock."""


@contextmanager
def place(kind, folder):
    """A new store: its URL, and its server if it has one."""
    if kind == "sqlite":
        yield f"sqlite:///{folder}/gateway.db", None
    elif kind == "postgresql":
        yield shared_server().new_database(), shared_server()
    else:
        with RedisServer() as server:
            yield server.url, server


@pytest.fixture(name="where", params=KINDS)
def each_store(request, tmp_path):
    """A `place` of each kind. Ask for it before `start`, so that it outlasts the gateway."""
    with place(request.param, tmp_path) as found:
        yield found


@contextmanager
def hanging(url, server):
    """Meanwhile the store at a `place` takes no write and gives no error."""
    if server:
        with server.frozen():
            yield
    else:
        with closing(
            sqlite3.connect(url.removeprefix("sqlite:///"), timeout=30, check_same_thread=False)
        ) as other:
            other.execute("BEGIN IMMEDIATE")
            yield


def short_deadline():
    """Around operations that are meant to time out, so that they do not take seconds."""
    return patch("gateway.store.breaker.DEADLINE", 0.2)


async def refusal(settings):
    """Why such a store does not open."""
    with pytest.raises(SettingError) as caught:
        async with opened(settings):
            pass
    return str(caught.value)


@asynccontextmanager
async def opened(store, clock=None, **settings):
    """`store` is what would stand under that key in `gateway.yaml`."""
    least = {
        "models": {"assistant": {"url": "http://127.0.0.1:1/v1", "model": "m"}},
        "secret_key": SECRET_KEY,
        "auth": {"keys": [{"user": "ada", "roles": ["customer"], "key": "k" * 32}]},
    }
    made = make_store(Settings.model_validate({"store": store, **least, **settings}), clock or Clock())
    try:
        await made.open()
        yield made
    finally:
        await made.close()


async def until_back(store, deadline=30):
    async with asyncio.timeout(deadline):
        while True:
            try:
                return await store.ping()
            except StoreUnavailable:
                await asyncio.sleep(0.02)


def clock_of_then():
    clock = Clock()
    clock.offset = THEN - time.time()
    return clock


def kind_of(url):
    return url.partition(":")[0]


def sample_name(stem, url):
    return f"{stem}.{kind_of(url)}"


def save_sample(name, url, server):
    """Of a `place` that nobody has open. Use the oldest Redis that is tested: it cannot read a newer dump."""
    if kind_of(url) == "redis":
        dumps = {key.decode(): server.client.dump(key).hex() for key in sorted(server.client.keys())}
        sample = json.dumps(dumps).encode()
    elif kind_of(url) == "postgresql":
        sample = subprocess.run(
            [program("pg_dump"), "--no-owner", url], capture_output=True, check=True
        ).stdout
    else:
        sample = Path(url.removeprefix("sqlite:///")).read_bytes()
    (SAMPLES / f"{name}.gz").write_bytes(gzip.compress(sample, mtime=0))


def load_sample(name, url, server):
    sample = gzip.decompress((SAMPLES / f"{name}.gz").read_bytes())
    if kind_of(url) == "redis":
        for key, dump in json.loads(sample).items():
            server.client.restore(key, 0, bytes.fromhex(dump))
    elif kind_of(url) == "postgresql":
        command = [program("psql"), "--set=ON_ERROR_STOP=1", url]
        subprocess.run(command, input=sample, capture_output=True, check=True)
    else:
        Path(url.removeprefix("sqlite:///")).write_bytes(sample)


FORMATS = [
    (kind, number) for kind in KINDS for number in range(1, FORMAT + 1) if (kind, number) != ("postgresql", 1)
]
"""Those that have samples. Parametrize `where` with the kind, indirectly."""


def entry(user="ada", **fields):
    now = time.time()
    usual = {
        "id": secrets.token_hex(8),
        "call_id": "call_1",
        "at": now,
        "started": now,
        "ended": now,
        "model": "assistant",
        "tool": "get_order_status",
        "arguments": {"order_id": 1042},
        "outcome": Outcome.OK,
        "policy_version": "v1",
        "trace": Trace("a" * 32, "b" * 16),
    }
    return CallRecord(user=User(user), **usual | fields)
