"""Signing in with a key or at the identity provider, and signing out."""

import re
import secrets
from typing import TYPE_CHECKING

from starlette.responses import Response

from gateway.console.connections import after_sign_in
from gateway.console.page import Page, go_to
from gateway.console.sessions import COOKIE, end_session, start_session
from gateway.core.errors import GatewayError, NotFound
from gateway.core.user import Caller

if TYPE_CHECKING:
    from gateway.auth.login import Login

_ATTEMPT = "gateway_sign_in"
_ATTEMPT_LASTS = 600
_UNSENT = {
    "not_signed_in": "Your sign-in had ended, so what you sent did not count. Sign in and send it again.",
    "other_user": "Someone else had signed in, so what you sent did not count. Sign in and send it again.",
}
_OUR_PAGE = re.compile(r"[a-z]{1,32}(\?[\w=&%.+~-]{0,1000})?", re.ASCII)


async def show(page: Page) -> Response:
    return await _form(page, page.query.get("next", ""))


async def with_key(page: Page) -> Response:
    form = await page.form()
    try:
        caller = page.services.snapshots.current.auth.holder(form.get("key", ""))
        return await _enter(page, caller, form.get("next", ""))
    except GatewayError as error:
        return await _form(page, form.get("next", ""), error)


async def to_provider(page: Page) -> Response:
    secret, wanted = secrets.token_urlsafe(32), _checked(page.query.get("next", ""))
    try:
        response = go_to(await _login(page, secret).begin())
    except GatewayError as error:
        return await _form(page, wanted, error)
    page.set_cookie(response, _ATTEMPT, f"{secret}:{wanted}", _ATTEMPT_LASTS)
    return response


async def from_provider(page: Page) -> Response:
    secret, _, wanted = page.request.cookies.get(_ATTEMPT, "").partition(":")
    try:
        # Without the cookie no state may match. That of an empty secret could be worked out by anyone.
        login = _login(page, secret or secrets.token_urlsafe(32))
        caller, access_token = await login.finish(page.query.get("state", ""), page.query.get("code", ""))
        response = await _enter(page, caller, await after_sign_in(page, caller, access_token, wanted))
    except GatewayError as error:
        return await _form(page, wanted, error)
    page.set_cookie(response, _ATTEMPT, "", 0)
    return response


async def sign_out(page: Page) -> Response:
    await end_session(page.services, page.request)
    response = go_to("sign-in")
    page.set_cookie(response, COOKIE, "", 0)
    return response


def _login(page: Page, secret: str) -> "Login":
    tokens = page.services.snapshots.current.auth.tokens
    if tokens is None or tokens.settings.client_id is None:
        raise NotFound("Single sign-on is not set up. It needs auth.jwt.client_id.", code="no_provider")
    from gateway.auth.login import Login  # Its libraries are loaded only where auth.jwt is set.

    return Login(tokens, tokens.settings.client_id, f"{page.base_url}/callback", secret)


async def _enter(page: Page, caller: Caller, wanted: str) -> Response:
    await end_session(page.services, page.request)
    response = go_to(_checked(wanted))
    page.set_cookie(
        response, COOKIE, await start_session(page.services, caller), page.settings.console.session
    )
    return response


async def _form(page: Page, wanted: str, error: GatewayError | None = None) -> Response:
    auth = page.settings.auth
    return await page.render(
        "sign_in.html",
        error.status if error else 200,
        problem=error.message if error else _UNSENT.get(page.query.get("unsent", "")),
        next=_checked(wanted),
        keys=any(key.acts_for is None for key in auth.keys),
        provider=bool(auth.jwt and auth.jwt.client_id),
    )


def _checked(wanted: str) -> str:
    """Signing in leads only to a page of the console."""
    return wanted if _OUR_PAGE.fullmatch(wanted) else "inbox"
