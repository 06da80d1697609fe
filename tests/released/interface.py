"""The public interface as plain values."""

import contextlib
import dis
import inspect
import io
import re
import runpy
import sys
from importlib import import_module
from unittest import mock

LEAST_JOB = {"model": {"path": "m"}, "data": {"path": "d"}}


def resolve(path):
    """`path` is `module:name`."""
    module, _, name = path.partition(":")
    return getattr(import_module(module), name)


def parameters(function):
    """Each one's name, kind and default."""
    return [
        [one.name, one.kind.name, "required" if one.default is one.empty else repr(one.default)]
        for one in inspect.signature(function).parameters.values()
        if one.name not in ("self", "cls")
    ]


def members(cls):
    """What our own classes among its bases define: the parameters of a method, or that it is an attribute."""
    found = {}
    for base in reversed([one for one in cls.__mro__ if one.__module__.partition(".")[0] == "orchestrator"]):
        found |= dict.fromkeys(inspect.get_annotations(base), "attribute")
        for function in filter(inspect.isfunction, vars(base).values()):
            for first, second in zip(steps := list(dis.get_instructions(function)), steps[1:], strict=False):
                loaded = first.argval[-1] if isinstance(first.argval, tuple) and first.argval else first.argval
                if second.opname == "STORE_ATTR" and loaded == "self":
                    found[second.argval] = "attribute"
        for name in vars(base):
            member = getattr(cls, name, None)
            found[name] = parameters(member) if inspect.isfunction(member) or inspect.ismethod(member) else "attribute"
    special = ("__init__", "__call__", "__enter__", "__exit__", "__next__", "_repr_html_")
    return {name: one for name, one in sorted(found.items()) if not name.startswith("_") or name in special}


def command(*arguments):
    """What `python -m orchestrator` prints."""
    with (
        mock.patch.object(sys, "argv", ["orchestrator", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_module("orchestrator", run_name="__main__")
        except SystemExit as ended:
            assert not ended.code
    return printed.getvalue()


def usage(name):
    """A command's arguments in their order, and its flags, each with whether it takes a value and any default."""
    text, arguments, flags = command(name, "--help"), [], {}
    for item in re.split(r"\n  (?=\S)", text.partition("\nArguments:")[2])[1:]:
        head, _, rest = item.partition("  ")
        note = re.search(r"\[(required|default: [^;\]]*)", " ".join(rest.split()))
        own = re.findall(r"--[\w-]+", head)
        flags |= {flag: {"takes_value": "<" in head, "note": note and note[1]} for flag in own}
        if not own:
            arguments.append([head.split()[0], note and note[1]])
    return {"arguments": arguments, "flags": flags}


def keys_in(value):
    """The keys of nested mappings, without their values. A list stands for its first item."""
    if isinstance(value, list) and value:
        return keys_in(value[0])
    return {key: keys_in(one) for key, one in value.items()} if isinstance(value, dict) else {}


def job_defaults():
    import orchestrator

    nested = {
        "data": {"path": [{"path": "d"}], "stages": [{"filter": "mine.py:keep"}]},
        "resources": {"encoders": {}},
    }
    inner = orchestrator.Job.from_dict(LEAST_JOB | nested).to_dict()
    return {
        "job": orchestrator.Job.from_dict(LEAST_JOB).to_dict(),
        "data set": inner["data"]["path"][0],
        "stage": inner["data"]["stages"][0],
        "encoder pool": inner["resources"]["encoders"],
    }
