"""Sorts a function's parameters into those that the model fills and those that the gateway does."""

import inspect
from collections.abc import Callable
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from types import SimpleNamespace, UnionType
from typing import Annotated, Any, Union, get_args, get_origin, get_type_hints

from gateway.core.user import User
from gateway.tools.base import Context
from gateway.tools.python.decorator import Depends


class Signature:
    """Raises `TypeError` for a dependency that cannot be made."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.users: list[str] = []
        self.contexts: list[str] = []
        self.dependencies: dict[str, Dependency] = {}
        self.others: list[inspect.Parameter] = []
        for name, parameter in inspect.signature(function).parameters.items():
            annotation = Any if isinstance(parameter.default, Depends) else _type_of(parameter, function)
            kind, *notes = _unpacked(annotation)
            kinds = get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)
            depends = [note for note in (*notes, parameter.default) if isinstance(note, Depends)]
            if depends:
                self.dependencies[name] = Dependency(depends[-1].factory)
            elif User in kinds:
                self.users.append(name)
            elif Context in kinds:
                self.contexts.append(name)
            else:
                self.others.append(parameter.replace(annotation=annotation))


class Dependency:
    """A factory, as something to call or to enter."""

    def __init__(self, factory: Callable[..., Any]) -> None:
        self.factory = factory
        self.name = getattr(factory, "__name__", type(factory).__name__)
        self.signature = Signature(factory)
        unfilled = self.signature.contexts + [
            parameter.name
            for parameter in self.signature.others
            if parameter.default is parameter.empty
            and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        ]
        if unfilled:
            raise TypeError(
                f'its dependency {self.name} has the parameter "{unfilled[0]}"; '
                "a dependency may take only the User and other dependencies"
            )
        is_object = inspect.isfunction(type(factory).__call__) and not inspect.isclass(factory)
        factory = factory.__call__ if is_object else factory  # type: ignore[operator]
        inner = inspect.unwrap(factory)  # It may be under @contextmanager already.
        self.is_async = inspect.iscoroutinefunction(inner) or inspect.isasyncgenfunction(inner)
        self.yields = inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner)
        self.make: Callable[..., Any] = factory
        if inspect.isasyncgenfunction(factory):
            self.make = asynccontextmanager(factory)
        elif inspect.isgeneratorfunction(factory):
            self.make = contextmanager(factory)


def _type_of(parameter: inspect.Parameter, function: Callable[..., Any]) -> Any:
    """Evaluated one by one, as an annotation that we do not need may name what is not imported."""
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        return get_type_hints(holder, _globals_of(function), include_extras=True)["it"]
    except NameError as error:
        raise TypeError(
            f'the type of the parameter "{parameter.name}" names {error.name}, which must be defined or '
            "imported at the top level of its module, and not under TYPE_CHECKING"
        ) from None


def _globals_of(function: Any) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, partial):
        return _globals_of(function.func)
    if not inspect.isroutine(function):
        function = inspect.unwrap(function.__init__ if inspect.isclass(function) else function.__call__)
    return getattr(function, "__globals__", {})


def _unpacked(annotation: object) -> tuple[Any, ...]:
    return get_args(annotation) if get_origin(annotation) is Annotated else (annotation,)
