"""Fills a template, for a page that loads nothing and runs only its own script."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files
from typing import Any

from delegate.extras import needs_extra
from delegate.reports.explaining.findings import share
from delegate.text import counted, duration, printable


def render(template: str, styles: Sequence[str], scripts: Sequence[str], **context: Any) -> bytes:
    with needs_extra("html", "writing a page"):
        import jinja2

    style, script = ("\n".join(map(_asset, names)) for names in (styles, scripts))
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(printable=printable, counted=counted, duration=duration, share=share)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    policy = (
        f"default-src 'none'; script-src {_hash(script)}; style-src {_hash(style)};"
        " base-uri 'none'; form-action 'none'"
    )
    page = environment.from_string(_asset(template))
    return page.render(context, policy=policy, style=style, script=script).encode()


def _asset(name: str) -> str:
    return files("delegate.reports.html").joinpath(name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
