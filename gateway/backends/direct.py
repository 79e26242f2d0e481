"""The fast path: a backend whose API the gateway speaks, reached with nothing in between."""

from gateway.backends.apis.base import APIS
from gateway.backends.assembler import Assembler, read_object
from gateway.backends.connection import Response
from gateway.backends.connections import Connections, Route, proxy_of
from gateway.backends.failure import Failure
from gateway.backends.fit.request import BETAS, Fitted
from gateway.backends.fit.rules import Rules, direct_rules
from gateway.backends.providers import api_key, base_url, provider_behind, responses_url, secrets_of
from gateway.backends.reports import refused
from gateway.backends.sse import EventParser
from gateway.backends.usage import count
from gateway.config.models import ModelSettings
from gateway.core.chat import Delta
from gateway.core.errors import SettingError, drop_tracebacks
from gateway.core.json import JsonObject, encode
from gateway.core.sink import Backlog, Sink
from gateway.core.trace import Trace
from gateway.core.units import MIB

_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
_WITHOUT_USAGE = {"stream": True}
_LONGEST_ERROR = MIB
_PATHS = {
    "chat": "chat/completions",
    "messages": "messages",
    "count": "messages/count_tokens",
    "embeddings": "embeddings",
}
_COUNTED = ("context_management", "messages", "output_config", "system", "thinking", "tool_choice", "tools")
_KEY_HEADERS = {"anthropic": "x-api-key", "azure": "api-key"}


class DirectBackend:
    def __init__(self, place: ModelSettings, silence: float, connections: Connections) -> None:
        for name in ("region", "project", "options"):
            if getattr(place, name):
                raise SettingError(f'sets {name}, which the provider "{place.provider}" does not take')
        if place.api and place.provider == "anthropic":
            raise SettingError('sets api, which the provider "anthropic" does not take')
        url, key = base_url(place), api_key(place)
        headers = {}
        if key:
            header = _KEY_HEADERS.get(place.provider)
            headers = {header: key} if header else {"authorization": f"Bearer {key}"}
        if place.provider == "anthropic":
            headers["anthropic-version"] = "2023-06-01"
        headers |= {name.lower(): value.get_secret_value() for name, value in place.headers.items()}
        self._betas = {BETAS: headers.pop(BETAS)} if BETAS in headers else {}
        urls = {api: url.joinpath(path).with_query(url.query) for api, path in _PATHS.items()}
        urls["responses"] = responses_url(url)
        proxy = proxy_of(url)
        self._routes = {api: Route(each, proxy, headers, place, silence) for api, each in urls.items()}
        self._place = place
        self._connections = connections
        self._streaming: JsonObject = _WITH_USAGE
        self.secrets = secrets_of(place, key, url.host)

    def rules(self, *, tools: bool) -> Rules:
        place = self._place
        return direct_rules(place.provider, provider_behind(place), place.model or "", place.api, tools=tools)

    async def prepare(self) -> None:
        """There is nothing to load."""

    async def complete(self, request: Fitted, trace: Trace) -> JsonObject:
        response = await self._post(request.rules.api, request.body, trace, request.headers(self._betas))
        return _as_chat(await response.read_all(), request)

    async def count_tokens(self, request: Fitted, trace: Trace) -> int | None:
        if request.rules.api != "messages":
            return None
        body = {name: request.body[name] for name in _COUNTED if name in request.body}
        response = await self._post("count", body, trace, request.headers(self._betas))
        return count(read_object(_text(await response.read_all())).get("input_tokens"))

    async def embed(self, body: JsonObject, trace: Trace) -> JsonObject:
        response = await self._post("embeddings", body, trace, self._betas)
        return read_object(_text(await response.read_all()))

    async def stream(self, request: Fitted, trace: Trace, assembler: Assembler, sink: Sink[Delta]) -> None:
        response = await self._open_stream(request, trace)
        if response.headers.get(b"content-type", b"").startswith(b"application/json"):
            chunk = assembler.add(_as_chat(await response.read_all(), request), whole=True)
            if delta := assembler.delta([chunk] if chunk else []):
                sink(delta)
            return
        try:
            await _Events(assembler, request.rules.api, sink).read(response)
        except Failure as broken:
            if broken is not response.failure or not assembler.finished:
                raise
            drop_tracebacks(broken)  # All that counts has come.
        finally:
            if assembler.done:
                response.linger()
            else:
                response.close()

    async def _open_stream(self, request: Fitted, trace: Trace) -> Response:
        rules, headers = request.rules, request.headers(self._betas)
        streaming = self._streaming if rules.api == "chat" and rules.stream_options else _WITHOUT_USAGE
        try:
            return await self._post(rules.api, request.body | streaming, trace, headers)
        except Failure as failure:
            about_usage = "stream_options" in f"{failure.param} {failure.detail}"
            if not (failure.request_at_fault and about_usage and streaming is _WITH_USAGE):
                raise
        response = await self._post(rules.api, request.body | _WITHOUT_USAGE, trace, headers)
        # Only now is it certain: an error that quotes the whole request names the option too.
        self._streaming = _WITHOUT_USAGE
        return response

    async def _post(self, route: str, body: JsonObject, trace: Trace, headers: dict[str, str]) -> Response:
        content = encode({"model": self._place.model, **body})
        response = await self._connections.post(self._routes[route], headers | trace.headers(), content)
        if response.status < 300:
            return response
        response.limit = _LONGEST_ERROR
        try:
            text = _text(await response.read_all())
        except Failure:
            text = ""
        raise refused(response.status, text, {_text(k): _text(v) for k, v in response.headers.items()})


def _text(received: bytes) -> str:
    return received.decode("utf-8", "replace")


def _as_chat(reply: bytes, request: Fitted) -> JsonObject:
    document = read_object(_text(reply))
    return api.reply(document) if (api := APIS.get(request.rules.api)) else document


class _Events:
    """Takes the bytes of one stream to its assembler, as chunks, and what is visible of those to a sink."""

    def __init__(self, assembler: Assembler, api: str, sink: Sink[Delta]) -> None:
        self._assembler = assembler
        self._sink = sink
        self._backlog: Backlog = None
        self._parser = EventParser()
        self._translate = APIS[api].stream() if api in APIS else None
        self._last_events = APIS[api].last_events if api in APIS else ()

    async def read(self, response: Response) -> None:
        await response.pass_to(self._feed)
        while self._backlog and not self._assembler.done:
            await self._backlog.wait()
            self._backlog = None
            await response.pass_to(self._feed)
        try:
            if not self._assembler.done:
                self._feed(b"")
        except Failure as failure:
            # What the end of the connection cut in two is no event, and is judged by what came before.
            if failure.code != "backend_bad_reply":
                raise

    def _feed(self, received: bytes) -> bool:
        """Returns whether it wants more at once."""
        assembler, translate, chunks = self._assembler, self._translate, []
        try:
            for event in self._parser.feed(received):
                if (data := event.strip()) == "[DONE]":
                    assembler.done = not translate  # Only in Chat Completions does it say that all has come.
                    break
                if not data:
                    continue
                fields = read_object(data)
                if chunk := assembler.add(translate(fields) if translate else fields):
                    chunks.append(chunk)
                if translate and fields.get("type") in self._last_events:
                    assembler.done = True
                    break
        finally:  # A failure must not overtake the chunks before it.
            if delta := assembler.delta(chunks):
                self._backlog = self._sink(delta)
        return not (assembler.done or self._backlog)
