"""Ids that must be unique but need not be secret."""

import os
from random import Random

TIME_DIGITS = 12

# The system's source costs a call that gives up the interpreter, and a tool may seed the shared generator.
_generator = Random()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)


def random_hex(size: int) -> str:
    """`size` random bytes."""
    return _generator.getrandbits(size * 8).to_bytes(size).hex()


def rising_hex(at: float, size: int) -> str:
    """The time in `TIME_DIGITS` digits, and then `size` random bytes. Such ids are cheap to index."""
    return f"{int(at * 1000):0{TIME_DIGITS}x}{random_hex(size)}"
