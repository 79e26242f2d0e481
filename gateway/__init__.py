"""An OpenAI-compatible gateway that runs tools under roles, approvals and tracing."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.app import Gateway
    from gateway.calls.middleware import Call
    from gateway.core.errors import ConfigError, NoAnswer, ToolError
    from gateway.core.user import User
    from gateway.tools.base import Context
    from gateway.tools.python.decorator import Depends, tool

__all__ = ["Call", "ConfigError", "Context", "Depends", "Gateway", "NoAnswer", "ToolError", "User", "tool"]

# Each name is imported when it is first used, so a tool file does not load the server, nor `--help` anything.
_HOMES = {
    "Call": "calls.middleware",
    "ConfigError": "core.errors",
    "Context": "tools.base",
    "Depends": "tools.python.decorator",
    "Gateway": "app",
    "NoAnswer": "core.errors",
    "ToolError": "core.errors",
    "User": "core.user",
    "tool": "tools.python.decorator",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'gateway' has no attribute {name!r}")
        return getattr(import_module(f"gateway.{_HOMES[name]}"), name)
