"""Takes a round to a backend that can answer it: deployments, then retries, then fallbacks."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TypeVar

from gateway.backends.attempt import Attempt
from gateway.backends.connections import Connections
from gateway.backends.deployment import Deployment, Model
from gateway.backends.failure import BAD_CALL, Failure
from gateway.backends.usage import estimate_input
from gateway.config.settings import Settings
from gateway.core.chat import Delta, Reply, RoundRequest
from gateway.core.errors import GatewayError, SettingError, drop_tracebacks
from gateway.core.json import JsonObject
from gateway.core.nearest import suggestion
from gateway.core.records import RoundRecord
from gateway.core.sink import Sink
from gateway.core.trace import Trace

T = TypeVar("T")
log = logging.getLogger(__name__)

_FIRST_BACKOFF = 0.25
_LONGEST_WAIT = 10.0


class Router:
    def __init__(self, settings: Settings, connections: Connections) -> None:
        silence = settings.limits.backend_silence
        models = {name: Model(name, model, silence, connections) for name, model in settings.models.items()}
        self._chains = {name: _chain(name, each.fallbacks, models) for name, each in settings.models.items()}
        self._models = list(models.values())
        self._pricing: asyncio.Future[None] | None = None

    async def prepare(self) -> None:
        """Loads what the configured models need, off the event loop. Only a round waits for the prices."""
        for model in self._models:
            await model.prepare()
        if prices := [d.price for model in self._models for d in model.deployments if d.price.may_be_known]:

            def look_up() -> None:
                for price in prices:
                    price.look_up()

            self._pricing = asyncio.get_running_loop().run_in_executor(None, look_up)

    def complete(self, request: RoundRequest, record: RoundRecord) -> Awaitable[Reply]:
        return self._first_answer(record, lambda attempt: attempt.complete(request))

    def stream(self, request: RoundRequest, record: RoundRecord, sink: Sink[Delta]) -> Awaitable[Reply]:
        """Once the sink has had anything, no other try follows."""
        return self._first_answer(record, lambda attempt: attempt.stream(request, sink))

    def embed(self, body: JsonObject, record: RoundRecord) -> Awaitable[JsonObject]:
        return self._first_answer(record, lambda attempt: attempt.embed(body))

    async def count_tokens(self, request: RoundRequest, model: str, trace: Trace) -> int:
        """Of the request's input: as the model's backend counts them, or else as we estimate."""
        deployment, counted = self._chains[model][0].in_order()[0], None
        with suppress(Failure):
            counted = await deployment.backend.count_tokens(deployment.fit(request), trace)
        return counted or estimate_input(request)

    async def _first_answer(self, record: RoundRecord, run: Callable[[Attempt], Awaitable[T]]) -> T:
        if self._pricing and not self._pricing.done():
            await asyncio.wait([self._pricing])
        chain = self._chains[record.model]
        for model in sorted(chain, key=Model.cooling) if len(chain) > 1 else chain:
            candidates = model.in_order()
            for retry in range(model.retries + 1):
                waits: dict[Deployment, float] = {}
                for deployment in candidates:
                    try:
                        answer = await run(Attempt(deployment, record))
                    except Failure as failure:
                        error = _take_note(deployment, failure)
                        if failure.request_at_fault or record.first_chunk is not None:
                            raise error from None
                        if failure.passing and (wait := _wait(failure, retry)) <= _LONGEST_WAIT:
                            waits[deployment] = wait
                    else:
                        deployment.cool_until = 0.0
                        return answer
                if not waits or retry == model.retries:
                    break
                await asyncio.sleep(max(waits.values()))
                candidates = list(waits)
        raise error


def _chain(name: str, fallbacks: tuple[str, ...], models: dict[str, Model]) -> list[Model]:
    others = models.keys() - {name}
    for number, fallback in enumerate(fallbacks):
        if fallback not in others:
            message = f'the model "{name}" falls back on "{fallback}", which is not another model here'
            raise SettingError(message + suggestion(fallback, others), "models", name, "fallbacks", number)
    return [models[each] for each in dict.fromkeys((name, *fallbacks))]


def _wait(failure: Failure, retry: int) -> float:
    backoff = min(_FIRST_BACKOFF * 2.0**retry, _LONGEST_WAIT) * random.uniform(0.5, 1)
    return max(backoff, failure.retry_after or 0.0)


def _take_note(deployment: Deployment, failure: Failure) -> GatewayError:
    """Holds a failure against its deployment, and returns what the client may be told."""
    drop_tracebacks(failure)
    error = failure.public(deployment.name, deployment.backend.secrets)
    if not failure.request_at_fault:
        if failure.code != BAD_CALL:
            deployment.failed(failure)
        log.warning("backend failed", extra={"deployment": deployment.label, "error": error.message})
    return error
