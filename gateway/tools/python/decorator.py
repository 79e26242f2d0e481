"""What the author of a Python tool imports. It loads nothing else."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, update_wrapper
from types import FunctionType
from typing import Any, TypeVar, overload

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MARK = "__gateway_tool__"


@dataclass(frozen=True)
class Depends:
    """Fills a parameter with what `factory` returns or yields, once in a turn.

    The factory's own parameters may be the `User` and other dependencies.
    """

    factory: Callable[..., Any]


@dataclass(frozen=True)
class Mark:
    name: str | None = None
    description: str | None = None
    read_only: bool = False


@overload
def tool(function: _Function, /) -> _Function: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, read_only: bool = False
) -> Callable[[_Function], _Function]: ...
def tool(
    function: Any = None,
    /,
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
) -> Any:
    """Offer a function to models. It stays callable as itself.

    Args:
        name: By default the function's.
        description: By default the docstring, up to its sections.
        read_only: Whether it changes nothing. Any other tool is a write, which by default asks its user.
    """
    if function is None:
        return partial(tool, name=name, description=description, read_only=read_only)
    if isinstance(function, classmethod | staticmethod):
        raise TypeError(f"@tool goes below @{type(function).__name__}")
    if not callable(function):
        raise TypeError(f"@tool takes its options by keyword, as in @tool(name={function!r})")
    if not isinstance(function, FunctionType) or mark_of(function):
        # A bound method takes no attribute, and a function that is already a tool must keep its mark.
        function = update_wrapper(partial(function), function)
    setattr(function, _MARK, Mark(name, description, read_only))
    return function


def mark_of(value: object) -> Mark | None:
    mark = getattr(value, _MARK, None) if callable(value) else None
    return mark if isinstance(mark, Mark) else None
