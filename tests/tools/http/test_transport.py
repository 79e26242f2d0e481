"""Tools behind HTTPS, and behind a proxy."""

import pytest

from gateway.core.errors import ServiceFailed, SettingError
from gateway.testing import serve
from tests.support.relay import relay, tunnel
from tests.support.services import Echo
from tests.support.toolbox import run, started
from tests.support.wiki import over_http, wiki


@pytest.fixture
async def secure(tls):
    with serve(app := Echo()) as url:
        async with relay(url, tls) as app.address:
            yield app


def writing_to(address):
    return started(stock={"http": {"write": {"method": "POST", "url": f"https://{address}/orders"}}})


async def test_a_service_with_a_trusted_certificate_is_called(secure):
    async with writing_to(secure.address) as toolbox:
        assert (await run(toolbox, "write"))["path"] == "/orders"


async def test_an_mcp_server_with_a_trusted_certificate_is_called(tls):
    with serve(over_http(wiki())) as url:
        async with relay(url, tls) as address, started(wiki={"mcp": f"https://{address}/mcp"}) as toolbox:
            assert await run(toolbox, "search_pages", words="tea") == {"words": "tea", "limit": 5}


async def test_a_certificate_for_another_name_or_from_nobody_known_gets_no_request(secure, monkeypatch):
    async with writing_to(secure.address.replace("127.0.0.1", "localhost")) as toolbox:
        with pytest.raises(ServiceFailed, match="not valid for 'localhost'"):
            await run(toolbox, "write")
    monkeypatch.delenv("SSL_CERT_FILE")
    async with writing_to(secure.address) as toolbox:
        with pytest.raises(ServiceFailed, match="certificate verify failed"):
            await run(toolbox, "write")
    assert secure.requests == []


async def test_a_missing_file_of_certificates_is_named(secure, tmp_path, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "missing.pem"))
    with pytest.raises(SettingError, match="SSL_CERT_FILE"):
        await writing_to(secure.address).__aenter__()


@pytest.mark.parametrize(("no_proxy", "tunnels"), [("", 2), ("127.0.0.1", 0)])
async def test_a_call_goes_through_the_proxy_unless_its_host_is_exempt(
    secure, monkeypatch, no_proxy, tunnels
):
    async with relay(secure.address, greet=tunnel(200, asked := [])) as proxy:
        monkeypatch.setenv("https_proxy", proxy)
        monkeypatch.setenv("no_proxy", no_proxy)
        async with writing_to(secure.address) as toolbox:
            assert (await run(toolbox, "write"))["path"] == "/orders"
    assert asked == [["CONNECT", secure.address]] * tunnels  # The probe at the start, then the call.


@pytest.mark.parametrize(("scheme", "why"), [("http", "the proxy answered 403"), ("ftp", "HTTPS_PROXY")])
async def test_a_write_that_no_proxy_passes_on_is_known_not_to_have_run(secure, monkeypatch, scheme, why):
    async with relay(secure.address, greet=tunnel(403, [])) as proxy:
        monkeypatch.setenv("https_proxy", f"{scheme}://ada:hunter2@{proxy}")
        monkeypatch.setenv("no_proxy", "")
        async with writing_to(secure.address) as toolbox:
            with pytest.raises(ServiceFailed, match=why) as raised:
                await run(toolbox, "write")
    assert "hunter2" not in str(raised.value)
    assert secure.requests == []
