"""The public API, and a gateway inside another app."""

import subprocess
import sys

import httpx
import openai
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

import gateway as package
from gateway import Gateway
from gateway.cli.main import main
from gateway.testing import call, serve
from tests.support.chat import Chat
from tests.support.running import key, write_files


def test_the_public_names():
    assert (
        " ".join(package.__all__) == "Call ConfigError Context Depends Gateway NoAnswer ToolError User tool"
    )
    assert all(getattr(package, name).__name__ == name for name in package.__all__)


@pytest.mark.parametrize(
    "code", ["from gateway import Context, Depends, ToolError, tool", "import gateway.cli.main"]
)
def test_a_tool_file_and_the_help_do_not_load_the_server(code):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}; import sys; print(*sys.modules)"], text=True
    )
    assert {"starlette", "aiohttp", "uvicorn", "litellm"}.isdisjoint(loaded.split())


def test_a_plain_gateway_loads_no_library_that_it_does_not_use(tmp_path):
    path = write_files(tmp_path, "http://127.0.0.1:1/v1")
    code = f"import gateway, sys; gateway.Gateway.from_file({str(path)!r}); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert {"litellm", "mcp", "httpx", "redis", "grpc", "jinja2", "joserfc"}.isdisjoint(loaded.split())


@pytest.mark.parametrize("with_lifespan", [False, True])
def test_mounted_it_serves_and_writes_its_ledger_by_the_end(tmp_path, model, shop, capsys, with_lifespan):
    path = write_files(tmp_path, model.url)
    inner = Gateway.from_file(path, tools=shop.tools)
    outer = Starlette(routes=[Mount("/llm", inner)], lifespan=inner.lifespan if with_lifespan else None)
    model.script(call("get_order_status", order_id=1042))
    with serve(outer) as url, openai.OpenAI(base_url=f"{url}/llm/v1", api_key=key("ada")) as client:
        assert "Processing" in Chat(client).say("Status?").content
    assert main(["calls", str(path)]) == 0
    assert "get_order_status" in capsys.readouterr().out


@pytest.mark.parametrize("mounted", [False, True])
def test_it_can_be_served_a_second_time(tmp_path, model, shop, mounted):
    app = Gateway.from_file(write_files(tmp_path, model.url), tools=shop.tools)
    heard = []
    app.on_call(heard.append)
    for order in 1042, 1044:
        model.script(call("cancel_order", order_id=order))
        with (
            serve(Starlette(routes=[Mount("/", app)]) if mounted else app) as url,
            openai.OpenAI(base_url=f"{url}/v1", api_key=key("ada"), max_retries=0, timeout=20) as client,
        ):
            chat = Chat(client)
            chat.say("Cancel")
            assert chat.say("yes").content == f"cancelled {order}"
    assert [record.outcome for record in heard] == ["pending", "ok"] * 2


def test_a_start_by_request_that_fails_is_answered_and_tried_again(tmp_path, model):
    path = write_files(tmp_path, model.url, {"store": "sqlite:///later/gateway.db"})
    with serve(Starlette(routes=[Mount("/", Gateway.from_file(path))])) as url:
        assert httpx.get(f"{url}/healthz", timeout=20).status_code == 500
        (tmp_path / "later").mkdir()
        assert httpx.get(f"{url}/readyz", timeout=20).json()["status"] == "ok"
