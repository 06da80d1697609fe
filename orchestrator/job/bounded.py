"""Limits on the size of a job, so that a few lines of nested brackets or aliases cannot take hours to read."""

from collections.abc import Mapping
from typing import Any

import yaml

from orchestrator.errors import JobError

MAX_DEPTH = 100
MAX_VALUES = 1_000_000
"""Of a job as a run stores it, in which each data set has every key."""
MAX_ALIASED_CHARACTERS = 1 << 20
TOO_DEEP = f"nested more than {MAX_DEPTH} deep. Remove some brackets or levels."


class TooLarge(Exception):
    """Its message follows the name of what was read."""


class BoundedLoader(yaml.SafeLoader):
    """Counts an alias as all that it stands for, before anything is built from it."""

    def __init__(self, content: str, most_values: int = MAX_VALUES) -> None:
        super().__init__(content)
        self._most_values, self._depth = most_values, 0
        self._values = self._characters = self._aliased_characters = 0
        self._sizes: dict[str, tuple[int, int]] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event, values, characters = self.peek_event(), self._values, self._characters
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise TooLarge(f"is {TOO_DEEP}")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._sizes:
                raise TooLarge(f"has the alias *{event.anchor} inside the value that it names. Remove it.")
            self._values += self._sizes[event.anchor][0]
            self._characters += self._sizes[event.anchor][1]
            self._aliased_characters += self._sizes[event.anchor][1]
        else:
            self._values += 1
            self._characters += len(getattr(event, "value", ""))
            if event.anchor:
                self._sizes[event.anchor] = self._values - values, self._characters - characters
        if self._values > self._most_values:
            raise TooLarge(
                f"has over {self._most_values:,} keys and values, counting what its aliases stand for. "
                "Shorten its lists, or use fewer aliases."
            )
        if self._aliased_characters > MAX_ALIASED_CHARACTERS:
            raise TooLarge("has aliases that stand for over 1 MB of text. Use fewer aliases.")
        return node


def check_size(settings: Mapping[str, object]) -> None:
    """For settings from Python too, where a list may hold itself."""
    level: list[Any] = [settings]
    total = 0
    for _ in range(MAX_DEPTH + 1):
        inner = [one.values() if isinstance(one, Mapping) else one for one in level]
        if (total := total + sum(map(len, inner))) > MAX_VALUES:
            raise JobError(f"The job has over {MAX_VALUES:,} values. Shorten its lists.")
        if not (level := [one for values in inner for one in values if isinstance(one, Mapping | list | tuple)]):
            return
    raise JobError(f"The job is {TOO_DEEP}")
