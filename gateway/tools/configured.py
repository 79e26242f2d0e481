"""Makes tools of any source's operations, under the operator's settings for that source."""

import logging
import re
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from functools import cached_property

from gateway.config.sources import SourceSettings
from gateway.config.values import Globs
from gateway.core.cel import Expression, ExpressionError
from gateway.core.errors import InvalidArguments, SettingError
from gateway.core.json import JsonObject, digest
from gateway.core.nearest import suggestion
from gateway.core.tool import portable
from gateway.core.user import User
from gateway.tools.base import Context
from gateway.tools.per_user import Connector, run_as_user
from gateway.tools.python.scope import Scope
from gateway.tools.schema import MALFORMED, BadSchema, secret_keys, standard
from gateway.tools.source import Operation, Source
from gateway.tools.validator import Validator

log = logging.getLogger(__name__)

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_READING = re.compile(
    r"check|count|describe|download|fetch|find|get|history|info|is|list|lookup|preview|query|read|retrieve"
    r"|search|show|status|watch"
)
_WRITING = re.compile(
    r"activate|add|approve|archive|assign|cancel|clear|create|deactivate|delete|destroy|disable|drop|enable"
    r"|insert|install|invite|kick|logout|merge|move|pay|publish|purge|push|reboot|reject|remove|rename|reset"
    r"|restart|revoke|send|set|share|stop|submit|terminate|uninstall|unsubscribe|update|upload|write"
)
_FLOAT_DIGITS = 15


class SourceOptions:
    """The settings that every kind of source has. Raises `SettingError`, as `tools` does."""

    def __init__(self, source: str, settings: SourceSettings | None) -> None:
        self.source = source
        self.prefix = (settings.prefix or "") if settings else ""
        self.read_only = Globs(settings.read_only if settings else ())
        self.writes = Globs(settings.writes if settings else ())
        self.bind_texts = settings.bind if settings else {}
        self.bind = {name: _expression(name, text) for name, text in self.bind_texts.items()}
        self._timeouts = [
            (Globs([glob]), time) for glob, time in (settings.timeouts if settings else {}).items()
        ]
        self._written_elsewhere = settings is not None and settings.kind in ("openapi", "mcp")

    def spellings(self, name: str) -> tuple[str, ...]:
        """An operation's own name, and the names that a policy may know its tool by."""
        return name, self.prefix + name, portable(self.prefix + name)

    def timeout(self, name: str) -> float | None:
        matches = (
            time for globs, time in self._timeouts if any(each in globs for each in self.spellings(name))
        )
        return next(matches, None)

    def tools(self, operations: Sequence[Operation], source: Source) -> list["ConfiguredTool"]:
        tools, left_out = [], dict(source.left_out)
        for operation in operations:
            try:
                tools.append(ConfiguredTool(operation, self, source.connector))
            except (BadSchema, *MALFORMED) as error:
                why = str(error) if isinstance(error, BadSchema) else f"its schema is malformed ({error!r})"
                if not self._written_elsewhere:
                    raise SettingError(f'the tool "{operation.name}" cannot be used: {why}') from None
                left_out[operation.name] = why
        for name, why in left_out.items():
            log.warning("%r of the source %r is left out: %r", name, self.source, why)
        for name in self.bind:
            # Ignoring a misspelt name would leave the real parameter to the model.
            if tools and not any(name in tool.bound_anywhere for tool in tools):
                raise SettingError(
                    f'no tool of "{self.source}" has a parameter "{name}" to bind', "bind", name
                )
        return tools

    def unmatched(self, tools: Sequence["ConfiguredTool"]) -> Iterator[SettingError]:
        """The entries of `writes` and `timeouts` that name none of these tools."""
        names = [name for tool in tools for name in self.spellings(tool.operation.name)]
        entries = [("writes", Globs([pattern])) for pattern in self.writes.patterns]
        for key, globs in entries + [("timeouts", globs) for globs, _ in self._timeouts]:
            if not any(name in globs for name in names):
                hint = suggestion(globs.patterns[0], names)
                yield SettingError(f'no tool of "{self.source}" matches "{globs.patterns[0]}"{hint}', key)

    def doubtful_reads(self, tools: Sequence["ConfiguredTool"]) -> Iterator[SettingError]:
        """The tools that count as reads although their names say that they write."""
        for tool in tools:
            name = tool.operation.name
            words = [word.lower() for word in _WORD.findall(name)]
            says_write = any(map(_WRITING.fullmatch, words)) and not any(map(_READING.fullmatch, words))
            if tool.read_only and says_write and name not in self.read_only.patterns:
                yield SettingError(
                    f'"{name}" counts as a read, so it runs unasked, but its name says that it writes; '
                    "list it under `writes`, or by its full name under `read_only`"
                )


class ConfiguredTool:
    def __init__(self, operation: Operation, options: SourceOptions, connector: Connector | None) -> None:
        self.operation = operation
        self.original_name = options.prefix + operation.name
        self.name = portable(self.original_name)
        self.source = options.source
        writes = any(name in options.writes for name in options.spellings(operation.name))
        self.read_only = not writes and (operation.read_only or operation.name in options.read_only)
        self.timeout = options.timeout(operation.name)
        self._options = options
        self._connector = connector
        self._validator = Validator(operation.parameters, options.bind)
        self.bound = self._validator.hidden_at_top
        self.bound_anywhere = self._validator.hidden
        self.definition: JsonObject = {
            "name": self.name,
            "description": operation.description,
            "parameters": self._validator.offered,
        }

    @cached_property
    def fingerprint(self) -> str:
        bind = {name: self._options.bind_texts[name] for name in self.bound_anywhere}
        schema = standard(self._validator.schema, lenient=False)
        return digest([self.source, self.definition, schema, self.read_only, bind, self.operation.target])

    @cached_property
    def secret_keys(self) -> frozenset[str]:
        return secret_keys(self._validator.schema)

    @property
    def reached(self) -> bool:
        return self.operation.reached is not None and self.operation.reached()

    def check(self, arguments: JsonObject, user: User) -> JsonObject:
        bound = {name: _bound_value(name, self._options.bind, user) for name in self.bound_anywhere}
        try:
            checked = self._validator.check(arguments, bound)
        except BadSchema as error:  # In a part too deep to have been looked at when the tool was loaded.
            raise InvalidArguments(f"No arguments can be checked, because {error}.") from None
        for name in self.operation.sent_as_text & arguments.keys():
            if _loses_a_digit(arguments[name], checked[name]):
                checked[name] = arguments[name]
        return self.operation.refine(checked) if self.operation.refine else checked

    async def run(self, arguments: JsonObject, context: Context, scope: Scope) -> object:
        if self._connector is None:
            return await self.operation.run(arguments, context, scope)

        def run(with_token: Context) -> Awaitable[object]:
            return self.operation.run(arguments, with_token, scope)

        return await run_as_user(run, context, self._connector, read_only=self.read_only)


def _loses_a_digit(given: object, converted: object) -> bool:
    """A decimal with more digits than a float is sure to hold is an id, in which a last zero counts."""
    is_long = isinstance(given, str) and sum(map(str.isdigit, given)) > _FLOAT_DIGITS
    return is_long and isinstance(converted, int | float) and str(converted) != given


def _expression(name: str, text: str) -> Expression:
    try:
        return Expression(text, ("user",))
    except ExpressionError as error:
        raise SettingError(str(error), "bind", name) from None


def _bound_value(name: str, bind: Mapping[str, Expression], user: User) -> object:
    try:
        value = bind[name].evaluate(user=user)
    except ExpressionError:
        value = None
    if value in (None, "", [], {}):  # A service would take that for "any".
        raise InvalidArguments(
            f'This user\'s identity gives no value for "{name}", so they cannot use the tool.'
        )
    return value
