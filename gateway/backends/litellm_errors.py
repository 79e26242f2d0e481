"""Finds what really happened behind an exception of litellm's, whose own text may hold a traceback."""

import re
from contextlib import suppress

from gateway.backends.failure import Failure, cut_off, silent, unreachable, unreadable
from gateway.backends.reports import refused, reported

_PREFIXES = re.compile(r"^(litellm\.\w+: |\w+(Exception|Error) - )+")


def failure_behind(error: BaseException, silence: float, *, midstream: bool) -> Failure:
    import httpx  # litellm has loaded it by now.

    causes = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    status = getattr(error, "status_code", 500)
    if status == 401:
        # litellm knows which provider says this with another status.
        return reported(None, status)
    for cause in causes:
        match cause:
            case httpx.HTTPStatusError(response=response):
                with suppress(httpx.ResponseNotRead):
                    return refused(response.status_code, response.text, response.headers)
            case httpx.TimeoutException() if not isinstance(cause, httpx.ConnectTimeout):
                return silent(silence)
            case httpx.TransportError() | StopAsyncIteration():
                return cut_off() if midstream else unreachable()
    return _without_an_exchange(causes, status, midstream)


def _without_an_exchange(causes: list[BaseException], status: int, midstream: bool) -> Failure:
    judged = [cause for cause in causes if hasattr(cause, "status_code")] or causes
    if getattr(judged[-1], "status_code", None) == 200:
        return unreadable("it is not in the provider's format")
    # Later lines quote the whole conversation, or the stack.
    words = _PREFIXES.sub("", str(judged[-1]).partition("\n")[0])
    tripped = isinstance(causes[-1], TypeError | LookupError | AttributeError) and len(judged) == 1
    return reported(words, 400 if tripped and not midstream else status)
