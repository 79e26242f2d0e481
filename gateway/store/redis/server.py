"""The connection to Redis: its clock, whether it is fit to hold a claim, and the wait that makes one last."""

import asyncio
import hashlib
import time
from collections.abc import Sequence
from functools import partial
from importlib.resources import files
from typing import Any

from redis import exceptions

from gateway.config.store import StoreSettings
from gateway.core.clock import Clock
from gateway.core.errors import SettingError, StoreUnavailable
from gateway.core.json import JsonObject, encode
from gateway.core.tasks import stop
from gateway.store.base import DEADLINE, FORMAT, UPGRADED, newer_format
from gateway.store.breaker import Breaker
from gateway.store.redis.client import CONNECTIONS, WAITING_CONNECTIONS, check_certificates, connect, explain
from gateway.store.redis.upgrade import upgrade
from gateway.store.remote import ServerClock
from gateway.store.signer import Signer
from gateway.store.upkeep import repeat

_WAIT_MS = int(DEADLINE * 750)
"""Milliseconds to wait for a replica or the disk, which `appendfsync everysec` syncs once a second."""
_MOST_LAG = 5
_FOR_REPLICA = ("WAIT", 1, _WAIT_MS)
_FOR_DISK = ("WAITAOF", 1, 0, _WAIT_MS)

Command = Sequence[str | bytes | int | float]


class Server:
    def __init__(
        self, settings: StoreSettings, clock: Clock, sets_last: float, signer: Signer, *, durable: bool
    ) -> None:
        self.clock = ServerClock(clock)
        self._sets_last = sets_last
        self._signer = signer
        self._durable = durable
        self._settings = settings
        self._redis, self._sentinel = connect(settings)
        self._script = files(__package__).joinpath("store.lua").read_bytes()
        self._sha = hashlib.sha1(self._script, usedforsecurity=False).hexdigest()
        self._slots = asyncio.Semaphore(CONNECTIONS)
        self._waiting_slots = asyncio.Semaphore(WAITING_CONNECTIONS)
        self._breaker = Breaker(self._probe, exceptions.RedisError, OSError, SettingError)
        self._wait: Command = ()
        self._unsafe = ""
        self._lacks_replica = False
        self._watch: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await asyncio.to_thread(check_certificates, self._settings)
        try:
            async with asyncio.timeout(DEADLINE):
                found = await self._inspect()
            if found < FORMAT:  # The upgrade has no deadline.
                await self._upgrade()
        except (exceptions.RedisError, OSError) as error:
            if isinstance(error, exceptions.ReadOnlyError) and not self._sentinel:
                raise SettingError("this Redis is a replica; name the master", "store") from None
            self._breaker.trip(error)
        if self._unsafe:
            raise SettingError(self._unsafe, "store")
        self._watch = asyncio.create_task(repeat(self.ping, 1))

    async def close(self) -> None:
        await stop(self._watch)
        await self._breaker.close()
        await self._redis.connection_pool.disconnect()
        if self._sentinel:
            await self._sentinel.aclose()

    async def ping(self) -> None:
        async with self._slots:
            await self._breaker.guard(self._probe)
        self._check_fit()

    async def run(self, operation: str, arguments: JsonObject, values: Sequence[bytes] = ()) -> Any:
        """One operation of `store.lua`."""
        return (await self._in_turn(operation, arguments, values, ()))[0]

    async def replaced(self, after: bytes) -> list[tuple[bytes, bytes]]:
        """Waits a second for watched documents to be replaced. Returns each notice's id and version."""
        command = "XREAD", "BLOCK", 1000, "STREAMS", "gateway:replaced", after
        [streams] = await self._breaker.guard(partial(self._send, command))
        return [(id, fields[b"version"]) for _, entries in streams or () for id, fields in entries]

    async def commit(
        self, operation: str, arguments: JsonObject, values: Sequence[bytes], wait: bool
    ) -> bool:
        """An operation that must last, if it returns 1."""
        self._breaker.check()
        self._check_fit()
        then = self._wait if wait or self._wait == _FOR_REPLICA else ()
        applied, *copies = await self._in_turn(operation, arguments, values, then)
        if applied and then == _FOR_REPLICA and not copies[0]:
            raise StoreUnavailable("no replica of Redis confirmed the write")
        if applied and then == _FOR_DISK and not copies[0][0]:
            raise StoreUnavailable("Redis did not get the write to its disk in time")
        return bool(applied)

    def _check_fit(self) -> None:
        if self._unsafe:
            raise StoreUnavailable(self._unsafe)
        if self._lacks_replica:
            raise StoreUnavailable("the Redis master has no replica, so a failover could lose a claim")

    async def _in_turn(self, name: str, arguments: JsonObject, values: Sequence[bytes], then: Command) -> Any:
        """The deadline starts after the queue, since a long queue is no outage. An outage empties it."""
        async with self._waiting_slots if then else self._slots:
            return await self._breaker.guard(partial(self._evaluate, name, arguments, values, then))

    async def _evaluate(
        self, name: str, arguments: JsonObject, values: Sequence[bytes], then: Command
    ) -> Any:
        rest: Command = (0, name, self.clock.now(), encode(arguments), *values)
        try:
            return await self._send(("EVALSHA", self._sha, *rest), then)
        except exceptions.NoScriptError:
            return await self._send(("EVAL", self._script, *rest), then)

    async def _send(self, *commands: Command) -> list[Any]:
        """In one round trip, on one connection."""
        pipeline = self._redis.pipeline(transaction=False)
        for command in filter(None, commands):
            pipeline.execute_command(*command)
        try:
            replies = await pipeline.execute(raise_on_error=False)
        except exceptions.ConnectionError as error:
            raise explain(error) from None
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def _probe(self) -> None:
        if await self._inspect() < FORMAT:
            await self._upgrade()

    async def _upgrade(self) -> None:
        await upgrade(self._send, partial(self._evaluate, "record", then=()), self._signer)
        await self._evaluate("upgrade", {"marker": UPGRADED, "keep": self._sets_last}, [b""], ())

    async def _inspect(self) -> int:
        """Returns the format. Writing it also finds a server that is full, read-only or cannot save."""
        asked = time.monotonic()
        (seconds, micros), info = await self._send(("TIME",), ("INFO",))
        self.clock.set(seconds + micros / 1e6, asked)
        if info.get("cluster_enabled"):
            raise SettingError("Redis Cluster is not supported; use one master, or Sentinel", "store")
        _, found, _ = await self._send(
            ("SET", "gateway:format", FORMAT, "NX"),
            ("GET", "gateway:format"),
            ("SCRIPT", "LOAD", self._script),  # Or the first commit would wait for the disk twice.
        )
        if int(found) > FORMAT:
            raise SettingError(f"this Redis cannot be the store: {newer_format(int(found))}", "store")
        if self._durable:
            self._judge(info)
        return int(found)

    def _judge(self, info: JsonObject) -> None:
        replicas = any(_in_step(about) for name, about in info.items() if name.startswith("slave"))
        self._unsafe = _unsafe(info, replicas)
        self._lacks_replica = bool(self._sentinel) and not replicas
        if replicas:
            self._wait = _FOR_REPLICA
        else:
            self._wait = _FOR_DISK if _version(info) >= (7, 2) else ()


def _in_step(replica: object) -> bool:
    """Redis lists a silent replica as online for a minute, and every claim would wait for it in vain."""
    return (
        isinstance(replica, dict) and replica.get("state") == "online" and replica.get("lag", 0) < _MOST_LAG
    )


def _version(info: JsonObject) -> tuple[int, ...]:
    return tuple(map(int, str(info["redis_version"]).split(".")[:2]))


def _unsafe(info: JsonObject, replicas: bool) -> str:
    """Why this server could forget a claim, if it could."""
    if info.get("maxmemory") and (policy := info.get("maxmemory_policy")) != "noeviction":
        return (
            f"this Redis evicts keys when it is full ({policy}), so a write could run twice;"
            ' set "maxmemory-policy noeviction"'
        )
    if not info.get("aof_enabled") and not replicas:
        return (
            "this Redis has neither an append-only file nor a replica, so after a restart a write could run"
            ' twice; set "appendonly yes" and "appendfsync always", or add a replica'
        )
    return ""
