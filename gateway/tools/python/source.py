"""The source whose tools are Python functions."""

import asyncio
import inspect
import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import docstring_parser

from gateway.core.errors import SettingError
from gateway.core.json import JsonObject
from gateway.core.tool import TOOL_NAME
from gateway.tools.base import Context
from gateway.tools.python.decorator import Mark, mark_of
from gateway.tools.python.parameters import Parameters, as_json
from gateway.tools.python.scope import Scope
from gateway.tools.python.signature import Signature
from gateway.tools.python.threads import HungThreads
from gateway.tools.source import Operation, Source


class FunctionSource(Source):
    def __init__(self, functions: Iterable[Callable[..., Any]], timeout_of: Callable[[str], float]) -> None:
        super().__init__()
        self.operations = [_operation(function, timeout_of) for function in functions]


def _operation(function: Callable[..., Any], timeout_of: Callable[[str], float]) -> Operation:
    mark = mark_of(function) or Mark()
    name = mark.name or getattr(function, "__name__", repr(function))
    try:
        if not TOOL_NAME.fullmatch(name):
            raise TypeError("a name is at most 64 letters, digits, _ or -; set one with @tool(name=...)")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("it must return its result, not yield it")
        docstring = docstring_parser.parse(inspect.getdoc(function) or "")
        signature = Signature(function)
        parameters = Parameters(signature.others, {p.arg_name: p.description or "" for p in docstring.params})
    except Exception as error:
        reason = str(error).partition("\n")[0].partition(" Set `arbitrary")[0]
        raise SettingError(f'the tool "{name}" cannot be used: {reason}') from error
    return Operation(
        name=name,
        description=mark.description or (docstring.description or "").strip(),
        parameters=parameters.schema,
        read_only=mark.read_only,
        target=getattr(function, "__qualname__", name),
        run=_Function(function, signature, parameters, partial(timeout_of, name)).run,
        refine=parameters.refine,
    )


class _Function:
    def __init__(
        self,
        function: Callable[..., Any],
        signature: Signature,
        parameters: Parameters,
        timeout: Callable[[], float],
    ) -> None:
        self._function = function
        self._signature = signature
        self._parameters = parameters
        self._is_async = inspect.iscoroutinefunction(function)
        self._timeout = timeout
        self._hung = HungThreads()

    async def run(self, arguments: JsonObject, context: Context, scope: Scope) -> object:
        values = self._parameters.values(arguments) | dict.fromkeys(self._signature.contexts, context)
        if self._is_async and not self._signature.dependencies:
            return await _awaited(self._function(**values, **await scope.fill(self._signature)))
        self._hung.admit(context.user.id)
        deadline = time.monotonic() + self._timeout()
        with scope.in_use():
            try:
                call = partial(self._function, **values, **await scope.fill(self._signature))
                if self._is_async:
                    return await _awaited(call())
                result = await asyncio.shield(scope.in_thread(partial(_called, call)))
                return await _awaited(result) if inspect.isawaitable(result) else result
            except asyncio.CancelledError:
                if thread := scope.busy_thread():
                    self._hung.watch(thread, context.user.id, deadline)
                raise


def _called(call: Callable[[], object]) -> object:
    result = call()  # It is awaitable if a sync decorator is around an async function.
    return result if inspect.isawaitable(result) else as_json(result)


async def _awaited(result: Any) -> object:
    try:
        return as_json(await result)
    except SystemExit as error:
        raise RuntimeError("the tool raised SystemExit") from error
