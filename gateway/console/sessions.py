"""Sign-ins. They live in the store, so every replica knows them, under the hash of their cookie."""

import secrets

import msgspec
from starlette.requests import HTTPConnection

from gateway.core.errors import Unauthorized
from gateway.core.json import digest, encode
from gateway.core.user import Caller, User
from gateway.store.base import Change, Document
from gateway.turn.services import Services

COOKIE = "gateway_session"


async def start_session(services: Services, caller: Caller) -> str:
    """Returns the cookie's value."""
    services.seen_roles.note(caller)
    token = secrets.token_urlsafe(32)
    keep = services.snapshots.current.settings.console.session
    await services.store.commit(caller.user.id, [Change(_key(token), encode(caller), keep, public=True)])
    return token


async def signed_in(services: Services, request: HTTPConnection) -> Caller:
    """The caller as the gateway knows them now, so a removed key ends its sessions at once.

    All tabs share the cookie. With `as`, a page says whom it shows, and is refused if that is someone else.
    """
    session = await _find(services, request)
    caller = session and await services.seen_roles.refresh(msgspec.json.decode(session.value, type=Caller))
    if not caller:
        raise Unauthorized("Your sign-in has ended.", code="not_signed_in")
    if request.query_params.get("as") not in (None, viewer_of(caller.user)):
        raise Unauthorized(f"This browser is now signed in as {caller.user.id}.", code="other_user")
    return caller


def viewer_of(user: User) -> str:
    """Stands for the user's id in a URL, since proxies log URLs."""
    return digest(user.id)[:16]


async def end_session(services: Services, request: HTTPConnection) -> None:
    if session := await _find(services, request):
        await services.store.commit(session.owner, [Change(session.key, None, public=True)])


async def _find(services: Services, request: HTTPConnection) -> Document | None:
    token = request.cookies.get(COOKIE)
    return await services.store.find(_key(token)) if token else None


def _key(token: str) -> str:
    return f"session:{digest(token)}"
