"""The one place where text becomes HTML."""

import functools
from typing import Any

import jinja2
from markupsafe import Markup

from orchestrator import text
from orchestrator.telemetry.progress import duration


def _shown(value: Any) -> Any:
    """Control characters are spelt out and credentials hidden, as on a terminal. The template escapes the rest."""
    return text.printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


@functools.cache
def _environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader("orchestrator", "report")
    options: dict[str, Any] = {"trim_blocks": True, "lstrip_blocks": True, "undefined": jinja2.ChainableUndefined}
    environment = jinja2.Environment(loader=loader, autoescape=True, finalize=_shown, **options)
    environment.filters |= {"duration": duration, "size": text.size, "whole": "{:,}".format, "percent": "{:.0%}".format}
    return environment


def render(template: str, **values: Any) -> str:
    return _environment().get_template(f"{template}.html").render(values)
