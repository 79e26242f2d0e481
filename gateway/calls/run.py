"""Runs one permitted call, and says how it ended."""

import asyncio
import logging
import traceback
from collections.abc import Iterable, Sequence
from copy import deepcopy
from functools import partial
from typing import Any

from msgspec.structs import replace
from pydantic_core import to_jsonable_python

from gateway.calls import middleware as public
from gateway.calls.record import kept, secrets_of
from gateway.calls.round import INTERRUPTED, TOO_SLOW, UNSEEN, CallResult, RoundCall
from gateway.core.errors import NoAnswer, ToolError
from gateway.core.json import as_text, decode, encode
from gateway.core.records import Outcome
from gateway.core.tasks import being_cancelled
from gateway.core.text import cut, encodable
from gateway.core.units import KIB
from gateway.core.user import User
from gateway.policy.hide import Hider
from gateway.runtime.context import RequestContext
from gateway.telemetry.telemetry import Telemetry
from gateway.tools.base import Context, Tool, ToolResult

log = logging.getLogger(__name__)

_NO_ANSWER = (NoAnswer, TimeoutError, ConnectionResetError, BrokenPipeError, asyncio.CancelledError)
_LONG = 64 * KIB
"""A longer result is searched for secrets off the event loop."""


class Runner:
    def __init__(self, middleware: Sequence[public.Middleware], telemetry: Telemetry) -> None:
        self._telemetry = telemetry
        self._middleware = middleware

    async def run(
        self, tool: Tool, call: RoundCall, user: User, context: RequestContext
    ) -> tuple[CallResult, Any]:
        """The result and, if it is `ok`, what the tool itself returned, whatever middleware made of it."""
        result, original = await self._run(tool, call, user, context)
        if not call.read_only:
            context.writes[call.id] = call.tool, result.outcome
        return result, original

    async def _run(
        self, tool: Tool, call: RoundCall, user: User, context: RequestContext
    ) -> tuple[CallResult, Any]:
        policy = context.snapshot.policy
        hider = policy.hider(user.roles, call.tool) if policy.hide else None
        timeout = asyncio.timeout(call.timeout or context.settings.loop.tool_timeout)
        try:
            async with timeout:
                if call.read_only:
                    context.reads.add(timeout)
                else:
                    context.writes[call.id] = call.tool, Outcome.UNKNOWN
                with self._telemetry.tool_span(call.trace, partial(_secrets, call, context)):
                    if self._middleware:
                        shown, original = await self._through_middleware(tool, call, user, context)
                    else:
                        shown = await _invoke(tool, call, user, context)
                        original = shown.value
            if hider:
                shown = await asyncio.to_thread(_without_hidden, shown, original, hider)
            value = encodable(shown.value) if isinstance(shown.value, str) else shown.value
            text = as_text(value)
        except ToolError as error:
            message = cut(_error_text(str(error), hider), context.settings.limits.result_shown)
            result = CallResult.error(Outcome.TOOL_ERROR, message, "tool_error")
            return replace(result, kept=_kept(result.text, call, context)), None
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if isinstance(error, asyncio.CancelledError) and being_cancelled():
                raise
            if not timeout.expired():
                return _failure(error, call, context, hider), None
            if not call.read_only:
                return UNSEEN, None
            return INTERRUPTED if context.left else TOO_SLOW, None
        finally:
            context.reads.discard(timeout)
        return await _success(value, text, shown, call, context), original

    async def _through_middleware(
        self, tool: Tool, call: RoundCall, user: User, context: RequestContext
    ) -> tuple[ToolResult, Any]:
        """What the model gets, and the value that the tool returned."""
        running: asyncio.Task[ToolResult] | None = None
        results: list[ToolResult] = []

        async def innermost(_: object = None) -> Any:
            nonlocal running
            # A middleware that retries a write gets its first end again.
            if running is None or call.read_only:
                running = asyncio.create_task(_invoke(tool, call, user, context))
            results.append(await running)
            return deepcopy(results[-1].value)

        inner: public.Next = innermost
        for middleware in reversed(self._middleware):
            inner = partial(_wrapped, middleware, inner)
        view = public.Call(call.id, call.tool, call.source, call.read_only, *deepcopy((call.arguments, user)))
        value = to_jsonable_python(await inner(view))
        own = results[-1] if results else ToolResult(value)
        # Beside a value that was changed, the tool's text and images could repeat what was taken out.
        return own if value == own.value else ToolResult(value), own.value


async def _invoke(tool: Tool, call: RoundCall, user: User, context: RequestContext) -> ToolResult:
    arguments = decode(encode(call.arguments))  # The tool may change its own copy.
    returned = await tool.run(arguments, Context(user, call.call_id, call.id), context.scope)
    return returned if isinstance(returned, ToolResult) else ToolResult(returned)


async def _wrapped(middleware: public.Middleware, inner: public.Next, call: public.Call) -> Any:
    return await middleware(call, inner)


def _without_hidden(shown: ToolResult, original: Any, hider: Hider) -> ToolResult:
    """Images are left out, since they cannot be searched for what is hidden."""
    found = hider.found_in(original) | hider.found_in(shown.value) | hider.found_in(shown.text)
    return ToolResult(hider.hide(shown.value, found), hider.hide(shown.text, found))


def _error_text(text: str, hider: Hider | None) -> str:
    text = encodable(text)
    return str(hider.hide(text, hider.found_in(text))) if hider else text


def _secrets(call: RoundCall, context: RequestContext) -> set[str]:
    return secrets_of(call, context.snapshot.policy.mask).union(context.secrets)


def _kept(value: object, call: RoundCall, context: RequestContext, own: Iterable[str] = ()) -> str:
    mask, limit = context.snapshot.policy.mask, context.settings.limits.result_kept
    return kept(value, mask, _secrets(call, context).union(own), limit)


async def _success(
    value: object, text: str, whole: ToolResult, call: RoundCall, context: RequestContext
) -> CallResult:
    mask, limit = context.snapshot.policy.mask, context.settings.limits.result_shown
    shown, beside = cut(text, limit), cut(encodable(whole.text), limit)

    def search() -> set[str]:
        return (mask.quoted(shown) if isinstance(value, str) else mask.secrets(value)) | mask.quoted(beside)

    own = await asyncio.to_thread(search) if len(text) + len(beside) > _LONG else search()
    recorded = _kept(value, call, context, own)
    if own:
        context.add_secrets(own)
    images = tuple(image.url for image in whole.images)
    return CallResult(Outcome.OK, f"{shown}\n\n{beside}" if beside else shown, recorded, images=images)


def _failure(
    error: BaseException, call: RoundCall, context: RequestContext, hider: Hider | None
) -> CallResult:
    snapshot, secrets = context.snapshot, _secrets(call, context)
    mask, limit = snapshot.policy.mask, snapshot.settings.limits.result_shown
    logged = kept(_error_text("".join(traceback.format_exception(error)), hider), mask, secrets, limit)
    log.error("The tool %s failed.\n%s", call.tool, logged, extra={"trace_id": call.trace.trace_id})
    if isinstance(error, _NO_ANSWER) and not call.read_only:
        return UNSEEN
    kind = type(error).__name__
    if not snapshot.settings.loop.detailed_errors:
        return CallResult.error(Outcome.FAILED, "the tool failed.", kind)
    detail = kept(_error_text(str(error), hider), mask, secrets, limit)
    return CallResult.error(Outcome.FAILED, f"the tool failed. {kind}: {detail}", kind)
