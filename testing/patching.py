"""Patches that reach Ray's workers: a sitecustomize.py applies them as each module is first imported."""

import importlib.util
import sys


def before(owner, name, action):
    original = getattr(owner, name)

    def wrapped(*arguments):
        action(*arguments)
        return original(*arguments)

    wrapped.__module__, wrapped.__qualname__ = original.__module__, original.__qualname__
    setattr(owner, name, wrapped)


def on_import(patches):
    """`patches` maps a module's name to a function of that module."""

    class Finder:
        def find_spec(self, name, path, target=None):
            if patch := patches.pop(name, None):
                spec = importlib.util.find_spec(name)
                execute = spec.loader.exec_module
                spec.loader.exec_module = lambda module: (execute(module), patch(module))
                return spec
            return None

    sys.meta_path.insert(0, Finder())
