"""The libraries that take seconds to import, for modules that a process may load without needing them.

Each is imported when one of its attributes is first read. An annotation would do so too, unless the module has
`from __future__ import annotations`.
"""

from importlib import import_module
from typing import TYPE_CHECKING


class _Module:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(import_module(self._name), attribute)

    def __reduce__(self) -> tuple[object, ...]:
        return _Module, (self._name,)


if TYPE_CHECKING:
    import diffusers
    import ray
    import torch
else:
    diffusers, ray, torch = map(_Module, ("diffusers", "ray", "torch"))

__all__ = ["diffusers", "ray", "torch"]
