"""The top level of `gateway.yaml`, and its short sections."""

import re
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PositiveInt, SecretStr, ValidationInfo, field_validator

from gateway.config.auth import AuthSettings
from gateway.config.models import ModelSettings
from gateway.config.sources import SourceSettings
from gateway.config.store import RetentionSettings, StoreSettings
from gateway.config.values import Duration, FilePath, Names, Section, Size
from gateway.config.webhook import WebhookSettings
from gateway.core.nearest import suggestion
from gateway.core.units import HOUR, KIB, MIB


class LoopSettings(Section):
    max_rounds: PositiveInt = Field(30, description="Rounds with tools, before one last round without.")
    tools_shown: int = Field(128, ge=2, description="Past this many tools, the model searches for ours.")
    max_consecutive_errors: PositiveInt = Field(2, description="Rounds in a row with a failed call.")
    parallel: bool = Field(False, description="Whether the reads of one round may overlap.")
    detailed_errors: bool = Field(False, description="Whether the model reads a tool's own exception.")
    tool_timeout: Duration = Field(30.0, description="How long one call may run.")


class ToolSearchSettings(Section):
    embeddings: str | None = Field(None, description="One of `models`, to search by meaning too.")


class LimitSettings(Section):
    request_size: Size = Field(32 * MIB, description="The body of a request.")
    request_depth: PositiveInt = Field(128, description="How deep a request's JSON may nest.")
    request_values: PositiveInt = Field(1_000_000, description="Commas and opening brackets in a request.")
    request_objects: PositiveInt = Field(50_000, description="JSON objects in a request, such as parts.")
    request_messages: PositiveInt = Field(10_000, description="Messages or items in one conversation.")
    arguments_size: Size = Field(256 * KIB, description="The arguments of one call.")
    arguments_depth: PositiveInt = Field(32, description="How deep one call's arguments may nest.")
    calls_per_round: PositiveInt = Field(32, description="Calls in one reply of a model.")
    result_size: Size = Field(4 * MIB, description="How much of a tool's result is read.")
    result_shown: Size = Field(128 * KIB, description="How much of a result the model is shown.")
    result_kept: Size = Field(8 * KIB, description="How much of a result the ledger keeps.")
    pending_approvals: PositiveInt = Field(50, description="Calls that one user may have waiting.")
    backend_silence: Duration = Field(300.0, description="How long a backend may send nothing.")
    client_stall: Duration = Field(30.0, description="How long a client may stop reading or sending.")
    shutdown_grace: Duration = Field(30.0, description="How long writes and streams get after SIGTERM.")


class TelemetrySettings(Section):
    results: bool = Field(False, description="Whether a tool's masked result goes onto its span.")
    prompts: bool = Field(False, description="Whether a round's masked messages go onto its span.")
    ledger: bool = Field(False, description="Whether each event of the ledger goes out as an OTLP log.")
    trace_url: str | None = Field(None, description="The console's link to a trace, with {trace_id} in it.")

    @field_validator("trace_url")
    @classmethod
    def _leads_to_one_trace(cls, url: str | None) -> str | None:
        if url is not None and (urlsplit(url).scheme not in ("http", "https") or "{trace_id}" not in url):
            raise ValueError("should be a URL such as http://localhost:16686/trace/{trace_id}")
        return url

    def link(self, trace_id: str) -> str | None:
        return self.trace_url and self.trace_url.replace("{trace_id}", trace_id)


class ConsoleSettings(Section):
    enabled: bool = Field(True, description="Whether /console is served.")
    session: Duration = Field(8 * HOUR, description="How long a sign-in lasts.")


def _base_url(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url, re.ASCII):
        raise ValueError("should be the gateway's address without a query, such as https://ai.example.com")
    return url.rstrip("/")


PublicUrl = Annotated[str, AfterValidator(_base_url)]


class Settings(Section):
    policy: FilePath = Field(Path("policy.yaml"), validate_default=True, description="The policy file.")
    store: StoreSettings = Field("sqlite:///gateway.db", validate_default=True)
    secret_key: SecretStr | None = Field(
        None, min_length=32, description="Encrypts users' tokens and signs the ledger."
    )
    models: dict[str, ModelSettings] = Field(min_length=1, description="By the name that clients ask for.")
    auth: AuthSettings
    tools: dict[str, SourceSettings] = Field(default_factory=dict, description="Sources of tools, by name.")
    tool_search: ToolSearchSettings = Field(default_factory=ToolSearchSettings)
    loop: LoopSettings = Field(default_factory=LoopSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    retention: RetentionSettings = Field(default_factory=RetentionSettings)
    telemetry: TelemetrySettings = Field(default_factory=TelemetrySettings)
    cors_origins: Names = Field((), description="Origins whose pages may call the API.")
    public_url: PublicUrl | None = Field(None, description="Where people reach the gateway, for links to it.")
    console: ConsoleSettings = Field(default_factory=ConsoleSettings)
    webhook: WebhookSettings | None = Field(None, description="Announces held calls and their ends.")

    @field_validator("tool_search")
    @classmethod
    def _names_a_model(cls, search: ToolSearchSettings, info: ValidationInfo) -> ToolSearchSettings:
        name, models = search.embeddings, info.data.get("models")
        if name is not None and models and name not in models:
            raise ValueError(
                f'"embeddings" names "{name}", which is not in "models"{suggestion(name, models)}'
            )
        return search
