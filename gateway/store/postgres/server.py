"""The connections to PostgreSQL: its clock, whether it is fit to hold a claim, and its errors."""

import asyncio
import os
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

import asyncpg

from gateway.config.store import StoreSettings
from gateway.core.clock import Clock
from gateway.core.errors import SettingError
from gateway.core.tasks import stop
from gateway.store.base import FORMAT, SEARCH_DEADLINE, newer_format
from gateway.store.breaker import Breaker
from gateway.store.postgres.schema import CHANNEL, SCHEMA, SCHEMA_LOCK
from gateway.store.remote import ServerClock
from gateway.store.sql.tables import Values
from gateway.store.upkeep import repeat

T = TypeVar("T")
Connection = Any
"""One of asyncpg's, or its proxy from a pool."""

CONNECTIONS = 8
SLOW_CONNECTIONS = 4
_INSPECT_EVERY = 5.0
_TO_CLEAN_UP = 10.0
"""Seconds that a connection has to give up a cancelled statement, before it is dropped."""

_SESSION = {
    "application_name": "gateway",
    "default_transaction_isolation": "read committed",
    "idle_in_transaction_session_timeout": f"{SEARCH_DEADLINE:g}s",
    "jit": "off",
}
# A request's statements all go by a key, and are planned once, perhaps while their tables are still empty.
# A commit turns the wait for the disk back on.
_QUICK = {"plan_cache_mode": "force_generic_plan", "enable_seqscan": "off", "synchronous_commit": "off"}
_SLOW = {"plan_cache_mode": "force_custom_plan", "random_page_cost": "1.1", "synchronous_commit": "on"}

_STATE = """SELECT extract(epoch FROM clock_timestamp())::float8, to_regclass('gateway_format') IS NOT NULL,
    current_setting('fsync')::boolean, current_setting('transaction_read_only')::boolean,
    current_setting('server_encoding'),
    current_setting('synchronous_standby_names') <> '' AND NOT EXISTS (SELECT FROM pg_stat_replication)"""

_NOT_THE_OWNER = "the user lacks a right; make them the owner of the database"
_CURES: dict[type[Exception], str] = {
    asyncpg.InvalidAuthorizationSpecificationError: "it refused the user name or the password",
    asyncpg.InvalidCatalogNameError: "it has no database of that name; make one with `createdb`",
    asyncpg.InsufficientPrivilegeError: _NOT_THE_OWNER,
    asyncpg.InvalidSchemaNameError: _NOT_THE_OWNER,
    ssl.SSLCertVerificationError: "its certificate is not trusted; check the host and the sslrootcert",
}


class _CannotCommit(ConnectionError):
    """The server answers, and could not take a commit."""


class _Pool:
    """The deadline starts after its queue, since a long queue is no outage."""

    def __init__(self, size: int, options: dict[str, Any], session: dict[str, str]) -> None:
        self.slots = asyncio.Semaphore(size)
        self.connections = asyncpg.create_pool(
            **options, server_settings=_SESSION | session, min_size=0, max_size=size, reset=_skip_reset
        )


class Server:
    def __init__(self, settings: StoreSettings, clock: Clock) -> None:
        self.clock = ServerClock(clock)
        password = settings.password.get_secret_value() if settings.password else None
        self._options: dict[str, Any] = {
            "dsn": settings.url,
            "password": password,
            "target_session_attrs": "read-write",
            "timeout": _TO_CLEAN_UP,
        }
        self._pools: dict[bool, _Pool] = {}
        """By whether it is for slow work. A pool can be made only on the event loop."""
        self._breaker = Breaker(self._probe, OSError, SettingError)
        self._running: set[asyncio.Task[Any]] = set()
        self._watch: asyncio.Task[None] | None = None

    async def open(self) -> None:
        await asyncio.to_thread(_check_files, self._options["dsn"])
        self._pools[False] = _Pool(CONNECTIONS, self._options, _QUICK)
        self._pools[True] = _Pool(SLOW_CONNECTIONS, self._options, _SLOW)
        for pool in self._pools.values():
            await pool.connections
        try:
            async with asyncio.timeout(_TO_CLEAN_UP / 2):
                await self._probe()
        except OSError as error:
            self._breaker.trip(error)
        self._watch = asyncio.create_task(repeat(self.ping, _INSPECT_EVERY))

    async def close(self) -> None:
        await stop(self._watch)
        await self._breaker.close()
        for pool in self._pools.values():
            pool.connections.terminate()
        await stop(*self._running)

    async def ping(self) -> None:
        await self.run(self._inspect)

    async def run(self, work: Callable[[Connection], Awaitable[T]], *, slow: bool = False) -> T:
        self._breaker.check()
        async with (pool := self._pools[slow]).slots:
            return await self._breaker.guard(partial(self._in_own_task, pool, work), slow=slow)

    async def fetch(self, query: str, values: Sequence[object], *, slow: bool = False) -> list[Values]:
        return await self.run(lambda connection: fetch(connection, query, values), slow=slow)

    @asynccontextmanager
    async def listening(self, hear: Callable[[str], None]) -> AsyncIterator[asyncio.Event]:
        """Hear notifications, on a connection of their own. The event is set if that is lost."""
        lost = asyncio.Event()
        with ExitStack() as stack:

            async def listen() -> None:
                with _explained():
                    connection = await asyncpg.connect(**self._options, server_settings=_SESSION)
                    stack.callback(connection.terminate)
                    connection.add_termination_listener(lambda _: lost.set())
                    await connection.add_listener(CHANNEL, lambda *told: hear(str(told[-1])))

            await self._breaker.guard(listen, slow=True)
            yield lost

    async def _in_own_task(self, pool: _Pool, work: Callable[[Connection], Awaitable[T]]) -> T:
        """Cancelling a statement takes the server's help, and the caller must not have to wait for that."""

        async def on_connection() -> T:
            with _explained():
                async with pool.connections.acquire(timeout=_TO_CLEAN_UP) as connection:
                    return await work(connection)

        task = asyncio.create_task(on_connection())
        self._running.add(task)
        task.add_done_callback(self._running.discard)
        try:
            return await asyncio.shield(task)
        finally:
            task.cancel()

    async def _probe(self) -> None:
        """Connections from before an outage may lead to a server that is gone, or no longer primary."""
        for pool in self._pools.values():
            await pool.connections.expire_connections()
        await self._in_own_task(self._pools[False], self._inspect)

    async def _inspect(self, connection: Connection) -> None:
        asked = time.monotonic()
        now, has_tables, syncs, read_only, encoding, lacks_standby = await connection.fetchrow(_STATE)
        self.clock.set(now, asked)
        if not syncs:
            raise _unfit('it does not sync its disk, so a write could run twice; set "fsync = on"')
        if encoding not in ("UTF8", "SQL_ASCII"):
            raise _unfit(f"its encoding is {encoding}; make a database in UTF8")
        if read_only:
            raise _CannotCommit("PostgreSQL is read-only")
        if lacks_standby:
            raise _CannotCommit("PostgreSQL has no standby, and waits for one to confirm each commit")
        if not has_tables:
            await _make_tables(connection)
        if (found := await connection.fetchval("SELECT format FROM gateway_format")) > FORMAT:
            raise _unfit(newer_format(found))


async def fetch(connection: Connection, query: str, values: Sequence[object]) -> list[Values]:
    return [tuple(map(_unescaped, row)) for row in await connection.fetch(query, *map(escaped, values))]


def escaped(value: Any) -> Any:
    """PostgreSQL's text cannot hold a NUL, and a model can put one in a name."""
    if isinstance(value, str):
        return value.replace("\1", "\1\2").replace("\0", "\1\3")
    if isinstance(value, list | tuple):
        return type(value)(map(escaped, value))
    return value


def _unescaped(value: Any) -> Any:
    return value.replace("\1\3", "\0").replace("\1\2", "\1") if isinstance(value, str) else value


def _check_files(url: str) -> None:
    """A certificate that is missing would look like a server that is down."""
    for name, path in parse_qsl(url.partition("?")[2]):
        if name in ("sslrootcert", "sslcert", "sslkey") and not os.access(path, os.R_OK):
            raise _unfit(f'the {name} in "url", {path}, cannot be read')


async def _skip_reset(connection: Connection) -> None:
    """No statement leaves anything in its session, and a reset would take a round trip."""


async def _make_tables(connection: Connection) -> None:
    try:
        async with connection.transaction():
            await connection.execute(
                f"SET LOCAL synchronous_commit = on; SELECT pg_advisory_xact_lock({SCHEMA_LOCK})"
            )
            made = (
                "SELECT 1 FROM pg_tables WHERE tablename = 'gateway_format' AND schemaname = current_schema"
            )
            if not await connection.fetchval(made):  # Another worker may have had the lock first.
                await connection.execute(SCHEMA)
    except asyncpg.DuplicateTableError as error:
        raise _unfit(f"{error.args[0]}; name a database of the gateway's own") from None


@contextmanager
def _explained() -> Iterator[None]:
    """Clients read these words, so they name no address. What waiting cannot cure is a `SettingError`."""
    try:
        yield
    except _CannotCommit:
        raise
    except (asyncpg.DataError, asyncpg.ProgramLimitExceededError) as error:
        raise ValueError(f"PostgreSQL cannot take a value: {type(error).__name__}") from None
    except (asyncpg.ClientConfigurationError, asyncpg.UndefinedObjectError) as error:
        raise _unfit(f'an option in "url" is wrong: {error.args[0]}') from None
    except tuple(_CURES) as error:
        raise _unfit(next(cure for kind, cure in _CURES.items() if isinstance(error, kind))) from None
    except asyncpg.TargetServerAttributeNotMatched:
        raise ConnectionError('no PostgreSQL in "url" is the primary') from None
    except (OSError, asyncpg.PostgresConnectionError, asyncpg.InterfaceError, asyncpg.InternalClientError):
        raise ConnectionError("PostgreSQL cannot be reached") from None
    except asyncpg.PostgresError as error:
        raise ConnectionError(f"PostgreSQL says: {error.args[0]}") from None


def _unfit(why: str) -> SettingError:
    return SettingError(f"this PostgreSQL cannot be the store: {why}", "store")
