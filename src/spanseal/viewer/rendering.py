"""Fills a page's template, so that recorded text stays text."""

import json
import re
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from spanseal.audit.listing import verdict_word
from spanseal.audit.text import counted, gist, printable
from spanseal.audit.timeline import authority, status_word
from spanseal.evidence.canonical import label

_TEMPLATES = Environment(
    loader=PackageLoader("spanseal.viewer"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    # Escaping keeps markup out. This keeps out the characters that would reorder or hide text.
    finalize=lambda value: value if isinstance(value, Markup) else printable(value),
)
_TEMPLATES.globals |= {"authority": authority, "counted": counted, "gist": gist, "status_word": status_word}
_TEMPLATES.filters |= {
    "verdict": verdict_word,
    "with_code": lambda text: Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(printable(text))))),  # noqa: S704
    "segment": lambda value: quote(label(value), safe=""),
    "moment": lambda value: str(value)[:19].replace("T", " "),
    "json_lines": lambda value: json.dumps(value, indent=2, ensure_ascii=False).split("\n"),
}


def page(request: Request, name: str, status: int = 200, **values: Any) -> Response:
    root = "../" * (request.scope["path"].count("/") - 1) or "./"  # Relative, so that any proxy's prefix works.
    html = _TEMPLATES.get_template(f"{name}.html").render(
        values, root=root, has_inbox=request.app.state.has_inbox, now=datetime.now(UTC)
    )
    return HTMLResponse(html, status)
