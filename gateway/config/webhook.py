"""The `webhook` section of `gateway.yaml`: who is told of held calls."""

import base64
from typing import Literal, Self

from pydantic import Field, HttpUrl, SecretStr, field_validator, model_validator

from gateway.config.values import Section

_SHORTEST_SECRET = 24


class WebhookSettings(Section):
    url: SecretStr = Field(
        description="Where events are posted. It is never logged, since Slack's is a secret."
    )
    secret: SecretStr | None = Field(
        None, description="Signs them: base64, with or without `whsec_` before it."
    )
    format: Literal["json", "slack"] = Field("json", description="`slack` suits an incoming webhook.")

    @field_validator("url")
    @classmethod
    def _http(cls, url: SecretStr) -> SecretStr:
        try:
            HttpUrl(url.get_secret_value())
        except ValueError:
            raise ValueError("should be an http:// or https:// URL") from None
        return url

    @field_validator("secret")
    @classmethod
    def _long_enough(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is not None and len(_decoded(secret)) < _SHORTEST_SECRET:
            raise ValueError(
                f"should be at least {_SHORTEST_SECRET} bytes in base64; `openssl rand -base64 32` makes one"
            )
        return secret

    @model_validator(mode="after")
    def _signed(self) -> Self:
        if self.secret is None and self.format == "json":
            raise ValueError("needs a secret to sign with; `openssl rand -base64 32` makes one")
        return self


def _decoded(secret: SecretStr) -> bytes:
    try:
        return base64.b64decode(secret.get_secret_value().removeprefix("whsec_"), validate=True)
    except ValueError:
        return b""
