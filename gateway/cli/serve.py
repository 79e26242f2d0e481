"""`gateway serve`."""

import errno
import gc
import logging
import signal
import socket
import sys
from argparse import ArgumentParser, Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.supervisors import Multiprocess

from gateway.app import Gateway
from gateway.cli import options
from gateway.cli.http import HttpProtocol
from gateway.config.load import Config, load_config
from gateway.core.errors import ConfigError, Fault
from gateway.telemetry.logs import configure_logging
from gateway.telemetry.metrics import shared_metrics

log = logging.getLogger(__name__)

_BACKLOG = 4096
_IDLE = 75
"""Seconds that an idle connection stays open: longer than load balancers keep theirs."""


def configure(parser: ArgumentParser) -> None:
    options.add_config(parser)
    parser.add_argument("--host", default="127.0.0.1", help="default: %(default)s")
    parser.add_argument("--port", type=options.port, default=8000, help="default: %(default)s")
    parser.add_argument("--workers", type=options.count, default=1, help="processes; default: %(default)s")


def run(args: Namespace) -> int:
    configure_logging()
    config = load_config(args.config)
    gateway = Gateway(config)  # Also for several workers, so that a fault is reported once.
    with listen(args.host, args.port) as listener:
        _drop_stalled_readers(listener, config)
        log.info("Serving on %s", address(listener))
        if args.workers == 1:
            return serve(gateway, listener)
        with shared_metrics():
            workers = _uvicorn(partial(_worker, config.path), config, args.workers)
            supervisor = Multiprocess(workers, [listener])
            supervisor.run()
        return int(any(worker.exitcode == uvicorn.config.STARTUP_FAILURE for worker in supervisor.processes))


def serve(gateway: Gateway, listener: socket.socket) -> int:
    """In this process, until SIGTERM or Ctrl-C. Returns the exit status."""
    server = uvicorn.Server(
        _uvicorn(partial(_settled, gateway), gateway.services.snapshots.current.config, 1)
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Uvicorn raises it again after a clean stop.
    with suppress(KeyboardInterrupt, SystemExit):
        server.run([listener])
    return 0 if server.started else 1


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except TypeError:  # How the socket module refuses a name that it cannot encode.
        why = "that is no host name"
    except OSError as error:
        why = "it is in use, so choose another --port" if error.errno == errno.EADDRINUSE else str(error)
    raise ConfigError([Fault(f"{host}:{port}", 0, 0, f"cannot listen there: {why}")])


def address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _worker(path: Path) -> ASGIApp:
    configure_logging()
    try:
        return _settled(Gateway.from_file(path))
    except ConfigError as error:
        print(error, file=sys.stderr)
        sys.exit(uvicorn.config.STARTUP_FAILURE)


def _settled(gateway: Gateway) -> ASGIApp:
    """Fit the process to serving."""
    gc.freeze()  # What was loaded stays, so the collector need not visit it again and again.
    gc.set_threshold(20_000)
    # Uvicorn tells an app of a stop only after its last request has ended.
    for number in signal.SIGTERM, signal.SIGINT:
        signal.signal(number, partial(_stop, gateway, signal.getsignal(number)))
    if sys.platform != "win32":
        import resource

        with suppress(ValueError, OSError):  # Each stream takes two files, and the usual soft limit is 1,024.
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    return gateway


def _stop(gateway: Gateway, uvicorns: Any, *signalled: object) -> None:
    gateway.services.stopping.set()
    uvicorns(*signalled)


def _drop_stalled_readers(listener: socket.socket, config: Config) -> None:
    """A server that closes a connection first waits for the client to read, which may be never."""
    if sys.platform == "linux":
        patience = min(round(config.settings.limits.client_stall * 1000), 2**31 - 1)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience)


def _uvicorn(factory: partial[ASGIApp], config: Config, workers: int) -> uvicorn.Config:
    return uvicorn.Config(
        factory,
        factory=True,
        workers=workers,
        lifespan="on",
        http=HttpProtocol,
        ws="none",  # `HttpProtocol` loads it.
        ws_max_size=config.settings.limits.request_size,
        ws_per_message_deflate=False,  # It would run on the event loop.
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=False,
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE,
        timeout_graceful_shutdown=round(config.settings.limits.shutdown_grace),
    )
