"""Finds the tools in a file or a module."""

import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from gateway.core.errors import SettingError
from gateway.core.json import digest
from gateway.tools.python.decorator import mark_of


def functions_in(name: str, directory: Path) -> list[Callable[..., Any]]:
    """The `@tool` functions of a file or a module, and the `@tool` methods of its objects."""
    path = directory / name
    if name.endswith(".py") and not path.is_file():
        raise SettingError(f"there is no file {path}", "python")
    try:
        module = _run_file(path) if name.endswith(".py") else _import(name, directory)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.name == "<module>"]
        place = f" at {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        raise SettingError(
            f"{name} cannot be loaded: {type(error).__name__}{place}: {error}", "python"
        ) from error
    functions = list(dict.fromkeys(each for value in vars(module).values() for each in _tools_of(value)))
    if not functions:
        raise SettingError(
            f"{name} has no tools; put @tool, from gateway, on a function, or on a method of an object there",
            "python",
        )
    return functions


def _tools_of(value: Any) -> list[Callable[..., Any]]:
    """Methods are looked for in the class, so that no property of the object runs."""
    if mark_of(value):
        return [value]
    members = {name: member for kind in reversed(type(value).__mro__) for name, member in vars(kind).items()}
    return [
        getattr(value, name) for name, each in members.items() if mark_of(getattr(each, "__func__", each))
    ]


def _make_importable(directory: Path) -> None:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))  # Last, so that a file there cannot stand in for a library.


def _import(name: str, directory: Path) -> ModuleType:
    _make_importable(directory)
    return import_module(name)


def _run_file(path: Path) -> ModuleType:
    _make_importable(path.parent)
    spec = spec_from_file_location(f"{path.stem}_{digest(str(path))[:8]}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module
