"""Real PostgreSQL servers on loopback, which tests can crash, restart, freeze and promote."""

import asyncio
import atexit
import os
import shutil
import signal
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path

import asyncpg

from tests.support.programs import missing
from tests.support.redis import reserve_port
from tests.support.server import Server
from tests.support.waiting import until

USER = "nobody" if os.geteuid() == 0 else None
"""PostgreSQL refuses to run as root."""


def program(name):
    """Debian keeps these off the path."""
    found = [shutil.which(name), *sorted(Path("/usr/lib/postgresql").glob(f"*/bin/{name}"), reverse=True)]
    return next(filter(None, found), None) or missing("PostgreSQL")


def run(name, *arguments):
    subprocess.run([program(name), *map(str, arguments)], user=USER, cwd="/", check=True, capture_output=True)


def sql(url, query, *values):
    """The rows of one statement. It has a thread of its own, so that async tests can call it too."""

    async def fetch():
        connection = await asyncpg.connect(url)
        try:
            return [tuple(row) for row in await connection.fetch(query, *values)]
        finally:
            await connection.close()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, fetch()).result()


class PostgresServer(Server):
    """A context manager. Keywords are settings of `postgresql.conf`. With a `primary`, it is its standby."""

    def __init__(self, primary=None, parent=None, **settings):
        self._parent = parent
        self._primary = primary
        self._settings = {"shared_buffers": "32MB", "dynamic_shared_memory_type": "mmap"} | settings
        self._process = None
        self._databases = count()

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(dir=self._parent)))
            if USER:
                shutil.chown(self.folder, USER)
            self.data = self.folder / "data"
            self.port = stack.enter_context(reserve_port()).getsockname()[1]
            self.url = f"postgresql://gateway@127.0.0.1:{self.port}/postgres"
            if self._primary:
                run("pg_basebackup", "-d", self._primary.url, "-D", self.data, "-R", "-N", "-c", "fast")
            else:
                run(
                    "initdb",
                    "-D",
                    self.data,
                    "-U",
                    "gateway",
                    "-A",
                    "trust",
                    "-E",
                    "UTF8",
                    "-N",
                    "--no-locale",
                )
            stack.callback(self.kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def start(self):
        own = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        options = [f"--{name}={value}" for name, value in (own | self._settings).items()]
        with (self.folder / "log").open("a") as log:
            command = [program("postgres"), "-D", self.data, *options]
            self._process = subprocess.Popen(command, user=USER, cwd="/", stderr=log)
        until(self._answers, 120)

    def kill(self):
        """As a crash would: every process ends at once, and the next `start` recovers from the log."""
        if self._process and self._process.poll() is None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()

    @contextmanager
    def frozen(self):
        """It accepts connections and never answers."""
        self._process.send_signal(signal.SIGSTOP)
        listed = subprocess.run(["ps", "-A", "-o", "pid=,ppid="], capture_output=True, text=True, check=True)
        pairs = [tuple(map(int, line.split())) for line in listed.stdout.splitlines()]
        children = [pid for pid, parent in pairs if parent == self._process.pid]
        _signal(children, signal.SIGSTOP)
        try:
            yield
        finally:
            _signal([*children, self._process.pid], signal.SIGCONT)

    def set(self, name, value):
        sql(self.url, f"ALTER SYSTEM SET {name} = '{value}'")
        sql(self.url, "SELECT pg_reload_conf()")
        until(lambda: sql(self.url, f"SHOW {name}") == [(value,)])

    def new_database(self):
        """Its URL."""
        name = f"store{next(self._databases)}"
        sql(self.url, f"CREATE DATABASE {name}")
        return f"{self.url.rpartition('/')[0]}/{name}"

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        with suppress(OSError, asyncpg.CannotConnectNowError):
            return sql(self.url, "SELECT 1")
        return False


@cache
def shared_server():
    """One for all the tests of this process, since a new one takes seconds. Leave it running."""
    server = PostgresServer().__enter__()
    atexit.register(server.__exit__)
    return server


def _signal(pids, number):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)
