"""The one place where text becomes HTML."""

import functools

import jinja2
from markupsafe import Markup

from orchestrator import text
from orchestrator.telemetry.progress import duration


def _printable(value: object) -> object:
    """Control characters are spelt out and credentials hidden, as on a terminal. The template escapes the rest."""
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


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
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(f"{template}.html").render(values)
