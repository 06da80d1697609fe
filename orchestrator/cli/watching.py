"""The commands for a run that another process trains."""

from collections.abc import Callable

COMMANDS: list[Callable[..., None]] = []
