"""What PostgreSQL does in its own way."""

from collections.abc import Sequence

from msgspec.structs import replace

from gateway.config.store import StoreSettings
from gateway.core.clock import Clock
from gateway.store.base import Search
from gateway.store.postgres.schema import WRITTEN
from gateway.store.postgres.server import Connection, Server, escaped, fetch
from gateway.store.records import words_wanted
from gateway.store.remote import RemoteStore
from gateway.store.signer import Signer
from gateway.store.sql.query import Query
from gateway.store.sql.store import SqlStore, Statement, Write
from gateway.store.sql.tables import COUNT_ONE, Values
from gateway.store.waiters import Waiters

_WRITE = f"SELECT gateway_write({', '.join(f'${n + 1}' for n in range(4 + len(WRITTEN)))})"
_WATCH = """INSERT INTO watched
    SELECT owner, key, version FROM documents WHERE owner = $1 AND key = $2 AND version = $3 FOR KEY SHARE
    ON CONFLICT (owner, key) DO UPDATE SET version = excluded.version RETURNING 1"""

_NEWEST = 20_000
"""How many calls are read in search of words, before the index of words is asked."""


class PostgresStore(RemoteStore, SqlStore):
    _server: Server
    _ROW_ID = "ctid"
    _SKIP_LOCKED = "FOR UPDATE SKIP LOCKED"
    _SYNCS_RECORDS = True

    def __init__(self, settings: StoreSettings, clock: Clock, retention: float, signer: Signer) -> None:
        super().__init__(retention, signer)
        self._server = Server(settings, clock)
        self._waiters = Waiters(self._listen)

    async def open(self) -> None:
        await self._server.open()

    async def wait(self, owner: str, key: str, version: str) -> None:
        with self._waiters.on(version) as changed:
            if await self._fetch(_WATCH, owner, key, version):
                await changed.wait()

    async def last_number(self) -> int:
        [(number,)] = await self._fetch("SELECT gateway_last_number()")
        return int(number)

    async def _fetch(self, query: str, *values: object) -> list[Values]:
        return await self._server.fetch(query, values)

    async def _scan(self, query: str, *values: object) -> list[Values]:
        return await self._server.fetch(query, values, slow=True)

    async def _change(self, *statements: Statement) -> list[Values]:
        async def apply(connection: Connection) -> list[list[Values]]:
            async with connection.transaction():
                return [await fetch(connection, *statement) for statement in statements]

        return (await self._server.run(apply, slow=True))[0]

    async def _write(self, write: Write) -> bool:
        rows = [write.rows.get(table, []) for table in WRITTEN]
        [(allowed,)] = await self._fetch(_WRITE, write.durable, self.now(), write.owner, write.changes, *rows)
        return bool(allowed)

    async def _count(self, rows: Sequence[Values]) -> list[Values]:
        counts = await self._server.run(lambda connection: connection.fetchmany(COUNT_ONE, escaped(rows)))
        return list(map(tuple, counts))

    async def _spend(self, batch: Values, counters: list[Values], usage: list[Values]) -> None:
        await self._fetch("SELECT gateway_spend($1, $2, $3, $4, $5, $6)", *batch, self.now(), counters, usage)

    def _raise_numbers(self, last: int) -> Statement:
        behind = "last_value < $1 OR NOT is_called"
        return f"SELECT setval('records_number_seq', $1) FROM records_number_seq WHERE {behind}", [last]

    # The planner cannot tell how rare a word is. A common one fills a page from the newest calls, and a rare
    # one has few entries in its index.

    async def _find_calls(self, search: Search) -> list[str]:
        if (since := await self._start_of_newest(search)) is None:
            return await super()._find_calls(search)
        if len(ids := await super()._find_calls(replace(search, since=since))) == search.limit:
            return ids
        with_words, query = self._by_word(search)
        return [id for (id,) in await self._scan(with_words + query.newest(), *query.values)]

    async def _count_calls(self, search: Search) -> int:
        if await self._start_of_newest(search) is None:
            return await super()._count_calls(search)
        with_words, query = self._by_word(search)
        [(count,)] = await self._scan(with_words + query.count(), *query.values)
        return int(count)

    async def _start_of_newest(self, search: Search) -> float | None:
        """None if the search has no words, or too few calls to look through for the index to help."""
        if search.text is None:
            return None
        query = Query(replace(search, text=None, limit=1), self._calls_table)
        rows = await self._scan(query.newest("at", skipping=_NEWEST), *query.values)
        return rows[0][0] if rows else None

    def _by_word(self, search: Search) -> tuple[str, Query]:
        query = Query(search, lambda index: "with_words c")
        having = f"string_to_array(words, ' ') @> {query.mark(words_wanted(search.text))}"
        return f"WITH with_words AS MATERIALIZED (SELECT * FROM calls WHERE {having}) ", query

    async def _listen(self) -> None:
        async with self._server.listening(self._waiters.wake) as lost:
            self._waiters.wake_all()  # They may have missed a change until now.
            await lost.wait()
