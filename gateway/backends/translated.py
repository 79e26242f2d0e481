"""A provider with a protocol of its own, reached through litellm."""

import asyncio
import importlib
import logging
import os
import warnings
from typing import Any

from gateway.backends.assembler import Assembler, read_object
from gateway.backends.connections import Connections
from gateway.backends.failure import Failure, cut_off, too_large
from gateway.backends.fit.request import Fitted
from gateway.backends.fit.rules import Rules, litellm_rules
from gateway.backends.litellm_errors import failure_behind
from gateway.backends.providers import PROVIDERS, secrets_of
from gateway.config.models import ModelSettings
from gateway.core.chat import Delta
from gateway.core.errors import SettingError
from gateway.core.json import JsonObject, decode, encode
from gateway.core.nearest import suggestion
from gateway.core.sink import Sink
from gateway.core.trace import Trace

# litellm takes its own settings in the same keyword arguments, so only these of a client's fields pass.
_CHAT_FIELDS = frozenset(
    """audio frequency_penalty function_call functions logit_bias logprobs max_completion_tokens max_tokens
    messages modalities n parallel_tool_calls prediction presence_penalty prompt_cache_key reasoning_effort
    response_format safety_identifier seed service_tier stop temperature thinking tool_choice tools top_k
    top_logprobs top_p user verbosity web_search_options""".split()  # noqa: SIM905
)
_CLAUDE_FIELDS = _CHAT_FIELDS | {"context_management", "output_config"}
_EMBEDDING_FIELDS = frozenset({"input", "dimensions", "input_type", "task_type", "user"})
_ENVIRONMENT = {
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_MODE": "PRODUCTION",
    "AIOHTTP_CONNECTOR_LIMIT": "0",
    "AIOHTTP_CONNECTOR_LIMIT_PER_HOST": "0",
    # Or it would fetch, from inside our network, any URL that a message names.
    "MAX_IMAGE_URL_DOWNLOAD_SIZE_MB": "0",
}


def _import_litellm() -> Any:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    # pydantic says this of litellm's own types, as each is first used.
    warnings.filterwarnings("ignore", message=".* using the `ReadOnly` qualifier")
    litellm: Any = importlib.import_module("litellm")
    litellm.suppress_debug_info = True
    litellm.disable_hf_tokenizer_download = True
    litellm.disable_token_counter = True
    logging.getLogger("LiteLLM").disabled = True
    return litellm


def _import_for_vertex(model: str) -> None:
    """litellm imports these only in a request, after the gateway has said that it is ready."""
    packages = {"google.auth.transport.requests": "google-auth"}
    if model.startswith(("gemma/", "openai/")):
        packages["vertexai"] = "google-cloud-aiplatform"
    for module, package in packages.items():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise SettingError(f"is on Vertex AI, so install {package} ({error})") from None


class TranslatedBackend:
    def __init__(self, place: ModelSettings, silence: float, connections: Connections) -> None:
        if place.provider == "ollama_chat":
            raise SettingError(
                'names "ollama_chat", whose calls would stall every other request; use "ollama"'
            )
        if place.api:
            raise SettingError(f'sets api, which the provider "{place.provider}" does not take')
        self._place = place
        self._silence = silence
        self._connections = connections
        self._litellm: Any = None
        self._headers = {name.lower(): value.get_secret_value() for name, value in place.headers.items()}
        vertex = place.provider.startswith("vertex_ai")
        watsonx = place.provider.startswith("watsonx")
        given = {
            "api_base": place.url,
            "api_key": place.api_key and place.api_key.get_secret_value(),
            "api_version": place.api_version,
            "vertex_location" if vertex else "region_name" if watsonx else "aws_region_name": place.region,
            "vertex_project" if vertex else "project_id": place.project,
        }
        self._arguments = {
            "model": f"{place.provider}/{place.model}",
            "max_retries": 0,
            "drop_params": True,
            "no-log": True,
            **{name: value for name, value in given.items() if value},
            **place.options,
        }
        # Without an api_key, litellm finds one in the environment.
        stem = place.provider.partition("_")[0].upper()
        found = [value for name, value in os.environ.items() if name.startswith(stem) and "KEY" in name]
        self.secrets = secrets_of(place, *found, *(v for v in place.options.values() if isinstance(v, str)))

    def rules(self, *, tools: bool) -> Rules:
        return litellm_rules(self._place.provider, self._place.model or "")

    async def prepare(self) -> None:
        provider = self._place.provider
        try:
            self._litellm = await asyncio.to_thread(_import_litellm)
        except ImportError as error:
            raise SettingError(f'names the provider "{provider}", so install litellm ({error})') from None
        known = {each.value for each in self._litellm.LlmProviders} | PROVIDERS.keys()
        if provider not in known:
            raise SettingError(f'names the unknown provider "{provider}"{suggestion(provider, known)}')
        if provider.startswith("vertex_ai"):
            await asyncio.to_thread(_import_for_vertex, self._place.model or "")
        import httpx  # litellm has loaded it by now.

        self._arguments.setdefault(
            "timeout", httpx.Timeout(self._silence, connect=self._place.connect_timeout)
        )
        self._connections.on_close.add(_close_litellm)

    async def complete(self, request: Fitted, trace: Trace) -> JsonObject:
        return _plain(await self._chat(request, trace))

    async def count_tokens(self, request: Fitted, trace: Trace) -> int | None:
        return None

    async def embed(self, body: JsonObject, trace: Trace) -> JsonObject:
        fields = _copy(body, _EMBEDDING_FIELDS)
        return _plain(await self._call(self._litellm.aembedding, fields, self._headers | trace.headers()))

    async def stream(self, request: Fitted, trace: Trace, assembler: Assembler, sink: Sink[Delta]) -> None:
        chunks = await self._chat(request, trace, stream=True, stream_options={"include_usage": True})
        room = self._place.reply_size
        try:
            async for chunk in chunks:
                text = chunk.model_dump_json(exclude_none=True, warnings=False)
                if (room := room - len(text)) < 0:
                    raise too_large(self._place.reply_size)
                # litellm makes up a finish reason for a stream that merely ends.
                ended = chunks.received_finish_reason or chunks.intermittent_finish_reason
                if not ended and any(choice.finish_reason for choice in chunk.choices):
                    raise cut_off()
                visible = assembler.add(read_object(text))
                if (delta := assembler.delta([visible] if visible else [])) and (backlog := sink(delta)):
                    await backlog.wait()
        except Failure:
            raise
        except Exception as error:  # noqa: BLE001 - litellm raises whatever its providers' code does.
            raise failure_behind(error, self._silence, midstream=True) from None
        finally:
            await chunks.aclose()

    async def _chat(self, request: Fitted, trace: Trace, **more: Any) -> Any:
        body = _copy(request.body, _CLAUDE_FIELDS if request.rules.claude else _CHAT_FIELDS)
        has_calls = any("tool_calls" in message for message in body["messages"])
        if request.rules.claude and has_calls and "tools" not in body:
            body["tool_choice"] = "none"  # litellm adds a made-up tool here, which the model could call.
        headers = request.headers(self._headers) | trace.headers()
        return await self._call(self._litellm.acompletion, body, headers, **more)

    async def _call(self, function: Any, fields: JsonObject, headers: dict[str, str], **more: Any) -> Any:
        try:
            return await function(**fields | self._arguments | more | {"extra_headers": headers})
        except Exception as error:  # noqa: BLE001 - litellm raises whatever its providers' code does.
            raise failure_behind(error, self._silence, midstream=False) from None


def _copy(body: JsonObject, known: frozenset[str]) -> JsonObject:
    """Of the known fields. litellm changes what it is given, and cannot read JSON encoded ahead of time."""
    return decode(encode({name: value for name, value in body.items() if name in known}), type=JsonObject)


def _plain(response: Any) -> JsonObject:
    return read_object(response.model_dump_json(exclude_none=True, warnings=False))


async def _close_litellm() -> None:
    from litellm.litellm_core_utils.logging_worker import GLOBAL_LOGGING_WORKER
    from litellm.llms.custom_httpx.async_client_cleanup import close_litellm_async_clients

    await GLOBAL_LOGGING_WORKER.stop(discard_pending=True)
    await close_litellm_async_clients()  # type: ignore[no-untyped-call]
