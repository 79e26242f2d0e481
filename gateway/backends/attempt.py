"""One try of a round at one deployment, and what it adds to the round's record."""

import asyncio
import logging
import time

from gateway.backends.assembler import Assembler
from gateway.backends.deployment import Deployment
from gateway.backends.embeddings import read_embeddings
from gateway.backends.failure import Failure
from gateway.backends.fit.request import Fitted, fit
from gateway.backends.fit.rules import STEERING, after_refusal
from gateway.backends.mend import has_call_as_text, mend
from gateway.backends.objects import without
from gateway.backends.usage import count, estimate_input, estimate_output
from gateway.core.chat import Delta, Reply, RoundRequest
from gateway.core.json import JsonObject
from gateway.core.records import RoundRecord
from gateway.core.sink import Sink

log = logging.getLogger(__name__)

_NO_PARSER = (
    "a model wrote a tool call as plain text, which does not run; turn on its server's tool parser "
    "(vLLM: --enable-auto-tool-choice --tool-call-parser NAME; llama.cpp: --jinja)"
)


class Attempt:
    __slots__ = ("_record", "deployment")

    def __init__(self, deployment: Deployment, record: RoundRecord) -> None:
        self.deployment = deployment
        self._record = record
        record.served_by = deployment.name
        record.provider = deployment.place.provider
        record.backend_model = deployment.place.model or ""

    async def complete(self, request: RoundRequest) -> Reply:
        fitted, assembler = self.deployment.fit(request), Assembler(self.deployment.name)
        while True:
            try:
                answer = await self.deployment.backend.complete(fitted, self._record.trace)
            except Failure as failure:
                fitted = self._fit_again(request, fitted, failure)
            except asyncio.CancelledError:
                self._estimate(request, assembler)
                raise
            else:
                assembler.add(answer, whole=True)
                return self._finish(request, fitted, assembler)

    async def stream(self, request: RoundRequest, sink: Sink[Delta]) -> Reply:
        fitted = self.deployment.fit(request)
        while True:
            assembler = Assembler(self.deployment.name, fitted.tools.streamable(request.streamed_tools))
            try:
                await self.deployment.backend.stream(fitted, self._record.trace, assembler, sink)
                reply = self._finish(request, fitted, assembler)
            except BaseException as error:
                self._record.first_chunk = assembler.first_shown
                if not isinstance(error, Failure) or assembler.choices():
                    self._estimate(request, assembler)  # Leaving early must not be a way around a limit.
                    raise
                fitted = self._fit_again(request, fitted, error)
            else:
                self._record.first_chunk = assembler.first_shown or time.time()
                return reply

    async def embed(self, body: JsonObject) -> JsonObject:
        answer = await self.deployment.backend.embed(without(body, *STEERING), self._record.trace)
        answer = read_embeddings(answer, body)
        self._account(answer["usage"] | {"completion_tokens": 0})
        return answer

    def _fit_again(self, request: RoundRequest, refused: Fitted, failure: Failure) -> Fitted:
        """Raises the failure, unless it says how the backend would take the round."""
        if failure.status >= 500 or not (rules := after_refusal(refused.rules, failure.detail)):
            raise failure
        return fit(request, rules, self.deployment.name)

    def _finish(self, request: RoundRequest, fitted: Fitted, assembler: Assembler) -> Reply:
        reply, tools = assembler.reply(), fitted.tools
        self.deployment.answered_under(fitted.rules, tools=bool(request.fields.get("tools")))
        self._record.finish_reasons = tuple([choice.finish_reason for choice in reply.choices])
        if reply.usage:
            self._account(reply.usage, reply.extra.get("service_tier"))
        else:
            self._estimate(request, assembler)
        for choice in reply.choices:
            message = choice.message
            message.wanted_back = bool(tools.definitions and message.extra.get(fitted.rules.reasoning_field))
            self._record.unparsed_call |= has_call_as_text(message, tools)
            for call in message.calls:
                mend(call, tools, passed_on=call.id in assembler.passed_on)
        if self._record.unparsed_call:
            log.warning(_NO_PARSER, extra={"deployment": self.deployment.label})
        return reply

    def _estimate(self, request: RoundRequest, assembler: Assembler) -> None:
        usage = assembler.usage or {"prompt_tokens": 0, "completion_tokens": 0}
        if not (assembler.usage and assembler.finished):
            usage = usage | {
                "prompt_tokens": usage["prompt_tokens"] or estimate_input(request),
                "completion_tokens": max(usage["completion_tokens"], estimate_output(assembler.choices())),
            }
        self._account(usage)

    def _account(self, usage: JsonObject, service_tier: object = None) -> None:
        record = self._record
        record.input_tokens = usage["prompt_tokens"]
        record.output_tokens = usage["completion_tokens"]
        details = usage.get("prompt_tokens_details")
        record.cached_tokens = min(count(details.get("cached_tokens")), record.input_tokens) if details else 0
        record.cost = self.deployment.price.cost(usage, service_tier, record.started)
