"""The one place where text becomes HTML."""

import base64
import functools
import hashlib

import jinja2
from markupsafe import Markup

from orchestrator import text
from orchestrator.telemetry.progress import duration

_LONGEST_TEXT = 2000


def _printable(value: object) -> object:
    """Control characters are spelt out and credentials hidden, as on a terminal. The template escapes the rest."""
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _hash(script: str) -> str:
    """By which a page's content security policy allows its own script, and no other."""
    return "sha256-" + base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()


def _cut(value: object) -> str:
    """No caption is long enough to make a page large."""
    shown = text.redact(str(value))
    return shown if len(shown) <= _LONGEST_TEXT else f"{shown[:_LONGEST_TEXT]}…"


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("orchestrator", "report")
    environment = jinja2.Environment(
        loader=loader,
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.ChainableUndefined,
        finalize=_printable,
    )
    environment.filters |= {"duration": duration, "size": text.size, "whole": "{:,}".format, "percent": "{:.0%}".format}
    environment.filters |= {"hash": _hash, "cut": _cut}
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html").render(values)
