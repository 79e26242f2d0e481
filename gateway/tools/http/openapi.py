"""The source whose tools are the operations of an OpenAPI document, in a file or at a URL."""

import asyncio
from urllib.parse import urljoin

import httpx2

from gateway.config.settings import Settings
from gateway.config.sources import SourceSettings, checked_url, is_url
from gateway.config.values import Globs
from gateway.core.errors import ConfigError, ServiceFailed, SettingError
from gateway.core.json import parse_json
from gateway.core.nearest import suggestion
from gateway.core.units import MIB
from gateway.core.yaml import parse_yaml
from gateway.tools.http.body import read_body
from gateway.tools.http.document import Document
from gateway.tools.http.service import describe, origin
from gateway.tools.http.source import HttpSource, send
from gateway.tools.source import Operation, Publish

_MOST_BYTES = 32 * MIB
_DEADLINE = 30.0


class OpenApiSource(HttpSource):
    def __init__(self, source: SourceSettings, settings: Settings) -> None:
        super().__init__(source, settings)
        self._source = source
        self._location = source.openapi or ""
        self._content = b""
        if not is_url(self._location):
            path = source.directory / self._location
            try:
                with path.open("rb") as file:
                    self.operations = self._operations(self._document(file.read(_MOST_BYTES + 1)))
            except (OSError, ValueError) as error:
                why = getattr(error, "strerror", error)
                raise SettingError(f"{path} cannot be used: {why}", "openapi") from None

    async def watch(self, publish: Publish) -> None:
        """A document at a URL is read again each time that its service comes back."""
        if is_url(self._location) and (content := await self._fetch()) != self._content:
            try:
                document = await asyncio.to_thread(self._document, content)
            except ValueError as error:
                raise ServiceFailed(f"its document cannot be used: {error}") from None
            self.operations = await asyncio.to_thread(self._operations, document)
            self._content = content
        await super().watch(publish)

    async def _fetch(self) -> bytes:
        """The service's credentials go along only if the document is on the service's own host."""
        url = httpx2.URL(self._location)
        own = origin(httpx2.URL(self._source.url or url)) == origin(url)
        request = httpx2.Request("GET", url, headers=self.service.headers.fixed if own else None)
        try:
            async with asyncio.timeout(_DEADLINE):
                response = await send(self.service if own else self.service.bare, request)
                content = await read_body(response, _MOST_BYTES)
        except (httpx2.RequestError, TimeoutError) as error:
            raise ServiceFailed(f"{origin(url)} cannot be reached: {describe(error)}") from None
        if not response.is_success:
            raise ServiceFailed(f"{origin(url)} answered {response.status_code} for the OpenAPI document")
        return content

    def _document(self, content: bytes) -> Document:
        """Raises `ValueError`."""
        if len(content) > _MOST_BYTES:
            raise ValueError("it is larger than 32 MiB")
        try:
            data = parse_json(content) if content.lstrip().startswith(b"{") else parse_yaml(content, "")
        except ConfigError as error:
            raise ValueError(f"line {error.faults[0].line}: {error.faults[0].message}") from None
        return Document(data, set(self._source.headers))

    def _operations(self, document: Document) -> list[Operation]:
        base_url = self._source.url or self._server(document)
        if "?" in base_url or "{" in base_url:
            raise SettingError("the API's URL can have no query and no placeholder; set `url`", "url")
        described = list(document.operations(base_url, Globs(self._source.operations)))
        for pattern in self._source.operations:
            globs = Globs([pattern])
            if not any(each.name in globs for each in described):
                hint = suggestion(pattern, [each.name for each in document.operations(base_url, Globs("*"))])
                raise SettingError(f'no usable operation matches "{pattern}"{hint}', "operations")
        return [self.operation(*each) for each in described]

    def _server(self, document: Document) -> str:
        """A fetched document may not send the credentials to a host that the operator never named."""
        fetched = is_url(self._location)
        try:
            url = checked_url(urljoin(self._location if fetched else "", document.server()))
        except ValueError:
            raise SettingError("the document names no server; set `url` to the API's base URL") from None
        if fetched and (host := origin(httpx2.URL(url))) != origin(httpx2.URL(self._location)):
            raise SettingError(f"the document names another host, {host}; set `url` to the API's base URL")
        return url
