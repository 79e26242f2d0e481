"""One request for a page."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

from jinja2 import Environment
from starlette.requests import Request
from starlette.responses import HTMLResponse, RedirectResponse, Response
from starlette.types import Send

from gateway.api.endpoint import begin
from gateway.api.http import read_body
from gateway.console.sessions import signed_in, viewer_of
from gateway.core.errors import BadRequest, GatewayError, TooLarge
from gateway.core.units import MIB
from gateway.runtime.context import RequestContext
from gateway.turn.services import Services

_MOST_FIELDS = 20


class Page:
    def __init__(self, services: Services, templates: Environment, request: Request, send: Send) -> None:
        self.services = services
        self.request = request
        self.query = request.query_params
        self.settings = services.snapshots.current.settings
        self.name: str = request.scope["path"].rpartition("/")[2]
        self.record = begin(services, "/console", request.scope, request.receive, send).record
        self._templates = templates
        self._frame: dict[str, object] = {"settings": self.settings}

    @property
    def base_url(self) -> str:
        """The console's own address, as a browser knows it."""
        if self.settings.public_url:
            return f"{self.settings.public_url}/console"
        return str(self.request.url.replace(path=self.request.scope["root_path"], query=""))

    @property
    def wants_json(self) -> bool:
        """Whether one of our scripts asks."""
        return self.request.headers.get("accept") == "application/json"

    async def context(self) -> RequestContext:
        """Raises `Unauthorized` unless somebody is signed in."""
        services = self.services
        caller = await signed_in(services, self.request)
        context = RequestContext(caller, services.snapshots.current, self.record)
        self.record.user = caller.user
        self._frame |= {"user": caller.user, "viewer": viewer_of(caller.user), "audit": context.grant.audit}
        return context

    @contextmanager
    def running_calls(self, context: RequestContext, route: str, status: int) -> Iterator[None]:
        """Around work that lets held calls run. Only such a request for a page gets a span."""
        record = self.record
        record.route, record.status = route, status
        try:
            with context.waiting():
                yield
        except GatewayError as error:
            record.status, record.error_type = error.status, error.code
            raise
        finally:
            self.services.executor.release(context)
            record.ended = time.time()
            self.services.telemetry.request(record)

    async def form(self) -> dict[str, str]:
        limits = self.settings.limits.model_copy(update={"request_size": MIB})
        try:
            body = await read_body(self.request.receive, b"", limits)
            return dict(parse_qsl(body.decode(), max_num_fields=_MOST_FIELDS))
        except (TooLarge, ValueError):
            raise BadRequest(
                "The form is larger than 1 MiB, or cannot be read.", code="invalid_form"
            ) from None

    async def html(self, template: str, **values: object) -> str:
        def rendered() -> str:
            return self._templates.get_template(template).render(self._frame | values)

        return await asyncio.to_thread(rendered)

    async def render(self, template: str, status: int = 200, **values: object) -> Response:
        return HTMLResponse(await self.html(template, **values), status)

    def set_cookie(self, response: Response, name: str, value: str, seconds: float) -> None:
        """With no path, a browser sends it to the console's own folder only, wherever that is mounted."""
        secure = urlsplit(self.base_url).scheme == "https"
        response.set_cookie(
            name, value, int(seconds), path=None, secure=secure, httponly=True, samesite="lax"
        )


def go_to(address: str) -> Response:
    return RedirectResponse(address, 303)
