"""The `tools` section of `gateway.yaml`: where tools come from."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, ValidationInfo, model_validator

from gateway.config.values import Duration, Name, Names, Section
from gateway.core.tool import TOOL_NAME

HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")

Kind = Literal["python", "http", "openapi", "mcp"]
_KINDS: tuple[Kind, ...] = ("python", "http", "openapi", "mcp")
_OF_THE_CODE_FLOW = frozenset(
    {
        "response_type",
        "client_id",
        "redirect_uri",
        "scope",
        "state",
        "code_challenge",
        "code_challenge_method",
    }
)
_ONLY_FOR = {
    "url": ("openapi",),
    "operations": ("openapi",),
    "multi_segment": ("http", "openapi"),
    "headers": ("http", "openapi", "an MCP URL"),
    "oauth": ("http", "openapi", "an MCP URL"),
    "env": ("an MCP command",),
    "trust_annotations": ("an MCP URL", "an MCP command"),
}


def is_url(text: str) -> bool:
    return text.startswith(("http://", "https://"))


def checked_url(url: str) -> str:
    """Raises `ValueError` unless the URL names one fixed host."""
    try:
        parts = urlsplit(url)
        sound = is_url(url) and parts.hostname and parts.port != 0 and not re.search(r"[\x00-\x20#]", url)
    except ValueError:
        sound = False
    if not sound:
        raise ValueError("should be an http:// or https:// URL, with no space or fragment")
    if "{" in parts.netloc:
        raise ValueError("should have no placeholder in its host: arguments never choose the host")
    if "@" in parts.netloc:
        raise ValueError("should hold no user name or password; set an Authorization header instead")
    return url


def _tool_name(name: str) -> str:
    if not TOOL_NAME.fullmatch(name):
        raise ValueError("should be at most 64 letters, digits, _ or -, and start with a letter or _")
    return name


def _header_name(name: str) -> str:
    if not HEADER_NAME.fullmatch(name):
        raise ValueError("should be the name of a header, such as X-User")
    return name


def _upper(value: object) -> object:
    return value.upper() if isinstance(value, str) else value


Url = Annotated[str, AfterValidator(checked_url)]
HeaderName = Annotated[str, AfterValidator(_header_name)]
ToolName = Annotated[str, AfterValidator(_tool_name)]
Method = Annotated[Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE"], BeforeValidator(_upper)]


class HttpToolSettings(Section):
    description: str = Field("", description="What the model reads about the tool.")
    method: Method = Field("GET", description="GET and HEAD are read-only.")
    url: Url = Field(description="With {name} where an argument goes.")
    parameters: dict[str, Any] = Field(default_factory=dict, description="A JSON Schema of the arguments.")


class OAuthSettings(Section):
    per_user: bool = Field(False, description="Whether each user connects an account of their own.")
    exchange: bool = Field(False, description="Whether each user's own token is exchanged (RFC 8693).")
    authorize_url: Url | None = Field(None, description="Where users agree, with per_user.")
    token_url: Url | None = Field(None, description="The token endpoint.")
    revoke_url: Url | None = Field(None, description="Where a user's token is revoked when they disconnect.")
    client_id: Name | None = None
    client_secret: Name | None = Field(None, repr=False)
    scopes: Names = ()
    params: dict[str, str] = Field(default_factory=dict, description="More fields, such as audience.")
    send_secret: Literal["basic", "body"] = Field("basic", description="Where the endpoint wants it.")
    list_as: Name | None = Field(None, description="The user whose account lists an MCP server's tools.")

    @property
    def is_personal(self) -> bool:
        """Whether each user has a token of their own."""
        return self.per_user or self.exchange

    @model_validator(mode="after")
    def _is_one_grant(self) -> Self:
        if self.per_user and self.exchange:
            raise ValueError("should have either per_user or exchange")
        if not self.per_user:
            needed = ["token_url", "client_id", "client_secret"]
            unusable = ["authorize_url"] if self.exchange else ["authorize_url", "revoke_url", "list_as"]
        elif taken := _OF_THE_CODE_FLOW.intersection(self.params):
            raise ValueError(f"cannot have {min(taken)} under params, since the gateway sets it")
        elif self.authorize_url or self.token_url:
            needed, unusable = ["authorize_url", "token_url", "client_id"], []
        else:  # An MCP server names its endpoints, and the gateway can register itself there.
            needed, unusable = ["client_id"] if self.client_secret else [], []
        if missing := [key for key in needed if getattr(self, key) is None]:
            raise ValueError(f"should have {' and '.join(missing)}")
        if extra := [key for key in unusable if getattr(self, key) is not None]:
            raise ValueError(f"cannot have {extra[0]} without `per_user: true`")
        return self


class SourceSettings(Section):
    python: Name | None = Field(None, description="A .py file or a module, with @tool functions.")
    http: dict[ToolName, HttpToolSettings] | None = Field(None, description="Requests, by tool name.")
    openapi: Name | None = Field(None, description="The file or URL of an OpenAPI or Swagger document.")
    mcp: Name | tuple[str, ...] | None = Field(None, description="A URL, or [command, argument, ...].")

    prefix: ToolName | None = Field(None, description="Goes before the name of each tool.")
    read_only: Names = Field((), description="Names or globs, without the prefix, of tools that only read.")
    writes: Names = Field((), description="Names or globs of tools that write, whatever else says otherwise.")
    timeouts: dict[Name, Duration] = Field(
        default_factory=dict,
        description="By name or glob, in place of loop.tool_timeout; the first match counts.",
    )
    bind: dict[str, str] = Field(default_factory=dict, description="Arguments filled from `user`, in CEL.")
    headers: dict[HeaderName, str] = Field(
        default_factory=dict, repr=False, description="Sent with each request; may hold {{ user.id }}."
    )
    oauth: OAuthSettings | None = Field(None, description="OAuth: the gateway's own token, or each user's.")
    url: Url | None = Field(None, description="The API's base URL, in place of the document's servers.")
    operations: Names = Field(("*",), description="Names or globs of the operations that become tools.")
    multi_segment: Names = Field((), description="Arguments in a URL's path that may hold slashes.")
    env: dict[str, str] = Field(
        default_factory=dict, repr=False, description="A command's whole environment."
    )
    trust_annotations: bool = Field(False, description="Whether an MCP server's readOnlyHint counts.")

    _directory: Path = PrivateAttr(Path())

    @property
    def kind(self) -> Kind:
        return next(kind for kind in _KINDS if getattr(self, kind) is not None)

    @property
    def is_personal(self) -> bool:
        """Whether calls go out with a token of their user's own."""
        return self.oauth is not None and self.oauth.is_personal

    @property
    def directory(self) -> Path:
        """Where relative paths start, and where a command runs."""
        return self._directory

    @model_validator(mode="after")
    def _is_of_one_kind(self, info: ValidationInfo) -> Self:
        if sum(getattr(self, kind) is not None for kind in _KINDS) != 1:
            raise ValueError("should have exactly one of python, http, openapi and mcp")
        kind: str = self.kind
        if self.mcp is not None:
            kind = "an MCP URL" if isinstance(self.mcp, str) else "an MCP command"
            if not self.mcp or (isinstance(self.mcp, str) and not is_url(self.mcp)):
                raise ValueError("should give mcp a URL, or a command as a list: [program, argument, ...]")
        for address in (self.mcp, self.openapi):
            if isinstance(address, str) and is_url(address):
                checked_url(address)
        for key, kinds in _ONLY_FOR.items():
            if key in self.model_fields_set and kind not in kinds:
                raise ValueError(f"cannot have {key}, which is only for {' or '.join(kinds)}")
        self._directory = Path((info.context or {}).get("base", "")).absolute()
        return self

    @model_validator(mode="after")
    def _fits_its_oauth(self) -> Self:
        if self.oauth and "authorization" in map(str.lower, self.headers):
            raise ValueError("should have either oauth or an Authorization header")
        if self.oauth and self.mcp is None:
            if self.oauth.list_as:
                raise ValueError("cannot have oauth.list_as, which is only for an MCP URL")
            if not self.oauth.token_url:
                raise ValueError("should give oauth an authorize_url, a token_url and a client_id")
        return self
