"""The `console` section of `gateway.yaml`, and the address at which people reach the gateway."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from gateway.config.values import Duration, Section
from gateway.core.units import HOUR


def _base_url(url: str) -> str:
    if not re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w.~%/-]*)?", url, re.ASCII):
        raise ValueError("should be the gateway's address without a query, such as https://ai.example.com")
    return url.rstrip("/")


PublicUrl = Annotated[str, AfterValidator(_base_url)]


class ConsoleSettings(Section):
    enabled: bool = Field(True, description="Whether /console is served.")
    session: Duration = Field(8 * HOUR, description="How long a sign-in lasts.")
