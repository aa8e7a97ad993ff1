"""HTML for people: the report, and what a notebook shows. Loads no JAX, and needs no network to be viewed."""

import functools
from typing import Any

import jinja2


def render(macro: str, *arguments: Any) -> str:
    """Calls a macro of `views.jinja`, which escapes all text."""
    return str(getattr(_views(), macro)(*arguments))


@functools.cache
def _views() -> Any:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("views.jinja").module
