"""Real Redis servers on loopback, which tests can stop, restart and freeze."""

import signal
import socket
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.programs import require
from tests.support.server import Server
from tests.support.waiting import until

DURABLE = {"appendonly": "yes", "appendfsync": "always"}


def reserve_port():
    """A bound socket that never listens. A server can still take its port, and no other test is given it."""
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return holder


class RedisServer(Server):
    """A context manager, durable by default. Keywords are directives of `redis.conf`, with `_` for `-`."""

    arguments = ()

    def __init__(self, **directives):
        self._program = require("redis-server")
        self._directives = directives
        self._process = None

    def __enter__(self):
        with ExitStack() as stack:
            self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            self.port = stack.enter_context(reserve_port()).getsockname()[1]
            self.url = f"redis://127.0.0.1:{self.port}"
            common = {"bind": "127.0.0.1", "port": self.port, "dir": self.folder, "logfile": "log"}
            lines = [f"{name.replace('_', '-')} {value}" for name, value in (common | self.config()).items()]
            (self.folder / "conf").write_text("\n".join(lines))
            self.client = redis.Redis(
                "127.0.0.1",
                self.port,
                password=self._directives.get("requirepass"),
                protocol=2,
                socket_timeout=30,
                retry=Retry(NoBackoff(), 1),
            )
            stack.callback(self.client.close)
            stack.callback(self.kill)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def config(self):
        return {"save": '""', "repl_diskless_sync_delay": 0} | DURABLE | self._directives

    def start(self):
        self._process = subprocess.Popen([self._program, self.folder / "conf", *self.arguments])
        until(self._answers)

    def kill(self):
        """As a crash would. What it wrote stays, for the next `start`."""
        if self._process:
            self._process.kill()
            self._process.wait()

    @contextmanager
    def frozen(self):
        """It accepts connections and never answers."""
        self._process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self._process.send_signal(signal.SIGCONT)

    def replica(self, **directives):
        return RedisServer(replicaof=f"127.0.0.1 {self.port}", **directives)

    def replicas(self):
        """How many are in step."""
        about = self.client.info("replication").values()
        return sum(isinstance(replica, dict) and replica["state"] == "online" for replica in about)

    def _answers(self):
        assert self._process.poll() is None, (self.folder / "log").read_text()
        try:
            return self.client.ping()
        except redis.ConnectionError:
            return False


class SentinelServer(RedisServer):
    """Watches a master, as `Main`, and fails over after a second without it."""

    arguments = ("--sentinel",)

    def __init__(self, master, **directives):
        super().__init__(**directives)
        self._master = master

    def config(self):
        return self._directives | {
            "sentinel monitor Main": f"127.0.0.1 {self._master.port} 1",
            "sentinel down-after-milliseconds Main": 1000,
            "sentinel failover-timeout Main": 5000,
        }

    def master_port(self):
        return self.client.sentinel_master("Main")["port"]


@contextmanager
def with_sentinel():
    """The `store` settings, a master, its two replicas and their sentinel. One more sentinel is down."""
    with ExitStack() as stack:
        master = stack.enter_context(RedisServer())
        replicas = [stack.enter_context(master.replica()) for _ in range(2)]
        until(lambda: master.replicas() == 2)
        sentinel = stack.enter_context(SentinelServer(master, requirepass="secret"))
        until(
            lambda: (
                [r.get("master-link-status") for r in sentinel.client.sentinel_slaves("Main")] == ["ok"] * 2
            )
        )
        absent = stack.enter_context(reserve_port()).getsockname()[1]
        nodes = [f"127.0.0.1:{port}" for port in (absent, sentinel.port)]
        yield (
            {"url": "redis://Main", "sentinels": nodes, "sentinel_password": "secret"},
            master,
            replicas,
            sentinel,
        )
