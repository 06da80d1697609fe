"""Patches that reach Ray's workers: a sitecustomize.py applies them as each module is first imported."""

import importlib.util
import sys
from importlib.machinery import PathFinder
from types import ModuleType


def before(owner, name, action):
    original = getattr(owner, name)
    if isinstance(owner, ModuleType) and original.__module__ != owner.__name__:
        raise LookupError(f"{owner.__name__}.{name} cannot be patched: it has moved to {original.__module__}.")

    def wrapped(*arguments):
        action(*arguments)
        return original(*arguments)

    wrapped.__module__, wrapped.__qualname__ = original.__module__, original.__qualname__
    setattr(owner, name, wrapped)


def on_import(patches):
    """`patches` maps a module's name to a function of that module. The process ends if one could never be applied."""
    for name in patches:
        # Python prints any other exception of a sitecustomize.py, and goes on.
        if name in sys.modules:
            raise SystemExit(f"{name} cannot be patched: it is imported already.")
        if not _exists(name):
            raise SystemExit(f"{name} cannot be patched: there is no such module.")

    class Finder:
        def find_spec(self, name, path, target=None):
            if patch := patches.pop(name, None):
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), patch(module))
                return spec
            return None

    sys.meta_path.insert(0, Finder())


def _exists(name):
    """Unlike `importlib.util.find_spec`, this imports none of the packages above the module."""
    top, *parts = name.split(".")
    spec = importlib.util.find_spec(top)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
    return bool(spec and spec.origin)  # a folder that a move left behind has no origin
