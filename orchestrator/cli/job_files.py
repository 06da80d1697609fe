"""The commands that help to write a job file."""

from collections.abc import Callable

COMMANDS: list[Callable[..., None]] = []
