import logging
import os
import ssl
from contextlib import ExitStack

import pytest
from hypothesis import HealthCheck, settings

from gateway.telemetry.logs import LogWriter
from gateway.testing import Clock, ScriptedModel
from tests.support.otlp import Receiver
from tests.support.programs import self_signed
from tests.support.running import Running, write_files
from tests.support.shop import POLICY, Shop

SLOW = {"benchmarks", "connections", "deploy", "faults", "test_browser.py", "test_many_chats.py"}

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _logging_as_it_was():
    """A command that runs in this process points the log at a stream that ends with its test."""
    yield
    for handler in logging.root.handlers[:]:
        if isinstance(handler, LogWriter):
            logging.root.removeHandler(handler)
            handler.close()
    logging.captureWarnings(False)
    for name in "gateway", "gateway.calls", "gateway.seals":
        logging.getLogger(name).setLevel(logging.NOTSET)


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def model():
    with ScriptedModel() as scripted:
        yield scripted


@pytest.fixture
def otlp(request, monkeypatch):
    """A collector for the gateways that are started after it."""
    with Receiver(getattr(request, "param", "http/protobuf")) as receiver:
        for name, value in receiver.environment.items():
            monkeypatch.setenv(name, value)
        yield receiver


@pytest.fixture
def start(tmp_path, model, clock):
    """Serves a gateway for ada and grace (customers) and sam (supervisor). A second one shares its store."""
    with ExitStack() as stack:

        def start(settings=None, policy=None, tools=(), middleware=()):
            path = write_files(tmp_path, model.url, settings, policy)
            return stack.enter_context(Running(path, tools=tools, middleware=middleware, clock=clock))

        yield start


@pytest.fixture
def shop():
    shop = Shop()
    yield shop
    shop.open.set()


@pytest.fixture
def gateway(start, shop):
    return start(policy=POLICY, tools=shop.tools)


@pytest.fixture
def tls(tmp_path, monkeypatch):
    """A server's context, whose certificate is trusted through the environment."""
    public, key = self_signed(tmp_path)
    monkeypatch.setenv("SSL_CERT_FILE", str(public))
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(public, key)
    return context


def pytest_itemcollected(item):
    if not SLOW.isdisjoint((item.path.name, item.path.parent.name)):
        item.add_marker("slow")


def pytest_xdist_auto_num_workers():
    """Tests spend part of their time waiting for servers."""
    return (os.cpu_count() or 1) + 1
